"""The render-based decoder: a coarse head, five renders and their fusion (section 3.2)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from nnunetv2_transrender.network.encoder import Encoder
from nnunetv2_transrender.network.outputs import (
    Features,
    OutputSpace,
    PointPrediction,
    Prediction,
    apply_in_fp32,
    to_point_prediction,
    upsample,
)
from nnunetv2_transrender.network.points import (
    PointSelection,
    compute_uncertainty,
    interpolate_points,
    read_points,
    write_points,
)
from nnunetv2_transrender.network.strides import COARSE_STRIDE, GLOBAL_STRIDES, RENDER_STRIDES
from nnunetv2_transrender.settings import RESIDUAL_DECODER, Settings

GLOBAL_WIDTH = 64


class GlobalPyramid(nn.Module):
    """A feature pyramid that projects the global maps to GLOBAL_WIDTH channels and sums them top-down."""

    def __init__(self, channels: dict[int, int]) -> None:
        super().__init__()
        self.projections = nn.ModuleList(
            nn.Conv2d(channels[stride], GLOBAL_WIDTH, 1) for stride in reversed(GLOBAL_STRIDES)
        )

    def forward(self, maps: dict[int, Tensor]) -> dict[int, Tensor]:
        """Return the summed (B, GLOBAL_WIDTH, h, w) map for each global stride of `maps`."""
        summed: dict[int, Tensor] = {}
        for stride, projection in zip(reversed(GLOBAL_STRIDES), self.projections, strict=True):
            level = projection(maps[stride])
            summed[stride] = level + upsample(summed[2 * stride], like=level) if summed else level
        return summed


HIDDEN_WIDTH = 128


class Render(nn.Module):
    """One level's render (figure 4). The level is `scale_factor` times finer than the global map that it reads.

    With `is_residual`, the MLP's output is added to a point's logits, which in the paper it replaces.
    """

    def __init__(
        self,
        local_channels: int,
        global_channels: int,
        scale_factor: int,
        outputs: OutputSpace,
        selection: PointSelection,
        is_residual: bool = False,
    ) -> None:
        super().__init__()
        self.scale_factor = scale_factor
        self.outputs = outputs
        self.selection = selection
        self.is_residual = is_residual
        # The MLP's first layer is split by input, so that its feature part transfers to other labels:
        # nnU-Net's -pretrained_weights skips all keys under `seg_layers`.
        self.embed_features = nn.Linear(local_channels + global_channels, HIDDEN_WIDTH)
        classify = nn.Linear(HIDDEN_WIDTH, outputs.channels)
        if is_residual:  # the coarse head's bias reaches every level
            nn.init.zeros_(classify.bias)
        else:
            outputs.initialize_bias(classify.bias)
        self.seg_layers = nn.ModuleDict(
            {"embed_probabilities": nn.Linear(outputs.channels, HIDDEN_WIDTH, bias=False), "classify": classify}
        )

    def forward(self, coarse: Tensor, local_map: Tensor, global_map: Tensor) -> tuple[Tensor, PointPrediction]:
        """Upsample (B, K, h / 2, w / 2) `coarse` logits, and predict them again at the uncertain points.

        Returns the (B, K, h, w) logits and the prediction at those points.
        """
        logits = upsample(coarse, like=local_map)
        scores = compute_uncertainty(logits.detach(), self.outputs.regions)
        points = self.selection.sample_points(scores) if self.training else self.selection.select_most_uncertain(scores)

        if self.scale_factor == 1:
            global_features = read_points(global_map, points)
        else:
            global_features = interpolate_points(global_map, points, logits.shape[3], self.scale_factor)
        features = torch.cat([read_points(local_map, points), global_features.to(local_map.dtype)], dim=2)
        probabilities = read_points(self.outputs.compute_probabilities(logits), points)

        hidden = self.embed_features(features) + self.seg_layers["embed_probabilities"](probabilities)
        point_logits = apply_in_fp32(self.seg_layers["classify"], hidden.relu_())
        if self.is_residual:
            point_logits = point_logits + read_points(logits, points)
        return write_points(logits, points, point_logits), PointPrediction(points, point_logits)


class Fusion(nn.Module):
    """Eq. 8: mix(X + X * sigmoid(FC(GAP(X)))), where X stacks the levels' logits at full resolution."""

    def __init__(self, levels: int, channels: int) -> None:
        super().__init__()
        self.attention = nn.Linear(levels * channels, levels * channels)
        nn.init.zeros_(self.attention.weight)
        nn.init.zeros_(self.attention.bias)
        # Start as the finest level alone; untrained attention scales it by 1 + sigmoid(0).
        mix = torch.zeros(levels, channels, channels)
        mix[-1] = torch.eye(channels) / 1.5
        self.mix = nn.Parameter(mix)  # level, output channel, input channel

    def forward(self, levels: Sequence[Tensor]) -> Tensor:
        """Fuse (B, K, h, w) logits, given coarse to fine, each twice the size of the one before."""
        # Gain, mix and upsampling are linear, so each level is weighted at its own size and X is never built.
        with torch.autocast(levels[0].device.type, enabled=False):
            pooled = torch.cat([level.mean(dim=(2, 3)) for level in levels], dim=1)
            gains = (1 + self.attention(pooled).sigmoid()).view(len(pooled), len(levels), 1, -1)
            weighted = [
                (weights @ level.flatten(2)).view(level.shape)
                for weights, level in zip((self.mix * gains).unbind(1), levels, strict=True)
            ]
        fused = weighted[0]
        for level in weighted[1:]:
            fused = level + upsample(fused, like=level)
        return fused


class RenderDecoder(nn.Module):
    """The paper's decoder: a coarse head, one `Render` for each of RENDER_STRIDES, and `Fusion`."""

    level_names = (f"coarse/{COARSE_STRIDE}", *(f"render/{stride}" for stride in RENDER_STRIDES))
    compiled_blocks = (Render, Fusion)

    def __init__(self, encoder: Encoder, outputs: OutputSpace, settings: Settings) -> None:
        super().__init__()
        selection = PointSelection(settings.k, settings.beta, settings.point_share, settings.min_points)
        self.pyramid = GlobalPyramid(encoder.global_channels)
        self.renders = nn.ModuleList(
            Render(
                encoder.local_channels[stride],
                GLOBAL_WIDTH,
                _get_global_stride(stride) // stride,
                outputs,
                selection,
                settings.decoder == RESIDUAL_DECODER,
            )
            for stride in RENDER_STRIDES
        )
        coarse_head = nn.Conv2d(GLOBAL_WIDTH, outputs.channels, 1)
        outputs.initialize_bias(coarse_head.bias)
        self.seg_layers = nn.ModuleDict(
            {"coarse_head": coarse_head, "fusion": Fusion(len(RENDER_STRIDES), outputs.channels)}
        )

    def forward(self, features: Features) -> Prediction:
        """Decode `features` into the fused logits and each level's point prediction."""
        global_maps = self.pyramid(features.global_maps)
        logits = apply_in_fp32(self.seg_layers["coarse_head"], global_maps[COARSE_STRIDE]).contiguous()
        levels = {COARSE_STRIDE: to_point_prediction(logits)}
        rendered = []
        for stride, render in zip(RENDER_STRIDES, self.renders, strict=True):
            logits, levels[stride] = render(
                logits, features.local_maps[stride], global_maps[_get_global_stride(stride)]
            )
            rendered.append(logits)
        return Prediction(self.seg_layers["fusion"](rendered), levels)


def _get_global_stride(render_stride: int) -> int:
    """Return the stride of the global map that the render at `render_stride` reads."""
    return max(render_stride, GLOBAL_STRIDES[0])

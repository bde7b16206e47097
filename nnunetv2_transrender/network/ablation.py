"""The baselines of the paper's ablation study: three other encoders, and a convolutional decoder.

The encoders are U-Net's, the same with attention gates (Schlemper et al., 2019), and TransUNet's (Chen et al., 2021).
"""

from collections.abc import Iterable
from itertools import pairwise

import torch
import torch.nn.functional as F
from dynamic_network_architectures.building_blocks.plain_conv_encoder import PlainConvEncoder
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from nnunetv2_transrender.network.backbone import Backbone, apply_vision_transformer
from nnunetv2_transrender.network.conv2d import ConvNormPReLU
from nnunetv2_transrender.network.encoder import Encoder, find_first_convolution
from nnunetv2_transrender.network.outputs import (
    Features,
    OutputSpace,
    Prediction,
    apply_in_fp32,
    to_point_prediction,
    upsample,
)
from nnunetv2_transrender.network.render import GLOBAL_WIDTH, GlobalPyramid
from nnunetv2_transrender.network.strides import COARSE_STRIDE, GLOBAL_STRIDES, LOCAL_STRIDES
from nnunetv2_transrender.settings import Settings

UNET_WIDTHS = {1: 32, 2: 64, 4: 128, 8: 256, 16: 512, 32: 512}


class UNetEncoder(Encoder):
    """U-Net's encoder. Its single branch provides both the local and the global maps."""

    def __init__(self, input_channels: int, slice_size: tuple[int, int]) -> None:
        super().__init__()
        self.transformer = None
        self.local_channels = {stride: UNET_WIDTHS[stride] for stride in LOCAL_STRIDES}
        self.global_channels = {stride: UNET_WIDTHS[stride] for stride in GLOBAL_STRIDES}
        self.stages = PlainConvEncoder(
            input_channels,
            n_stages=len(UNET_WIDTHS),
            features_per_stage=list(UNET_WIDTHS.values()),
            conv_op=nn.Conv2d,
            kernel_sizes=3,
            strides=[min(stride, 2) for stride in UNET_WIDTHS],
            n_conv_per_stage=2,
            norm_op=nn.BatchNorm2d,
            norm_op_kwargs={},
            nonlin=nn.ReLU,
            nonlin_kwargs={"inplace": True},
            return_skips=True,
        ).stages

    @property
    def input_layers(self) -> list[nn.Conv2d]:
        """The first convolution of the first stage."""
        return [find_first_convolution(self.stages)]

    def forward(self, slices: Tensor) -> Features:
        """Return each stage's output as both the local and the global map of its stride."""
        maps, features = {}, slices
        for stride, stage in zip(UNET_WIDTHS, self.stages, strict=True):
            features = maps[stride] = stage(features)
        return Features(maps, maps)


class AttentionGate(nn.Module):
    """An additive attention gate on a skip connection, controlled by the next coarser level."""

    def __init__(self, skip_channels: int, gate_channels: int) -> None:
        super().__init__()
        self.embed_skip = nn.Conv2d(skip_channels, skip_channels // 2, 1, bias=False)
        self.embed_gate = nn.Conv2d(gate_channels, skip_channels // 2, 1)
        self.score = nn.Conv2d(skip_channels // 2, 1, 1)

    def forward(self, skip: Tensor, gate: Tensor) -> Tensor:
        """Scale each cell of (B, C, h, w) `skip` by a weight computed from it and from `gate`, of half its size."""
        combined = self.embed_skip(skip) + upsample(self.embed_gate(gate), like=skip)
        return skip * self.score(combined.relu()).sigmoid()


class AttentionUNetEncoder(UNetEncoder):
    """U-Net's encoder with an `AttentionGate` at each local stride."""

    def __init__(self, input_channels: int, slice_size: tuple[int, int]) -> None:
        super().__init__(input_channels, slice_size)
        self.gates = nn.ModuleList(AttentionGate(fine, coarse) for fine, coarse in pairwise(UNET_WIDTHS.values()))

    def forward(self, slices: Tensor) -> Features:
        """Return the gated feature maps of `slices`. The coarsest one has no gate."""
        maps = super().forward(slices).global_maps
        gated = {
            stride: gate(maps[stride], maps[2 * stride]) for stride, gate in zip(LOCAL_STRIDES, self.gates, strict=True)
        }
        return Features(gated, maps | gated)


RESNET_CHANNELS = {2: 64, 4: 256, 8: 512, 16: 1024}
TOKEN_CHANNELS = 768
FULL_SIZE_CHANNELS = 16


class HybridTransformer(Backbone):
    """TransUNet's backbone: a ResNet-50 followed by ViT-B."""

    architecture = "vit_base_r50_s16_224"

    def __init__(self, input_channels: int) -> None:
        super().__init__(input_channels)
        vit = self.create_timm_model()
        self.patch_embed, self.pos_embed, self.blocks, self.norm = vit.patch_embed, vit.pos_embed, vit.blocks, vit.norm

    def get_stem_parameters(self) -> Iterable[nn.Parameter]:
        """Return the ResNet's parameters."""
        return self.patch_embed.backbone.parameters()

    def forward(self, slices: Tensor) -> tuple[dict[int, Tensor], Tensor]:
        """Return the ResNet's feature maps, keyed by stride, and the ViT's tokens as a feature map."""
        resnet = self.patch_embed.backbone
        maps = {2: resnet.stem[:-1](slices)}
        features = resnet.stem[-1](maps[2])
        for stride, stage in zip((4, 8, 16), resnet.stages, strict=True):
            features = maps[stride] = stage(features)
        return maps, apply_vision_transformer(self, features)


class TransUNetEncoder(Encoder):
    """TransUNet's encoder. Its backbone spans strides 2 to 16; a convolution adds stride 1, and pooling stride 32."""

    transformer: HybridTransformer
    default_weights = "vit_base_r50_s16_224.orig_in21k"
    compiled_blocks = (Block,)

    def __init__(self, input_channels: int, slice_size: tuple[int, int]) -> None:
        super().__init__()
        self.transformer = HybridTransformer(input_channels)
        self.full_size: nn.Module = ConvNormPReLU(input_channels, FULL_SIZE_CHANNELS)
        self.local_channels = {1: FULL_SIZE_CHANNELS, **RESNET_CHANNELS}
        self.global_channels = {4: RESNET_CHANNELS[4], 8: RESNET_CHANNELS[8], 16: TOKEN_CHANNELS, 32: TOKEN_CHANNELS}

    @property
    def input_layers(self) -> list[nn.Conv2d]:
        """The first convolution of the backbone and of the full-resolution branch."""
        return [find_first_convolution(self.transformer), find_first_convolution(self.full_size)]

    def forward(self, slices: Tensor) -> Features:
        """Return the local and global feature maps of `slices`."""
        maps, tokens = self.transformer(slices)
        return Features(
            {1: self.full_size(slices), **maps}, maps | {16: tokens, 32: F.avg_pool2d(tokens, 2, ceil_mode=True)}
        )


DECODER_WIDTHS = {16: 256, 8: 128, 4: 64, 2: 32, 1: 32}


class ConvolutionalDecoder(nn.Module):
    """A U-Net decoder. Each level upsamples, concatenates the skip connections and convolves twice."""

    level_names = ("bce",)
    compiled_blocks = ()

    def __init__(self, encoder: Encoder, outputs: OutputSpace, settings: Settings) -> None:
        super().__init__()
        self.pyramid = GlobalPyramid(encoder.global_channels)
        self.levels = nn.ModuleList()
        channels = GLOBAL_WIDTH
        for stride, width in DECODER_WIDTHS.items():
            combined = channels + encoder.local_channels[stride] + (GLOBAL_WIDTH if stride in GLOBAL_STRIDES else 0)
            self.levels.append(nn.Sequential(ConvNormPReLU(combined, width), ConvNormPReLU(width, width)))
            channels = width
        self.seg_layers = nn.Conv2d(channels, outputs.channels, 1)
        outputs.initialize_bias(self.seg_layers.bias)

    def forward(self, features: Features) -> Prediction:
        """Decode `features` into logits, with every pixel as a point of the only level."""
        global_maps = self.pyramid(features.global_maps)
        decoded = global_maps[COARSE_STRIDE]
        for stride, level in zip(DECODER_WIDTHS, self.levels, strict=True):
            skips = [maps[stride] for maps in (features.local_maps, global_maps) if stride in maps]
            decoded = level(torch.cat([upsample(decoded, like=skips[0]), *skips], dim=1))
        logits = apply_in_fp32(self.seg_layers, decoded).contiguous()
        return Prediction(logits, {1: to_point_prediction(logits)})

"""The complete network (figure 2): a transformer for context, a CNN for detail, and a decoder."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from timm.models.swin_transformer import SwinTransformerBlock
from torch import Tensor, nn

from nnunetv2_transrender.network.ablation import ConvolutionalDecoder
from nnunetv2_transrender.network.contract import Network
from nnunetv2_transrender.network.conv2d import LocalEncoder, LocalLevel
from nnunetv2_transrender.network.encoder import Encoder, find_first_convolution
from nnunetv2_transrender.network.hierarchy import HierarchicalBackbone
from nnunetv2_transrender.network.outputs import Features, OutputSpace, Prediction
from nnunetv2_transrender.network.render import RenderDecoder
from nnunetv2_transrender.network.swin import Swin
from nnunetv2_transrender.settings import TRANSRENDER, Settings


class TwoBranchEncoder(Encoder):
    """An encoder with `transformer` as its global branch and the Conv2D modules as its local branch."""

    transformer: Swin | HierarchicalBackbone
    compiled_blocks = (SwinTransformerBlock, LocalLevel)

    def __init__(self, input_channels: int, transformer: Swin | HierarchicalBackbone) -> None:
        super().__init__()
        self.transformer = transformer
        self.convolutions = LocalEncoder(input_channels)
        self.local_channels = self.convolutions.channels
        self.global_channels = self.transformer.channels
        # Swin's stages end on an unnormalised residual stream, whose scale differs widely between stages.
        self.norms = nn.ModuleList(nn.LayerNorm(channels) for channels in self.global_channels.values())

    @property
    def input_layers(self) -> list[nn.Conv2d]:
        """The first convolution of each branch."""
        return [find_first_convolution(self.transformer), find_first_convolution(self.convolutions)]

    def forward(self, slices: Tensor) -> Features:
        """Return the local maps and the layer-normalised global maps of `slices`."""
        stages = self.transformer(slices)
        global_maps = {
            stride: norm(tokens).permute(0, 3, 1, 2)
            for (stride, tokens), norm in zip(stages.items(), self.norms, strict=True)
        }
        return Features(self.convolutions(slices), global_maps)


class TransRenderEncoder(TwoBranchEncoder):
    """The paper's encoder, whose global branch is Swin-T."""

    default_weights = "swin_tiny_patch4_window7_224.ms_in22k_ft_in1k"

    def __init__(self, input_channels: int, slice_size: tuple[int, int]) -> None:
        super().__init__(input_channels, Swin(input_channels, slice_size))


class TimmEncoder(TwoBranchEncoder):
    """An encoder whose global branch is the hierarchical timm model `name`."""

    def __init__(self, name: str, input_channels: int, slice_size: tuple[int, int]) -> None:
        super().__init__(input_channels, HierarchicalBackbone(name, input_channels, slice_size))
        self.default_weights = name


class TransRender(Network):
    """An `encoder` and a `decoder`. The built-in encoders accept any slice size, and are fastest at `slice_size`."""

    def __init__(
        self,
        encoder: Encoder,
        decoder: RenderDecoder | ConvolutionalDecoder,
        slice_size: tuple[int, int],
        outputs: OutputSpace,
        context: int,
    ) -> None:
        super().__init__(TRANSRENDER, slice_size, outputs, context)
        self.encoder = encoder
        self.decoder = decoder
        self.to(memory_format=torch.channels_last)

    def forward(self, slices: Tensor) -> Prediction:
        """Return the (B, K, H, W) logits of (B, C, H, W) `slices`, and each level's point prediction."""
        features = self.encoder(slices.contiguous(memory_format=torch.channels_last))
        return self.decoder(features)

    @property
    def level_names(self) -> Sequence[str]:
        """The decoder's `level_names`."""
        return self.decoder.level_names

    @property
    def default_weights(self) -> str:
        """The encoder's `default_weights`."""
        return self.encoder.default_weights

    @property
    def input_layers(self) -> Sequence[nn.Conv2d]:
        """The encoder's `input_layers`."""
        return self.encoder.input_layers

    @property
    def compiled_blocks(self) -> tuple[type[nn.Module], ...]:
        """The `compiled_blocks` of the encoder and the decoder."""
        return (*self.encoder.compiled_blocks, *self.decoder.compiled_blocks)

    def parameter_groups(self, settings: Settings) -> list[dict[str, Any]]:
        """Return the groups that assign `transformer_learning_rate` to the transformer.

        A hybrid's CNN keeps the full rate unless it is pretrained, as the render decoder has no convolutions itself.
        """
        if not (transformer := self.encoder.transformer):
            return []
        full_rate = set() if settings.is_pretrained else set(transformer.get_stem_parameters())
        reduced_rate = set(transformer.parameters()) - full_rate
        return [{"params": full_rate}, {"params": reduced_rate, "lr": settings.transformer_learning_rate}]

    def load_pretrained(self, source: str) -> None:
        """Load the transformer's weights from `source`, if the encoder has a transformer."""
        if self.encoder.transformer:
            self.encoder.transformer.load_pretrained(source)


def unfold_context_slices(volume: Tensor, context: int) -> Tensor:
    """View a (..., C, D, H, W) `volume` as (..., D, C, 2 * context + 1, H, W): each slice with its neighbours.

    Slices beyond the ends are zero, which is also nnU-Net's padding value. A volume that nnU-Net pads to the patch
    depth therefore gives the same input as in training.
    """
    padded = F.pad(volume, (0, 0, 0, 0, context, context)) if context else volume
    return padded.unfold(-3, 2 * context + 1, 1).movedim(-1, -3).transpose(-5, -4)

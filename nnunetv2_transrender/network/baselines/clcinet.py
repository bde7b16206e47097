"""CLCI-Net (Yang et al., 2019): cross-level fusion in the encoder, and a ConvLSTM at each skip connection."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nnunetv2_transrender.network.baselines.layers import (
    add_same_padding,
    downsample_by_max,
    make_conv_block,
    make_double_conv,
    upsample_nearest,
)
from nnunetv2_transrender.network.target import Target

WIDTHS = (32, 64, 128, 256)
GROWTH = 8
BOTTOM_WIDTH, BRANCH_WIDTH, CONTEXT_WIDTH = 512, 256, 1024
DROPOUT = 0.5


class CrossLevelFusion(nn.ModuleList):
    """Strided convolutions that bring the encoder's first `levels` outputs to a common size."""

    def __init__(self, levels: int, width: int) -> None:
        super().__init__(make_conv_block(WIDTHS[level], width, stride=2 ** (levels - level)) for level in range(levels))

    def forward(self, skips: Sequence[Tensor]) -> list[Tensor]:
        """Downsample each of `skips` to `width` channels at half the size of the last."""
        return [downsample(features) for downsample, features in zip(self, skips, strict=True)]


class ExtendedASPP(nn.Module):
    """Atrous spatial pyramid pooling, with one more branch from each level of the encoder."""

    def __init__(self) -> None:
        super().__init__()
        self.dilated = nn.ModuleList([make_conv_block(BOTTOM_WIDTH, BRANCH_WIDTH, kernel=1)])
        self.dilated.extend(make_conv_block(BOTTOM_WIDTH, BRANCH_WIDTH, dilation=dilation) for dilation in (2, 4, 6))
        self.whole = nn.Sequential(nn.AdaptiveAvgPool2d(1), make_conv_block(BOTTOM_WIDTH, BRANCH_WIDTH, kernel=1))
        self.cross_level = CrossLevelFusion(len(WIDTHS), BRANCH_WIDTH)
        self.join = make_conv_block((len(self.dilated) + 1 + len(WIDTHS)) * BRANCH_WIDTH, CONTEXT_WIDTH, kernel=1)

    def forward(self, bottom: Tensor, skips: Sequence[Tensor]) -> Tensor:
        """Fuse the bottleneck `bottom` with the encoder's `skips` into `CONTEXT_WIDTH` channels."""
        branches = [branch(bottom) for branch in self.dilated]
        global_context = upsample_nearest(self.whole(bottom), like=bottom)
        return self.join(torch.cat([*branches, global_context, *self.cross_level(skips)], dim=1))


class ContextInference(nn.Module):
    """A decoder stage: a convolutional LSTM over two steps, the coarser features and then the skip connection."""

    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        self.embed_coarse = add_same_padding(make_conv_block(in_channels, width, kernel=2))
        self.embed_skip = make_conv_block(width, width, kernel=1)
        self.from_input = nn.Conv2d(width, 4 * width, 3, padding=1)
        self.from_hidden = nn.Conv2d(width, 4 * width, 3, padding=1, bias=False)
        self.refine = make_double_conv(width, width)

    def forward(self, coarse: Tensor, skip: Tensor) -> Tensor:
        """Return `width` channels at the size of `skip`."""
        hidden, cell = _run_lstm_step(self.from_input(self.embed_coarse(upsample_nearest(coarse, like=skip))), cell=0)
        hidden, _ = _run_lstm_step(self.from_input(self.embed_skip(skip)) + self.from_hidden(hidden), cell)
        return self.refine(hidden)


def _run_lstm_step(preactivations: Tensor, cell: Tensor | int) -> tuple[Tensor, Tensor]:
    """Return the next hidden and cell states from (B, 4 * width, H, W) `preactivations`."""
    *gates, candidate = preactivations.chunk(4, dim=1)
    input_gate, forget_gate, output_gate = (F.hardsigmoid(1.2 * gate) for gate in gates)  # slope 0.2, as in Keras 2
    state = forget_gate * cell + input_gate * candidate.tanh()
    return output_gate * state.tanh(), state


class CLCINet(nn.Module):
    """The cross-level fusion and context inference network."""

    size_multiple = 1

    def __init__(self, input_channels: int, num_classes: int) -> None:
        super().__init__()
        in_widths = (input_channels, *(GROWTH * width for width in WIDTHS))
        self.encoder = nn.ModuleList(make_double_conv(*widths) for widths in zip(in_widths, WIDTHS, strict=False))
        levels = list(enumerate(WIDTHS, start=1))
        self.cross_levels = nn.ModuleList(CrossLevelFusion(level, width) for level, width in levels)
        self.joins = nn.ModuleList(
            make_conv_block((level + 1) * width, GROWTH * width, kernel=1) for level, width in levels
        )
        self.bottom = make_double_conv(in_widths[-1], BOTTOM_WIDTH)
        self.pyramid = ExtendedASPP()
        self.dropout = nn.Dropout(DROPOUT)
        self.decoder = nn.ModuleList(ContextInference(*widths) for widths in pairwise((CONTEXT_WIDTH, *WIDTHS[::-1])))
        self.seg_layers = nn.Conv2d(WIDTHS[0], num_classes, 1)

    def forward(self, slices: Tensor) -> Tensor:
        """Map (B, C, H, W) slices to (B, num_classes, H, W) logits."""
        skips, features = [], slices
        for stage, cross_level, join in zip(self.encoder, self.cross_levels, self.joins, strict=True):
            skips.append(stage(features))
            features = join(torch.cat([downsample_by_max(skips[-1]), *cross_level(skips)], dim=1))
        features = self.dropout(self.pyramid(self.dropout(self.bottom(features)), skips))
        for level, skip in zip(self.decoder, reversed(skips), strict=True):
            features = level(features, skip)
        return self.seg_layers(features)

    def loss(self, logits: Tensor, target: Target) -> Tensor:
        """Return the soft Dice loss."""
        return 1 - target.dice(logits).mean()

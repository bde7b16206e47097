"""X-Net (Qi et al., 2019): a U-Net of depthwise separable convolutions, with non-local context at the bottleneck."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from nnunetv2_transrender.network.baselines.layers import make_conv_block, run_encoder_stages, upsample_nearest
from nnunetv2_transrender.network.target import Target

WIDTHS = (64, 128, 256, 512, 1024)


class XBlock(nn.Module):
    """Three depthwise separable convolutions with a 1x1 residual connection."""

    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        self.separable = nn.Sequential(
            *(_make_separable_conv(channels, width) for channels in (in_channels, width, width))
        )
        self.shortcut = make_conv_block(in_channels, width, kernel=1)

    def forward(self, features: Tensor) -> Tensor:
        """Map (B, in_channels, H, W) `features` to (B, width, H, W)."""
        return self.separable(features) + self.shortcut(features)


def _make_separable_conv(in_channels: int, width: int) -> nn.Sequential:
    depthwise = nn.Conv2d(in_channels, in_channels, 3, padding=1, groups=in_channels, bias=False)
    return nn.Sequential(
        depthwise, nn.BatchNorm2d(in_channels), nn.ReLU(inplace=True), make_conv_block(in_channels, width, kernel=1)
    )


class FeatureSimilarity(nn.Module):
    """The feature similarity module: non-local attention without a softmax, as in the authors' code."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        reduced, embedded = channels // 8, channels // 16
        self.reduce = make_conv_block(channels, reduced)
        self.embed = nn.Conv2d(reduced, 3 * embedded, 1, bias=False)
        self.project = nn.Conv2d(embedded, reduced, 1, bias=False)
        self.restore = make_conv_block(reduced, channels)

    def forward(self, features: Tensor) -> Tensor:
        """Add global context to (B, C, H, W) `features`."""
        reduced = self.reduce(features)
        query, key, value = self.embed(reduced).flatten(2).chunk(3, dim=1)
        similarity = key.mT @ query / key.shape[2]
        context = (value @ similarity).unflatten(2, reduced.shape[2:])
        return features + self.restore(reduced + self.project(context))


class XNet(nn.Module):
    """A U-Net of X-blocks with a feature similarity module at the bottleneck."""

    size_multiple = 1

    def __init__(self, input_channels: int, num_classes: int) -> None:
        super().__init__()
        self.encoder = nn.ModuleList(XBlock(*widths) for widths in pairwise((input_channels, *WIDTHS)))
        self.similarity = FeatureSimilarity(WIDTHS[-1])
        self.halvings = nn.ModuleList(make_conv_block(wide, narrow) for wide, narrow in pairwise(WIDTHS[::-1]))
        self.decoder = nn.ModuleList(XBlock(wide, narrow) for wide, narrow in pairwise(WIDTHS[::-1]))
        self.seg_layers = nn.Conv2d(WIDTHS[0], num_classes, 1)

    def forward(self, slices: Tensor) -> Tensor:
        """Map (B, C, H, W) slices to (B, num_classes, H, W) logits."""
        *skips, bottom = run_encoder_stages(self.encoder, slices)
        features = self.similarity(bottom)
        for skip, reduce, block in zip(reversed(skips), self.halvings, self.decoder, strict=True):
            features = block(torch.cat([reduce(upsample_nearest(features, like=skip)), skip], dim=1))
        return self.seg_layers(features)

    def loss(self, logits: Tensor, target: Target) -> Tensor:
        """Return the cross-entropy plus the soft Dice loss."""
        return target.mean(target.cross_entropy(logits)) + 1 - target.dice(logits).mean()

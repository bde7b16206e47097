"""Layers that the baselines share. Pooling rounds sizes up, so most baselines need no input padding."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def make_conv_bn(in_channels: int, width: int, kernel: int = 3, stride: int = 1, dilation: int = 1) -> nn.Sequential:
    """Build a padded convolution to `width` channels, followed by batch normalisation."""
    padding = dilation * (kernel - 1) // 2
    convolution = nn.Conv2d(in_channels, width, kernel, stride, padding, dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(width)).to(memory_format=torch.channels_last)


def make_conv_block(in_channels: int, width: int, kernel: int = 3, stride: int = 1, dilation: int = 1) -> nn.Sequential:
    """Build a padded convolution to `width` channels, followed by batch normalisation and ReLU."""
    return make_conv_bn(in_channels, width, kernel, stride, dilation).append(nn.ReLU(inplace=True))


def make_double_conv(in_channels: int, width: int) -> nn.Sequential:
    """Build U-Net's block of two 3x3 convolutions, each with batch normalisation and ReLU."""
    return nn.Sequential(make_conv_block(in_channels, width), make_conv_block(width, width))


def add_same_padding(convolution: nn.Module) -> nn.Sequential:
    """Pad the input of a 2x2 `convolution` at the right and bottom, so that it preserves height and width."""
    return nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), convolution)


def downsample_by_max(features: Tensor) -> Tensor:
    """Halve the height and width by max pooling, rounding up."""
    return F.max_pool2d(features, 2, ceil_mode=True)


def upsample_nearest(coarse: Tensor, like: Tensor) -> Tensor:
    """Upsample `coarse` to the height and width of `like` by nearest neighbour."""
    return F.interpolate(coarse, like.shape[2:])


def run_encoder_stages(stages: Iterable[nn.Module], slices: Tensor) -> list[Tensor]:
    """Apply `stages` with max pooling between them, and return their outputs from fine to coarse."""
    feature_maps: list[Tensor] = []
    for stage in stages:
        feature_maps.append(stage(downsample_by_max(feature_maps[-1]) if feature_maps else slices))
    return feature_maps


class SqueezeExcitation(nn.Module):
    """Squeeze-and-excitation channel attention, with a bottleneck of `channels // reduction`."""

    def __init__(self, channels: int, reduction: int, bias: bool) -> None:
        super().__init__()
        self.squeeze = nn.Linear(channels, channels // reduction, bias)
        self.excite = nn.Linear(channels // reduction, channels, bias)

    def forward(self, features: Tensor) -> Tensor:
        """Scale each channel of (B, C, H, W) `features` by a gain computed from the channel means."""
        gains = self.excite(self.squeeze(features.mean(dim=(2, 3))).relu()).sigmoid()
        return features * gains[..., None, None]

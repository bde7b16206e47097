"""The local encoder: the paper's Conv2D modules, applied to the whole slice."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nnunetv2_transrender.network.strides import LOCAL_STRIDES

WIDTHS = (16, 32, 64, 128, 256)


class PReLU(nn.PReLU):
    """`nn.PReLU` with a vectorised backward pass. The built-in one takes a tenth of a CPU training step."""

    def forward(self, features: Tensor) -> Tensor:
        """Apply the activation, with the slope cast to the dtype of `features`."""
        return _PReLUFunction.apply(features, self.weight.to(features.dtype))


class _PReLUFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, features: Tensor, slope: Tensor) -> Tensor:
        context.save_for_backward(features, slope)
        return F.prelu(features, slope)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        features, slope = context.saved_tensors
        slope_gradient = features.clamp(max=0).mul_(gradient).sum().view(1)
        return torch.ops.aten.threshold_backward(gradient, features, 0).lerp_(gradient, slope), slope_gradient


class ConvNormPReLU(nn.Sequential):
    """A 3x3 convolution, batch normalisation and PReLU."""

    def __init__(self, input_channels: int, channels: int, stride: int = 1) -> None:
        convolution = nn.Conv2d(input_channels, channels, 3, stride, padding=1, bias=False)
        super().__init__(convolution, nn.BatchNorm2d(channels), PReLU())


class Conv2DModule(nn.Module):
    """Eq. 5: two residual steps of 3x3 convolution, batch normalisation and PReLU."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = ConvNormPReLU(channels, channels)
        self.second = ConvNormPReLU(channels, channels)

    def forward(self, features: Tensor) -> Tensor:
        """Apply both residual steps to (B, C, H, W) `features`."""
        hidden = features + self.first(features)
        return hidden + self.second(hidden)


class LocalLevel(nn.Module):
    """A strided projection to `channels`, followed by a Conv2D module."""

    def __init__(self, input_channels: int, channels: int, stride: int) -> None:
        super().__init__()
        self.projection = ConvNormPReLU(input_channels, channels, stride)
        self.conv2d = Conv2DModule(channels)

    def forward(self, features: Tensor) -> Tensor:
        """Map (B, C, H, W) `features` to (B, channels, H / stride, W / stride)."""
        return self.conv2d(self.projection(features))


class LocalEncoder(nn.Module):
    """One `LocalLevel` for each of LOCAL_STRIDES."""

    def __init__(self, input_channels: int) -> None:
        super().__init__()
        self.channels = dict(zip(LOCAL_STRIDES, WIDTHS, strict=True))
        self.levels = nn.ModuleList([LocalLevel(input_channels, WIDTHS[0], stride=1)])
        self.levels.extend(LocalLevel(input_width, width, stride=2) for input_width, width in pairwise(WIDTHS))

    def forward(self, slices: Tensor) -> dict[int, Tensor]:
        """Return the (B, C, h, w) feature maps of `slices`, keyed by stride."""
        maps, features = {}, slices
        for stride, level in zip(LOCAL_STRIDES, self.levels, strict=True):
            features = maps[stride] = level(features)
        return maps

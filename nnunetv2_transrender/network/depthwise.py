"""A faster CPU backward pass for depthwise convolutions with large kernels, such as ConvNeXt's 7x7."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MAX_NATIVE_KERNEL_SIZE = 3  # oneDNN has a vectorised weight gradient up to this size


class DepthwiseConv2d(nn.Conv2d):
    """A depthwise `nn.Conv2d` of stride 1 that computes its fp32 weight gradient on a CPU as a forward convolution."""

    def forward(self, features: Tensor) -> Tensor:
        """Convolve (B, C, H, W) `features`."""
        if features.is_cpu and self.training and not torch.is_autocast_enabled("cpu"):
            return _DepthwiseFunction.apply(features, self.weight, self.bias, self.padding)
        return super().forward(features)


class _DepthwiseFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, features: Tensor, weight: Tensor, bias: Tensor, padding: tuple[int, int]) -> Tensor:
        context.save_for_backward(features, weight)
        context.padding = padding
        return F.conv2d(features, weight, bias, padding=padding, groups=len(weight))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        features, weight = context.saved_tensors
        input_gradient = F.conv_transpose2d(gradient, weight, padding=context.padding, groups=len(weight))
        # Each plane of each sample becomes a group, whose kernel is the same plane of the output gradient.
        planes = features.permute(2, 3, 0, 1).flatten(2)[None].permute(0, 3, 1, 2)
        kernels = gradient.flatten(0, 1)[:, None]
        sample_gradients = F.conv2d(planes, kernels, padding=context.padding, groups=len(kernels))
        weight_gradient = sample_gradients.reshape(-1, *weight.shape).sum(dim=0)
        return input_gradient, weight_gradient, gradient.sum(dim=(0, 2, 3)), None


def convert_depthwise_layers(network: nn.Module) -> None:
    """Turn each eligible `nn.Conv2d` of `network` into a `DepthwiseConv2d` in place, keeping its parameters."""
    for layer in network.modules():
        if type(layer) is nn.Conv2d and layer.groups == layer.in_channels == layer.out_channels:
            is_dense = layer.stride == layer.dilation == (1, 1) and layer.padding_mode == "zeros"
            is_large = max(layer.kernel_size) > MAX_NATIVE_KERNEL_SIZE
            if is_dense and is_large and layer.bias is not None and not isinstance(layer.padding, str):
                layer.__class__ = DepthwiseConv2d

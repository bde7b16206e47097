"""Faster fp32 inference on x86 CPUs, with the oneDNN operators that torch's own compiler emits.

A plain layer converts its weights to the kernel's blocked layout in every call. A packed layer converts them once,
folds batch normalisation into them, and applies its activation inside the kernel. The parameters stay untouched, so
the packed weights are a second copy.
"""

from collections.abc import Callable
from typing import Any

import torch
from timm.layers import GELU, Mlp
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from nnunetv2_transrender.network.conv2d import ConvNormPReLU
from nnunetv2_transrender.network.depthwise import DepthwiseConv2d
from nnunetv2_transrender.runtime.device import is_x86

Kernel = Callable[[Tensor], Tensor]
Packer = Callable[[Any, torch.Size], Kernel]
"""Builds the kernel of a module from its weights and a typical input shape."""
Activation = tuple[str, list[float], str]
"""As oneDNN takes it: name, scalar arguments and algorithm."""

PLAIN_LAYER_TYPES = (nn.Linear, nn.Conv2d, DepthwiseConv2d)
"""The layers that use their weights unchanged. A subclass may first compute with them."""
NO_ACTIVATION: Activation = ("none", [], "")
EXACT_GELU: Activation = ("gelu", [], "none")


def pack_layers(network: nn.Module) -> None:
    """Make the supported layers of `network`, which must be in eval mode, use packed weights in fp32 CPU inference.

    Call `unpack_layers` whenever the weights change.
    """
    if is_x86() and torch.backends.mkldnn.is_available():
        for module in network.modules():
            if "forward" not in vars(module) and (pack := _select_packer(module)):
                vars(module)["forward"] = PackedForward(module, pack)


def unpack_layers(network: nn.Module) -> None:
    """Discard all packed weights of `network`."""
    for module in network.modules():
        if isinstance(module.forward, PackedForward):
            del vars(module)["forward"]


class PackedForward:
    """Replacement for `module.forward` that runs the kernel from `pack` where that gives the same result."""

    def __init__(self, module: nn.Module, pack: Packer) -> None:
        self._module = module
        self._pack = pack
        self._kernel: Kernel | None = None

    def __call__(self, features: Tensor) -> Tensor:
        """Apply the module to `features`."""
        is_fp32 = features.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if not (features.is_cpu and is_fp32 and torch.is_inference_mode_enabled()):
            return type(self._module).forward(self._module, features)
        if self._kernel is None:  # packed by the calling thread, as the layout may depend on its thread count
            self._kernel = self._pack(self._module, features.shape)
        return self._kernel(features)

    def __reduce__(self) -> tuple[Any, ...]:
        """Omit the kernel: packed tensors can be neither copied nor pickled."""
        return PackedForward, (self._module, self._pack)


def _select_packer(module: nn.Module) -> Packer | None:
    """Return the function that packs `module`, or None."""
    if type(module) is ConvNormPReLU:
        return _pack_conv_norm_prelu
    if type(module) is Mlp and _is_plain_layer(module.fc1) and _is_exact_gelu(module.act):
        return _pack_mlp
    return _pack_layer if _is_plain_layer(module) else None


def _is_plain_layer(module: nn.Module) -> bool:
    if isinstance(module, nn.Conv2d) and (module.padding_mode != "zeros" or isinstance(module.padding, str)):
        return False
    return type(module) in PLAIN_LAYER_TYPES


def _is_exact_gelu(module: nn.Module) -> bool:
    return type(module) is GELU or (type(module) is nn.GELU and module.approximate == "none")


def _pack_layer(layer: Any, shape: torch.Size, activation: Activation = NO_ACTIVATION) -> Kernel:
    if isinstance(layer, nn.Conv2d):
        return _pack_convolution(layer, layer.weight, layer.bias, shape, activation)
    return _pack_linear(layer.weight, layer.bias, activation)


def _pack_linear(weight: Tensor, bias: Tensor | None, activation: Activation) -> Kernel:
    weight = torch.ops.mkldnn._reorder_linear_weight(weight)
    return lambda features: torch.ops.mkldnn._linear_pointwise.default(features, weight, bias, *activation)


def _pack_convolution(
    layer: nn.Conv2d, weight: Tensor, bias: Tensor | None, shape: torch.Size, activation: Activation
) -> Kernel:
    geometry = layer.padding, layer.stride, layer.dilation, layer.groups
    if layer.kernel_size == (1, 1) and geometry == ((0, 0), (1, 1), (1, 1), 1):
        # A 1x1 convolution's layout varies with the batch size, and converting it can take 20 times as long as a call.
        multiply = _pack_linear(weight.flatten(1), bias, activation)
        return lambda features: multiply(features.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
    weight = torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, shape)
    convolve = torch.ops.mkldnn._convolution_pointwise.default
    return lambda features: convolve(features, weight, bias, *geometry, *activation)


def _pack_conv_norm_prelu(block: Any, shape: torch.Size) -> Kernel:
    convolution, norm, prelu = block
    statistics = norm.running_mean, norm.running_var, norm.eps
    weight, bias = fuse_conv_bn_weights(convolution.weight, None, *statistics, norm.weight, norm.bias)
    return _pack_convolution(convolution, weight, bias, shape, ("leaky_relu", [prelu.weight.item()], ""))


def _pack_mlp(mlp: Mlp, shape: torch.Size) -> Kernel:
    expand = _pack_layer(mlp.fc1, shape, EXACT_GELU)
    return lambda features: mlp.fc2(mlp.norm(expand(features)))

"""Any hierarchical timm model as a replacement for Swin-T."""

import math
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nnunetv2_transrender.errors import TransRenderError, summarize_error
from nnunetv2_transrender.network.backbone import Backbone
from nnunetv2_transrender.network.depthwise import convert_depthwise_layers
from nnunetv2_transrender.network.strides import COARSE_STRIDE, GLOBAL_STRIDES
from nnunetv2_transrender.utils.parallel import is_out_of_memory

# Windowed attention may need the coarsest map to be a whole number of windows.
SIZE_MULTIPLES = tuple(COARSE_STRIDE * window for window in (1, 2, 4, 7, 8, 12, 16))


class HierarchicalBackbone(Backbone):
    """The feature extractor of the timm model `architecture`. Raises `TransRenderError` if it lacks a global stride.

    Slices are padded to the first of `SIZE_MULTIPLES` that the model accepts. Each is a multiple of the coarsest
    stride, because timm's models differ in how they round odd sizes.
    """

    def __init__(self, architecture: str, input_channels: int, slice_size: tuple[int, int]) -> None:
        super().__init__(input_channels, features_only=True)
        self.architecture = architecture
        for multiple in SIZE_MULTIPLES:
            self.size_multiple = multiple
            try:
                self.stages = self._build_stages(input_channels, slice_size)
                break
            except (AssertionError, RuntimeError, TypeError, ValueError) as error:
                if is_out_of_memory(error):
                    raise
                reason = summarize_error(error)
        else:
            raise TransRenderError(
                f"timm cannot build {architecture} as a feature extractor for {slice_size}: {reason}"
            )
        convert_depthwise_layers(self.stages)

        strides, widths = self.stages.feature_info.reduction(), self.stages.feature_info.channels()
        if not set(GLOBAL_STRIDES) <= set(strides):
            raise TransRenderError(
                f"The global branch needs maps at strides {GLOBAL_STRIDES}, but {architecture} gives {tuple(strides)}. "
                "Choose a hierarchical model, such as a ConvNeXt, a ResNet or a Swin."
            )
        self._stage_indices = {stride: index for index, stride in enumerate(strides) if stride in GLOBAL_STRIDES}
        self.channels = {stride: widths[index] for stride, index in self._stage_indices.items()}

    def _build_stages(self, input_channels: int, slice_size: tuple[int, int]) -> Any:
        """Create the feature extractor and run it on one padded slice, as timm declares no size constraints."""
        size = tuple(length + -length % self.size_multiple for length in slice_size)
        if getattr(timm.get_pretrained_cfg(self.architecture.partition(".")[0]), "fixed_input_size", False):
            self._options["img_size"] = size
        stages = self.create_timm_model()
        with torch.no_grad():
            stages.eval()(torch.zeros(1, input_channels, *size))
        return stages.train()

    def copy_weights(self, model: nn.Module) -> None:
        """Copy all weights from `model`, a timm feature extractor of the same architecture."""
        self.stages.load_state_dict(model.state_dict())

    def forward(self, slices: Tensor) -> dict[int, Tensor]:
        """Return the (B, h, w, C) features of (B, C, H, W) `slices`, keyed by stride."""
        height, width = slices.shape[2:]
        maps = self.stages(F.pad(slices, (0, -width % self.size_multiple, 0, -height % self.size_multiple)))
        if getattr(self.stages, "output_fmt", "NCHW") != "NHWC":
            maps = [features.permute(0, 2, 3, 1) for features in maps]
        return {
            stride: maps[index][:, : math.ceil(height / stride), : math.ceil(width / stride)]
            for stride, index in self._stage_indices.items()
        }

"""The base class of network parts that are built by timm and can load its pretrained weights."""

import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import timm
import torch.nn.functional as F
from torch import Tensor, nn


class Backbone(nn.Module):
    """The layers of the timm model `architecture` that segmentation needs, under timm's parameter names."""

    architecture: str

    def __init__(self, input_channels: int, **options: Any) -> None:
        super().__init__()
        self._options = {"in_chans": input_channels, "num_classes": 0, **options}

    def get_stem_parameters(self) -> Iterable[nn.Parameter]:
        """Return the parameters of the CNN that precedes a hybrid model's attention layers."""
        return ()

    def create_timm_model(self, name: str | None = None, **options: Any) -> Any:
        """Create the timm model `name`, by default `architecture`, with additional `options`."""
        return timm.create_model(name or self.architecture, **self._options, **options)

    def load_pretrained(self, source: str) -> None:
        """Load weights from `source`, a local file or a timm name. timm adapts them to the input channels."""
        options: dict[str, Any] = (
            {"pretrained_cfg_overlay": {"file": source}} if Path(source).is_file() else {"name": source}
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="timm.layers.interpolate")  # about timm's own indexing style
            self.copy_weights(self.create_timm_model(pretrained=True, **options))

    def copy_weights(self, model: nn.Module) -> None:
        """Copy this module's weights from the complete timm `model`."""
        weights = model.state_dict()
        self.load_state_dict({key: weights[key] for key in self.state_dict()})


def apply_vision_transformer(vit: Any, features: Tensor) -> Tensor:
    """Run `vit` without its class token on (B, C, H, W) `features` of any size; return the tokens as a feature map."""
    patches = vit.patch_embed.proj(features)
    positions = vit.pos_embed[:, 1:].transpose(1, 2).unflatten(2, vit.patch_embed.grid_size)
    patches = patches + F.interpolate(positions, patches.shape[2:], mode="bilinear")
    tokens = vit.norm(vit.blocks(patches.flatten(2).transpose(1, 2)))
    return tokens.transpose(1, 2).unflatten(2, patches.shape[2:])

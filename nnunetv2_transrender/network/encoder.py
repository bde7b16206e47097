"""The interface that decoders and the trainer require of an encoder."""

from abc import ABC, abstractmethod

from torch import Tensor, nn

from nnunetv2_transrender.network.backbone import Backbone
from nnunetv2_transrender.network.outputs import Features
from nnunetv2_transrender.settings import NO_PRETRAINING


class Encoder(nn.Module, ABC):
    """Base class of encoders. The constructor takes `(input_channels, slice_size)`; channel counts are by stride."""

    local_channels: dict[int, int]
    global_channels: dict[int, int]
    transformer: Backbone | None
    """The submodule that can load pretrained weights."""
    default_weights = NO_PRETRAINING
    compiled_blocks: tuple[type[nn.Module], ...] = ()

    @property
    @abstractmethod
    def input_layers(self) -> list[nn.Conv2d]:
        """The convolutions that read the input. No other weights depend on the input channel count."""

    @abstractmethod
    def forward(self, slices: Tensor) -> Features:
        """Return the feature maps of (B, C, H, W) `slices` at every local and every global stride."""


def find_first_convolution(branch: nn.Module) -> nn.Conv2d:
    """Return the first `nn.Conv2d` registered under `branch`."""
    return next(module for module in branch.modules() if isinstance(module, nn.Conv2d))

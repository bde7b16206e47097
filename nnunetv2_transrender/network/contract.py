"""The interface that training and prediction require of a network, and its adapter for plain modules."""

from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.network.outputs import OutputSpace, Prediction
from nnunetv2_transrender.network.target import Target
from nnunetv2_transrender.settings import NO_PRETRAINING, Settings

SIZE_MULTIPLE = 32  # the total stride of most encoders


class Network(nn.Module):
    """Base class of networks that map (B, C, H, W) slices of `slice_size` to a `Prediction`.

    Subclasses must define `forward`. Each image channel occupies 2 * `context` + 1 input channels, one per slice.
    """

    def __init__(self, name: str, slice_size: tuple[int, int], outputs: OutputSpace, context: int) -> None:
        super().__init__()
        self.name = name
        self.slice_size = slice_size
        self.outputs = outputs
        self.context = context

    @property
    def level_names(self) -> Sequence[str]:
        """The names of the prediction levels in the training log, coarse to fine. Side outputs are numbered."""
        return ()

    @property
    def loss(self) -> Callable[[Prediction, Target], Tensor] | None:
        """The network's custom loss, which replaces the trainer's, or None."""
        return None

    @property
    def default_weights(self) -> str:
        """The source of pretrained weights when the setting `pretrained` is unset."""
        return NO_PRETRAINING

    @property
    def input_layers(self) -> Sequence[nn.Conv2d]:
        """The convolutions that read the input, if no other weights depend on the input channel count."""
        return ()

    @property
    def compiled_blocks(self) -> tuple[type[nn.Module], ...]:
        """The module classes that `torch.compile` should compile."""
        return ()

    def parameter_groups(self, settings: Settings) -> list[dict[str, Any]]:
        """Return optimiser parameter groups for the parameters that need non-default options."""
        return []

    def load_pretrained(self, source: str) -> None:
        """Load pretrained weights from `source`, a file or a name. Raises `NotImplementedError` by default."""
        raise NotImplementedError(f"{self.name} has no load_pretrained method")


class Adapter(Network):
    """Wraps a `module` that returns logits, or a list that starts with them, as a `Network`.

    The other members delegate to the optional attributes of `module` that docs/networks.md lists.
    """

    def __init__(
        self, module: nn.Module, name: str, slice_size: tuple[int, int], outputs: OutputSpace, context: int
    ) -> None:
        super().__init__(name, slice_size, outputs, context)
        self.module = module

    def forward(self, slices: Tensor) -> Prediction:
        """Pad (B, C, H, W) `slices`, run the module and crop its logits. Raises `TransRenderError` on wrong shapes."""
        height, width = slices.shape[2:]
        padded_height, padded_width = get_padded_size(self.module, (height, width))
        output = self.module(F.pad(slices, (0, padded_width - width, 0, padded_height - height)))
        tensors = list(output) if isinstance(output, list | tuple) else [output]
        shapes = [tuple(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__ for tensor in tensors]
        expected = (len(slices), self.outputs.channels, padded_height, padded_width)
        if shapes[:1] != [expected] or not all(isinstance(tensor, Tensor) for tensor in tensors):
            raise TransRenderError(
                f"{self.name} must return logits of shape {expected}, or a list of tensors that starts with them, "
                f"but it returned {', '.join(map(str, shapes)) or 'nothing'}."
            )
        tensors = [tensor.float() for tensor in tensors]
        logits = tensors[0][..., :height, :width].contiguous()
        prediction = Prediction(logits, {}, tensors[0] if isinstance(output, Tensor) else tensors)
        if len(prediction.maps) < len(tensors) and not self.loss:
            raise TransRenderError(
                f"{self.name} returned {', '.join(map(str, shapes))}, not all of which are maps of {expected[1]} "
                "logits. Leave the others out, or give the network a loss method that scores them."
            )
        return prediction

    @property
    def level_names(self) -> Sequence[str]:
        """A single name, for the cross-entropy of the final logits."""
        return ("bce",)

    @property
    def loss(self) -> Callable[[Prediction, Target], Tensor] | None:
        """The module's `loss`, applied to its raw output and the padded target, or None."""
        module_loss = getattr(self.module, "loss", None)
        return module_loss and (
            lambda prediction, target: module_loss(prediction.raw, target.padded(like=prediction.maps[0]))
        )

    @property
    def default_weights(self) -> str:
        """The module's `default_weights`, if any."""
        return getattr(self.module, "default_weights", NO_PRETRAINING)

    @property
    def input_layers(self) -> Sequence[nn.Conv2d]:
        """The module's `input_layers`, if any."""
        return getattr(self.module, "input_layers", ())

    @property
    def compiled_blocks(self) -> tuple[type[nn.Module], ...]:
        """The module's `compiled_blocks`, if any."""
        return getattr(self.module, "compiled_blocks", ())

    def parameter_groups(self, settings: Settings) -> list[dict[str, Any]]:
        """Return the module's `parameter_groups(settings)`, if it has that method."""
        return getattr(self.module, "parameter_groups", super().parameter_groups)(settings)

    def load_pretrained(self, source: str) -> None:
        """Call the module's `load_pretrained(source)`. Raises `NotImplementedError` if it has none."""
        getattr(self.module, "load_pretrained", super().load_pretrained)(source)


def get_padded_size(module: object, size: tuple[int, int]) -> tuple[int, int]:
    """Round (height, width) `size` up to a multiple of `module.size_multiple`, by default SIZE_MULTIPLE."""
    multiple = getattr(module, "size_multiple", SIZE_MULTIPLE)
    return size[0] + -size[0] % multiple, size[1] + -size[1] % multiple

"""Block-wise `torch.compile`, so that blocks of the same shape are compiled only once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from nnunetv2_transrender.errors import summarize_error
from nnunetv2_transrender.network.contract import Network

RECOMPILE_LIMIT = 64  # input shapes per block type


def compile_blocks(network: nn.Module, on_fallback: Callable[[str], None]) -> None:
    """Compile `network` in place, keeping its checkpoint keys. `on_fallback` gets the reason if it reverts to eager."""
    types = tuple(cls for module in network.modules() if isinstance(module, Network) for cls in module.compiled_blocks)
    for module in network.modules():
        if isinstance(module, types):
            vars(module)["forward"] = CompiledForward(module.forward, network, on_fallback)


def uncompile_blocks(network: nn.Module) -> bool:
    """Restore the eager `forward` of every block in `network`, and return whether any was compiled."""
    compiled_modules = [module for module in network.modules() if isinstance(module.forward, CompiledForward)]
    for module in compiled_modules:
        vars(module).pop("forward", None)
    return bool(compiled_modules)


class CompiledForward:
    """A block's compiled `forward`. Any error except out-of-memory reverts all of `network` to eager execution."""

    def __init__(self, forward: Callable[..., Any], network: nn.Module, on_fallback: Callable[[str], None]) -> None:
        self._eager_forward = forward
        # fallback_random uses the eager RNG, so that a compiled step can be compared with an eager one.
        self._compiled_forward = torch.compile(forward, dynamic=False, options={"fallback_random": True})
        self._network = network
        self._on_fallback = on_fallback

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the compiled `forward`, or the eager one if that fails."""
        try:
            with torch._dynamo.config.patch(recompile_limit=RECOMPILE_LIMIT):
                return self._compiled_forward(*args, **kwargs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a missing compiler, Triton or Python header each raise a different type
            if uncompile_blocks(self._network):
                self._on_fallback(f"it failed ({summarize_error(error)})")
            return self._eager_forward(*args, **kwargs)

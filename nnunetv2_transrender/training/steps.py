"""Training and validation steps that never synchronise with the device."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from nnunetv2_transrender.errors import TransRenderError, summarize_error
from nnunetv2_transrender.network.outputs import Prediction
from nnunetv2_transrender.runtime.compilation import compile_blocks, uncompile_blocks
from nnunetv2_transrender.runtime.cuda_graphs import LogCallback, StepSnapshot, TensorFunction, wrap_in_cuda_graph
from nnunetv2_transrender.runtime.device import retain_freed_memory, use_mixed_precision
from nnunetv2_transrender.training.loss import TransRenderLoss

logger = logging.getLogger(__name__)

MAX_GRADIENT_NORM = 1.0
COMPILED_TOLERANCE = 0.05  # fused kernels round less often, and so may choose other points
VERIFICATION_LOSS_SCALE = 256  # keeps fp16 gradients from underflowing or overflowing


class StepRunner:
    """Runs the steps of `network`, from CUDA graphs on a GPU. `optimiser` runs outside them, so any type works.

    `scaler` keeps fp16 gradients in range and, in any precision, skips updates with non-finite gradients.
    `should_compile` enables `torch.compile`, and `log` receives a message when an optimisation is disabled.
    """

    def __init__(
        self,
        network: nn.Module,
        loss: TransRenderLoss,
        optimiser: torch.optim.Optimizer,
        scaler: torch.GradScaler,
        should_compile: bool = False,
        log: LogCallback = logger.info,
    ) -> None:
        self._module = nn.ModuleDict({"network": network, "loss": loss})
        self._parameters = list(network.parameters())
        self._one = torch.ones((), device=self._parameters[0].device)
        if self._one.is_cpu:
            retain_freed_memory()
        self._optimiser = optimiser
        self._scaler = scaler
        self._log_fallback: LogCallback = lambda reason: log(f"Training without torch.compile, as {reason}.")
        self._needs_verification = should_compile
        if should_compile:
            compile_blocks(network, self._log_fallback)
        self._compute_gradients: TensorFunction = partial(_compute_gradients, network, loss)
        self._run_validation: TensorFunction = partial(_compute_validation_outputs, network, loss)
        if not isinstance(network, DistributedDataParallel):
            self._compute_gradients = wrap_in_cuda_graph(self._compute_gradients, self._one.device, self._module, log)
            self._run_validation = wrap_in_cuda_graph(self._run_validation, self._one.device, self._module, log)

    def train_batch(self, *batch: Tensor) -> dict[str, Tensor]:
        """Update the network on one `batch`: its data, its target and optionally its site indices.

        Returns the `loss`, its unweighted `terms`, and whether the update was `skipped`.
        """
        if self._needs_verification:
            self._needs_verification = False
            self._verify_compiled_step(*batch)
        inputs = self._scaler.scale(self._one), *batch
        try:
            (terms,) = self._compute_gradients(*inputs)
        except Exception as error:  # a changed network is recompiled
            if not self._fall_back_to_eager(error):
                raise
            (terms,) = self._compute_gradients(*inputs)
        self._scaler.unscale_(self._optimiser)
        norm = nn.utils.clip_grad_norm_(self._parameters, MAX_GRADIENT_NORM)
        self._scaler.step(self._optimiser)
        self._scaler.update()
        return {"loss": terms[0], "terms": terms[1:], "skipped": ~norm.isfinite()}

    @torch.no_grad()
    def validate_batch(self, *batch: Tensor) -> dict[str, Tensor]:
        """Return the loss of `batch`, and its TP, FP and FN pixel counts for each foreground channel."""
        return dict(zip(("loss", "tp_hard", "fp_hard", "fn_hard"), self._run_validation(*batch), strict=True))

    def _verify_compiled_step(self, data: Tensor, *targets: Tensor) -> None:
        """Dry-run the eager and the compiled step, and fall back to eager if their results differ."""
        network, inputs = self._module["network"], (VERIFICATION_LOSS_SCALE * self._one, data, *targets)
        step = partial(_compute_gradients, network, cast(TransRenderLoss, self._module["loss"]))
        with network.no_sync() if isinstance(network, DistributedDataParallel) else nullcontext():
            with torch.compiler.set_stance("force_eager"):
                eager = StepSnapshot.from_call(step, inputs, self._module, data.device)
            try:
                compiled = StepSnapshot.from_call(step, inputs, self._module, data.device)
            except Exception as error:
                if not self._fall_back_to_eager(error):
                    raise
                return
        if (difference := eager.find_mismatch(compiled, COMPILED_TOLERANCE)) and uncompile_blocks(network):
            self._log_fallback(f"it differs from the eager step in {difference}")

    def _fall_back_to_eager(self, error: Exception) -> bool:
        """Undo compilation if it may have caused `error`, and return whether the step should be retried.

        The backward pass is compiled, and each kernel loaded, only on its first run.
        """
        if isinstance(error, torch.OutOfMemoryError | TransRenderError) or not uncompile_blocks(self._module):
            return False
        self._log_fallback(f"it failed ({summarize_error(error)})")
        return True


def _compute_gradients(
    network: nn.Module, loss: TransRenderLoss, scale: Tensor, data: Tensor, *targets: Tensor
) -> tuple[Tensor, ...]:
    """Replace the gradients with those of the loss times `scale`, and return the loss terms."""
    network.zero_grad()
    with _guard_running_statistics(network):
        terms = loss.compute_terms(_run_forward(network, data), *targets)
        (terms[0] * scale).backward()
    return (terms.detach(),)


def _compute_validation_outputs(
    network: nn.Module, loss: TransRenderLoss, data: Tensor, *targets: Tensor
) -> tuple[Tensor, ...]:
    """Return the values of `StepRunner.validate_batch` as a tuple."""
    prediction, target = _run_forward(network, data), loss.encode(*targets)
    logits, outputs = prediction.logits, target.outputs
    segmentation = logits > 0 if outputs.regions else logits == logits.amax(dim=1, keepdim=True)
    predicted, reference = (segmentation * target.annotated)[:, outputs.foreground], target.foreground
    true_positives = predicted * reference
    confusion_masks = true_positives, predicted - true_positives, reference - true_positives
    return loss(prediction, *targets), *(mask.sum(dim=(0, 2, 3)) for mask in confusion_masks)


def _run_forward(network: nn.Module, data: Tensor) -> Prediction:
    with use_mixed_precision(data.device):
        return network(data)


@contextmanager
def _guard_running_statistics(network: nn.Module) -> Iterator[None]:
    """Restore all of batch normalisation's running statistics if the block makes any of them non-finite."""
    statistics = [buffer for name, buffer in network.named_buffers() if name.endswith(("running_mean", "running_var"))]
    if not statistics:
        yield
        return
    before = torch.cat(statistics)
    yield
    after = torch.cat(statistics)
    retained = after.where(after.isfinite().all(), before)
    torch._foreach_copy_(statistics, retained.split([len(statistic) for statistic in statistics]))

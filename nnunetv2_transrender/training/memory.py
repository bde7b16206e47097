"""Memory sizing: the largest batch that fits a GPU, and the size of the case pools."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

import torch
from nnunetv2.utilities.helpers import empty_cache
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.network.contract import Network
from nnunetv2_transrender.runtime.device import use_mixed_precision
from nnunetv2_transrender.utils.parallel import is_out_of_memory

if TYPE_CHECKING:
    from nnunetv2_transrender.training.trainer import nnUNetTrainerTransRender as Trainer

CPU_POOL_GB = 4.0
MIN_GPU_POOL_GB = 1.0

# Fitted to one measurement on a GPU, where the default network's step took 5.6 GB at 32 slices of 256 x 224.
DRIVER_GB = 0.7
BYTES_PER_WEIGHT = 28  # with its gradient, AdamW's averages and the self-check's copies
ACTIVATION_OVERHEAD = 1.4
INPUT_COPIES = 16  # in sampling and augmentation


class StepMemory(NamedTuple):
    """An estimate of a training step's GPU memory, excluding the case pools: a fixed part, and a part per slice."""

    fixed_gb: float
    slice_gb: float

    @classmethod
    def measure(cls, network: nn.Module, sample: Tensor) -> "StepMemory":
        """Estimate from the tensors that `network` saves for the backward pass of the (1, C, H, W) `sample`."""
        network = copy.deepcopy(network).to(sample.device)  # a forward pass updates its running statistics

        def measure_saved_bytes(batch_size: int) -> int:
            storages = {}

            def record_storage(tensor: Tensor) -> Tensor:
                storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
                return tensor.detach()

            with saved_tensors_hooks(record_storage, lambda tensor: tensor), use_mixed_precision(sample.device):
                network(sample.repeat(batch_size, 1, 1, 1))
            return sum(storage.nbytes() for storage in storages.values())

        weight_count = sum(parameter.numel() for parameter in network.parameters())
        activation_bytes = measure_saved_bytes(3) - measure_saved_bytes(2)
        per_slice = ACTIVATION_OVERHEAD * activation_bytes + INPUT_COPIES * sample.nbytes
        return cls(DRIVER_GB + BYTES_PER_WEIGHT * weight_count / 1e9, per_slice / 1e9)

    def get_max_batch_size(self, total_gb: float) -> int:
        """Return the largest batch size that leaves `MIN_GPU_POOL_GB` of `total_gb` free."""
        return int((total_gb - MIN_GPU_POOL_GB - self.fixed_gb) / self.slice_gb)

    def get_pool_gb(self, free_gb: float, batch_size: int) -> float:
        """Return half of what a step leaves of `free_gb`, and at least `MIN_GPU_POOL_GB`."""
        return max(MIN_GPU_POOL_GB, (free_gb - self.fixed_gb - batch_size * self.slice_gb) / 2)


def estimate_step_memory(trainer: "Trainer", network: Network) -> StepMemory:
    """Measure `network` with the input channels and the device of `trainer`."""
    channels = trainer.num_input_channels * (2 * network.context + 1)
    return StepMemory.measure(network, torch.zeros(1, channels, *network.slice_size, device=trainer.device))


def limit_default_batch_size(trainer: "Trainer", total_gb: float) -> None:
    """Cap the planned batch size to a GPU's `total_gb`. Free memory would make settings depend on other processes."""
    limit = estimate_step_memory(trainer, trainer.create_network()).get_max_batch_size(total_gb)
    trainer.planned_configuration.configuration["batch_size"] = min(trainer.planned_configuration.batch_size, limit)


def compute_pool_budgets(trainer: "Trainer") -> list[float]:
    """Return the bytes of the training pool and the validation pool, in proportion to their case counts."""
    pool_gb = trainer.settings.pool_gb
    if pool_gb is None and trainer.device.type == "cuda":
        memory = estimate_step_memory(trainer, trainer.model)
        empty_cache(trainer.device)
        pool_gb = memory.get_pool_gb(torch.cuda.mem_get_info(trainer.device)[0] / 1e9, trainer.batch_size)
    elif pool_gb is None:
        pool_gb = CPU_POOL_GB
    counts = [len(dataset.identifiers) for dataset in trainer.datasets]
    return [pool_gb * 1e9 * count / sum(counts) for count in counts]


@contextmanager
def explain_out_of_memory(trainer: "Trainer") -> Iterator[None]:
    """Convert an out-of-memory error into a `TransRenderError` that names the settings to lower."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise TransRenderError(
            f"{trainer.device} ran out of memory at a batch of {trainer.configuration_manager.batch_size} slices. "
            f"Lower it with `transrender configure -d ID --name {trainer.configuration_name} --set batch_size=N "
            "pool_gb=1`, and resume with --c."
        ) from None

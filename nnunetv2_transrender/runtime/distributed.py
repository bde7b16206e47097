"""This process's position in a distributed training, which defaults to a job of one process."""

import torch
import torch.distributed as dist


def is_distributed() -> bool:
    """Return whether a process group exists."""
    return dist.is_available() and dist.is_initialized()


def get_rank() -> int:
    """Return the global rank. The local rank repeats on every node, and only selects a GPU."""
    return dist.get_rank() if is_distributed() else 0


def get_world_size() -> int:
    """Return the number of processes on all nodes."""
    return dist.get_world_size() if is_distributed() else 1


def is_main_process() -> bool:
    """Return whether this is global rank 0, the one process that writes shared files."""
    return get_rank() == 0


def wait_for_all_ranks() -> None:
    """Block until every rank has reached this call."""
    if is_distributed():
        dist.barrier()


def is_true_on_any_rank(value: bool, device: torch.device) -> bool:
    """Return the logical OR of every rank's `value`, reduced on `device`. Every rank must call it."""
    if not is_distributed():
        return value
    dist.all_reduce(flag := torch.tensor(int(value), device=device), dist.ReduceOp.MAX)
    return bool(flag)

"""Splitting slices into inference batches, and running those on a device."""

import math
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch
from torch import Tensor

from nnunetv2_transrender.utils.parallel import count_usable_cores

# On a CPU, smaller batches spend more time reading weights, and larger ones need more memory and leave cores idle.
BATCH_PIXELS = {"cpu": 2**17, "mps": 2**18, "cuda": 96 * 256 * 224}
CUDA_BYTES_PER_PIXEL = 1500
MAX_BATCH_SIZE = 128
MAX_INFERENCE_THREADS = 16  # each holds a batch's activations, and all contend for the GIL


def choose_inference_batch_size(device: torch.device, slice_size: tuple[int, int]) -> int:
    """Return the number of slices of `slice_size` to predict in one forward pass on `device`."""
    pixels = BATCH_PIXELS.get(device.type, BATCH_PIXELS["mps"])
    if device.type == "cuda":
        # Total rather than free memory, so that other processes cannot change the batches and thereby the rounding.
        pixels = min(pixels, torch.cuda.mem_get_info(device)[1] // CUDA_BYTES_PER_PIXEL)
    return min(max(pixels // math.prod(slice_size), 1), MAX_BATCH_SIZE)


def apply_in_batches(function: Callable[[Tensor], Tensor], slices: Tensor, batch_size: int) -> Tensor:
    """Apply `function` to batches of (B, C, H, W) `slices`, and concatenate the results.

    On a CPU the batches run in parallel threads, and never depend on the number of cores.
    """
    if slices.device.type == "cpu":
        batches = slices.tensor_split(max(math.ceil(len(slices) / batch_size), min(len(slices), 2)))
        thread_pool = _get_thread_pool(torch.get_num_threads(), os.getpid())
        return torch.cat(list(thread_pool.map(torch.inference_mode()(function), batches)))
    # Pad the last batch, because a GPU would autotune, compile or capture each new shape.
    padded = torch.cat([slices, slices[-1:].expand(-len(slices) % batch_size, -1, -1, -1)])
    return torch.cat([function(batch) for batch in padded.split(batch_size)])[: len(slices)]


@cache
def _get_thread_pool(thread_count: int, process_id: int) -> ThreadPoolExecutor:
    """Return a pool of workers that each run torch single-threaded.

    That is faster than intra-op parallelism, and rounds identically on any number of cores. `process_id` is part of
    the cache key because a forked process inherits no threads.
    """

    def initialize_worker() -> None:
        torch.get_num_threads()  # a thread's first use of torch would undo the next line
        torch.set_num_threads(1)
        # That also set the default for new threads, which only another thread can restore.
        restorer = threading.Thread(target=torch.set_num_threads, args=(thread_count,))
        restorer.start()
        restorer.join()

    return ThreadPoolExecutor(
        min(thread_count, count_usable_cores(), MAX_INFERENCE_THREADS), initializer=initialize_worker
    )

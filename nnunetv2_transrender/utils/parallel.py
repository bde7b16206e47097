"""Thread pools that process cases within the machine's CPU and memory limits."""

import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from tqdm import tqdm

from nnunetv2_transrender.errors import TransRenderError

# Each worker holds a case in memory, so the default does not scale with the core count of a cluster node.
MAX_DEFAULT_WORKERS = 4
MAX_BUDGET_BYTES = 5 * 2**30
OUT_OF_MEMORY = "out of memory; free some, crop the scan to the head, or predict on a larger machine"
# torch, ITK and Python's threads report allocation failures as a RuntimeError with one of these messages.
_OUT_OF_MEMORY_PATTERN = re.compile(r"out of memory|allocate memory|bad_alloc|can't start new thread", re.IGNORECASE)

T = TypeVar("T")
R = TypeVar("R")


def count_usable_cores() -> int:
    """Return the number of cores available to this process, respecting Slurm, `taskset` and container limits."""
    import joblib  # loads NumPy, which `--help` does not need

    return joblib.cpu_count()


def get_memory_budget() -> int:
    """Return the bytes that concurrent cases may occupy: half the available memory, up to `MAX_BUDGET_BYTES`."""
    import psutil

    return min(MAX_BUDGET_BYTES, psutil.virtual_memory().available // 2)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is an allocation failure in Python, torch or ITK."""
    is_runtime_error = isinstance(error, RuntimeError)
    return isinstance(error, MemoryError) or (is_runtime_error and bool(_OUT_OF_MEMORY_PATTERN.search(str(error))))


def prefetch_items(items: Iterable[T], depth: int) -> Iterator[T]:
    """Yield `items`, evaluating `depth` of them in advance, so that the jobs they submit start early."""
    pending: deque[T] = deque()
    for item in items:
        pending.append(item)
        if len(pending) > depth:
            yield pending.popleft()
    while pending:
        yield pending.popleft()


def map_cases(function: Callable[[T], R], cases: Sequence[T], progress_label: str, workers: int | None) -> list[R]:
    """Apply `function` to each case on `workers` threads, with a progress bar, and return the results in order."""
    if workers is not None and workers < 1:
        raise TransRenderError(f"--workers must be 1 or more, not {workers}")
    # Threads suffice: decompression, NumPy, the k-d tree search and ITK all release the GIL.
    with ThreadPoolExecutor(workers or min(MAX_DEFAULT_WORKERS, count_usable_cores())) as pool:
        return list(tqdm(pool.map(function, cases), progress_label, len(cases), unit="case", leave=False, disable=None))


def run_pipeline(
    names: Sequence[str],
    read: Callable[[str], T],
    predict: Callable[[T], R],
    export: Callable[[str, R], None],
    *,
    size: Callable[[str], int] = lambda name: 0,
    readers: int = 3,
    writers: int = 3,
    progress_bar: bool = False,
) -> dict[str, str]:
    """Run `predict` on this thread while `readers` and `writers` threads `read` and `export` other cases.

    `size` estimates a case's bytes. Concurrent cases stay within `get_memory_budget`, and a larger case runs alone.
    Return the error message of each failed case by name.
    """
    errors: dict[str, str] = {}
    budget, queued = get_memory_budget(), deque((name, size(name)) for name in names)
    reads: deque[tuple[str, int, Future[T | None]]] = deque()
    exports: deque[tuple[int, Future[None]]] = deque()

    def run_step(name: str, step: Callable[..., Any], *args: Any, catch: type[Exception] = TransRenderError) -> Any:
        try:
            return step(*args)
        except Exception as error:
            if not (isinstance(error, catch) or is_out_of_memory(error)):
                raise
            # Store only the message: a traceback would keep the case's arrays alive.
            errors[name] = OUT_OF_MEMORY if is_out_of_memory(error) else str(error) or repr(error)
            return None

    def can_start_read() -> bool:
        used_bytes = sum(case[1] for case in reads) + sum(case[0] for case in exports)
        return len(reads) <= readers and (not used_bytes or used_bytes + queued[0][1] <= budget)

    def predict_next_case() -> None:
        name, byte_count, future = reads.popleft()
        if (scan := future.result()) is not None and (result := run_step(name, predict, scan)) is not None:
            exports.append((byte_count, write_pool.submit(run_step, name, export, name, result)))
        progress.update()

    show_progress = progress_bar and sys.stderr.isatty()
    with (
        ThreadPoolExecutor(max(readers, 1)) as read_pool,
        ThreadPoolExecutor(max(writers, 1)) as write_pool,
        tqdm(total=len(names), unit="case", disable=not show_progress, leave=False) as progress,
    ):
        while queued or reads or exports:
            if exports and (exports[0][1].done() or len(exports) > writers):
                exports.popleft()[1].result()
            elif queued and can_start_read():
                name, byte_count = queued.popleft()
                # Image readers raise many exception types, all of which mean an invalid scan.
                reads.append((name, byte_count, read_pool.submit(run_step, name, read, name, catch=Exception)))
            elif reads:
                predict_next_case()
            else:
                exports.popleft()[1].result()
    return {name: errors[name] for name in names if name in errors}

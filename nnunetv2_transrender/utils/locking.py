"""Exclusive locks on directories, across threads and processes."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from nnunetv2_transrender.errors import DirectoryLockedError, TransRenderError

logger = logging.getLogger(__name__)

SILENT_WAIT_SECONDS = 10
_held_locks: set[tuple[int, int, Path]] = set()  # (process ID, thread ID, lock file)


@contextmanager
def lock_directory(directory: Path, lock_name: str, *, wait: bool = True, inheritable: bool = False) -> Iterator[int]:
    """Hold an exclusive lock on `directory` through the file `directory / lock_name`, creating both if needed.

    With `wait`, block until the lock is free; the thread that holds it may re-enter. Otherwise raise
    `DirectoryLockedError`. With `inheritable`, always wait, and yield the lock's file descriptor instead of -1: a child
    process that inherits it keeps the lock if this process is killed. That needs flock, or raises `TransRenderError`.
    """
    lock_file = directory / lock_name
    lock_file.parent.mkdir(parents=True, exist_ok=True)
    owner = os.getpid(), threading.get_ident(), lock_file
    if inheritable:
        yield from _hold_flock(directory, lock_file)
    elif wait and owner in _held_locks:
        yield -1
    else:
        try:
            lock = FileLock(lock_file).acquire(timeout=SILENT_WAIT_SECONDS, blocking=wait)
        except Timeout as error:
            if not wait:
                raise DirectoryLockedError(format_lock_conflict(directory, error)) from None
            logger.warning(format_lock_conflict(directory, error))
            lock = FileLock(lock_file).acquire()
        with lock:
            _held_locks.add(owner)
            try:
                yield -1
            finally:
                _held_locks.remove(owner)


def format_lock_conflict(directory: Path, error: Timeout) -> str:
    """Return the message for a held lock. It names the lock file, which outlives a killed run without flock."""
    return f"Another run is already working in {directory}. If you are sure that none is, delete {error.lock_file}"


def _hold_flock(directory: Path, lock_file: Path) -> Iterator[int]:
    """Wait for an flock on `lock_file` and yield its file descriptor, which filelock does not expose."""
    import fcntl  # unavailable on Windows

    with lock_file.open("a") as stream:
        try:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            logger.info(f"Waiting for another process that is working in {directory}")
            fcntl.flock(stream, fcntl.LOCK_EX)
        except OSError as error:
            raise TransRenderError(
                f"{lock_file} cannot be locked ({error.strerror}). Use a file system that supports flock."
            ) from None
        yield stream.fileno()
        # Workers that outlive a crashed child still share the descriptor, so closing it is not enough.
        fcntl.flock(stream, fcntl.LOCK_UN)

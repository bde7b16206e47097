"""One-line messages, instead of tracebacks, for the failures that a command's user can fix."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from traceback import walk_tb
from types import TracebackType

from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.utils.files import get_disk_full_errno
from nnunetv2_transrender.utils.parallel import is_out_of_memory

TRAINING_COMMAND = "nnUNetv2_train"
MAX_PATH_CHARACTERS = 200


@contextmanager
def exit_on_user_error(program: str, workers: int | None = 1) -> Iterator[None]:
    """Exit with the message of `describe_failure`, prefixed with `program`. Other exceptions propagate."""
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        if message := describe_failure(error, workers):
            sys.exit(f"{program}: {message}")
        raise


def install_training_excepthook() -> None:
    """Report failures as `exit_on_user_error` does if this process is nnUNetv2_train, whose `main` is nnU-Net's."""
    previous_hook = sys.excepthook

    def report_failure(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if message := describe_failure(error):
            hint = ". Resume with --c." if isinstance(error, KeyboardInterrupt) else ""
            sys.stderr.write(f"{TRAINING_COMMAND}: {message}{hint}\n")
        else:
            previous_hook(kind, error, traceback)

    if sys.argv and Path(sys.argv[0]).stem == TRAINING_COMMAND:
        sys.excepthook = report_failure


def describe_failure(error: BaseException, workers: int | None = 1) -> str | None:
    """Return the message for `error`, or None for a bug, which needs its traceback. `workers` is from --workers."""
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    if isinstance(error, TransRenderError):
        return f"error: {error}"
    if code := get_disk_full_errno(error):
        path = getattr(error, "filename2", None) or getattr(error, "filename", None) or _find_active_path(error)
        return f"error: cannot write {path or 'the output'}: {os.strerror(code)}. Free some space, and run it again."
    if isinstance(error, OSError):
        return f"error: {error}"
    if isinstance(error, RecursionError) and (path := _find_active_path(error)):
        shortened = path if len(path) <= MAX_PATH_CHARACTERS else f"{path[:MAX_PATH_CHARACTERS]}..."
        return f"error: the nesting depth exceeds Python's recursion limit of {sys.getrecursionlimit()}, at {shortened}"
    if is_out_of_memory(error):
        hint = "" if workers == 1 else ", or process one case at a time with --workers 1"
        return f"error: out of memory. Close other programs or request more memory{hint}."
    return None


def _find_active_path(error: BaseException) -> str | None:
    """Return the file or path in the innermost frame that has one: a failed `write` or parser names none itself."""
    for frame, _ in reversed(list(walk_tb(error.__traceback__))):
        values = list(frame.f_locals.values())
        names = [getattr(value, "name", None) for value in values if isinstance(value, io.IOBase)]
        names += [str(value) for value in reversed(values) if isinstance(value, PurePath)]
        if path := next((name for name in names if isinstance(name, str) and name), None):
            return path
    return None

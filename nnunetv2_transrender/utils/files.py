"""Atomic writes, JSON files and file digests."""

import errno
import hashlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nnunetv2_transrender.errors import TransRenderError

STAGING_PREFIX = ".partial-"
METADATA_DIRECTORY = ".transrender"
"""The hidden subdirectory of an output directory that holds its lock, staged files and provenance."""


@contextmanager
def stage_output(path: Path) -> Iterator[Path]:
    """Yield a hidden sibling of `path` with the same suffixes, and rename it to `path` if the block succeeds.

    The block must create the sibling, as a file or a directory. It is deleted if the block raises.
    """
    staged = path.with_name(f"{STAGING_PREFIX}{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield staged
        if staged.is_dir():
            _replace_directory(staged, path)
        else:
            with staged.open("rb+") as stream:
                os.fsync(stream.fileno())
            staged.replace(path)
    except Exception as error:
        if code := get_disk_full_errno(error):
            raise OSError(code, os.strerror(code), str(path)) from error
        raise
    finally:
        shutil.rmtree(staged, ignore_errors=True)
        staged.unlink(missing_ok=True)


def get_disk_full_errno(error: BaseException) -> int | None:
    """Return the errno of a write that exceeded the disk, quota or file size limit. Native code gives only its text."""
    if isinstance(error, TransRenderError):
        return None
    codes = (errno.ENOSPC, errno.EFBIG, errno.EDQUOT) if os.name == "posix" else (errno.ENOSPC,)
    return next((code for code in codes if getattr(error, "errno", 0) == code or os.strerror(code) in str(error)), None)


def remove_staged_files(directory: Path, pattern: str) -> None:
    """Delete the files that killed processes staged for names matching `pattern`. No writer may be active."""
    for staged in directory.glob(f"{STAGING_PREFIX}*-{pattern}"):
        staged.unlink()


def write_text(path: Path, text: str) -> None:
    """Write `text` atomically as UTF-8, without newline translation."""
    with stage_output(path) as staged:
        staged.write_text(text, encoding="utf-8", newline="")


def read_json(path: Path) -> Any:
    """Parse a JSON file. Raise `TransRenderError` if it is malformed."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise TransRenderError(f"{path} is not valid JSON: {error}") from None
    except RecursionError:
        raise TransRenderError(f"{path} is not valid JSON: it is nested too deeply") from None


def write_json(path: Path, content: object) -> None:
    """Write `content` atomically as indented JSON."""
    write_text(path, json.dumps(content, indent=4) + "\n")


def compute_file_digest(file: Path) -> str:
    """Return the first 32 hexadecimal digits of the file's SHA-256."""
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while chunk := stream.read(2**20):
            digest.update(chunk)
    return digest.hexdigest()[:32]


def get_parent_directory(directory: Path) -> Path:
    """Return the absolute parent without resolving symlinks, since a dataset's labelsTr may be one."""
    return Path(os.path.abspath(directory)).parent  # noqa: PTH100


def _replace_directory(source: Path, destination: Path) -> None:
    """Rename `source` to `destination` and delete the previous content, which is restored if the rename fails."""
    with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=destination.parent) as trash:
        backup = Path(trash, destination.name)
        try:
            if destination.exists():
                destination.rename(backup)
            source.rename(destination)
        finally:
            if backup.exists() and not destination.exists():
                backup.rename(destination)

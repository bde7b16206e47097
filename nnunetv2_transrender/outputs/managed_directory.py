"""An output directory that is shared with the user and with concurrent runs."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from datetime import datetime
from pathlib import Path

from nnunetv2_transrender.errors import DirectoryLockedError, TransRenderError
from nnunetv2_transrender.utils.files import METADATA_DIRECTORY, STAGING_PREFIX, compute_file_digest
from nnunetv2_transrender.utils.locking import lock_directory

REPORT_INDEX = ".transrender-files.json"
_STAGING_LOCK = "running.lock"

Manifest = Mapping[str, str | None]
"""The digests of files that this package wrote, by relative path. None matches any content."""


class ManagedDirectory:
    """Deletes only unmodified files that this package wrote. Other conflicting files move to `backup_directory`."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_dir():
            raise TransRenderError(f"{path} is a file, but a directory is required.")
        self.path, self.metadata_directory = path, path / METADATA_DIRECTORY
        self.backup_directory = path / "replaced" / f"{datetime.now():%Y-%m-%d_%H-%M-%S.%f}"

    def lock(self) -> AbstractContextManager[int]:
        """Return a re-entrant context manager that waits for and holds the directory's lock."""
        return lock_directory(self.path, f"{METADATA_DIRECTORY}/folder.lock")

    @contextmanager
    def stage_files(self) -> Iterator[Path]:
        """Yield an empty, temporary staging directory. Delete those of killed runs, whose locks are free."""
        with ExitStack() as stack:
            with self.lock():
                for other in self.metadata_directory.glob(f"{STAGING_PREFIX}*"):
                    staging_lock = lock_directory(other, _STAGING_LOCK, wait=False)
                    with suppress(DirectoryLockedError, FileNotFoundError), staging_lock:
                        shutil.rmtree(other, ignore_errors=True)
                temporary = tempfile.TemporaryDirectory(
                    prefix=STAGING_PREFIX, dir=self.metadata_directory, ignore_cleanup_errors=True
                )
                staged = Path(stack.enter_context(temporary), "files")
                stack.enter_context(lock_directory(staged.parent, _STAGING_LOCK))
            staged.mkdir()
            yield staged

    def filter_existing(self, names: Iterable[str]) -> list[str]:
        """Return the relative paths in `names` that exist, including broken symlinks."""
        return [name for name in names if os.path.lexists(self.path / name)]

    def is_unmodified(self, name: str, manifest: Manifest) -> bool:
        """Return whether the file `name` exists with the digest that `manifest` lists."""
        file, digest = self.path / name, manifest.get(name)
        return name in manifest and file.is_file() and (digest is None or digest == compute_file_digest(file))

    def _replace_files(self, staged: Path, names: list[str], stale: list[str], managed: Sequence[Manifest]) -> None:
        """Move `names` in from `staged`, in order, and remove `stale`. Back up files that match none of `managed`."""
        for name in self.filter_existing(dict.fromkeys([*names, *stale])):
            if not any(self.is_unmodified(name, manifest) for manifest in managed):
                _move_file(self.path / name, self.backup_directory / name)
            elif name not in names:
                (self.path / name).unlink()
        for name in names:
            _move_file(staged / name, self.path / name)


def _move_file(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    source.replace(destination)

"""A report's output directory, in which each run replaces all files of the previous one."""

from collections.abc import Iterable
from pathlib import Path

from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.migrations.outputs import migrate_manifest
from nnunetv2_transrender.outputs.managed_directory import REPORT_INDEX, ManagedDirectory
from nnunetv2_transrender.utils.files import compute_file_digest, read_json, write_json

FIGURES, CASES, ATLAS_SPACE = REPORT_SUBDIRECTORIES = "figures", "cases", "atlas_space"


class ReportDirectory(ManagedDirectory):
    """Lists a report's files in `REPORT_INDEX`. Files that the user has modified are backed up, not deleted."""

    def __init__(self, path: Path, report_type: str, names: Iterable[str]) -> None:
        """Raise `TransRenderError` if one of `names` is an unmanaged file, or `path` has another `report_type`."""
        super().__init__(path)
        self._report_type = report_type
        self._check_conflicts(names)

    def read_manifest(self) -> dict[str, str | None]:
        """Return the digests of the previous report's files by relative path. None matches any content."""
        if not (self.path / REPORT_INDEX).exists():
            return {}
        index = read_json(self.path / REPORT_INDEX)
        if not (isinstance(index, dict) and self._report_type in index):
            raise TransRenderError(f"{self.path} contains another kind of report; choose another output directory")
        files = migrate_manifest(index[self._report_type])
        allowed_parents = [self.path, *(self.path / name for name in REPORT_SUBDIRECTORIES)]
        return {name: files[name] for name in files if (self.path / name).parent in allowed_parents}

    def commit_files(self, staged: Path) -> None:
        """Replace the previous report with the files in the directory `staged`."""
        paths = filter(Path.is_file, staged.rglob("*"))
        files = {path.relative_to(staged).as_posix(): compute_file_digest(path) for path in paths}
        with self.lock():
            self._check_conflicts(files)
            previous = self.read_manifest()
            write_json(self.path / REPORT_INDEX, {self._report_type: files | previous})  # in case the run is killed
            self._replace_files(staged, list(files), list(previous), [previous])
            write_json(self.path / REPORT_INDEX, {self._report_type: files})

    def _check_conflicts(self, names: Iterable[str]) -> None:
        """Raise `TransRenderError` if one of `names` exists but is not part of the previous report."""
        previous = self.read_manifest()
        if conflicts := [self.path / name for name in self.filter_existing(names) if name not in previous]:
            raise TransRenderError(
                f"{conflicts[0]} was not written by an earlier {self._report_type}; choose another output directory"
            )

"""Output directories. A conversion is staged in a hidden directory, and renamed only when it is complete."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from dataset_conversion.collection import ConversionError
from dataset_conversion.source_files import is_hidden_name
from nnunetv2_transrender.folders import get_nnunet_directory
from nnunetv2_transrender.utils.files import stage_output


def glob_dataset_directories(kind: str, dataset_id: int | None) -> list[Path]:
    """Return the directories of `dataset_id`, or of any ID, under nnU-Net's "raw", "preprocessed" or "results" root."""
    root = get_nnunet_directory(kind)
    pattern = "Dataset*" if dataset_id is None else f"Dataset{dataset_id:03d}*"
    return sorted(path for path in root.glob(pattern) if path.is_dir()) if root else []


@contextmanager
def create_work_directory(parent: Path) -> Iterator[Path]:
    """Yield a hidden temporary directory in `parent`, on the same file system so that renaming is atomic."""
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".converting-", dir=parent) as directory:
        yield Path(directory)


class DatasetDestination:
    """A dataset ID under `nnUNet_raw`. Raises `ConversionError` if the ID is in use and cannot be overwritten."""

    def __init__(self, dataset_id: int, overwrite: bool) -> None:
        if not (raw_root := get_nnunet_directory("raw")):
            raise ConversionError("set the variable nnUNet_raw to the directory that holds nnU-Net's raw datasets")
        self.parent = raw_root
        self._dataset_id = dataset_id
        self._overwrite = overwrite
        self._find_directories_to_replace()

    def get_directory(self, name: str) -> Path:
        """Return the path `nnUNet_raw/DatasetID_name`."""
        return self.parent / f"Dataset{self._dataset_id:03d}_{name}"

    def check_overwrite(self, name: str, source_files: Iterable[Path]) -> None:
        """Raise `ConversionError` if overwriting would delete a dataset of another `name`, or any of `source_files`."""
        existing, expected_name = self._find_directories_to_replace(), self.get_directory(name).name
        for directory in existing:
            if directory.name != expected_name:
                raise ConversionError(
                    f"ID {self._dataset_id} belongs to {directory}; --overwrite replaces only {expected_name}. "
                    "Choose another ID, or give that dataset's --name"
                )
        resolved = {directory.resolve() for directory in existing}
        for path in source_files if existing else ():
            if resolved.intersection((*path.resolve().parents, *(path.parent.resolve() / path.name).parents)):
                raise ConversionError(f"--overwrite would delete the source file {path}; choose another ID")

    def commit_dataset(self, staging_directory: Path, name: str) -> None:
        """Rename `staging_directory` to the dataset's path. On failure, restore the previous raw dataset."""
        self.check_overwrite(name, ())  # a concurrent conversion may have used the ID
        directory = self.get_directory(name)
        for stale in self._find_directories_to_replace():
            if stale != directory:
                with create_work_directory(stale.parent) as trash:
                    stale.rename(trash / stale.name)
        with stage_output(directory) as staged:
            staging_directory.rename(staged)

    def _find_directories_to_replace(self) -> list[Path]:
        """Return the directories with this ID. Raise `ConversionError` if they hold models or `overwrite` is off."""
        if results := [path for path in glob_dataset_directories("results", self._dataset_id) if any(path.iterdir())]:
            raise ConversionError(
                f"ID {self._dataset_id} is in use by the trained models in {results[0]}, which new folds would not "
                "match; choose another ID, or move them"
            )
        kinds = ("results", "preprocessed", "raw")  # stale preprocessed data would make training use the old splits
        paths = list(dict.fromkeys(path for kind in kinds for path in glob_dataset_directories(kind, self._dataset_id)))
        if paths and not self._overwrite:
            raise ConversionError(
                f"ID {self._dataset_id} is in use by {' and '.join(map(str, paths))}; choose another ID, "
                "or pass --overwrite to replace the dataset and delete its preprocessed data"
            )
        return paths


@contextmanager
def stage_image_directory(directory: Path) -> Iterator[tuple[Path, Path]]:
    """Yield a work directory and a staging directory, whose content moves to a new or empty `directory` on success."""
    existed = directory.exists()
    if existed and (not directory.is_dir() or any(not is_hidden_name(path.name) for path in directory.iterdir())):
        raise ConversionError(f"{directory} exists and is not an empty directory; choose another for -o")
    # An existing directory may be a mount point or the current directory, so it is filled rather than replaced.
    with create_work_directory(directory if existed else directory.parent) as work_directory:
        staging_directory = work_directory / "output"
        staging_directory.mkdir()
        yield work_directory, staging_directory
        if existed:
            for path in sorted(staging_directory.iterdir()):
                path.rename(directory / path.name)
        else:
            staging_directory.rename(directory)

"""Access to the files of SOURCE: a directory, an archive, archives nested in either, or a table."""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from dataset_conversion.archives import Archive, is_archive
from dataset_conversion.collection import Collection, ConversionError
from nnunetv2_transrender.imaging.dicom.index import is_hidden_name
from nnunetv2_transrender.imaging.diffusion import find_bval_file, find_inherited_bval_file
from nnunetv2_transrender.imaging.formats import (
    HDR_SUFFIX,
    NIFTI_SUFFIXES,
    get_data_path,
    get_header_path,
    get_image_stem,
    get_image_suffix,
    iter_dicom_files,
    split_selector,
)

MAX_ARCHIVE_DEPTH = 4  # ATLAS R1.2 has three levels of zips
_MAX_ANNEX_POINTER_BYTES = 1024
_DATA_FILE = re.compile(rb"^(?:ElementDataFile\s*=|data ?file:)\s*(.+?)\s*$", re.MULTILINE)  # of .mhd and .nrrd


class SourceTree:
    """The files at `path`. Archives among them are extracted on demand, under `scratch_directory`."""

    def __init__(self, path: Path, scratch_directory: Path) -> None:
        if not path.exists():
            raise ConversionError(f"{path}: no such file or directory")
        self._path = path.absolute()
        self._scratch_directory = scratch_directory
        self._archives: list[Archive] = []

    def find_collection(self, find_cases: Callable[[list[Path]], Collection | None]) -> Collection | None:
        """Call `find_cases` on the files, descending one level of archives at a time until it returns a collection."""
        files = list_visible_files(self._path) if self._path.is_dir() else [self._path]
        for _ in range(MAX_ARCHIVE_DEPTH):
            if (collection := find_cases(files)) is not None:
                return _add_unmatched_images(collection, files)
            if not (archives := [path for path in files if is_archive(path)]):
                return None
            self._extract_files(set(archives))
            files = [
                path for archive in tqdm(archives, "Listing", unit="archive") for path in self._add_archive(archive)
            ]
        return (collection := find_cases(files)) and _add_unmatched_images(collection, files)

    def extract_directory(self) -> Path:
        """Return the source's path, or extract all of its archive: a DICOM header may be longer than a stub."""
        if not (self._path.is_file() and is_archive(self._path)):
            return self._path
        self._extract_files(set(self._add_archive(self._path)))
        return self._archives[0].directory

    def extract_images(self, images: Iterable[Path]) -> None:
        """Extract those of `images` that are in an archive, with their sidecar and data files."""
        paths = (Path(os.path.normpath(split_selector(path)[0])) for path in images) if self._archives else ()
        archived = {path for path in paths if path.is_relative_to(self._scratch_directory)}
        self._extract_files({file for path in archived for file in _list_required_files(path)})

    def restore_archive_paths(self, text: str) -> str:
        """Replace the temporary paths of extracted files in `text` with paths into their archives."""
        for archive in reversed(self._archives):
            text = text.replace(str(archive.directory), str(archive.path))
        return text

    def _add_archive(self, path: Path) -> list[Path]:
        """Extract the members of the archive at `path` as stubs, and return their paths."""
        archive = Archive(path, self._scratch_directory / str(len(self._archives)) / path.name)
        self._archives.append(archive)
        archive.extract_stubs()
        return list_visible_files(archive.directory)

    def _extract_files(self, paths: set[Path]) -> None:
        for archive in tqdm(self._archives, "Extracting", unit="archive") if self._archives else ():
            archive.extract_files(paths)


def _add_unmatched_images(collection: Collection, files: list[Path]) -> Collection:
    """Return `collection` with `unmatched_images` set to the images among `files` that belong to no case."""
    paths = (path for case in collection.cases for path in (*case.paths, *case.auxiliary_scans))
    used = {get_header_path(Path(os.path.normpath(split_selector(path)[0]))) for path in paths}
    unmatched = [file for file in files if get_image_stem(file.name) and Path(os.path.normpath(file)) not in used]
    return replace(collection, unmatched_images=tuple(unmatched))


def _list_required_files(image: Path) -> Iterable[Path]:
    """Return the files that the reader opens for `image`: its header, voxel data, b-values or DICOM slices."""
    image = get_header_path(image)
    files = [image, find_bval_file(image) or find_inherited_bval_file(image)]
    if not get_image_suffix(image.name) or image.is_dir():
        files += iter_dicom_files(image)
    elif get_image_suffix(image.name) == HDR_SUFFIX:
        files += [get_data_path(image), image.with_suffix(".mat")]
    elif (
        image.is_file()
        and get_image_suffix(image.name) not in NIFTI_SUFFIXES
        and (match := _DATA_FILE.search(image.read_bytes()))
    ):
        files.append(Path(os.path.normpath(image.parent / os.fsdecode(match[1]))))
    return filter(None, files)


def list_visible_files(root: Path) -> list[Path]:
    """Return the sorted non-hidden files under `root`, recursively. Links are followed, and dangling ones listed."""
    files: list[Path] = []
    visited = {root.resolve()}
    for directory, subdirectories, names in os.walk(root, onerror=_raise_walk_error, followlinks=True):
        files += (Path(directory, name) for name in names if not is_hidden_name(name))
        candidates, subdirectories[:] = sorted(subdirectories), []
        for name in candidates:
            resolved = Path(directory, name).resolve()
            if not is_hidden_name(name) and name != "lost+found" and resolved not in visited:
                visited.add(resolved)
                subdirectories.append(name)
    return sorted(files)


def get_release_stem(path: Path) -> str:
    """Return an image's name in its release, without the suffix, or "" for any other file."""
    stem = get_image_stem(path.name)
    # Some tools extract `x.nii.gz` to a directory `x.nii` that holds the image under the name in its gzip header.
    return stem and (get_image_stem(path.parent.name) or stem)


def check_annex_content(path: Path) -> None:
    """Raise `ConversionError` if `path` is a git-annex placeholder: a dangling link, or a pointer file."""
    is_link = path.is_symlink() and not path.exists() and "annex/objects" in path.readlink().as_posix()
    is_small = path.is_file() and path.stat().st_size < _MAX_ANNEX_POINTER_BYTES
    if is_link or (is_small and b"annex/objects" in path.read_bytes()):
        raise ConversionError(f"{path}: an unfetched git-annex link; fetch it with `datalad get` or `git annex get`")


def _raise_walk_error(error: OSError) -> None:
    raise error  # os.walk would silently skip an unreadable directory and its cases

"""Case-insensitive detection of image formats from paths, and listing of the images in a directory."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from nnunetv2_transrender.errors import TransRenderError

NIFTI_SUFFIXES = (".nii.gz", ".nii")
METAIMAGE_SUFFIXES = (".mha", ".mhd")
SLICER_SEGMENTATION_SUFFIX = ".seg.nrrd"
NRRD_SUFFIXES = (SLICER_SEGMENTATION_SUFFIX, ".nrrd")
WRITABLE_SUFFIXES = (*NIFTI_SUFFIXES, *METAIMAGE_SUFFIXES, *NRRD_SUFFIXES)
VOI_SUFFIX = ".voi"  # MRIcron's name for a compressed NIfTI
HDR_SUFFIX, MGH_SUFFIXES = ".hdr", (".mgz", ".mgh")
READABLE_SUFFIXES = (*WRITABLE_SUFFIXES, VOI_SUFFIX, HDR_SUFFIX, *MGH_SUFFIXES)
FORMAT_NAMES = ".nii.gz, .nii, .mha, .mhd, .nrrd, .voi, .hdr, .mgz or a DICOM directory"
DICOM_SEG_SUFFIX = ".dcm"
SELECTOR_SEPARATOR = "#"


def get_image_suffix(name: str) -> str:
    """Return the lower-case image suffix of the file name `name`, or "" if it has none."""
    return next((suffix for suffix in READABLE_SUFFIXES if name.lower().endswith(suffix)), "")


def get_image_stem(name: str) -> str:
    """Return the file name `name` without its image suffix, or "" if the file is hidden or not an image."""
    suffix = get_image_suffix(name)
    stem = name[: -len(suffix)] if suffix and not name.startswith(".") else ""
    # 3D Slicer names a segmentation after its source file, as in P002.nii.gz.seg.nrrd.
    return (get_image_stem(stem) or stem) if suffix == SLICER_SEGMENTATION_SUFFIX else stem


def split_selector(path: Path) -> tuple[Path, str]:
    """Split `dicom#7` or `mask.seg.nrrd#Core` into (path, selector). An existing `path` is never split."""
    text = str(path)
    if SELECTOR_SEPARATOR in text and not os.path.lexists(path):
        for index in reversed(range(1, len(text))):
            if text[index] == SELECTOR_SEPARATOR and text[index - 1] != os.sep and os.path.lexists(text[:index]):
                return Path(text[:index]), text[index + 1 :]
    return path, ""


def get_header_path(path: Path) -> Path:
    """Return the `.hdr` file of an `.img` file if it exists, otherwise `path`."""
    if path.suffix.lower() != ".img":
        return path
    header = path.with_suffix(HDR_SUFFIX.upper() if path.suffix.isupper() else HDR_SUFFIX)
    return header if os.path.lexists(header) else path


def get_data_path(path: Path) -> Path:
    """Return the `.img` file of a `.hdr` file, otherwise `path`. Different scans often have identical headers."""
    if path.suffix.lower() != HDR_SUFFIX:
        return path
    return path.with_suffix(".IMG" if path.suffix.isupper() else ".img")


def is_dicom(path: Path) -> bool:
    """Return whether `path` is a DICOM file or a directory that contains one."""
    return (path.is_dir() or not get_image_suffix(get_header_path(path).name)) and any(iter_dicom_files(path))


def is_image(path: Path) -> bool:
    """Return whether `path`, ignoring any `#` selector, has an image suffix or contains DICOM files."""
    path, _ = split_selector(path)
    return bool(get_image_suffix(get_header_path(path).name)) or any(iter_dicom_files(path))


def iter_dicom_files(path: Path) -> Iterator[Path]:
    """Yield the DICOM files under the directory `path` recursively, or `path` itself if it is a DICOM file."""
    for file in path.rglob("*") if os.path.isdir(path) else [path]:  # noqa: PTH112 (Path raises on overlong names)
        if not file.name.startswith(".") and os.path.isfile(file) and _is_dicom_file(file):  # noqa: PTH113
            yield file


def list_images(directory: Path, dicom: bool = False) -> dict[str, Path]:
    """Map the stem of each image in `directory` to its path. With `dicom`, DICOM subdirectories count as images.

    Raises `TransRenderError` if `directory` is not a directory or two images have the same stem.
    """
    if not directory.is_dir():
        raise TransRenderError(f"{directory} is not a directory")
    images: dict[str, Path] = {}
    for path in sorted(directory.iterdir()):
        stem = get_image_stem(path.name)
        if not stem and dicom and path.is_dir() and not path.name.startswith(".") and is_image(path):
            stem = path.name
        if stem in images:
            raise TransRenderError(f"{directory} contains case {stem} twice: {images[stem].name} and {path.name}")
        if stem:
            images[stem] = path
    return images


def format_file_names(paths: Sequence[Path], limit: int = 5) -> str:
    """Join the file names of the first `limit` of `paths` with commas, followed by the count of the rest."""
    names = ", ".join(path.name for path in paths[:limit])
    return names if len(paths) <= limit else f"{names} and {len(paths) - limit} more"


def _is_dicom_file(file: Path) -> bool:
    if file.stem.upper() == "DICOMDIR":  # an index file, not an image
        return False
    with file.open("rb") as stream:
        return file.suffix.lower() in (".dcm", ".ima") or stream.read(132)[128:] == b"DICM"

"""NIfTI, `.hdr`/`.img` and MGH files. nibabel parses the headers, and ISA-L (de)compresses NIfTI voxel data."""

import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, cast

import nibabel as nib
import numpy as np
from isal import igzip, isal_zlib
from nibabel.filebasedimages import ImageFileError
from nibabel.freesurfer.mghformat import MGHError
from nibabel.spatialimages import HeaderDataError, SpatialImage
from nibabel.volumeutils import apply_read_scaling
from nibabel.wrapstruct import WrapStructError

from nnunetv2_transrender.imaging.volume import (
    MM_PER_METRE,
    MM_PER_MICROMETRE,
    ImageError,
    Volume,
    VolumeStack,
    build_volume,
    check_dtype,
    check_shape,
    format_size,
    is_valid_affine,
)

CHUNK_BYTES = 2**18
DECOMPRESSION_ERRORS = (EOFError, zlib.error, cast(type[Exception], isal_zlib.error))  # the stub declares an instance
_READ_ERRORS = (OSError, ValueError, HeaderDataError, WrapStructError, *DECOMPRESSION_ERRORS)
_GZIP_PREFIX = b"\x1f\x8b"
_MM_PER_UNIT_CODE = {1: MM_PER_METRE, 3: MM_PER_MICROMETRE}  # any other code means millimetres
_GEOMETRY_FIELDS = (
    *("pixdim", "xyzt_units", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)


def read_nifti(path: Path) -> VolumeStack:
    """Read a NIfTI-1 or NIfTI-2 file, compressed or not. Raises `ImageError` if it is truncated or invalid."""
    with _open_nifti(path) as (stream, header):
        return _build_nifti_stack(_read_voxels(stream, header), header)


def read_nifti_shape(path: Path) -> tuple[int, ...]:
    """Read the shape of a NIfTI file from its header."""
    with _open_nifti(path) as (_, header):
        return header.get_data_shape()


def read_with_nibabel(path: Path) -> VolumeStack:
    """Read a `.hdr`/`.img` pair or a FreeSurfer MGH file. Raises `ImageError` if it is truncated or invalid."""
    with _open_with_nibabel(path) as image:
        return convert_from_nibabel(image)


def read_shape_with_nibabel(path: Path) -> tuple[int, ...]:
    """Read the shape of a `.hdr`/`.img` pair or a FreeSurfer MGH file from its header."""
    with _open_with_nibabel(path) as image:
        return tuple(map(int, image.shape))


def convert_from_nibabel(image: SpatialImage) -> VolumeStack:
    """Convert a nibabel image to a `VolumeStack`. Raises `ImageError` if its shape, dtype or affine is invalid."""
    _check_shape_and_dtype(tuple(map(int, image.shape)), image.get_data_dtype())
    if _is_unoriented_analyze(image):
        raise ImageError("the Analyze format has no left-right orientation; check it in a viewer and save as NIfTI")
    voxels = _convert_to_native_byte_order(np.asanyarray(image.dataobj))
    return _build_nifti_stack(voxels, nib.Nifti1Image.from_image(image).header)


def convert_to_nibabel(volume: Volume) -> nib.Nifti1Image:
    """Convert `volume` to a NIfTI image, copying only the geometry fields of its header, or else using its affine."""
    voxels, source_header = volume.voxels, volume.header
    header = (nib.Nifti2Header if isinstance(source_header, nib.Nifti2Header) else nib.Nifti1Header)()
    header.set_data_shape(voxels.shape)
    header.set_data_dtype(voxels.dtype)
    if source_header is None:
        header.set_sform(volume.affine, code="scanner" if volume.acquired_affine is None else "aligned")
        # ITK refuses a sheared sform that has no qform.
        header.set_qform(volume.affine if volume.acquired_affine is None else volume.acquired_affine, code="scanner")
        header.set_xyzt_units("mm")
    else:
        for name in _GEOMETRY_FIELDS:
            header[name] = source_header[name]
    image_class = nib.Nifti2Image if isinstance(header, nib.Nifti2Header) else nib.Nifti1Image
    return image_class(voxels, header.get_best_affine(), header)


def write_nifti(path: Path, volume: Volume) -> None:
    """Write `volume` as NIfTI, compressed if `path` ends in `.gz`. Equal volumes produce identical bytes."""
    image = convert_to_nibabel(volume)
    with path.open("wb") as file:
        if path.suffix.lower() == ".gz":
            with igzip.IGzipFile(filename="", mode="wb", compresslevel=1, fileobj=file, mtime=0) as compressed:
                image.to_stream(compressed)
        else:
            image.to_stream(file)


@contextmanager
def _open_nifti(path: Path) -> Iterator[tuple[IO[bytes], nib.Nifti1Header]]:
    """Yield the decompressed stream and validated header of a NIfTI file, converting read errors to `ImageError`."""
    try:
        with path.open("rb") as file:
            # Detect gzip by content, since browsers and archive tools decompress files without renaming them.
            stream = cast(IO[bytes], igzip.open(file)) if file.peek(2).startswith(_GZIP_PREFIX) else file
            header = _read_nifti_header(stream)
            _check_shape_and_dtype(header.get_data_shape(), header.get_data_dtype())
            yield stream, header
    except _READ_ERRORS as error:
        raise ImageError(f"truncated, damaged or not NIfTI ({' '.join(str(error).split())})") from error


@contextmanager
def _open_with_nibabel(path: Path) -> Iterator[SpatialImage]:
    """Yield the image that nibabel loads from `path`, converting read errors to `ImageError`."""
    try:
        yield cast(SpatialImage, nib.load(path, mmap=False))
    except (*_READ_ERRORS, ImageFileError, MGHError, KeyError, TypeError) as error:
        raise ImageError(f"truncated, damaged, without its data file, or not {path.suffix.lower()}") from error


def _is_unoriented_analyze(image: SpatialImage) -> bool:
    """Return whether `image` is an Analyze file without an SPM `.mat` sidecar, so that nibabel guesses left."""
    file = image.get_filename()
    if not file or not isinstance(image, nib.AnalyzeImage) or isinstance(image, nib.Nifti1Pair):
        return False
    from scipy.io import loadmat  # slow to import

    mat_path = Path(file).with_suffix(".mat")
    return not (isinstance(image, nib.Spm99AnalyzeImage) and mat_path.is_file() and "mat" in loadmat(mat_path))


def _read_nifti_header(stream: IO[bytes]) -> nib.Nifti1Header:
    header_bytes = stream.read(nib.Nifti1Header.sizeof_hdr)
    if nib.Nifti1Header.may_contain_header(header_bytes):
        return nib.Nifti1Header(header_bytes)
    header_bytes += stream.read(nib.Nifti2Header.sizeof_hdr - len(header_bytes))
    if nib.Nifti2Header.may_contain_header(header_bytes):
        return nib.Nifti2Header(header_bytes)
    raise ValueError("no NIfTI header found")


def _check_shape_and_dtype(shape: tuple[int, ...], dtype: np.dtype) -> None:
    check_shape(shape)
    check_dtype(dtype)
    if math.prod(shape[4:]) > 1:
        raise ImageError(f"an RGB or vector image ({format_size(shape)}); pass one greyscale image per channel")


def _read_voxels(stream: Any, header: nib.Nifti1Header) -> np.ndarray:
    """Read and scale the voxels like nibabel, but faster: ISA-L decompresses into the array in cache-sized chunks."""
    shape, dtype = header.get_data_shape(), header.get_data_dtype()
    content = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
    stream.seek(max(header.get_data_offset(), header.single_vox_offset))
    for start in range(0, len(content), CHUNK_BYTES):
        chunk = content[start : start + CHUNK_BYTES]
        if stream.readinto(chunk.data) < len(chunk):
            raise EOFError("the voxel data is incomplete")
    stream.read(1)  # gzip verifies its checksum only on reaching the end
    stored = content.view(dtype).reshape(shape, order="F")
    return _convert_to_native_byte_order(apply_read_scaling(stored, *header.get_slope_inter()))


def _convert_to_native_byte_order(voxels: np.ndarray) -> np.ndarray:
    return voxels.astype(voxels.dtype.newbyteorder("="), copy=False)


def _build_nifti_stack(stored: np.ndarray, header: nib.Nifti1Header) -> VolumeStack:
    """Build a `VolumeStack` from voxels and their header. Raises `ImageError` without a valid sform or qform."""
    candidates = header.get_sform(coded=True)[0], _get_valid_qform(header)
    affines = [affine for affine in candidates if affine is not None and is_valid_affine(affine)]
    if not affines:
        raise ImageError("the header has no valid sform or qform, so left and right are unknown")
    voxels = stored.reshape((*stored.shape[:3], -1), order="F")
    unit_mm = _MM_PER_UNIT_CODE.get(int(header["xyzt_units"]) & 7, 1)
    first = replace(build_volume(voxels[..., 0], affines, unit_mm), header=header)
    if stored.ndim > 3 and voxels.shape[3] == 1:
        first = first.with_repair("dropped a fourth axis of length 1")
    return VolumeStack(voxels, first)


def _get_valid_qform(header: nib.Nifti1Header) -> np.ndarray | None:
    try:
        return header.get_qform(coded=True)[0]
    except (ValueError, HeaderDataError):  # an invalid quaternion is harmless if the sform is valid
        return None

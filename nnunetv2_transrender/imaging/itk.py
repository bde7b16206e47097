"""Reading and writing of MetaImage and NRRD files with SimpleITK."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np
import SimpleITK as sitk
from isal import isal_zlib
from nibabel.affines import from_matvec

from nnunetv2_transrender.imaging.formats import METAIMAGE_SUFFIXES, get_image_suffix
from nnunetv2_transrender.imaging.grid import SWAP_LPS_RAS
from nnunetv2_transrender.imaging.mask_values import has_segments
from nnunetv2_transrender.imaging.nifti import CHUNK_BYTES, DECOMPRESSION_ERRORS
from nnunetv2_transrender.imaging.volume import (
    ImageError,
    Volume,
    VolumeStack,
    build_volume,
    check_dtype,
    check_shape,
    is_valid_affine,
)
from nnunetv2_transrender.utils.parallel import is_out_of_memory

_ZLIB_OR_GZIP = 47  # window bits that make an inflater accept either wrapper


def read_itk(path: Path, is_series: bool) -> VolumeStack:
    """Read a MetaImage or NRRD file. With `is_series`, vector components are the volumes of a diffusion series."""
    with _open_itk_reader(path) as reader:
        metadata = {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()}
        _check_itk_size(reader.GetSize(), reader.GetNumberOfComponents(), is_series or has_segments(metadata))
        if get_image_suffix(path.name) in METAIMAGE_SUFFIXES:
            _verify_compression(path)
        return replace(_build_itk_stack(reader.Execute()), metadata=metadata)


def read_itk_shape(path: Path) -> tuple[int, ...]:
    """Read the shape of a MetaImage or NRRD file from its header."""
    with _open_itk_reader(path) as reader:
        return reader.GetSize()


def convert_from_itk(image: object) -> VolumeStack:
    """Convert a scalar SimpleITK image to a `VolumeStack`. Raises `ImageError` for any other object."""
    if not isinstance(image, sitk.Image):
        raise ImageError("it has no orientation or voxel size; pass a path, a nibabel image or a SimpleITK image")
    _check_itk_size(image.GetSize(), image.GetNumberOfComponentsPerPixel(), False)
    return _build_itk_stack(image)


def convert_to_itk(voxels: np.ndarray, affine: np.ndarray) -> sitk.Image:
    """Convert (X, Y, Z) `voxels` to a SimpleITK image, using `affine` as given, without RAS-to-LPS conversion."""
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    image = sitk.GetImageFromArray(voxels.T, isVector=False)
    image.SetSpacing(spacing.tolist())
    image.SetOrigin(affine[:3, 3].tolist())
    image.SetDirection((affine[:3, :3] / spacing).ravel().tolist())
    return image


def write_itk(path: Path, volume: Volume, metadata: Mapping[str, str]) -> None:
    """Write `volume` and `metadata` as one compressed file. Even a `.mhd` embeds its voxels, for atomic renames."""
    itk_path = path.with_suffix(".mha" if get_image_suffix(path.name) in METAIMAGE_SUFFIXES else ".nrrd")
    if itk_path != path:
        itk_path = path.with_name(f"{path.name}{itk_path.suffix}")
    image = convert_to_itk(volume.voxels, SWAP_LPS_RAS @ volume.affine)
    for key, text in metadata.items():
        image.SetMetaData(key, text)
    try:
        sitk.WriteImage(image, itk_path, True, 1)
    except RuntimeError as error:
        raise OSError(f"{path} could not be written: {str(error).splitlines()[-1]}") from error
    itk_path.replace(path)


@contextmanager
def _open_itk_reader(path: Path) -> Iterator[sitk.ImageFileReader]:
    """Yield a reader with the header loaded, converting read errors to `ImageError` or `MemoryError`."""
    reader = sitk.ImageFileReader()
    reader.SetImageIO("MetaImageIO" if get_image_suffix(path.name) in METAIMAGE_SUFFIXES else "NrrdImageIO")
    reader.SetFileName(str(path))
    try:
        reader.ReadImageInformation()
        yield reader
    except (RuntimeError, OSError, *DECOMPRESSION_ERRORS) as error:
        if is_out_of_memory(error):
            raise MemoryError from error
        raise ImageError(f"truncated, damaged, without its data file, or not {path.suffix.lower()}") from error


def _check_itk_size(size: tuple[int, ...], component_count: int, allow_vector: bool) -> None:
    """Raise `ImageError` for an invalid `size`, or for a vector image unless `allow_vector` is set."""
    if component_count > 1 and not allow_vector:
        raise ImageError(f"an RGB or vector image ({component_count} components); pass one greyscale image per channel")
    check_shape((*size, component_count) if component_count > 1 else size)


def _build_itk_stack(image: sitk.Image) -> VolumeStack:
    """Convert `image` to (X, Y, Z, N) voxels with a RAS affine."""
    stored = sitk.GetArrayFromImage(image).T
    check_dtype(stored.dtype)
    if image.GetNumberOfComponentsPerPixel() > 1:
        stored = np.moveaxis(stored, 0, -1)
    voxels = stored.reshape((*stored.shape[:3], -1), order="F")
    directions = np.reshape(image.GetDirection(), (image.GetDimension(), -1))[:3, :3]
    affine = SWAP_LPS_RAS @ from_matvec(directions * image.GetSpacing()[:3], image.GetOrigin()[:3])
    if not is_valid_affine(affine):
        raise ImageError("the header has invalid spacing or directions")
    return VolumeStack(voxels, build_volume(voxels[..., 0], [affine]))


def _verify_compression(path: Path) -> None:
    """Decompress a MetaImage's data to detect corruption, for which ITK silently returns partial data."""
    with path.open("rb") as file:
        header = {}
        for line in file:
            key, _, value = (part.strip() for part in line.decode(errors="surrogateescape").partition("="))
            header[key] = value
            if key == "ElementDataFile":
                break
        if header.get("CompressedData", "").lower() != "true":
            return
        if value.upper() == "LOCAL":
            _verify_zlib_stream(file)
        else:
            with (path.parent / value).open("rb") as data:
                _verify_zlib_stream(data)


def _verify_zlib_stream(stream: IO[bytes]) -> None:
    """Decompress `stream` and discard the output. Raises one of `DECOMPRESSION_ERRORS` if it is corrupt."""
    inflater = isal_zlib.decompressobj(_ZLIB_OR_GZIP)
    while not inflater.eof:
        if not (chunk := inflater.unconsumed_tail or stream.read(CHUNK_BYTES)) and not inflater.decompress(b""):
            raise EOFError
        inflater.decompress(chunk, 16 * CHUNK_BYTES)

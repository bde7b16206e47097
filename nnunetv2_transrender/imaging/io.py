"""Reading and writing of images in all formats. Every command uses this module, so all apply the same repairs."""

import json
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Union

import numpy as np
from nibabel.spatialimages import SpatialImage

from nnunetv2_transrender.imaging import formats
from nnunetv2_transrender.imaging.channels import check_single_volume, is_trace_channel
from nnunetv2_transrender.imaging.diffusion import (
    BValueError,
    compute_diffusion_map,
    find_bval_file,
    find_inherited_bval_file,
    get_bval_path,
    read_b_values,
)
from nnunetv2_transrender.imaging.grid import SWAP_LPS_RAS, match_mask
from nnunetv2_transrender.imaging.mask_values import (
    build_segment_metadata,
    has_segments,
    merge_segments,
    select_segments,
)
from nnunetv2_transrender.imaging.modality import SeriesMetadata
from nnunetv2_transrender.imaging.nifti import (
    convert_from_nibabel,
    read_nifti,
    read_nifti_shape,
    read_shape_with_nibabel,
    read_with_nibabel,
    write_nifti,
)
from nnunetv2_transrender.imaging.volume import ImageError, Volume, VolumeStack, format_size, prefix_errors
from nnunetv2_transrender.utils.files import stage_output, write_text

if TYPE_CHECKING:
    import SimpleITK

ImageSource = Union[str, Path, SpatialImage, "SimpleITK.Image"]
"""A file, a DICOM directory or an in-memory image. A path may end in `#` and a series or segment selector."""

SAFE_PEAK_RANGE = (1e-4, 1e9)
"""Peak magnitudes for which nnU-Net's z-score works: it divides by at least 1e-8, and squares in float32."""
_ABSOLUTE_CHANNELS = ("ct", "nonorm", "rgb_to_0_1")  # channels that nnU-Net does not normalise per scan


def read_volume(source: ImageSource) -> Volume:
    """Read one 3D volume with its stored values. Raises `ImageError` if `source` is unreadable or not 3D."""
    with prefix_errors(describe_source(source)):
        return _get_single_volume(_read_stack(source))


def read_scan(source: ImageSource, channel: str = "") -> Volume:
    """Read one channel as network input with a new `ScanReader`; see `ScanReader.read`."""
    return ScanReader().read(source, channel)


def read_mask(source: ImageSource, grid: Volume | None = None, segments: Mapping[str, int] | None = None) -> Volume:
    """Read a mask with its stored values, matched to `grid` if given. Raises `ImageError` on failure.

    `segments` maps the segment names of a 3D Slicer segmentation to label values.
    """
    with prefix_errors(describe_source(source)):
        stack = _read_stack(source)
        if has_segments(stack.metadata):
            _, selector = formats.split_selector(Path(describe_source(source)))
            labels = segments or {}
            mask = merge_segments(stack, select_segments(stack, selector, labels) if selector else labels)
        else:
            mask = _get_single_volume(stack)
        return mask if grid is None else match_mask(mask, grid)


class ScanReader:
    """Reads the channels of one case, caching a diffusion series so that its trace and ADC need only one read."""

    def __init__(self) -> None:
        self._series_cache: dict[Path, VolumeStack] = {}

    def read(self, source: ImageSource, channel: str = "", keep_scale: bool = False) -> Volume:
        """Read `source` as network input. For a diffusion series, compute the trace or ADC that `channel` names.

        Non-finite voxels become 0. Extreme intensities are rescaled, unless `keep_scale` is set or `channel` has
        absolute units, like CT. Raises `ImageError` if `source` is unreadable or invalid for `channel`.
        """
        path = Path(source) if isinstance(source, str | os.PathLike) else None
        with prefix_errors(describe_source(source)):
            stack = self._series_cache[path] if path in self._series_cache else _read_stack(source, channel)
            if stack.b_values is None or len(stack.b_values) == 1:
                scan = self._validate_volume(stack, path, channel)
            else:
                scan = compute_diffusion_map(stack, stack.b_values, channel)
                if path:
                    self._series_cache[path] = stack
        return _sanitise_intensities(scan, keep_scale or channel.casefold() in _ABSOLUTE_CHANNELS)

    def _validate_volume(self, stack: VolumeStack, path: Path | None, channel: str) -> Volume:
        """Return the only volume of `stack`. Raises `ImageError` if its metadata contradicts `channel`."""
        scan = _get_single_volume(stack, path)
        if not channel:
            return scan
        metadata = stack.series_metadata or _read_sidecar(path)
        # An ADC map's b-value file is ignored, since it may repeat the b-value of the source series.
        if is_trace_channel(channel) and path and (file := find_bval_file(formats.split_selector(path)[0].absolute())):
            with suppress(BValueError):
                metadata = replace(metadata, b_values=tuple(read_b_values(file, 1)))
        if check_single_volume(metadata, channel) or not stack.series_metadata:
            return scan
        return scan.with_repair(f"used a series of unknown modality as {channel}")


def _read_sidecar(path: Path | None) -> SeriesMetadata:
    """Read the JSON sidecar of an image file. The metadata is empty if there is no valid one."""
    if path and (stem := formats.get_image_stem(path.name)):
        with suppress(OSError, ValueError, RecursionError):
            if isinstance(sidecar := json.loads(path.with_name(f"{stem}.json").read_bytes()), dict):
                return SeriesMetadata.from_sidecar(sidecar)
    return SeriesMetadata()


def estimate_voxel_count(path: Path) -> int:
    """Estimate the voxel count of an image from its header, or from file sizes for DICOM. Returns 0 on failure."""
    with suppress(ImageError, OSError):
        path = formats.get_header_path(path)
        if path.is_dir() or not (suffix := formats.get_image_suffix(path.name)):
            return sum(file.stat().st_size for file in formats.iter_dicom_files(path)) // 2
        if suffix in (*formats.NIFTI_SUFFIXES, formats.VOI_SUFFIX):
            return math.prod(read_nifti_shape(path))
        if suffix in (formats.HDR_SUFFIX, *formats.MGH_SUFFIXES):
            return math.prod(read_shape_with_nibabel(path))
        from nnunetv2_transrender.imaging.itk import read_itk_shape

        return math.prod(read_itk_shape(path))
    return 0


def describe_source(source: ImageSource) -> str:
    """Return the path of `source`, or its type name if it is in memory, for use in messages."""
    return os.fspath(source) if isinstance(source, str | os.PathLike) else f"the {type(source).__name__}"


def _read_stack(source: ImageSource, channel: str = "") -> VolumeStack:
    """Read all volumes of `source` with the reader for its format, and attach b-values if there are any."""
    # Most runs never need SimpleITK, which is slow to import.
    if isinstance(source, SpatialImage):
        file = source.get_filename()
        return _attach_b_values(convert_from_nibabel(source), find_bval_file(Path(file)) if file else None)
    if not isinstance(source, str | os.PathLike):
        from nnunetv2_transrender.imaging.itk import convert_from_itk

        return convert_from_itk(source)

    path, selector = formats.split_selector(Path(source))
    if not path.exists():
        raise ImageError("no such file")
    path = formats.get_header_path(path)
    suffix = formats.get_image_suffix(path.name)
    if path.is_dir() or not suffix:
        if not any(formats.iter_dicom_files(path)):
            raise ImageError(f"not an image in a known format ({formats.FORMAT_NAMES})")
        return _read_dicom_stack(path, selector, channel)
    if path.stat().st_size == 0:
        raise ImageError("the file is empty (0 bytes)")
    if suffix in (*formats.NIFTI_SUFFIXES, formats.VOI_SUFFIX):
        stack = read_nifti(path)
    elif suffix in (formats.HDR_SUFFIX, *formats.MGH_SUFFIXES):
        stack = read_with_nibabel(path)
    else:
        from nnunetv2_transrender.imaging.itk import read_itk

        stack = read_itk(path, is_series=bool(find_bval_file(path)))
    if selector and not has_segments(stack.metadata):
        raise ImageError(f"the file has no series or segments to match the selector {selector!r}")
    is_series = stack.voxels.shape[3] > 1
    return _attach_b_values(stack, find_bval_file(path) or find_inherited_bval_file(path)) if is_series else stack


def _read_dicom_stack(path: Path, selector: str, channel: str) -> VolumeStack:
    """Read a DICOM Segmentation or series. The b-values in a `.bval` file beside `path` override the headers'."""
    from nnunetv2_transrender.imaging.dicom.segmentation_reader import is_segmentation_file, read_segmentation
    from nnunetv2_transrender.imaging.dicom.series import read_dicom

    if is_segmentation_file(path):
        if channel:
            raise ImageError(f"a DICOM Segmentation is a mask, and cannot be the channel {channel}")
        return read_segmentation(path)
    stack, _ = read_dicom(path, selector, channel)
    if stack.voxels.shape[3] == 1:
        return stack
    # With a selector, a file that does not fit may describe another series in the directory.
    with suppress(*([BValueError] if selector and stack.b_values is not None else [])):
        return _attach_b_values(stack, find_bval_file(path.absolute()))
    return stack


def _attach_b_values(stack: VolumeStack, file: Path | None) -> VolumeStack:
    return replace(stack, b_values=read_b_values(file, stack.voxels.shape[3])) if file else stack


def _get_single_volume(stack: VolumeStack, scan_path: Path | None = None) -> Volume:
    """Return the only volume of `stack`, or raise `ImageError`, naming the expected `.bval` file of `scan_path`."""
    if stack.voxels.shape[3] == 1:
        return stack.first_volume
    message = f"expected one 3D volume, found {format_size(stack.voxels.shape)}"
    if scan_path:
        file = get_bval_path(formats.split_selector(scan_path)[0].absolute())
        message += f"; a diffusion series needs its b-values, one for each volume, in {file}"
    raise ImageError(message)


def _sanitise_intensities(scan: Volume, keep_scale: bool) -> Volume:
    """Zero the NaN, infinite and fill values of a float scan, rescale extreme intensities, and cast to float32."""
    if scan.voxels.dtype.kind != "f":
        return scan
    if not (peak := _compute_peak_magnitude(scan.voxels)) <= SAFE_PEAK_RANGE[1]:
        magnitudes = np.abs(scan.voxels)
        is_valid = magnitudes <= _find_max_valid_magnitude(magnitudes)
        if count := is_valid.size - np.count_nonzero(is_valid):
            scan = scan.with_repair(f"set {count} non-finite voxels to 0", voxels=np.where(is_valid, scan.voxels, 0))
            peak = _compute_peak_magnitude(scan.voxels)
    if peak and not keep_scale and not SAFE_PEAK_RANGE[0] <= peak <= SAFE_PEAK_RANGE[1]:
        exponent = -round(math.log2(peak))  # scaling by a power of two is exact
        scan = scan.with_repair(f"multiplied the intensities by 2^{exponent}", voxels=np.ldexp(scan.voxels, exponent))
    return replace(scan, voxels=scan.voxels.astype(np.float32, copy=False))


def _compute_peak_magnitude(voxels: np.ndarray) -> float:
    return float(np.maximum(voxels.max(), -voxels.min()))


def _find_max_valid_magnitude(magnitudes: np.ndarray) -> float:
    """Return the magnitude above which a voxel is a fill value: some tools write the float maximum for no data."""
    measured = magnitudes[np.isfinite(magnitudes) & (magnitudes > 0)]
    if measured.max(initial=0) <= SAFE_PEAK_RANGE[1]:
        return SAFE_PEAK_RANGE[1]
    median = float(np.percentile(np.unique(measured), 50, method="lower"))
    return min(median * SAFE_PEAK_RANGE[1], float(measured.max()))


def write_volume(path: Path, volume: Volume) -> None:
    """Write `volume` non-atomically with a new header in mm, in the format given by the suffix of `path`."""
    _write_by_suffix(path, replace(volume, header=None), {})


def write_mask(path: Path, voxels: np.ndarray, scan: Volume, names: Mapping[int, str] | None = None) -> None:
    """Write `voxels` atomically with the header geometry of `scan`, so that every tool aligns the two.

    For a `.seg.nrrd` path, `names` maps each label to its segment name.
    """
    is_slicer_file = formats.get_image_suffix(path.name) == formats.SLICER_SEGMENTATION_SUFFIX
    metadata = build_segment_metadata(names or {}, voxels.shape) if is_slicer_file else {}
    with stage_output(path) as temporary_path:
        _write_by_suffix(temporary_path, replace(scan, voxels=voxels), metadata)


def write_transform(path: Path, affine: np.ndarray) -> None:
    """Write a 4x4 RAS `affine` as an ITK text transform in LPS coordinates, which ANTs and 3D Slicer read."""
    lps = SWAP_LPS_RAS @ affine @ SWAP_LPS_RAS
    parameters = " ".join(map(str, [*lps[:3, :3].flat, *lps[:3, 3]]))
    lines = "#Insight Transform File V1.0", "Transform: AffineTransform_double_3_3", f"Parameters: {parameters}"
    write_text(path, "\n".join([*lines, "FixedParameters: 0 0 0\n"]))


def _write_by_suffix(path: Path, volume: Volume, metadata: Mapping[str, str]) -> None:
    if volume.voxels.dtype == bool:
        volume = replace(volume, voxels=volume.voxels.view(np.uint8))
    if (suffix := formats.get_image_suffix(path.name)) not in formats.WRITABLE_SUFFIXES:
        raise ImageError(f"{path}: the name must end in one of {', '.join(formats.WRITABLE_SUFFIXES)}")
    if suffix in formats.NIFTI_SUFFIXES:
        write_nifti(path, volume)
    else:
        from nnunetv2_transrender.imaging.itk import write_itk  # most runs never need SimpleITK

        write_itk(path, volume, metadata)

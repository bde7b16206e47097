"""The `Volume` class (3D voxels with an affine), and the header validation that all image formats share."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import nibabel as nib
import numpy as np
from nibabel.affines import voxel_sizes

from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.imaging.modality import SeriesMetadata

MAX_VOXELS = 512 * 512 * 1024


class ImageError(TransRenderError):
    """Raised when an image is unreadable, invalid, or inconsistent with the other images of its case."""


@dataclass(frozen=True, eq=False)
class Volume:
    """An immutable 3D image with its voxel-to-world affine."""

    voxels: np.ndarray
    """(X, Y, Z), in the stored voxel order."""
    affine: np.ndarray
    """Voxel indices to RAS millimetres. For NIfTI, the sform, or the qform of a file without one."""
    qform: np.ndarray | None = None
    """The qform of a file that also has an sform. Tools that prefer it pass it on to the masks that they save."""
    repairs: tuple[str, ...] = ()
    """Descriptions of the corrections applied since the file was read. The converter stores them in cases.csv."""
    header: nib.Nifti1Header | None = None
    """The source NIfTI header. A mask of this volume copies its geometry fields unchanged."""
    acquired_affine: np.ndarray | None = None
    """The original affine, if `grid.remove_tilt` has replaced it."""
    may_overhang: bool = False
    """True for a 3D Slicer segmentation, whose grid can extend beyond the scan's."""

    @property
    def spacing(self) -> tuple[float, float, float]:
        """Voxel size in mm along each array axis."""
        x, y, z = voxel_sizes(self.affine).tolist()
        return x, y, z

    @property
    def voxel_ml(self) -> float:
        """Volume of one voxel in mL."""
        return abs(float(np.linalg.det(self.affine[:3, :3]))) / 1000

    def with_repair(self, repair: str, **changes: Any) -> "Volume":
        """Return a copy with the fields in `changes` replaced and `repair` appended to `repairs`."""
        return replace(self, repairs=(*self.repairs, repair), **changes)


@dataclass(frozen=True, eq=False)
class VolumeStack:
    """The contents of one image file: a single volume, a diffusion series, or the layers of a segmentation."""

    voxels: np.ndarray
    """(X, Y, Z, N)"""
    first_volume: Volume
    b_values: np.ndarray | None = None
    metadata: dict[str, str] = field(default_factory=dict)
    """The key-value pairs of a NRRD or MetaImage header."""
    series_metadata: SeriesMetadata | None = None
    """The acquisition parameters of a DICOM series."""


def check_shape(shape: Sequence[int]) -> None:
    """Raise `ImageError` if `shape` is not at least 3D or exceeds `MAX_VOXELS`. Call it before allocating."""
    if len(shape) < 3 or min(shape) < 1:
        raise ImageError(f"expected one 3D volume, found {format_size(shape)}")
    if math.prod(shape) > MAX_VOXELS:
        raise ImageError(f"the header declares {format_size(shape)} voxels, past the limit of {MAX_VOXELS:,}")


def check_dtype(dtype: np.dtype) -> None:
    """Raise `ImageError` unless `dtype` is boolean, integer or floating-point."""
    if dtype.names:
        raise ImageError("RGB images are not supported; pass one greyscale image per channel")
    if dtype.kind not in "biuf":
        raise ImageError(f"expected real numbers, found voxels of type {dtype}")


def format_size(sizes: Sequence[float]) -> str:
    """Format a shape or a voxel spacing for messages, as in "256×256×24"."""
    return "×".join(f"{size:.4g}" if isinstance(size, float) else str(size) for size in sizes)


@contextmanager
def prefix_errors(source: object) -> Iterator[None]:
    """Prefix the message of any `ImageError` raised in the block with `source`, preserving its type."""
    try:
        yield
    except ImageError as error:
        raise type(error)(f"{source}: {error}") from None


MM_PER_METRE, MM_PER_MICROMETRE = 1000.0, 0.001
MAX_WIDTH_MM = 1500  # limit on the median extent, since a whole-body scan exceeds it along one axis
MIN_VOXEL_MM = 0.01


def build_volume(voxels: np.ndarray, affines: Sequence[np.ndarray], unit_mm: float = 1) -> Volume:
    """Build a `Volume` in mm from `affines` (the main affine, then an optional qform) in units of `unit_mm` mm.

    Raises `ImageError` if the extent or the voxel size is implausible.
    """
    repairs = []
    sizes = voxel_sizes(affines[0])
    width = float(np.median(sizes * voxels.shape))
    if unit_mm == MM_PER_METRE and width * MM_PER_METRE > MAX_WIDTH_MM:
        unit_mm = 1
        repairs.append("read the header's metres as millimetres")
    elif unit_mm != 1:
        repairs.append("converted the header's unit to millimetres")
    if width * unit_mm > MAX_WIDTH_MM:
        raise ImageError(f"the image is {width * unit_mm / MM_PER_METRE:.3g} m wide; correct its voxel size or unit")
    if sizes.max() * unit_mm < MIN_VOXEL_MM:
        voxel_size = format_size((sizes * unit_mm).tolist())
        raise ImageError(f"the header declares voxels of {voxel_size} mm, perhaps meant as metres; correct its unit")

    affine, *qforms = (np.diag([unit_mm, unit_mm, unit_mm, 1]) @ matrix for matrix in affines)
    directions = affine[:3, :3] / voxel_sizes(affine)
    if not np.allclose(directions.T @ directions, np.eye(3), atol=1e-4):
        repairs.append("kept a sheared sform")
    if qforms and not np.allclose(qforms[0], affine, atol=1e-2):
        repairs.append("qform and sform disagree")
    return Volume(voxels, affine, qforms[0] if qforms else None, tuple(repairs))


def is_valid_affine(affine: np.ndarray) -> bool:
    """Return whether `affine` is finite and invertible."""
    return bool(np.isfinite(affine).all()) and np.linalg.matrix_rank(affine[:3, :3]) == 3

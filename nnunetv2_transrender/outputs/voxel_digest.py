"""A digest of a mask's labels that is invariant to its file format, data type, voxel order and cropping."""

import hashlib
import math
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import numpy as np
from nibabel.affines import apply_affine
from pydantic import BaseModel, ConfigDict

from nnunetv2_transrender.imaging.formats import get_data_path, get_image_suffix
from nnunetv2_transrender.imaging.grid import TOLERANCE_VOXELS, compute_bounding_box, reorient_to_ras
from nnunetv2_transrender.imaging.io import read_mask, read_volume
from nnunetv2_transrender.imaging.mask_values import convert_to_labels
from nnunetv2_transrender.imaging.volume import ImageError, Volume
from nnunetv2_transrender.utils.files import compute_file_digest


class VoxelDigest(BaseModel):
    """The hash and the position of a mask's bounding box, in RAS order. An empty mask has the default values."""

    model_config = ConfigDict(frozen=True)

    labels: str = ""
    grid: tuple[int, ...] = ()  # the image's shape, then the index at which the box starts
    start_mm: tuple[float, float, float] = (0, 0, 0)
    tolerance_mm: float = 0

    @classmethod
    def from_path(cls, mask: Path) -> "VoxelDigest | None":
        """Return the digest of the file `mask`, or None if it is not a readable 3D label map."""
        if not (get_image_suffix(mask.name) and get_data_path(mask).is_file()):
            return None
        return _read_voxel_digest(mask, compute_file_digest(get_data_path(mask)))

    def matches(self, other: "VoxelDigest | None") -> bool:
        """Return whether `other` has the same labels at the same position."""
        # Indices survive a viewer that drops a shear or prefers the qform; millimetres survive one that crops.
        return (
            other is not None
            and self.labels == other.labels
            and (self.grid == other.grid or math.dist(self.start_mm, other.start_mm) <= self.tolerance_mm)
        )


@lru_cache(maxsize=256)
def _read_voxel_digest(mask: Path, _file_digest: str) -> VoxelDigest | None:
    """Read and hash `mask`. `_file_digest` only keys the cache."""
    for read in (read_mask, read_volume):  # `read_mask` refuses several segments that 3D Slicer has named
        with suppress(ImageError):
            return compute_voxel_digest(read(mask))
    return None


def compute_voxel_digest(mask: Volume) -> VoxelDigest:
    """Return the digest of the label map `mask`."""
    labels, present = convert_to_labels(mask.voxels)
    if not present:
        return VoxelDigest()
    mask = reorient_to_ras(Volume(labels, mask.affine))
    box = compute_bounding_box(mask.voxels)
    cropped, start = mask.voxels[box].astype("<i4"), [int(side.start) for side in box]
    return VoxelDigest(
        labels=hashlib.sha256(repr(cropped.shape).encode() + cropped.tobytes()).hexdigest()[:32],
        grid=(*mask.voxels.shape, *start),
        start_mm=np.round(apply_affine(mask.affine, start), 4).tolist(),
        tolerance_mm=round(TOLERANCE_VOXELS * min(mask.spacing), 4),
    )

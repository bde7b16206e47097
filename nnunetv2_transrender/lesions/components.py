"""The connected components of a mask, and the table of their voxels over which all per-lesion measures aggregate."""

from dataclasses import dataclass

import cc3d
import numpy as np
from nibabel.affines import apply_affine

from nnunetv2_transrender.data.protocols import ISLES22
from nnunetv2_transrender.imaging.grid import compute_bounding_box
from nnunetv2_transrender.imaging.volume import Volume


@dataclass(frozen=True, slots=True)
class Lesion:
    """One connected component of one label."""

    label: int
    voxel_count: int
    volume_ml: float
    centre_mm: tuple[float, float, float]  # RAS world coordinates


@dataclass(frozen=True)
class Components:
    """A mask's lesions, and a row for each of their N voxels."""

    lesions: tuple[Lesion, ...]  # largest first
    indices: np.ndarray  # (N, 3) array indices
    points: np.ndarray  # (N, 3) RAS world coordinates
    lesion_indices: np.ndarray  # (N,) indices into `lesions`

    @classmethod
    def from_mask(cls, mask: Volume) -> "Components":
        """Find the connected components of every label in the label map `mask`."""
        box = compute_bounding_box(mask.voxels)
        cropped = np.asfortranarray(mask.voxels[box])
        foreground = np.nonzero(cropped)
        component_ids = (
            cc3d.connected_components(cropped, connectivity=ISLES22.connectivity)[foreground].astype(int) - 1
        )
        indices = np.transpose(foreground) + [side.start for side in box]
        points, sizes = apply_affine(mask.affine, indices), np.bincount(component_ids)
        labels = np.zeros_like(sizes)
        labels[component_ids] = cropped[foreground]
        centres = np.transpose([np.bincount(component_ids, column) / sizes for column in points.T])
        order, voxel_ml = np.lexsort((labels, -sizes)), mask.voxel_ml
        rows = zip(labels[order].tolist(), sizes[order].tolist(), centres[order].tolist(), strict=True)
        lesions = tuple(Lesion(label, size, size * voxel_ml, (x, y, z)) for label, size, (x, y, z) in rows)
        return cls(lesions, indices, points, np.argsort(order)[component_ids])

    def sum_by_lesion(self, values: np.ndarray) -> np.ndarray:
        """Sum the (N,) `values` over the whole mask, and then over each lesion, into one array."""
        return np.append(values.sum(dtype=float), np.bincount(self.lesion_indices, values, len(self.lesions)))

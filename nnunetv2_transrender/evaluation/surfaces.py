"""Distances between the surfaces of two masks, as MONAI defines them.

A surface is the centres of the voxels that have a face on the background or on the array's edge.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

# Headers hold float32, so five voxels of 0.4 mm can slightly exceed a tolerance of 2 mm.
SPACING_PRECISION = 1e-5
# The radius in voxels of the direct neighbour search that precedes the k-d tree query. It affects only speed.
SEARCH_RADIUS = 3


@dataclass(frozen=True)
class SurfaceScores:
    """The surface metrics of one pair of masks, named as their columns in cases.csv."""

    hausdorff_mm: float
    hausdorff_px: float
    hd95_mm: float
    assd_mm: float
    surface_dice: float


class _Surface:
    """A mask's surface voxels, as flat indices into the mask padded by `SEARCH_RADIUS` voxels."""

    def __init__(self, mask: np.ndarray) -> None:
        padded = np.pad(np.ascontiguousarray(mask), SEARCH_RADIUS)
        self.shape = padded.shape
        self.strides = np.array([self.shape[1] * self.shape[2], self.shape[2], 1])
        # Six shifted views do what `ndimage.binary_erosion` does, many times faster.
        flat, margin = padded.ravel(), self.strides[0]
        interior = np.ones(flat.size - 2 * margin, bool)
        for shift in (*self.strides, *-self.strides):
            interior &= flat[margin + shift :][: interior.size]
        flat[margin:-margin] &= ~interior
        self.is_surface = flat
        self.indices = np.flatnonzero(flat)

    def find_nearest_offsets(self, indices: np.ndarray, spacing: np.ndarray) -> np.ndarray:
        """Return the (N, 3) voxel offset from each of the flat `indices` to the nearest surface voxel in mm."""
        offsets = np.zeros((len(indices), 3), int)
        pending = np.arange(len(indices))
        # Most of a boundary is close to the other one, where a direct search is much faster than a tree query.
        for offset in _list_neighbour_offsets(spacing):
            is_hit = self.is_surface[indices + offset @ self.strides]
            offsets[pending[is_hit]] = offset
            pending, indices = pending[~is_hit], indices[~is_hit]
            if not len(pending):
                return offsets
        sources, targets = (np.column_stack(np.unravel_index(flat, self.shape)) for flat in (indices, self.indices))
        tree = KDTree(targets * spacing, leafsize=64, balanced_tree=False)
        offsets[pending] = targets[tree.query(sources * spacing)[1]] - sources
        return offsets


def compute_surface_scores(
    reference: np.ndarray, prediction: np.ndarray, spacing: np.ndarray, tolerance_mm: float, image_shape: Sequence[int]
) -> SurfaceScores:
    """Compute the surface metrics of two boolean masks, cropped from an image of `image_shape`.

    An empty mask has no surface, but excluding its case would reward a miss. So, as in the BraTS and ToothFairy2
    challenges, its distance is the image's diagonal to a non-empty mask, and 0 to another empty one.
    """
    if not (reference.any() or prediction.any()):
        return SurfaceScores(0.0, 0.0, 0.0, 0.0, surface_dice=1.0)
    if not (reference.any() and prediction.any()):
        diagonal_mm = math.hypot(*(spacing * image_shape))
        return SurfaceScores(diagonal_mm, math.hypot(*image_shape), diagonal_mm, diagonal_mm, surface_dice=0.0)

    first, second = _Surface(reference), _Surface(prediction)
    directed = _compute_distances(first, second, spacing), _compute_distances(second, first, spacing)
    distances_mm = np.concatenate([millimetres for millimetres, _ in directed])
    return SurfaceScores(
        hausdorff_mm=float(distances_mm.max()),
        hausdorff_px=max(max_voxels for _, max_voxels in directed),
        hd95_mm=max(float(np.percentile(millimetres, 95)) for millimetres, _ in directed),
        assd_mm=float(distances_mm.mean()),
        surface_dice=float(np.mean(distances_mm <= tolerance_mm * (1 + SPACING_PRECISION))),
    )


def _compute_distances(source: _Surface, target: _Surface, spacing: np.ndarray) -> tuple[np.ndarray, float]:
    """Return each `source` voxel's distance to `target` in mm, and the largest distance in voxels."""
    offsets = target.find_nearest_offsets(source.indices, spacing)
    # The voxel that is nearest in mm need not be nearest in voxels, but it bounds that distance from above.
    # So only the voxels whose bound exceeds one exact distance need a second search.
    upper_bounds = _compute_norms(offsets)
    isotropic = np.ones(3)
    lower_bound = _compute_norms(target.find_nearest_offsets(source.indices[[upper_bounds.argmax()]], isotropic)).item()
    refined = _compute_norms(target.find_nearest_offsets(source.indices[upper_bounds > lower_bound], isotropic))
    return _compute_norms(offsets * spacing), float(refined.max(initial=lower_bound))


def _list_neighbour_offsets(spacing: np.ndarray) -> np.ndarray:
    """Return the (N, 3) voxel offsets in the largest ball that fits within `SEARCH_RADIUS` voxels, shortest first."""
    offsets = np.indices((2 * SEARCH_RADIUS + 1,) * 3).reshape(3, -1).T - SEARCH_RADIUS
    lengths = _compute_norms(offsets * spacing)
    order = np.argsort(lengths)
    return offsets[order[lengths[order] < (SEARCH_RADIUS + 1) * spacing.min()]]


def _compute_norms(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", vectors, vectors))

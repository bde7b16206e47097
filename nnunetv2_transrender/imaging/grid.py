"""Reorientation, grid matching, cropping and slice planes. No function here interpolates.

nnU-Net assigns each voxel axis to the nearest anatomical direction. A tilt above 45 degrees swaps two axes, so a 2D
model would cut across the acquired slices. In the tilt functions, `axis` is anatomical: an index into `PLANES`.
"""

import itertools
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from nibabel.affines import apply_affine, from_matvec, voxel_sizes
from nibabel.orientations import apply_orientation, inv_ornt_aff, io_orientation

from nnunetv2_transrender.imaging.volume import ImageError, Volume, format_size

TOLERANCE_VOXELS = 0.25
"""Maximum voxel displacement between matching grids. Rounding in a qform can displace a corner by 0.2 voxels."""

SWAP_LPS_RAS = np.diag([-1.0, -1, 1, 1])  # converts between RAS (nibabel) and LPS (ITK, DICOM) coordinates

IDENTITY_ORIENTATION = np.array([[0, 1], [1, 1], [2, 1]])  # nibabel format: (output axis, direction) per input axis


class GridMismatchError(ImageError):
    """Raised when two voxel grids differ by more than a reorientation, so matching them would need interpolation."""


def reorient_to_ras(volume: Volume) -> Volume:
    """Permute and flip the axes of `volume` to the orientation closest to RAS."""
    orientation = io_orientation(volume.affine)
    affine = volume.affine @ inv_ornt_aff(orientation, volume.voxels.shape)
    return Volume(apply_orientation(volume.voxels, orientation), affine, repairs=volume.repairs)


def match_grid(volume: Volume, reference: Volume) -> Volume:
    """Reorient `volume` to the voxel order and affine of `reference`. Raises `GridMismatchError` if grids differ."""
    orientation = _find_orientation(volume, reference)
    if not np.array_equal(orientation, IDENTITY_ORIENTATION):
        volume = volume.with_repair("changed the voxel order", voxels=apply_orientation(volume.voxels, orientation))
    elif not np.allclose(volume.affine, reference.affine, atol=1e-4):
        volume = volume.with_repair("took the reference image's affine for the same grid")
    return replace(volume, affine=reference.affine, qform=None, header=None)


def match_mask(mask: Volume, grid: Volume, crop: bool = True) -> Volume:
    """Reorient `mask` to `grid` like `match_grid`, padding it with background if it covers only part of `grid`.

    With `crop`, a mask whose `may_overhang` is set is also cropped to `grid`, which must then be a whole scan's. Raises
    `GridMismatchError` if the voxels are not aligned, or cropping would remove most of the foreground.
    """
    if not crop:
        mask = replace(mask, may_overhang=False)
    if mask.voxels.size == 1 and not mask.voxels.any():  # Slicer saves an empty segmentation as one arbitrary voxel
        mask = replace(mask, affine=grid.affine, qform=None)
    if mask.voxels.size >= grid.voxels.size and not mask.may_overhang:
        return match_grid(mask, grid)
    start, extent = _locate_subgrid(mask, grid)
    if not start.any() and extent.voxels.shape == grid.voxels.shape:
        return match_grid(mask, grid)
    mask = match_grid(mask, extent)
    low, high = (np.clip(corner, 0, grid.voxels.shape) for corner in (start, start + mask.voxels.shape))
    voxels = np.zeros_like(grid.voxels, mask.voxels.dtype)
    inside = mask.voxels[tuple(map(slice, low - start, high - start))]
    voxels[tuple(map(slice, low, high))] = inside
    matched = Volume(voxels, grid.affine, repairs=mask.repairs)
    if inside.shape == mask.voxels.shape:
        return matched.with_repair("padded a cropped mask to its scan's grid")
    retained_count, foreground_count = np.count_nonzero(inside), np.count_nonzero(mask.voxels)
    if 2 * retained_count < foreground_count:
        raise GridMismatchError("the grids differ: most of the segmentation lies outside the scan")
    removed_count = foreground_count - retained_count
    return matched.with_repair(f"cropped the mask to its scan's grid, which left out {removed_count} marked voxels")


def _locate_subgrid(mask: Volume, grid: Volume) -> tuple[np.ndarray, Volume]:
    """Return the index in `grid` at which `mask` starts, and a zero volume for the subgrid that `mask` covers."""
    corners = list(itertools.product(*((0, length - 1) for length in mask.voxels.shape)))
    for source, target in itertools.product(_list_candidate_affines(mask), _list_candidate_affines(grid)):
        to_grid = np.linalg.solve(target, source)
        indices = np.rint(apply_affine(to_grid, corners)).astype(int)
        start, stop = indices.min(axis=0), indices.max(axis=0) + 1
        shift = from_matvec(np.eye(3), start)
        _, distance = _fit_orientation(np.linalg.solve(shift, to_grid), mask.voxels.shape, tuple(stop - start))
        is_inside = (start >= 0).all() and (stop <= grid.voxels.shape).all()
        if distance <= TOLERANCE_VOXELS and (is_inside or mask.may_overhang):
            return start, Volume(np.broadcast_to(0, stop - start), target @ shift)
    raise GridMismatchError(f"the grids differ: {_format_grid(mask)} against {_format_grid(grid)}")


def _find_orientation(volume: Volume, reference: Volume) -> np.ndarray:
    """Return the nibabel orientation that maps `volume` onto `reference`, trying all their candidate affines."""
    if volume.voxels.shape == reference.voxels.shape and np.array_equal(volume.affine, reference.affine):
        return IDENTITY_ORIENTATION
    fits = [
        _fit_orientation(np.linalg.solve(target, source), volume.voxels.shape, reference.voxels.shape)
        for source, target in itertools.product(_list_candidate_affines(volume), _list_candidate_affines(reference))
    ]
    orientations = [orientation for orientation, distance in fits if distance <= TOLERANCE_VOXELS]
    if not orientations:
        distance = fits[0][1]
        offset = f"; voxels lie up to {distance:.2f} voxels apart" if np.isfinite(distance) else ""
        raise GridMismatchError(f"the grids differ: {_format_grid(volume)} against {_format_grid(reference)}{offset}")
    sforms_agree = fits[0][1] <= TOLERANCE_VOXELS and np.array_equal(fits[0][0], IDENTITY_ORIENTATION)
    if not sforms_agree and any(not np.array_equal(orientation, orientations[0]) for orientation in orientations):
        raise ImageError("qform and sform give different voxel orders, so one would mirror the image; fix the header")
    return orientations[0]


def _list_candidate_affines(volume: Volume) -> list[np.ndarray]:
    """List the affines that other tools may derive from the header: many drop a shear or prefer the qform."""
    left, singular_values, right = np.linalg.svd(volume.affine[:3, :3] / volume.spacing)
    affines = [volume.affine]
    if not np.allclose(singular_values, 1):
        nearest_rotation = left @ right
        affines.append(from_matvec(nearest_rotation * volume.spacing, volume.affine[:3, 3]))
        affines += _list_unsheared_affines(volume)
    return affines if volume.qform is None else [*affines, volume.qform]


def _list_unsheared_affines(volume: Volume) -> list[np.ndarray]:
    """List the affines that result from stacking gantry-tilted slices along their normal.

    ITK preserves the length of the slice step. dcm2niix preserves the slice distance, and the position of either the
    first or the last slice.
    """
    along_row, along_column, step, origin = volume.affine[:3].T
    normal = np.cross(along_row, along_column)
    normal_step = normal * (step @ normal) / (normal @ normal)
    variants = [
        (normal_step * np.linalg.norm(step) / np.linalg.norm(normal_step), origin),
        (normal_step, origin),
        (normal_step, origin + (step - normal_step) * (volume.voxels.shape[2] - 1)),
    ]
    return [from_matvec(np.column_stack([along_row, along_column, step]), origin) for step, origin in variants]


def _fit_orientation(
    to_target: np.ndarray, shape: tuple[int, ...], target_shape: tuple[int, ...]
) -> tuple[np.ndarray, float]:
    """Return the orientation closest to the voxel-to-voxel affine `to_target`, and its maximum error in voxels."""
    orientation = io_orientation(to_target)
    if tuple(shape[axis] for axis in np.argsort(orientation[:, 0])) != target_shape:
        return orientation, np.inf
    # Use outer corners instead of voxel centres, so that an axis of length 1 is also checked.
    corners = np.array(list(itertools.product(*((-0.5, length - 0.5) for length in target_shape))))
    mapped_corners = apply_affine(to_target @ inv_ornt_aff(orientation, shape), corners)
    return orientation, float(np.abs(mapped_corners - corners).max())


def _format_grid(volume: Volume) -> str:
    return f"{format_size(volume.voxels.shape)} voxels of {format_size(volume.spacing)} mm"


def compute_bounding_box(*masks: np.ndarray) -> tuple[slice, ...]:
    """Return the slices that enclose the foreground of all 3D `masks`, or the first voxel if they are empty."""
    z_range = _find_nonzero_range(np.any([mask.any(axis=(0, 1)) for mask in masks], axis=0))
    footprint = np.any([mask[:, :, z_range].any(axis=2) for mask in masks], axis=0)
    return _find_nonzero_range(np.any(footprint, axis=1)), _find_nonzero_range(np.any(footprint, axis=0)), z_range


def crop_volume(volume: Volume, box: tuple[slice, ...]) -> Volume:
    """Crop `volume` to `box`, adjusting the affine so that world coordinates are preserved."""
    return Volume(volume.voxels[box], volume.affine @ from_matvec(np.eye(3), [side.start for side in box]))


def crop_to_foreground(mask: Volume) -> Volume:
    """Crop `mask` to the bounding box of its nonzero voxels."""
    return crop_volume(mask, compute_bounding_box(mask.voxels))


def compute_slice_areas(mask: np.ndarray, axis: int) -> np.ndarray:
    """Count the nonzero voxels of `mask` in each slice along `axis`."""
    return np.array([np.count_nonzero(plane) for plane in np.moveaxis(mask, axis, 0)])


def _find_nonzero_range(profile: np.ndarray) -> slice:
    indices = np.flatnonzero(profile)
    return slice(indices[0], indices[-1] + 1) if len(indices) else slice(0, 1)


PLANES = ("sagittal", "coronal", "axial")
SAGITTAL, CORONAL, AXIAL = range(len(PLANES))
THICK_SLICE_RATIO = 1.25  # minimum ratio of slice spacing to in-plane spacing
MAX_TILT_DEGREES = 52
MAX_THICK_TILT_DEGREES = 65
"""A larger tilt means another acquisition plane. Thick slices get a higher limit, since reslicing harms them more."""


def get_anatomical_axis(direction: str) -> int:
    """Return the index into `PLANES` for the axis code `direction`, one of the letters L, R, P, A, I and S."""
    return "LRPAIS".index(direction) // 2


def find_cohort_slice_axis(affines: Iterable[np.ndarray]) -> int:
    """Return the anatomical axis along which nnU-Net will slice a cohort: the coarsest, or axial on a tie."""
    spacings = []
    for affine in affines:
        if _compute_tilt_degrees(affine, AXIAL) <= MAX_TILT_DEGREES:
            affine = compute_untilted_affine(affine, AXIAL)
        spacings.append(voxel_sizes(affine)[np.argsort(io_orientation(affine)[:, 0])])
    return AXIAL - int(np.median(spacings, axis=0).round(4)[::-1].argmax())


def is_tilted(affine: np.ndarray, axis: int) -> bool:
    """Return whether the slices were acquired in the plane of `axis`, but nnU-Net would assign them to another."""
    limit = MAX_TILT_DEGREES if _find_thick_axis(affine) is None else MAX_THICK_TILT_DEGREES
    nearest_axis = io_orientation(affine)[_find_acquisition_axis(affine), 0]
    return nearest_axis != axis and _compute_tilt_degrees(affine, axis) <= limit


def compute_untilted_affine(affine: np.ndarray, axis: int) -> np.ndarray:
    """Rotate `affine` by the smallest angle that puts its slices in the plane of `axis`, if `is_tilted`."""
    if not is_tilted(affine, axis):
        return affine
    normal = _compute_slice_normal(affine)
    target = np.eye(3)[axis] * np.sign(normal[axis])
    cross = np.outer(target, normal) - np.outer(normal, target)
    return from_matvec(np.eye(3) + cross + cross @ cross / (1 + normal @ target)) @ affine  # Rodrigues' formula


def remove_tilt(volume: Volume, axis: int) -> Volume:
    """Give `volume` an untilted affine with the same centre, so that nnU-Net's reader slices it as acquired."""
    affine = compute_untilted_affine(volume.affine, axis).copy()
    centre = (np.array(volume.voxels.shape) - 1) / 2
    affine[:3, 3] += apply_affine(volume.affine, centre) - apply_affine(affine, centre)
    tilt = _compute_tilt_degrees(volume.affine, axis)
    repair = f"turned the sform by {tilt:.0f} degrees, so that it is sliced as acquired"
    return volume.with_repair(repair, affine=affine, qform=None, header=None, acquired_affine=volume.affine)


def _find_thick_axis(affine: np.ndarray) -> int | None:
    """Return the voxel axis whose spacing is at least `THICK_SLICE_RATIO` times the median, or None."""
    sizes = voxel_sizes(affine)
    return int(sizes.argmax()) if sizes.max() >= THICK_SLICE_RATIO * np.median(sizes) else None


def _find_acquisition_axis(affine: np.ndarray) -> int:
    """Return the voxel axis along which slices were acquired: the thick axis if there is one, otherwise the last."""
    thick_axis = _find_thick_axis(affine)
    return 2 if thick_axis is None else thick_axis


def _compute_slice_normal(affine: np.ndarray) -> np.ndarray:
    normal = np.cross(*np.delete(affine[:3, :3].T, _find_acquisition_axis(affine), axis=0))
    return normal / np.linalg.norm(normal)


def _compute_tilt_degrees(affine: np.ndarray, axis: int) -> float:
    return float(np.degrees(np.arccos(min(abs(_compute_slice_normal(affine)[axis]), 1))))

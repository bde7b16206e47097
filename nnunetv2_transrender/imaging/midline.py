"""Estimation of the midsagittal plane as the plane of best mirror symmetry."""

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage, optimize

from nnunetv2_transrender.imaging.volume import Volume

MIDLINE_SPACING_MM = 3.0
MIN_HEAD_WIDTH_MM = 100  # a narrower image may show a single hemisphere
MIN_CORRELATION = 0.8
MAX_TILT_RADIANS = np.radians(35)
POSE_TOLERANCE = 0.03
"""Two starts must agree within this (about 3 mm at the scalp), since a round head has spurious local optima."""
_INITIAL_POSES = np.radians([(0, 0, 0), (-20, 0, 0), (20, 0, 0), (0, -20, 0), (0, 20, 0)])
_SAMPLE_COUNT = 2000


def find_midline(scan: Volume, lesion: np.ndarray) -> np.ndarray | None:
    """Fit the midsagittal plane (a, b, c, d), where ax + by + cz + d is a point's distance to its right in mm.

    `scan` and the boolean `lesion` are in RAS order. Lesion voxels are excluded, since they are asymmetric. Returns
    None if the scan does not show a whole head or the fit is unreliable.
    """
    steps = [max(1, round(MIDLINE_SPACING_MM / size)) for size in scan.spacing]
    subsampling, affine = tuple(slice(None, None, step) for step in steps), scan.affine @ np.diag([*steps, 1])
    voxels, healthy = scan.voxels[subsampling].astype(np.float32), ~lesion[subsampling]
    bright = voxels > voxels.mean()
    head = apply_affine(affine, np.argwhere(bright))
    if not (bright & healthy).any() or np.ptp(head[:, 0]) < MIN_HEAD_WIDTH_MM:
        return None
    # Saturate tissue intensities, so that the head outline and CSF drive the fit and the bias field does not.
    saturated = np.interp(voxels, (voxels.min(), np.percentile(voxels[bright], 30)), (0, 1))
    image = ndimage.gaussian_filter(saturated, 1)
    sample_indices = np.argwhere(ndimage.binary_dilation(bright, iterations=3) & healthy)
    sample_indices = np.random.default_rng(0).permutation(sample_indices)[:_SAMPLE_COUNT]
    points, values, centre = apply_affine(affine, sample_indices), image[tuple(sample_indices.T)], head.mean(axis=0)
    valid_mask, to_voxels = healthy.view(np.uint8), np.linalg.inv(affine)

    def compute_plane(pose: np.ndarray) -> np.ndarray:
        normal = np.array([1, *np.tan(pose[:2])])
        normal /= np.linalg.norm(normal)
        return np.append(normal, -normal @ centre - 100 * pose[2])  # a radian moves the head's edge about 100 mm

    def sample_mirrored(pose: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the intensity at each point's reflection, and whether that is inside the scan and not lesion."""
        coefficients = compute_plane(pose)
        reflected = points - 2 * np.outer(points @ coefficients[:3] + coefficients[3], coefficients[:3])
        coordinates = apply_affine(to_voxels, reflected).T
        is_valid = ndimage.map_coordinates(valid_mask, coordinates, order=0, mode="grid-constant") > 0
        return ndimage.map_coordinates(image, coordinates, order=1, mode="nearest"), is_valid

    def compute_residuals(pose: np.ndarray) -> np.ndarray:
        opposite, is_valid = sample_mirrored(pose)
        return (values - opposite) * is_valid * np.sqrt(len(is_valid) / max(1, is_valid.sum()))

    fits = (optimize.least_squares(compute_residuals, start, ftol=1e-4, max_nfev=30) for start in _INITIAL_POSES)
    pose, second_pose, *_ = (fit.x for fit in sorted(fits, key=lambda fit: fit.cost))
    if np.abs(pose - second_pose).max() > POSE_TOLERANCE or np.abs(pose[:2]).max() > MAX_TILT_RADIANS:
        return None
    opposite, is_valid = sample_mirrored(pose)
    if is_valid.mean() < 0.5 or not (np.ptp(values[is_valid]) and np.ptp(opposite[is_valid])):
        return None
    return compute_plane(pose) if np.corrcoef(values[is_valid], opposite[is_valid])[0, 1] >= MIN_CORRELATION else None

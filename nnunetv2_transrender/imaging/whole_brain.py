"""Detection of a brain mask that was given as a lesion mask."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from nnunetv2_transrender.imaging.grid import compute_bounding_box, reorient_to_ras
from nnunetv2_transrender.imaging.volume import ImageError, Volume

MIN_BRAIN_ML = 100  # a preterm newborn's brain, or a few slices of an adult's
MIN_ADULT_BRAIN_ML = 550
ADULT_BRAIN_DIAMETERS_MM = (100, 230)  # of the largest axial section; one hemisphere is narrower
MIN_ELLIPSE_DICE = 0.85  # real brains have about 0.95
MIN_TISSUE_FRACTION = 0.75
_TISSUE_THRESHOLD = 0.1  # of the range from the minimum to the typical tissue intensity


def is_whole_brain(mask: Volume, read_scan: Callable[[], Volume | None] = lambda: None) -> bool:
    """Return whether the nonzero voxels of `mask` fill a brain.

    Their largest axial section must be an ellipse. It must either be as large as an adult's brain, or the mask must
    hold most of the tissue in its scan. `read_scan` is called only for that last test.
    """
    if (volume_ml := np.count_nonzero(mask.voxels) * mask.voxel_ml) < MIN_BRAIN_ML:
        return False
    mask = replace(mask, voxels=mask.voxels > 0)
    ras = reorient_to_ras(mask)
    section = ras.voxels[:, :, ras.voxels.sum(axis=(0, 1)).argmax(), None]
    section = section[compute_bounding_box(section)][:, :, 0]
    x, y = ((np.arange(size) + 0.5) / size - 0.5 for size in section.shape)
    ellipse = np.hypot(x[:, None], y) < 0.5
    if 2 * (section & ellipse).sum() < MIN_ELLIPSE_DICE * (section.sum() + ellipse.sum()):
        return False
    width, length = sorted(np.multiply(section.shape, ras.spacing[:2]))
    if (
        volume_ml >= MIN_ADULT_BRAIN_ML
        and ADULT_BRAIN_DIAMETERS_MM[0] <= width <= length <= ADULT_BRAIN_DIAMETERS_MM[1]
    ):
        return True
    if not (scan := read_scan()):
        return False
    # Volumes are compared, rather than voxels, since a 3D Slicer segmentation may be cropped.
    low, typical = float(scan.voxels.min()), float(np.median(scan.voxels[scan.voxels >= scan.voxels.mean()]))
    tissue_ml = np.count_nonzero(scan.voxels > low + _TISSUE_THRESHOLD * (typical - low)) * scan.voxel_ml
    return bool(volume_ml >= MIN_TISSUE_FRACTION * tissue_ml > 0)


def check_lesion_extent(lesion: Volume, read_scan: Callable[[], Volume | None]) -> None:
    """Raise `ImageError` if `is_whole_brain` holds for the mask `lesion`."""
    if is_whole_brain(lesion, read_scan):
        raise ImageError(
            f"the mask fills the brain ({np.count_nonzero(lesion.voxels) * lesion.voxel_ml:,.0f} mL), so it is a brain "
            "mask and not a lesion mask. For another structure, name its label in dataset.json or with --label"
        )

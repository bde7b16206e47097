"""A symmetric head with a DWI and an ADC map of known values, stored in RAS order."""

import numpy as np
from nibabel.affines import from_matvec

from nnunetv2_transrender.imaging.volume import Volume

SHAPE, SPACING = (36, 44, 16), (4.0, 4.0, 6.0)  # a voxel holds 0.096 mL
AFFINE = from_matvec(np.diag(SPACING), -(np.array(SHAPE) - 1) * SPACING / 2)
LEFT_BOX, RIGHT_BOX = np.s_[7:10, 12:15, 7:9], np.s_[26:28, 28:30, 8]  # of 18 and 4 voxels


def make_box_mask(*boxes):
    """Return a uint8 mask of `SHAPE` that is 1 in each of `boxes`."""
    mask = np.zeros(SHAPE, np.uint8)
    for box in boxes:
        mask[box] = 1
    return mask


def make_diffusion_head():
    """Return the scans by channel. The ADC is 800e-6 mm²/s, with 400 in `LEFT_BOX` and 720 in `RIGHT_BOX`."""
    offsets = np.moveaxis(np.indices(SHAPE), 0, -1) - (np.array(SHAPE) - 1) / 2
    brain, fluid = (np.linalg.norm(offsets / radii, axis=-1) < 1 for radii in ((15, 20, 7), (3, 9, 2)))
    dwi, adc = 300.0 * brain - 200 * fluid, 800.0 * brain + 2200 * fluid
    for box, value in ((LEFT_BOX, 400), (RIGHT_BOX, 720)):
        dwi[box], adc[box] = 700, value
    return {"dwi": Volume(dwi.astype(np.float32), AFFINE), "adc": Volume(adc.astype(np.float32), AFFINE)}

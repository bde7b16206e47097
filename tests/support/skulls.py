"""Adds a synthetic skull and scalp to skull-stripped phantoms."""

import nibabel as nib
import numpy as np
from scipy import ndimage

SKULL_PADDING = [(5, 5), (5, 5), (0, 0)]


def add_skull(dwi, adc, seed=0):
    """Return NIfTI images (dwi, adc, brain mask), padded by `SKULL_PADDING` and with bone, scalp and noisy air."""
    rng = np.random.default_rng(seed)
    voxels = [np.pad(image.get_fdata(dtype=np.float32), SKULL_PADDING) for image in (dwi, adc)]
    brain = voxels[0] != 0
    distance = ndimage.distance_transform_edt(~brain, dwi.header.get_zooms())
    scalp, noise = (distance > 10) & (distance < 16), np.abs(rng.normal(size=(2, *brain.shape)))
    surroundings = 200 * scalp + 25 * noise[0], np.where(scalp, 0.4, noise[1])
    arrays = [
        np.where(brain, inside, outside).astype(np.float32)
        for inside, outside in zip(voxels, surroundings, strict=True)
    ]
    return [nib.Nifti1Image(array, dwi.affine) for array in (*arrays, brain.astype(np.uint8))]

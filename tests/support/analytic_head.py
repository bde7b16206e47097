"""An analytic head in two contrasts, which can be sampled on any grid and in any pose."""

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from scipy.spatial.transform import Rotation

from nnunetv2_transrender.imaging.volume import Volume

# Centre and radii in millimetres, then the brightness in each contrast. Later ellipsoids overwrite earlier ones.
HEAD_ELLIPSOIDS = [
    ((0, 0, 0), (56, 70, 44), {"dwi": 300, "flair": 700}),
    ((0, -4, 2), (42, 54, 30), {"dwi": 450, "flair": 400}),
    ((11, 4, 6), (6, 24, 9), {"dwi": 80, "flair": 100}),
    ((-9, -8, 4), (5, 16, 7), {"dwi": 80, "flair": 100}),
    ((-30, 22, 12), (17, 21, 15), {"dwi": 900, "flair": 550}),
    ((20, -40, -20), (18, 14, 12), {"dwi": 150, "flair": 900}),
]


def make_rigid_affine(degrees, millimetres):
    """Return the 4×4 matrix of a rotation by the Euler angles `degrees` and a translation by `millimetres`."""
    return from_matvec(Rotation.from_euler("xyz", degrees, degrees=True).as_matrix(), millimetres)


def make_analytic_head(contrast, spacing, moved_by=None):
    """Return the head as a `Volume` in the `contrast` "dwi" or "flair", transformed by the affine `moved_by`."""
    shape = np.ceil(np.divide((160, 190, 130), spacing)).astype(int)
    affine = from_matvec(np.diag(spacing), -(shape - 1) * spacing / 2)
    to_head = affine if moved_by is None else np.linalg.solve(moved_by, affine)
    points = apply_affine(to_head, np.moveaxis(np.indices(shape), 0, -1))
    voxels = np.zeros(shape)
    for centre, radii, brightness in HEAD_ELLIPSOIDS:
        depth = (1 - np.linalg.norm((points - centre) / radii, axis=-1)) * min(radii)
        voxels += np.clip(depth / 3 + 0.5, 0, 1) * (brightness[contrast] - voxels)
    voxels *= np.random.default_rng(0).normal(1, 0.03, shape)
    return Volume(voxels.astype(np.float32), affine)

"""Writers of small BIDS trees, and a simulated head with a brain of adult size."""

import numpy as np

from tests.support.synthetic_scans import save_test_nifti

HEAD_SHAPE = (40, 48, 20)
HEAD_AFFINE = np.diag([4.0, 4, 7, 1])


def make_ellipsoid(radii_mm, centre_mm=(0, 0, 0)):
    """Return a uint8 mask of an ellipsoid on the head's grid, whose centre is the origin of `centre_mm`."""
    position = (np.moveaxis(np.indices(HEAD_SHAPE), 0, -1) - np.divide(HEAD_SHAPE, 2) + 0.5) * HEAD_AFFINE.diagonal()[
        :3
    ]
    return (np.linalg.norm((position - centre_mm) / radii_mm, axis=-1) < 1).astype(np.uint8)


BRAIN, LESION = make_ellipsoid((66, 82, 56)), make_ellipsoid((14, 20, 14), (30, 0, 0))


def save_head_image(path, voxels):
    """Save `voxels` on the head's grid, and return `path`."""
    return save_test_nifti(path, voxels, HEAD_AFFINE)


def make_head_scan(seed=0, brain=BRAIN):
    """Return a skull-stripped scan of noise inside `brain`."""
    return (np.random.default_rng(seed).uniform(200, 400, HEAD_SHAPE) * brain).astype(np.float32)


def create_files(root, names):
    """Create an empty file at each of the relative paths `names`, and return `root`."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root

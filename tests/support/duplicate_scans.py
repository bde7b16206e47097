"""Scans of different patients that are as similar as registered ones, and transforms that produce duplicates."""

import numpy as np
from scipy.ndimage import gaussian_filter

SHAPE = (24, 28, 22)
_BRAIN = np.linalg.norm(np.moveaxis(np.indices(SHAPE), 0, -1) / SHAPE - 0.5, axis=-1) < 0.48
_TEMPLATE = 500 + 1500 * gaussian_filter(np.random.default_rng(0).normal(size=SHAPE), 1.5)


def make_registered_scan(rng):
    """Return a shared template plus noise that is unique to one patient."""
    return (_BRAIN * (_TEMPLATE + rng.normal(0, 30, SHAPE))).astype(np.float32)


def _quantize_to_8_bits(voxels, _):
    return np.rint(np.interp(voxels, (voxels.min(), np.percentile(voxels, 99.5)), (0, 255))).astype(np.uint8)


def _crop_randomly(voxels, rng):
    return voxels[tuple(slice(rng.integers(3), length - rng.integers(1, 3)) for length in voxels.shape)]


def _reorient_randomly(voxels, rng):
    return np.flip(voxels.transpose(rng.permutation(3)), np.flatnonzero(rng.integers(2, size=3)))


DUPLICATE_TRANSFORMS = {
    "requantised": lambda voxels, _: np.rint(voxels * (1000 / voxels.max())).astype(np.int16),
    "8 bits": _quantize_to_8_bits,
    "rescaled": lambda voxels, rng: voxels * np.float32(10 ** rng.uniform(-3, 3)),
    "offset": lambda voxels, _: voxels + np.float32(0.3) * voxels.max(),
    "cropped": _crop_randomly,
    "padded": lambda voxels, rng: np.pad(voxels, rng.integers(1, 5, (3, 2))),
    "shifted": lambda voxels, rng: np.roll(voxels, rng.integers(-2, 3, 3), (0, 1, 2)),
    "reoriented": _reorient_randomly,
}


def make_duplicate_scan(voxels, rng):
    """Apply each of `DUPLICATE_TRANSFORMS` to `voxels` with probability 0.5."""
    for transform in DUPLICATE_TRANSFORMS.values():
        if rng.random() < 0.5:
            voxels = transform(voxels, rng)
    return voxels

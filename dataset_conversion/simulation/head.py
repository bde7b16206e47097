"""Anatomy of one head phantom: the ICBM152 template, deformed, aged and resampled to a scanner's grid.

Maps have shape (X, Y, Z) and lengths are in mm. Landmarks are in MNI space, and apply to both hemispheres.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import distribution
from typing import Any, cast

import cc3d
import nibabel as nib
import numpy as np
from numpy.random import Generator
from scipy import ndimage
from scipy.spatial.transform import Rotation

Vector3 = tuple[float, float, float]

CEREBELLUM = (22, -64, -38), (34, 26, 20)
_CISTERN_MM = 10  # the brain's surface spans gaps of up to this radius
_BASAL_CISTERNS = (0, -3, -24), (20, 22, 18)  # fluid that the template omits
_CENTRE = (0, -18, 6)
_TEMPLATE_FILE = "nilearn/datasets/data/mni_icbm152_{}_tal_nlin_sym_09a_converted.nii.gz"
_TEMPLATE_ORIGIN = (-98, -134, -72)


@dataclass(frozen=True)
class BrainTemplate:
    """The tissue maps and distance maps of the ICBM152 template."""

    grey: np.ndarray  # probability from 0 to 255, on a 1 mm grid
    white: np.ndarray
    depth: np.ndarray  # signed distance below the brain's surface, on a 2 mm grid
    ventricle_distance: np.ndarray  # on a 2 mm grid

    @classmethod
    def from_nilearn(cls) -> "BrainTemplate":
        """Read the template from nilearn's data files, without importing nilearn, which takes seconds."""
        files = (distribution("nilearn").locate_file(_TEMPLATE_FILE.format(name)) for name in ("gm", "wm", "t1"))
        grey, white, t1 = (cast(Any, nib.load(str(file))).dataobj.get_unscaled() for file in files)
        coarse = np.s_[::2, ::2, ::2]
        outside = _compute_distance_map(np.pad(t1[coarse] > 0, pad := _CISTERN_MM // 2 + 1))
        depth = (_compute_distance_map(outside > _CISTERN_MM) - outside.clip(_CISTERN_MM))[(np.s_[pad:-pad],) * 3]
        fluid = (grey[coarse] / 255 + white[coarse] / 255 < 0.3) & (depth > 18)
        middle, floor = -_TEMPLATE_ORIGIN[0] // 2, (6 - _TEMPLATE_ORIGIN[2]) // 2
        fluid[middle - 1 : middle + 2] = fluid[..., :floor] = False  # disconnects the fissure and the cisterns
        return cls(grey, white, depth, _compute_distance_map(cc3d.largest_k(fluid, 2, connectivity=6) > 0))


class HeadPhantom:
    """A random head. `tissue_fraction` is each voxel's non-fluid part, and `white_fraction` the white matter in it."""

    def __init__(self, template: BrainTemplate, shape: Sequence[int], spacing: Vector3, rng: Generator) -> None:
        self.rng, self.spacing, self.shape = rng, np.array(spacing), tuple(shape)
        self.axes = [(np.arange(n, dtype=np.float32) - (n - 1) / 2) * mm for n, mm in zip(shape, spacing, strict=True)]
        x, self.y, self.z = coordinates = self._sample_template_coordinates()
        self.is_right, self.lateral = x > 0, np.abs(x)

        index = [axis - origin for axis, origin in zip(coordinates, _TEMPLATE_ORIGIN, strict=True)]
        nearest = np.ravel_multi_index([(i + 0.5).astype(int) for i in index], template.grey.shape, "clip", "F")
        grey, white = (fraction.ravel("F")[nearest] / np.float32(255) for fraction in (template.grey, template.white))
        self.depth, self.ventricle_distance = (
            ndimage.map_coordinates(distance, [i / 2 for i in index], order=1, mode="nearest")
            for distance in (template.depth, template.ventricle_distance)
        )
        self.depth += (2 - self.depth).clip(0) * apply_ramp(self.compute_proximity(*_BASAL_CISTERNS) - 0.35, 0.2)
        self.age = self.uniform(0, 1)
        # The template is an average, which lacks an individual's cortical folds.
        cortex = apply_ramp(20 - self.depth, 10) * (1 - white**2) * (1 - 0.7 * self.compute_proximity(*CEREBELLUM))
        fold_distance = np.abs(self.sample_noise(self.uniform(4, 6)))
        folding = cortex * self.uniform(0.5, 1.3) * (fold_distance.clip(max=1.3) - 0.5)
        self.white_fraction = apply_ramp(white - grey + folding + 0.1 * self.sample_noise(2), self.uniform(0.6, 1.4))
        sulci = 0.4 + 0.35 * self.age + 0.05 * self.sample_noise(15) + 0.07 * self.sample_noise(2.5) * (1 - white)
        self.tissue_fraction = apply_ramp(grey + white - sulci, self.uniform(0.3, 0.6))
        in_sulcus = apply_ramp(0.05 + 0.1 * self.age - fold_distance, 0.3)
        self.tissue_fraction *= 1 - cortex * self.uniform(0.3, 0.8) * in_sulcus
        widening = 7 * self.age * self.uniform(0, 1) * (1 + 0.25 * self.sample_noise(15))
        self.tissue_fraction *= apply_ramp(self.ventricle_distance - widening, 2)
        self.tissue_fraction[self.depth < -2] = 0

    def uniform(self, low: float, high: float) -> float:
        """Sample a number uniformly between `low` and `high`."""
        return float(self.rng.uniform(low, high))

    def log_uniform(self, low: float, high: float) -> float:
        """Sample a number log-uniformly between `low` and `high`."""
        return low * (high / low) ** self.uniform(0, 1)

    def sample_bool(self, probability: float) -> bool:
        """Return True with the given `probability`."""
        return self.uniform(0, 1) < probability

    def sample_noise(self, width: float) -> np.ndarray:
        """Sample a Gaussian random field of unit variance, with a correlation length of about `width`."""
        knots = [np.arange(axis[0] - width, axis[-1] + 2 * width, 1.5 * width, dtype=np.float32) for axis in self.axes]
        field = self.rng.standard_normal([len(positions) for positions in knots], np.float32)
        for axis, positions in zip(self.axes, knots, strict=True):
            weights = np.exp(-0.5 * np.minimum(((axis - positions[:, None]) / width) ** 2, 50))
            field = np.tensordot(field, weights / np.linalg.norm(weights, axis=0), (0, 0))
        return field

    def compute_proximity(self, landmark: Vector3, radii: Vector3) -> np.ndarray:
        """Return a Gaussian map that is 1 at `landmark` and 1/e at `radii` from it, in both hemispheres."""
        offsets = zip((self.lateral, self.y, self.z), landmark, radii, strict=True)
        return np.exp(-np.minimum(sum(((axis - centre) / radius) ** 2 for axis, centre, radius in offsets), 30))

    def sample_blobs(self, seed_mask: np.ndarray, count: int, radii: tuple[float, float]) -> np.ndarray:
        """Return each voxel's fraction inside `count` rough ellipsoids, centred at random in `seed_mask`."""
        fractions = np.zeros(self.shape, np.float32)
        if not (count and seed_mask.any()):
            return fractions
        fine, coarse = self.sample_noise(2.5), self.sample_noise(8)
        for seed_index in self.rng.choice(np.flatnonzero(seed_mask), count):
            radius = self.log_uniform(*radii)
            centre = np.unravel_index(seed_index, self.shape) + self.rng.uniform(-0.5, 0.5, 3)
            extent = 2.2 * radius / self.spacing + 1
            box = tuple(slice(max(int(c - r), 0), int(c + r) + 1) for c, r in zip(centre, extent, strict=True))
            indices = np.moveaxis(np.indices(fractions[box].shape), 0, -1) + [side.start for side in box]
            offsets = (indices - centre) * self.spacing
            stretch = self._sample_rotation((180, 180, 180)) * np.exp(self.rng.uniform(-0.4, 0.4, 3))
            fine_mm, coarse_mm = min(0.2 * radius, self.uniform(0.5, 2.5)), self.uniform(0, 0.22) * radius
            roughness = fine_mm * fine[box] + coarse_mm * coarse[box]
            inside = radius + roughness - np.linalg.norm(offsets @ stretch, axis=-1)
            fractions[box] = np.maximum(fractions[box], apply_ramp(inside, self.spacing[0]))
        return fractions

    def _sample_template_coordinates(self) -> list[np.ndarray]:
        """Return each voxel's MNI coordinates under a random affine transform and a smooth deformation."""
        # The template is a tenth larger than most brains, and slices are tilted mostly about the left-right axis.
        matrix = self._sample_rotation((16, 5, 7)) * self.uniform(1.05, 1.17) * self.rng.uniform(0.96, 1.06, 3)
        grid = np.meshgrid(*self.axes, indexing="ij", sparse=True)
        return [
            sum(float(weight) * axis for weight, axis in zip(row, grid, strict=True))
            + (centre + self.uniform(-3, 3))
            + (2 * self.sample_noise(22) + 1.1 * self.sample_noise(6))
            for row, centre in zip(matrix, _CENTRE, strict=True)
        ]

    def _sample_rotation(self, degrees: Vector3) -> np.ndarray:
        """Sample a rotation matrix with Euler angles within ±`degrees`."""
        return Rotation.from_euler("xyz", self.rng.uniform(-1, 1, 3) * degrees, degrees=True).as_matrix()


def apply_ramp(values: np.ndarray, width: float) -> np.ndarray:
    """Map `values` to [0, 1] with a linear ramp of the given `width`, centred at zero."""
    return np.clip(values / float(width) + 0.5, 0, 1)


def _compute_distance_map(mask: np.ndarray) -> np.ndarray:
    """Return each voxel's distance to `mask` in mm, on a 2 mm grid."""
    return ndimage.distance_transform_edt(~mask, 2).astype(np.float32)

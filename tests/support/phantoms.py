"""Synthetic heads of any size in the layout of ISLES 2022, for timings and tests. A network learns them in seconds."""

from pathlib import Path

import numpy as np
from scipy.ndimage import gaussian_filter

from nnunetv2_transrender.imaging.io import write_volume
from nnunetv2_transrender.imaging.volume import Volume

SHAPE = (56, 64, 16)
SPACING_MM = (2.75, 2.75, 6.0)
HEAD_RADII_MM = (66, 80, 58)
# DWI and ADC of white matter, grey matter and fluid; acute infarcts are bright on DWI and dark on ADC.
WHITE, GREY, FLUID, INFARCT = np.array([[330, 0.75], [420, 0.9], [120, 3.0], [700, 0.5]])
NOISE = (30, 0.1)


def write_phantoms(directory: Path, count: int, shape: tuple[int, int, int] = SHAPE, seed: int = 0) -> list[list[str]]:
    """Write `count` cases and return [name, DWI, ADC, mask paths] for each. `shape` changes only the voxel size."""
    spacing = np.multiply(SPACING_MM, SHAPE) / shape
    affine = np.diag([*spacing, 1.0])
    affine[:3, 3] = -spacing * (np.array(shape) - 1) / 2
    position = np.moveaxis(np.indices(shape), 0, -1) * spacing + affine[:3, 3]

    rng, rows = np.random.default_rng(seed), []
    for number in range(1, count + 1):
        subject = f"sub-strokecase{number:04d}"
        scans, masks = directory / subject / "ses-0001" / "dwi", directory / "derivatives" / subject / "ses-0001"
        images, mask = _simulate_phantom(position, spacing, rng)
        rows.append([subject])
        for parent, suffix, voxels in (
            (scans, "dwi", images[..., 0]),
            (scans, "adc", images[..., 1]),
            (masks, "msk", mask),
        ):
            parent.mkdir(parents=True, exist_ok=True)
            write_volume(file := parent / f"{subject}_ses-0001_{suffix}.nii.gz", Volume(voxels, affine))
            rows[-1].append(file.relative_to(directory).as_posix())
    return rows


def _simulate_phantom(
    position: np.ndarray, spacing: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return (X, Y, Z, 2) images and the (X, Y, Z) lesion mask, from each voxel's `position` in millimetres."""

    def sample_texture(scale_mm: float) -> np.ndarray:
        field = gaussian_filter(rng.normal(size=position.shape[:3]), scale_mm / spacing, mode="wrap")
        return field / field.std()

    def compute_distance(centre: tuple[float, ...] | np.ndarray, radii: tuple[float, ...] | np.ndarray) -> np.ndarray:
        return np.linalg.norm((position - centre) / radii, axis=-1)

    head_radii = np.multiply(HEAD_RADII_MM, rng.uniform(0.92, 1.05, 3))
    depth = compute_distance((0, 0, 0), head_radii) + 0.01 * sample_texture(12)
    brain, gyri = depth < 1, sample_texture(3)
    fissure = (np.abs(position[..., 0]) < 2) & (depth > 0.5)
    ventricle_distance = np.minimum(*(compute_distance((side, -2, 4), (6, 28, 16)) for side in (-10, 10)))
    ventricles = ventricle_distance + 0.1 * sample_texture(8) < 1
    fluid = ventricles | fissure | (depth + 0.06 * gyri > 1.02)

    lesion = np.zeros_like(brain)
    centres, boundary_noise = position[(depth < 0.7) & (np.abs(position[..., 0]) > 22)], 0.2 * sample_texture(5)
    for radius in (rng.uniform(13, 26), *rng.uniform(5, 8, rng.integers(3))):
        lesion |= compute_distance(rng.choice(centres), radius * rng.uniform(0.8, 1.25, 3)) + boundary_noise < 1
    lesion &= brain & ~fluid

    images = np.tile(WHITE, (*brain.shape, 1))
    images[depth + 0.09 * gyri > 0.78] = GREY
    images[fluid] = FLUID
    images[lesion] += rng.uniform(0.6, 1) * (INFARCT - images[lesion])
    images = gaussian_filter(images, 0.5, axes=(0, 1)) * (1 + 0.05 * sample_texture(25))[..., None]
    images += NOISE * rng.normal(size=images.shape)
    return (images * brain[..., None]).astype(np.float32), lesion.astype(np.uint8)

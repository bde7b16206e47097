"""Measures of the apparent diffusion coefficient (ADC) in a case's lesions, and inference of the ADC map's unit."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage

from nnunetv2_transrender.imaging.modality import Modality
from nnunetv2_transrender.imaging.volume import Volume
from nnunetv2_transrender.lesions.components import Components

CORE_THRESHOLD = 620  # in 1e-6 mm²/s, like every physical ADC in this module
UNKNOWN_UNIT = "unknown"
MIN_PARENCHYMA_ADC = 600
CSF_FACTOR = 1.5  # mirrored voxels above this multiple of the parenchyma's ADC are cerebrospinal fluid
MIN_SIGNAL_FRACTION = 0.4  # mirrored voxels below this fraction of the parenchyma's signal are outside the brain
NEIGHBOURHOOD_MM = 10  # a reflection outside the parenchyma takes the mean of that within a cube of this width
MIN_MIRRORED_FRACTION = 0.25  # of a lesion's voxels, which need a mirrored value for it to get a ratio


class AdcUnit(NamedTuple):
    """A unit in which ADC maps are stored, and the upper limits, in 1e-6 mm²/s, within which it is inferred."""

    name: str
    scale: float  # converts stored values to 1e-6 mm²/s
    max_parenchyma: float
    max_tissue: float = np.inf


# The limits exclude a map that was normalised to a median of 1 or 1000. 1e-5 mm²/s is absent, since it cannot be told
# from an 8-bit map, or one normalised to 100.
_UNITS = (AdcUnit("mm2/s", 1e6, 1300), AdcUnit("1e-3 mm2/s", 1e3, 900, 950), AdcUnit("1e-6 mm2/s", 1, 900))


class AdcMeasures(NamedTuple):
    """The ADC of one lesion or of a whole mask. None marks a value that cannot be measured."""

    mean: float | None = None
    ratio: float | None = None  # of `mean` to the mean of the mirrored parenchyma
    core_ml: float | None = None  # the volume below `CORE_THRESHOLD`


def measure_adc(
    scans: Mapping[str, Volume], brain: Volume | None, components: Components, midline: np.ndarray | None
) -> tuple[str, list[AdcMeasures]]:
    """Return the stored unit, and the measures of the whole mask followed by those of each lesion.

    `scans` and `brain` share the mask's grid, and `midline` is a result of `find_midline`. Both results are empty if
    no channel is a usable ADC map. Voxels without a positive ADC count as missing data.
    """
    by_modality = {Modality.from_name(name): scan for name, scan in reversed(list(scans.items()))}
    if (adc := by_modality.get(Modality.ADC)) is None:
        return "", []
    signal, index = by_modality.get(Modality.TRACE, adc).voxels, tuple(components.indices.T)
    is_tissue = (brain.voxels != 0 if brain else signal > signal.mean()) & (adc.voxels > 0)
    is_tissue[index] = False
    if not is_tissue.any():
        return "", []
    tissue_adc, tissue_signal = adc.voxels[is_tissue], signal[is_tissue]
    # Fluid and scalp are dark in a trace image, so its brighter half is parenchyma.
    is_parenchyma = tissue_signal >= (np.median(tissue_signal) if Modality.TRACE in by_modality else 0)
    parenchyma_adc = float(np.median(tissue_adc[is_parenchyma]))
    unit = infer_adc_unit(parenchyma_adc, float(np.median(tissue_adc)), float(adc.voxels.max()))

    values = adc.voxels[index].astype(float)
    means = _average_by_lesion(components, values)
    ratios = core_ml = np.full_like(means, np.nan)
    if midline is not None:
        is_reference = is_tissue & (adc.voxels < CSF_FACTOR * parenchyma_adc)
        is_reference &= signal > MIN_SIGNAL_FRACTION * np.median(tissue_signal[is_parenchyma])
        mirrored = _sample_mirrored(_fill_from_neighbours(adc, is_reference), components.points, midline)
        ratios = means / _average_by_lesion(components, mirrored, MIN_MIRRORED_FRACTION)
    if unit:
        is_core = (values > 0) & (np.round(values * unit.scale, 3) < CORE_THRESHOLD)  # float32 stores 620e-6 inexactly
        has_data = np.isfinite(means) | (not components.lesions)
        core_ml = np.where(has_data, components.sum_by_lesion(is_core) * adc.voxel_ml, np.nan)
    rows = np.transpose([means * (unit.scale if unit else np.nan), ratios, core_ml])
    measures = [AdcMeasures(*row) for row in np.where(np.isnan(rows), np.array(None), rows).tolist()]
    return unit.name if unit else UNKNOWN_UNIT, measures


def infer_adc_unit(parenchyma_median: float, tissue_median: float, peak: float) -> AdcUnit | None:
    """Return the unit in which an ADC map's stored statistics are those of an adult brain, or None."""
    for unit in _UNITS:
        is_physiological = MIN_PARENCHYMA_ADC <= parenchyma_median * unit.scale <= unit.max_parenchyma
        is_normalised = tissue_median * unit.scale > unit.max_tissue or 0.99 < peak <= 1  # scaled to 0 to 1
        if is_physiological and not is_normalised:
            return unit
    return None


def _average_by_lesion(components: Components, values: np.ndarray, min_fraction: float = 0.5) -> np.ndarray:
    """Average the positive `values` like `sum_by_lesion`, giving NaN where fewer than `min_fraction` are positive."""
    counts, sizes = (components.sum_by_lesion(selected) for selected in (values > 0, np.ones_like(values)))
    is_valid = (counts > 0) & (counts >= min_fraction * sizes)
    return components.sum_by_lesion(values.clip(0)) / np.where(is_valid, counts, np.nan)


def _fill_from_neighbours(adc: Volume, is_valid: np.ndarray) -> Volume:
    """Replace each invalid voxel by the mean of the valid ones nearby, or 0. A small lesion often mirrors a sulcus."""
    size = [2 * round(NEIGHBOURHOOD_MM / 2 / spacing) + 1 for spacing in adc.spacing]
    values = np.where(is_valid, adc.voxels, 0).astype(np.float32)
    sums, weights = (ndimage.uniform_filter(image, size) for image in (values, is_valid.astype(np.float32)))
    return Volume(np.divide(sums, weights, out=values, where=~is_valid & (weights > 0.1)), adc.affine)


def _sample_mirrored(image: Volume, points: np.ndarray, midline: np.ndarray) -> np.ndarray:
    """Return the voxel of `image` nearest to the reflection of each of `points` in `midline`, or 0 outside it."""
    reflected = points - 2 * np.outer(points @ midline[:3] + midline[3], midline[:3])
    indices = apply_affine(np.linalg.inv(image.affine), reflected).T
    return ndimage.map_coordinates(image.voxels, indices, float, order=0, mode="grid-constant")

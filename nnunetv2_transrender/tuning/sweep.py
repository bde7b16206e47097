"""The grid of candidate operating points, and one case's scores at each, equal to those that `evaluate` computes."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nnunetv2_transrender.data.protocols import Protocol
from nnunetv2_transrender.evaluation import metrics
from nnunetv2_transrender.models.operating_point import OperatingPoint, list_lesion_classes

if TYPE_CHECKING:
    from nnunetv2.utilities.label_handling.label_handling import LabelManager

THRESHOLDS = (0.5, 0.4, 0.6, 0.3, 0.7, 0.2, 0.8, 0.1, 0.9, 0.05, 0.95)
MIN_VOLUMES_ML = (0, 0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 1)
MIN_VOXEL_COUNTS = (0, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512)
THRESHOLD_CANDIDATES = slice(0, len(THRESHOLDS) * len(MIN_VOLUMES_ML))
SIZE_FILTER_CANDIDATES = slice(THRESHOLD_CANDIDATES.stop, None)

SMALL_LESION_ML = metrics.SIZE_EDGES_ML[0]
TUNED_METRICS = ("dice", "lesion_f1")
LESION_COUNT_FIELDS = ("lesions", "detected", "small_lesions", "small_detected", "false_lesions")
SWEEP_DTYPE = np.dtype([(name, float) for name in TUNED_METRICS] + [(name, np.int32) for name in LESION_COUNT_FIELDS])


class SweepResult(NamedTuple):
    """One fold's scores at every candidate. The fields are keys of its cache file."""

    scores: np.ndarray  # (cases, candidates, labels) of `SWEEP_DTYPE`
    seconds: np.ndarray  # each case's time from the preprocessed scan to the logits


def list_operating_points(protocol: Protocol) -> list[OperatingPoint]:
    """Return the `THRESHOLD_CANDIDATES` for prediction, then the `SIZE_FILTER_CANDIDATES` for nnU-Net's filter."""
    make_point = partial(OperatingPoint, connectivity=protocol.connectivity)
    points = [make_point(threshold=threshold, least_ml=ml) for threshold in THRESHOLDS for ml in MIN_VOLUMES_ML]
    return points + [make_point(least_voxels=count) for count in MIN_VOXEL_COUNTS]


def sweep_case(
    probabilities: np.ndarray,
    reference: np.ndarray,
    labels: "LabelManager",
    spacing: Sequence[float],
    protocol: Protocol,
) -> np.ndarray:
    """Score (K, Z, Y, X) `probabilities` against a (Z, Y, X) `reference`, as (candidates, labels) of `SWEEP_DTYPE`."""
    points, classes = list_operating_points(protocol), [values for values, _ in list_lesion_classes(labels)]
    foreground = (probabilities if labels.has_regions else probabilities[1:]).max(axis=0)
    background = 1 - foreground if labels.has_regions else probabilities[0]
    may_be_lesion = _exceeds_threshold(foreground, background, min(THRESHOLDS))
    z, y, x = _collapse_empty_planes(may_be_lesion | np.isin(reference, np.concatenate(classes)))
    probabilities, reference = probabilities[:, z, y, x], reference[z, y, x]
    is_scored = reference != labels.ignore_label if labels.has_ignore_label else np.True_
    references, voxel_ml = [np.isin(reference, values) for values in classes], math.prod(spacing) / 1000

    scores = np.zeros((len(points), len(classes)), SWEEP_DTYPE)
    for threshold, mask in _iter_thresholded_masks(probabilities, labels):
        for column, (values, true) in enumerate(zip(classes, references, strict=True)):
            score_at_size = _make_size_scorer(true, np.isin(mask, values), is_scored, voxel_ml, protocol)
            for row, point in enumerate(points):
                if point.threshold == threshold:
                    scores[row, column] = score_at_size(point.get_min_voxels(spacing))
    return scores


def _iter_thresholded_masks(probabilities: np.ndarray, labels: "LabelManager") -> Iterator[tuple[float, np.ndarray]]:
    """Yield each threshold with the label map that prediction gives at that threshold."""
    if labels.has_regions:
        for threshold in THRESHOLDS:  # reversed, since later regions overwrite earlier ones
            yield threshold, np.select(list(probabilities[::-1] > threshold), labels.regions_class_order[::-1])
    else:
        top_label, foreground = probabilities[1:].argmax(axis=0) + 1, probabilities[1:].max(axis=0)
        for threshold in THRESHOLDS:
            yield threshold, top_label * _exceeds_threshold(foreground, probabilities[0], threshold)


def _exceeds_threshold(foreground: np.ndarray, background: np.ndarray, threshold: float) -> np.ndarray:
    """Return where foreground / (foreground + background) > `threshold`, without dividing."""
    return foreground * (1 - threshold) > background * threshold


def _collapse_empty_planes(occupied: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return an index that shortens each run of empty planes to one, which preserves the connected components."""
    profiles = (np.asarray(occupied.any(axis=axes)) for axes in ((1, 2), (0, 2), (0, 1)))
    return np.ix_(*(profile | np.r_[True, profile[:-1]] for profile in profiles))


def _make_size_scorer(
    reference: np.ndarray, prediction: np.ndarray, is_scored: np.ndarray | np.bool_, voxel_ml: float, protocol: Protocol
) -> Callable[[int], tuple[float, ...]]:
    """Return a function from a minimum lesion size in voxels to the `SWEEP_DTYPE` record of the filtered mask."""
    lesion_ids = metrics.label_lesions(prediction, protocol.connectivity)[prediction]
    sizes = np.bincount(lesion_ids)[lesion_ids]
    distinct_sizes = np.unique(sizes)

    @cache  # minimum sizes that remove the same lesions are scored once
    def score_filtered(smallest_size: float) -> tuple[float, ...]:
        filtered = np.zeros_like(prediction)
        filtered[prediction] = sizes >= smallest_size
        return _compute_sweep_record(reference, filtered & is_scored, voxel_ml, protocol)

    return lambda min_size: score_filtered(min(distinct_sizes[distinct_sizes >= min_size], default=math.inf))


def _compute_sweep_record(
    reference: np.ndarray, prediction: np.ndarray, voxel_ml: float, protocol: Protocol
) -> tuple[float, ...]:
    """Return the fields of `SWEEP_DTYPE` for two boolean masks."""
    true, predicted = metrics.match_lesions(reference, prediction, protocol)
    count, detected, false = len(true.matched), true.matched.sum(), (~predicted.matched).sum()
    overlap = int(np.count_nonzero(reference & prediction))
    dice = metrics.compute_dice(overlap, true.voxel_counts.sum(), predicted.voxel_counts.sum())
    lesion_f1 = metrics.compute_lesion_f1(detected, count, false)
    is_small = (true.voxel_counts * voxel_ml).round(metrics.VOLUME_DECIMALS) < SMALL_LESION_ML
    return dice, lesion_f1, count, detected, is_small.sum(), true.matched[is_small].sum(), false

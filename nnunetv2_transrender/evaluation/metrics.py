"""Voxel-wise and lesion-wise metrics of one predicted mask against its reference."""

from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass

import cc3d
import numpy as np

from nnunetv2_transrender.data.protocols import Connectivity, Protocol
from nnunetv2_transrender.evaluation.metric_config import MetricConfig
from nnunetv2_transrender.evaluation.surfaces import compute_surface_scores
from nnunetv2_transrender.imaging.grid import compute_bounding_box, compute_slice_areas
from nnunetv2_transrender.imaging.volume import Volume

SIZE_EDGES_ML = (0.1, 1, 10)
SIZE_CLASSES = ("under 0.1 mL", "0.1 to 1 mL", "1 to 10 mL", "10 mL and over")
VOLUME_DECIMALS = 5  # rounding keeps a lesion of exactly 1 mL in its class despite a float32 spacing


def compute_dice(overlap_voxels: int, reference_voxels: int, predicted_voxels: int) -> float:
    """Return the Dice coefficient from voxel counts. Two empty masks score 1, as in the challenges."""
    return _divide(2 * overlap_voxels, reference_voxels + predicted_voxels, default=1)


def compute_lesion_f1(detected_lesions: int, reference_lesions: int, false_lesions: int) -> float:
    """Return the lesion-wise F1 score from lesion counts. Two empty masks score 1, as in the challenges."""
    return _divide(2 * detected_lesions, reference_lesions + detected_lesions + false_lesions, default=1)


def _divide(numerator: float, denominator: float, default: float = np.nan) -> float:
    return numerator / denominator if denominator else float(default)


@dataclass(frozen=True)
class MatchedLesions:
    """The size of each connected component of one mask, and whether the other mask matches it."""

    voxel_counts: np.ndarray
    matched: np.ndarray


def label_lesions(mask: np.ndarray, connectivity: Connectivity) -> np.ndarray:
    """Label the connected components of a boolean mask from 1; the background is 0."""
    return cc3d.connected_components(mask.view(np.uint8), connectivity=connectivity)


def match_lesions(reference: np.ndarray, prediction: np.ndarray, protocol: Protocol) -> list[MatchedLesions]:
    """Match two boolean masks' lesions under `protocol`, and return those of `reference` and of `prediction`."""
    foreground = np.flatnonzero(reference | prediction)
    true_ids, predicted_ids = (
        label_lesions(mask, protocol.connectivity).ravel()[foreground].astype(np.int64)
        for mask in (reference, prediction)
    )
    true_sizes, predicted_sizes = np.bincount(true_ids, minlength=1), np.bincount(predicted_ids, minlength=1)

    # Listing only the pairs that overlap keeps the work linear in the number of lesions.
    in_both = (true_ids > 0) & (predicted_ids > 0)
    codes, overlaps = np.unique(true_ids[in_both] * len(predicted_sizes) + predicted_ids[in_both], return_counts=True)
    pairs = np.column_stack(np.divmod(codes, len(predicted_sizes)))
    if protocol.matching_iou is not None:
        ious = overlaps / (true_sizes[pairs[:, 0]] + predicted_sizes[pairs[:, 1]] - overlaps)
        eligible = ious >= protocol.matching_iou
        pairs = _match_one_to_one(pairs[eligible], ious[eligible])
    return [
        MatchedLesions(sizes[1:], np.isin(np.arange(1, len(sizes)), matched_ids))
        for sizes, matched_ids in zip((true_sizes, predicted_sizes), pairs.T, strict=True)
    ]


def _match_one_to_one(pairs: np.ndarray, ious: np.ndarray) -> np.ndarray:
    """Select from the (N, 2) lesion ID `pairs` greedily by descending IoU, using each lesion at most once."""
    used_true, used_predicted, selected = set(), set(), []
    for index in np.argsort(-ious, kind="stable"):
        true_id, predicted_id = pairs[index]
        if true_id not in used_true and predicted_id not in used_predicted:
            used_true.add(true_id)
            used_predicted.add(predicted_id)
            selected.append(index)
    return pairs[selected]


def _count_by_size_class(volumes_ml: np.ndarray) -> list[int]:
    size_classes = np.digitize(volumes_ml.round(VOLUME_DECIMALS), SIZE_EDGES_ML)
    return np.bincount(size_classes, minlength=len(SIZE_CLASSES)).tolist()


@dataclass(frozen=True)
class MetricCounts:
    """The counts from which metrics are pooled over cases. Lesion counts are per size class."""

    reference_voxels: int
    predicted_voxels: int
    overlap_voxels: int
    one_mask_empty: int  # 0 or 1 for one label
    reference_slices: int  # axial slices on which the reference is not empty
    slice_dice_sum: float  # over those slices
    reference_lesions: list[int]
    detected_lesions: list[int]
    false_lesions: list[int]


@dataclass(frozen=True)
class Scores:
    """The metric values and counts of one model on one label of one case."""

    values: dict[str, float]  # by column of cases.csv; NaN where undefined
    counts: MetricCounts


def score_empty_masks() -> Scores:
    """Return the scores of an empty prediction against an empty reference."""
    empty = Volume(np.zeros((1, 1, 1), bool), np.eye(4))
    return score_masks(empty, empty, MetricConfig())


def average_scores(label_scores: Sequence[Scores]) -> Scores:
    """Average one case's values over its labels, propagating NaN, and sum the counts."""
    values = {name: float(np.mean([scores.values[name] for scores in label_scores])) for name in label_scores[0].values}
    fields = zip(*(astuple(scores.counts) for scores in label_scores), strict=True)
    return Scores(values, MetricCounts(*(np.sum(field, axis=0).tolist() for field in fields)))


def score_masks(reference_mask: Volume, predicted_mask: Volume, config: MetricConfig) -> Scores:
    """Compute all metrics of two boolean (X, Y, Z) masks on the same grid, whose last axis is the axial one."""
    box = compute_bounding_box(reference_mask.voxels, predicted_mask.voxels)
    # From here on arrays are (Z, Y, X), which is the memory order of a NIfTI file.
    reference, prediction = (np.ascontiguousarray(mask.voxels[box].T) for mask in (reference_mask, predicted_mask))
    spacing, voxel_ml = np.array(reference_mask.spacing[::-1]), reference_mask.voxel_ml
    image_shape = reference_mask.voxels.shape[::-1]

    true_areas, predicted_areas, overlap_areas = (
        compute_slice_areas(mask, axis=0) for mask in (reference, prediction, reference & prediction)
    )
    true, predicted, overlap = (int(areas.sum()) for areas in (true_areas, predicted_areas, overlap_areas))
    has_lesion = true_areas > 0

    true_lesions, predicted_lesions = match_lesions(reference, prediction, config.protocol)
    true_ml, predicted_ml = true_lesions.voxel_counts * voxel_ml, predicted_lesions.voxel_counts * voxel_ml
    detected_ml, false_ml = true_ml[true_lesions.matched], predicted_ml[~predicted_lesions.matched]

    values = {
        "dice": compute_dice(overlap, true, predicted),
        "iou": _divide(overlap, true + predicted - overlap, default=1),
        # A complete miss has a precision of 0, since excluding its case from the mean would reward the miss.
        "precision": _divide(overlap, predicted, default=0 if true else np.nan),
        "recall": _divide(overlap, true),
        "f2": _divide(5 * overlap, 4 * true + predicted, default=1),
        **asdict(compute_surface_scores(reference, prediction, spacing, config.tolerance_mm, image_shape)),
        "volume_difference_ml": abs(predicted - true) * voxel_ml,
        "volume_difference_voxels": abs(predicted - true),
        "relative_volume_difference": _divide(abs(predicted - true), true),
        "lesion_count_difference": abs(len(predicted_ml) - len(true_ml)),
        "lesion_f1": compute_lesion_f1(len(detected_ml), len(true_ml), len(false_ml)),
        "reference_volume_ml": true * voxel_ml,
        "predicted_volume_ml": predicted * voxel_ml,
        "reference_lesions": len(true_ml),
        "predicted_lesions": len(predicted_ml),
        "detected_lesions": len(detected_ml),
        "false_lesions": len(false_ml),
    }
    counts = MetricCounts(
        reference_voxels=true,
        predicted_voxels=predicted,
        overlap_voxels=overlap,
        one_mask_empty=int(bool(true) != bool(predicted)),
        reference_slices=int(has_lesion.sum()),
        slice_dice_sum=float(np.sum(2 * overlap_areas[has_lesion] / (true_areas + predicted_areas)[has_lesion])),
        reference_lesions=_count_by_size_class(true_ml),
        detected_lesions=_count_by_size_class(detected_ml),
        false_lesions=_count_by_size_class(false_ml),
    )
    return Scores(values, counts)

"""Metrics of single masks, against analytically derived values."""

import numpy as np
import pytest

from nnunetv2_transrender.data.protocols import ATLAS22, ISLES22, ISLES24, ISLES26, PROTOCOLS
from tests.support.masks import CUBE, EMPTY, fill_boxes, make_blob_mask, score_arrays

DISTANCE_METRICS = ("hausdorff_px", "hausdorff_mm", "hd95_mm", "assd_mm")
DIAGONALS = [np.linalg.norm([24, 20, 12])] + [np.linalg.norm([24, 40, 60])] * 3
AGREEMENT_METRICS = ("dice", "iou", "f2", "surface_dice", "lesion_f1")


def test_overlap_and_volume_metrics_of_half_a_cube():
    values = score_arrays(CUBE, fill_boxes(np.s_[2:6, 2:6, 2:4])).values
    expected = {
        "dice": 2 / 3,
        "iou": 1 / 2,
        "precision": 1,
        "recall": 1 / 2,
        "f2": 5 / 9,
        "hausdorff_mm": 10,
        "hausdorff_px": 2,
        "volume_difference_ml": 0.32,
        "volume_difference_voxels": 32,
        "relative_volume_difference": 1 / 2,
    }
    assert {name: values[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize("protocol", PROTOCOLS.values(), ids=PROTOCOLS)
@pytest.mark.parametrize(
    ("reference", "prediction", "agreement", "undefined"),
    [
        (EMPTY, EMPTY, 1, {"precision", "recall", "relative_volume_difference"}),
        (CUBE, EMPTY, 0, set()),
        (EMPTY, CUBE, 0, {"recall", "relative_volume_difference"}),
    ],
)
def test_empty_masks_have_defined_scores(protocol, reference, prediction, agreement, undefined):
    values = score_arrays(reference, prediction, protocol=protocol).values
    assert {values[name] for name in AGREEMENT_METRICS} == {agreement}
    assert values["lesion_count_difference"] == 1 - agreement
    assert {name for name, value in values.items() if np.isnan(value)} == undefined
    assert [values[name] for name in DISTANCE_METRICS] == pytest.approx(np.multiply(DIAGONALS, 1 - agreement))


@pytest.mark.parametrize("seed", range(10))
def test_miss_has_the_worst_distances_and_precision(seed):
    rng = np.random.default_rng(seed)
    reference = fill_boxes(np.s_[0, 0, 0]) if seed == 0 else make_blob_mask(rng)
    missed, predicted = (
        score_arrays(reference, mask).values
        for mask in (EMPTY, make_blob_mask(rng) if seed else fill_boxes(np.s_[-1, -1, -1]))
    )
    assert all(predicted[name] < missed[name] for name in DISTANCE_METRICS)
    assert predicted["precision"] >= missed["precision"]


def test_diagonal_voxels_are_two_lesions_only_under_atlas22():
    diagonal = fill_boxes(np.s_[1, 1, 1], np.s_[2, 2, 2])
    assert score_arrays(diagonal, diagonal, protocol=ISLES22).values["reference_lesions"] == 1
    assert score_arrays(diagonal, diagonal, protocol=ATLAS22).values["reference_lesions"] == 2


def test_merged_lesions_are_penalised_only_by_one_to_one_matching():
    two, merged = fill_boxes(np.s_[0:4, 0, 0], np.s_[5:9, 0, 0]), fill_boxes(np.s_[0:9, 0, 0])
    assert score_arrays(two, merged, protocol=ISLES22).values["lesion_f1"] == 1
    assert score_arrays(two, merged, protocol=ISLES24).values["lesion_f1"] == pytest.approx(2 / 3)


@pytest.mark.parametrize(("length", "isles24", "isles26"), [(3, 0, 0), (4, 1, 0), (5, 1, 1)])
def test_iou_threshold_is_inclusive(length, isles24, isles26):
    masks = fill_boxes(np.s_[:20, 0, 0]), fill_boxes(np.s_[:length, 0, 0])
    assert [score_arrays(*masks, protocol=protocol).values["lesion_f1"] for protocol in (ISLES24, ISLES26)] == [
        isles24,
        isles26,
    ]


def test_lesions_are_counted_by_size_class():
    small, exactly_one_ml, false = np.s_[0, 0, 0], np.s_[5:10, 5:10, 2:6], np.s_[20, 0:10, 0]
    counts = score_arrays(fill_boxes(small, exactly_one_ml), fill_boxes(exactly_one_ml, false)).counts
    assert counts.reference_lesions == [1, 0, 1, 0]
    assert counts.detected_lesions == [0, 0, 1, 0]
    assert counts.false_lesions == [0, 1, 0, 0]


def test_surface_dice_tolerates_float32_spacing_error():
    masks = fill_boxes(np.s_[0, 0, 0]), fill_boxes(np.s_[5, 0, 0])
    assert score_arrays(*masks, spacing=(float(np.float32(0.4)), 1, 1)).values["surface_dice"] == 1

"""The sweep's scores equal those that `evaluate` computes on the predicted masks."""

import numpy as np
import pytest
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from scipy import ndimage

from nnunetv2_transrender.data.protocols import ATLAS22, ISLES22, ISLES24
from nnunetv2_transrender.evaluation.metric_config import MetricConfig
from nnunetv2_transrender.evaluation.metrics import score_masks
from nnunetv2_transrender.imaging.volume import Volume
from nnunetv2_transrender.models.operating_point import OperatingPoint, list_lesion_classes
from nnunetv2_transrender.tuning.sweep import list_operating_points, sweep_case

BINARY = LabelManager({"background": 0, "lesion": 1}, None)
CLASSES = LabelManager({"background": 0, "core": 1, "bleed": 2, "ignore": 3}, None)
REGIONS = LabelManager({"background": 0, "whole": [1, 2], "core": 2}, [1, 2])
SPACING = (4.0, 1.5, 1.5)


def make_smooth_noise(generator, count):
    fields = ndimage.gaussian_filter(generator.normal(size=(count, 10, 24, 24)), (0, 0.7, 1.2, 1.2))
    fields[:, :, 9:15] = -1  # a gap that the sweep collapses
    return (fields / fields[:, :, :9].std()).astype(np.float32)


@pytest.mark.parametrize("protocol", [ISLES22, ATLAS22, ISLES24], ids=lambda protocol: protocol.name)
@pytest.mark.parametrize("labels", [BINARY, CLASSES, REGIONS], ids=["binary", "classes", "regions"])
def test_sweep_scores_match_evaluation_of_predicted_masks(labels, protocol):
    generator = np.random.default_rng(len(labels.label_dict))
    logits = 3 * make_smooth_noise(generator, labels.num_segmentation_heads) - 4
    if not labels.has_regions:
        logits[0] = 0
    reference = labels.convert_logits_to_segmentation(logits + make_smooth_noise(generator, len(logits)))
    if labels.has_ignore_label:
        reference[:, :, :5] = labels.ignore_label
    probabilities = labels.apply_inference_nonlin(logits).numpy()
    sweep_scores, points = (
        sweep_case(probabilities, reference, labels, SPACING, protocol),
        list_operating_points(protocol),
    )

    for index in [0, len(points) - 1, *generator.choice(len(points), 8)]:
        point = points[index]
        mask = point.remove_small_lesions(
            labels.convert_logits_to_segmentation(point.shift_logits(logits, labels)), labels, SPACING
        )
        mask = np.where(reference == labels.ignore_label, 0, mask)
        for (values, _), record in zip(list_lesion_classes(labels), sweep_scores[index], strict=True):
            pair = (Volume(np.isin(voxels, values), np.diag([*SPACING, 1])) for voxels in (reference, mask))
            scores = score_masks(*pair, MetricConfig(protocol))
            names = "dice", "lesion_f1", "reference_lesions", "detected_lesions", "false_lesions"
            small = scores.counts.reference_lesions[0], scores.counts.detected_lesions[0]
            assert record.item() == pytest.approx(
                (*(scores.values[n] for n in names[:4]), *small, scores.values[names[4]])
            )
    assert len(np.unique(sweep_scores["lesion_f1"])) > 10


def test_empty_reference_scores_one_until_a_false_positive_appears():
    lesion = np.zeros((3, 4, 5), np.float32)
    lesion[1, 1, 1] = 0.55
    sweep_scores = sweep_case(np.stack([1 - lesion, lesion]), np.zeros(lesion.shape), BINARY, SPACING, ISLES22)
    for point, scores in zip(list_operating_points(ISLES22), sweep_scores[:, 0], strict=True):
        has_false_positive = point.threshold < 0.55 and point.least_ml <= 0.009 and point.least_voxels <= 1
        assert (scores["dice"], scores["lesion_f1"], scores["false_lesions"]) == (
            not has_false_positive,
            not has_false_positive,
            has_false_positive,
        )


@pytest.mark.parametrize(
    ("spacing", "retained_voxels"), [((2, 2, 2), 0), ((2, 2, 2.5), 5), ((2, 2, np.float32(2.4999999)), 5)]
)
def test_minimum_volume_is_in_millilitres_and_inclusive(spacing, retained_voxels):
    mask = np.zeros((3, 3, 7), np.uint8)
    mask[1, 1, 1:6] = 1
    assert OperatingPoint(least_ml=0.05).remove_small_lesions(mask, BINARY, spacing).sum() == retained_voxels


def test_removing_a_small_inner_region_leaves_no_hole_in_the_outer_region():
    mask = np.ones((3, 3, 3), np.uint8)
    mask[1, 1, 1] = 2
    assert (OperatingPoint(least_voxels=2).remove_small_lesions(mask, REGIONS, SPACING) == 1).all()

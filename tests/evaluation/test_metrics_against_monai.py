"""Metrics against MONAI's, and lesion matching against a naive implementation of the challenges' rules."""

import nibabel as nib
import numpy as np
import pytest
import torch
from monai import metrics
from scipy import ndimage

from nnunetv2_transrender.data.protocols import ISLES26, PROTOCOLS
from tests.support.masks import make_blob_mask, score_arrays

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning:monai")


def compute_monai_scores(reference, prediction, spacing):
    masks = [torch.from_numpy(np.ascontiguousarray(mask))[None, None] for mask in (prediction, reference)]
    options = {"include_background": True, "spacing": spacing}
    confusion = metrics.get_confusion_matrix(*(mask.byte() for mask in masks))  # it miscounts booleans
    values = {
        "dice": metrics.compute_dice(*masks),
        "iou": metrics.compute_iou(*masks),
        "precision": metrics.compute_confusion_matrix_metric("precision", confusion),
        "recall": metrics.compute_confusion_matrix_metric("recall", confusion),
        "hausdorff_mm": metrics.compute_hausdorff_distance(*masks, **options),
        "hausdorff_px": metrics.compute_hausdorff_distance(*masks, include_background=True),
        "hd95_mm": metrics.compute_hausdorff_distance(*masks, percentile=95, **options),
        "assd_mm": metrics.compute_average_surface_distance(*masks, symmetric=True, **options),
        "surface_dice": metrics.compute_surface_dice(*masks, [2.0], **options),
    }
    return {name: value.item() for name, value in values.items()}


def assert_agrees_with_monai(reference, prediction, spacing):
    actual, expected = (
        score_arrays(reference, prediction, spacing).values,
        compute_monai_scores(reference, prediction, spacing),
    )
    assert {name: actual[name] for name in expected} == pytest.approx(expected, rel=1e-4)


def compute_naive_lesion_f1(reference, prediction, protocol):
    structure = ndimage.generate_binary_structure(3, 1 if protocol.connectivity == 6 else 3)
    true, predicted = (
        [set(np.flatnonzero(labelled == number)) for number in range(1, count + 1)]
        for labelled, count in (ndimage.label(mask, structure) for mask in (reference, prediction))
    )
    ious = {(i, j): len(a & b) / len(a | b) for i, a in enumerate(true) for j, b in enumerate(predicted) if a & b}
    pairs = list(ious)
    if protocol.matching_iou is not None:
        pairs = []
        for i, j in sorted(ious, key=ious.get, reverse=True):
            if ious[i, j] >= protocol.matching_iou and all(i != k and j != m for k, m in pairs):
                pairs.append((i, j))
    detected = len({i for i, _ in pairs})
    missed, false = len(true) - detected, len(predicted) - len({j for _, j in pairs})
    return detected / (detected + (missed + false) / 2)


def load_real_pair(real_data, index):
    """Return a real mask and, as its prediction, the union of its shifted copy and another patient's mask."""
    files = sorted((real_data / "soop-masks").glob("*.nii.gz"))
    reference, other = (np.asanyarray(nib.load(file).dataobj)[::2, ::2, ::2] > 0 for file in files[index : index + 2])
    return reference, np.roll(reference, (1, -1, 1), (0, 1, 2)) | other


@pytest.mark.parametrize("seed", range(30))
def test_random_masks_agree_with_monai(seed):
    rng = np.random.default_rng(seed)
    spacing = (1.0, 1.0, 1.0) if seed % 5 == 0 else tuple(rng.uniform(0.4, 5, 3).tolist())
    assert_agrees_with_monai(make_blob_mask(rng), make_blob_mask(rng), spacing)


@pytest.mark.parametrize("index", range(0, 240, 40))
def test_real_anisotropic_masks_agree_with_monai(real_data, index):
    assert_agrees_with_monai(*load_real_pair(real_data, index), (0.9, 1.2, 5.0))


@pytest.mark.parametrize("index", range(0, 240, 40))
def test_real_lesion_f1_agrees_with_monai(real_data, index):
    reference, prediction = load_real_pair(real_data, index)
    labelled = (torch.from_numpy(ndimage.label(mask, np.ones((3, 3, 3)))[0]) for mask in (prediction, reference))
    # MONAI's threshold is exclusive, the challenge's inclusive.
    expected = metrics.compute_panoptic_quality(*labelled, "rq", remap=False, match_iou_threshold=0.25 - 1e-6)
    assert score_arrays(reference, prediction, protocol=ISLES26).values["lesion_f1"] == pytest.approx(
        expected.item(), abs=1e-5
    )


@pytest.mark.parametrize("protocol", PROTOCOLS.values(), ids=PROTOCOLS)
@pytest.mark.parametrize("seed", range(10))
def test_lesion_f1_agrees_with_naive_implementation(seed, protocol):
    rng = np.random.default_rng(seed)
    reference = make_blob_mask(rng)
    prediction = np.roll(reference, 1, axis=seed % 3) | make_blob_mask(rng)
    expected = compute_naive_lesion_f1(reference, prediction, protocol)
    assert score_arrays(reference, prediction, protocol=protocol).values["lesion_f1"] == pytest.approx(expected)

"""Masks as tools store them, and datasets with several labels, regions or an ignore label."""

import nibabel as nib
import numpy as np
import pytest
from nnunetv2.evaluation.evaluate_predictions import compute_metrics
from nnunetv2.imageio.nibabel_reader_writer import NibabelIO

from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.evaluation.scoring import MEAN_OF_LABELS, evaluate
from tests.support.masks import (
    AFFINE,
    CUBE,
    EMPTY,
    SHAPE,
    SHIFTED_CUBE,
    fill_boxes,
    make_blob_mask,
    save_array,
    save_dataset_labels,
    save_masks,
)

LABEL_2_CUBE = fill_boxes(np.s_[10:14, 2:6, 2:6], value=2)


def evaluate_one_model(root, references, predictions, **options):
    directories = (save_masks(root / name, masks) for name, masks in (("labelsTr", references), ("model", predictions)))
    return evaluate(next(directories), {"model": next(directories)}, **options)


def get_dice_by_label(evaluation):
    return {label: evaluation.get_values("model", label, "dice").tolist() for label in evaluation.scores["model"]}


@pytest.mark.parametrize("declared", [False, True])
@pytest.mark.parametrize(
    "encode",
    [
        lambda mask: mask * np.uint8(255),
        lambda mask: mask * np.uint16(65535),
        lambda mask: mask * np.float32(0.01),
        lambda mask: mask * 0.99999998,
        lambda mask: np.where(mask, 1.00000006, np.nan),
        lambda mask: mask[..., None],
    ],
)
def test_binary_mask_scores_are_invariant_to_value_encoding(tmp_path, encode, declared):
    if declared:
        save_dataset_labels(tmp_path, {"1": 1})
    evaluation = evaluate_one_model(
        tmp_path, {"a": encode(CUBE), "b": CUBE}, {"a": SHIFTED_CUBE, "b": encode(SHIFTED_CUBE)}
    )
    assert get_dice_by_label(evaluation) == {"1": [0.75, 0.75]}


@pytest.mark.parametrize("seed", range(6))
def test_scores_are_invariant_to_voxel_order(tmp_path, seed):
    rng = np.random.default_rng(seed)
    for directory in ("labelsTr", "model"):
        clean = save_array(tmp_path / directory / "clean.nii.gz", make_blob_mask(rng).astype(np.uint8))
        order = np.column_stack([rng.permutation(3), rng.choice([-1, 1], 3)])
        nib.save(nib.load(clean).as_reoriented(order), tmp_path / directory / "reordered.nii")
    clean, reordered = evaluate(tmp_path / "labelsTr", {"model": tmp_path / "model"}).scores["model"]["1"]
    assert reordered == clean


def test_mask_with_only_label_2_is_not_remapped_to_label_1(tmp_path):
    references = {"both": CUBE + LABEL_2_CUBE, "lone": LABEL_2_CUBE}
    predictions = {"both": (SHIFTED_CUBE + LABEL_2_CUBE) * 0.99999998, "lone": LABEL_2_CUBE // 2}
    evaluation = evaluate_one_model(tmp_path, references, predictions)
    assert get_dice_by_label(evaluation) == {"1": [0.75, 0], "2": [1, 0], MEAN_OF_LABELS: [0.875, 0]}


def test_absent_label_scores_as_two_empty_masks(tmp_path):
    masks = {"a": CUBE, "b": LABEL_2_CUBE}
    evaluation = evaluate_one_model(tmp_path, masks, masks)
    assert get_dice_by_label(evaluation)["2"] == [1, 1]
    assert np.isnan(evaluation.get_values("model", "2", "recall")).tolist() == [True, False]


def test_false_positives_count_when_all_references_are_empty(tmp_path):
    assert get_dice_by_label(evaluate_one_model(tmp_path, {"a": EMPTY, "b": EMPTY}, {"a": EMPTY, "b": CUBE})) == {
        "1": [1, 0]
    }


def test_binary_option_merges_instance_labels(tmp_path):
    numbered = np.arange(np.prod(SHAPE), dtype=np.int32).reshape(SHAPE) * fill_boxes(np.s_[2:8, 2:6, 2:6])
    masks = {"a": numbered}, {"a": CUBE}
    assert get_dice_by_label(evaluate_one_model(tmp_path, *masks, binary=True)) == {"lesion": [0.8]}
    with pytest.raises(TransRenderError, match=r"case a: .*96 values.*--binary"):
        evaluate_one_model(tmp_path, *masks)


def test_regions_and_ignore_label_agree_with_nnunet(tmp_path):
    rng = np.random.default_rng(0)
    save_dataset_labels(tmp_path, {"whole": [1, 2], "core": 2, "ignore": 3})
    reference, prediction = (rng.integers(0, values, SHAPE, np.uint8) for values in (4, 3))
    actual = get_dice_by_label(evaluate_one_model(tmp_path, {"a": reference}, {"a": prediction}))
    files = (str(tmp_path / directory / "a.nii.gz") for directory in ("labelsTr", "model"))
    expected = compute_metrics(*files, NibabelIO(), [(1, 2), 2], ignore_label=3)["metrics"]
    assert actual["whole"] + actual["core"] == pytest.approx([expected[1, 2]["Dice"], expected[2]["Dice"]])


def test_real_hippocampus_dice_agrees_with_nnunet(real_data, tmp_path):
    dataset = real_data / "Dataset004_Hippocampus"
    file = min((dataset / "labelsTr").glob("*.nii.gz"))
    image = nib.load(file)
    reference = save_array(tmp_path / "labelsTr" / file.name, np.asanyarray(image.dataobj), image.affine)
    prediction = save_array(tmp_path / "model" / file.name, np.roll(image.dataobj, 2, axis=1), image.affine)
    (prediction.parent / "dataset.json").write_bytes((dataset / "dataset.json").read_bytes())
    actual = get_dice_by_label(evaluate(reference.parent, {"model": prediction.parent}))
    expected = compute_metrics(str(reference), str(prediction), NibabelIO(), [1, 2])["metrics"]
    assert actual["anterior"] + actual["posterior"] == pytest.approx([expected[1]["Dice"], expected[2]["Dice"]])


@pytest.mark.parametrize(
    ("labels", "prediction", "message"),
    [
        (None, CUBE * 0.3 + LABEL_2_CUBE * 0.4, "case a: .*probability map"),
        (None, CUBE + LABEL_2_CUBE, "label 2, which no reference has, in case a"),
        ({"lesion": 1}, CUBE + LABEL_2_CUBE, "case a: .*holds 2, which dataset.json does not declare"),
        ({"old": 1, "new": 2}, CUBE * 255, "case a: .*holds 255, which dataset.json does not declare"),
        ({"1": "lesion"}, CUBE, "dataset.json: 'labels' must map names to numbers"),
        ({}, CUBE, "nothing but the background"),
    ],
)
def test_ambiguous_mask_values_are_rejected(tmp_path, labels, prediction, message):
    if labels is not None:
        save_dataset_labels(tmp_path, labels)
    with pytest.raises(TransRenderError, match=message):
        evaluate_one_model(tmp_path, {"a": CUBE}, {"a": prediction})


@pytest.mark.parametrize(
    ("voxels", "affine"), [(CUBE[1:], AFFINE + np.eye(4, k=3) / 2), (CUBE, np.eye(4)), (CUBE, AFFINE + np.eye(4, k=3))]
)
def test_mismatched_grid_is_rejected(tmp_path, voxels, affine):
    prediction = save_array(tmp_path / "model" / "a.nii.gz", voxels, affine)
    with pytest.raises(TransRenderError, match=r"case a: .*grids differ"):
        evaluate(save_masks(tmp_path / "labelsTr", {"a": CUBE}), {"model": prediction.parent})

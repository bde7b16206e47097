"""Which cases are scored: mask directories, nnU-Net results directories, and the dataset's table."""

from pathlib import Path

import pytest

from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.evaluation.predictions import derive_model_names
from nnunetv2_transrender.evaluation.scoring import evaluate
from tests.support.masks import CUBE, save_array, save_masks, save_validation_fold


def make_cubes(names):
    return dict.fromkeys(names, CUBE)


def join_case_names(evaluation):
    return "".join(case.name for case in evaluation.cases)


@pytest.fixture
def references(tmp_path):
    return save_masks(tmp_path / "raw" / "Dataset001_Stroke" / "labelsTr", make_cubes("abcde"))


@pytest.fixture
def results(tmp_path):
    save_validation_fold(tmp_path / "results", 0, make_cubes("ab"))
    save_validation_fold(tmp_path / "results", 1, make_cubes("cd"))
    return tmp_path / "results"


def test_folds_are_merged_and_exclusions_are_reported(references, results):
    save_validation_fold(results, "all", make_cubes("abcde"))
    (results / "fold_2").mkdir()
    evaluation = evaluate(references, {"model": results})
    assert evaluation.models[0].case_folds == {"a": 0, "b": 0, "c": 1, "d": 1}
    assert join_case_names(evaluation) == "abcd"
    (unfinished,) = evaluation.warnings
    assert "fold_2" in unfinished
    for note, fragment in zip(evaluation.notes, ("fold_all", "4 of the 5"), strict=True):
        assert fragment in note


@pytest.mark.parametrize(("subpath", "folds"), [("", [1]), ("fold_1", None), ("fold_1/validation", None)])
def test_single_fold_can_be_selected(references, results, subpath, folds):
    assert join_case_names(evaluate(references, {"model": results / subpath}, folds=folds)) == "cd"


@pytest.mark.parametrize("subpath", ["", "fold_all", "fold_all/validation"])
def test_fold_all_is_never_scored(references, tmp_path, subpath):
    save_validation_fold(tmp_path / "results", "all", make_cubes("abcde"))
    with pytest.raises(TransRenderError, match="its own training cases"):
        evaluate(references, {"model": tmp_path / "results" / subpath})


def test_missing_fold_prediction_is_reported(references, results):
    (results / "fold_1/validation/d.nii.gz").unlink()
    with pytest.raises(TransRenderError, match="no prediction for case d"):
        evaluate(references, {"model": results})


def test_interrupted_validation_is_rejected(references, results):
    for name in ("d.nii.gz", "summary.json"):
        (results / "fold_1/validation" / name).unlink()
    with pytest.raises(TransRenderError, match=r"no prediction for 2 cases: d, e.*fold_1 lacks the summary"):
        evaluate(references, {"model": results})
    assert join_case_names(evaluate(references, {"model": results}, folds=[0])) == "ab"


def test_overlapping_and_missing_folds_are_rejected(references, results):
    with pytest.raises(TransRenderError, match="no validation predictions for fold 3"):
        evaluate(references, {"model": results}, folds=[0, 3])
    save_validation_fold(results, 5, make_cubes("be"))
    with pytest.raises(TransRenderError, match="both predict case b"):
        evaluate(references, {"model": results})


def test_models_with_different_folds_are_rejected(references, results, tmp_path):
    save_validation_fold(tmp_path / "other", 0, make_cubes("ab"))
    models = {"model": results, "other": tmp_path / "other"}
    with pytest.raises(TransRenderError, match=r"other has no prediction for 2 cases: c, d.*--folds"):
        evaluate(references, models)
    assert join_case_names(evaluate(references, models, folds=[0])) == "ab"


def test_validated_cases_without_references_are_rejected(results, tmp_path):
    with pytest.raises(TransRenderError, match="no reference for 3 cases: b, c, d"):
        evaluate(save_masks(tmp_path / "labelsTs", make_cubes("a")), {"model": results})


def test_predictions_without_references_are_noted_and_duplicates_rejected(references, tmp_path):
    directory = save_masks(tmp_path / "model", make_cubes("abcdef"))
    (directory / "._a.nii.gz").write_bytes(b"macOS")
    evaluation = evaluate(references, {"model": directory})
    assert join_case_names(evaluation) == "abcde"
    assert evaluation.notes == ["model: there is no reference, and so no score, for case f"]

    save_array(directory / "a.nii", CUBE)
    with pytest.raises(TransRenderError, match="case a twice"):
        evaluate(references, {"model": directory})


def test_results_directory_resolves_dataset_images_and_sites(references, results, tmp_path, monkeypatch):
    image = save_array(references.parent / "imagesTr" / "a_0000.nii.gz", CUBE)
    (references.parent / "cases.csv").write_text("Case;Subject;Site\r\na;p1;Zürich\r\nb;p1;'=B\r\n", "utf-8-sig")
    monkeypatch.setenv("nnUNet_raw", str(tmp_path / "raw"))
    evaluation = evaluate(save_masks(tmp_path / "gt_segmentations", make_cubes("abcd")), {"model": results})
    assert [(case.scans.get("channel 0"), case.subject, case.site) for case in evaluation.cases[:3]] == [
        (image, "p1", "Zürich"),
        (None, "p1", "=B"),
        (None, "c", ""),
    ]
    assert "no site or subject for 2 cases: c, d" in evaluation.notes[-1]


def test_cases_csv_without_case_column_is_noted(references):
    (references.parent / "cases.csv").write_text("patient,age\n1,70\n")
    (note,) = evaluate(references, {"model": references}).notes
    assert "sites and subjects are unknown" in note


def test_labels_ts_resolves_to_images_ts(references, tmp_path):
    save_array(references.parent / "imagesTr" / "a_0000.nii.gz", CUBE)
    image = save_array(references.parent / "imagesTs" / "a_0000.nii.gz", CUBE)
    held_out = save_masks(references.parent / "labelsTs", make_cubes("a"))
    assert evaluate(held_out, {"model": held_out}).cases[0].scans == {"channel 0": image}
    with pytest.raises(TransRenderError, match=r"no image .* for 4 cases"):
        evaluate(references, {"model": references}, images=image.parent)


def test_model_names_are_shortest_distinct_path_suffixes(results):
    assert derive_model_names([results / "fold_0" / "validation", Path("/runs/unet")]) == ["results", "unet"]
    assert derive_model_names([Path("/runs/a/masks"), Path("/runs/b/masks")]) == ["a/masks", "b/masks"]
    assert derive_model_names([Path("/runs/a"), Path("/runs/a")]) == ["a (1)", "a (2)"]

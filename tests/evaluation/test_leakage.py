"""Data leakage: patients that the predicting folds were trained on are excluded from the scores."""

import copy
import shutil

import nibabel as nib
import numpy as np
import pytest

from nnunetv2_transrender import load_predictor
from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.evaluation.scoring import evaluate
from nnunetv2_transrender.evaluation.summary import summarise
from nnunetv2_transrender.inference.folder import predict_folder
from nnunetv2_transrender.utils.files import read_json
from tests.support.commands import create_nnunet_variables, run
from tests.support.masks import CUBE, fill_boxes, read_csv_rows, save_array, save_masks


@pytest.fixture
def split(trained):
    return read_json(trained.preprocessed / "splits_final.json")[0]


@pytest.fixture
def masks(trained, tmp_path, monkeypatch):
    """Return a directory with all training masks, and the plans that `nnUNetv2_predict` copies from the model."""
    for name, value in trained.variables.items():
        monkeypatch.setenv(name, value)
    directory = shutil.copytree(trained.raw / "labelsTr", tmp_path / "masks")
    shutil.copy(trained.get_model_directory() / "plans.json", directory)
    return directory


def list_scored_cases(references, *directories, **options):
    evaluation = evaluate(
        references, {str(number): directory for number, directory in enumerate(directories)}, **options
    )
    return [case.name for case in evaluation.cases]


def copy_case(trained, name, root, new_name):
    """Copy a training case to `root` as the test case `new_name`, with rescaled intensities and a flipped axis."""
    files = {f"imagesTr/{name}_{channel:04}": f"imagesTs/{new_name}_{channel:04}" for channel in range(2)}
    for source, target in (files | {f"labelsTr/{name}": f"labelsTs/{new_name}"}).items():
        image = nib.load(trained.raw / f"{source}.nii.gz").slicer[::-1]
        save_array(
            root / f"{target}.nii.gz", np.asarray(image.dataobj) * (2 if "images" in source else 1), image.affine
        )


@pytest.mark.slow
def test_leaked_cases_are_excluded_for_all_models_and_other_tools_are_unchecked(trained, masks, split):
    references = trained.raw / "labelsTr"
    assert list_scored_cases(references, references, masks) == sorted(split["val"])
    assert list_scored_cases(references, references) == sorted(split["train"] + split["val"])


@pytest.mark.parametrize("metadata", [(), ("dataset.json",), ("dataset.json", "plans.json")], ids=str)
@pytest.mark.slow
def test_named_model_applies_to_masks_without_provenance(trained, split, tmp_path, monkeypatch, metadata):
    """nnUNetv2_apply_postprocessing writes no JSON file, nnUNetv2_ensemble one, and nnUNetv2_predict both."""
    for name in trained.variables:
        monkeypatch.delenv(name, raising=False)
    references, model = trained.raw / "labelsTr", trained.get_model_directory()
    masks = shutil.copytree(references, tmp_path / "masks")
    for name in metadata:
        shutil.copy(model / name, masks)
    assert list_scored_cases(references, masks, model_paths=[model]) == sorted(split["val"])
    assert list_scored_cases(references, masks, model_paths=[model], folds=[0]) == sorted(split["val"])


@pytest.mark.slow
def test_include_seen_scores_leaked_cases_and_marks_every_output(trained, masks, split, tmp_path):
    output_directory, suffix = tmp_path / "out", f"including {len(split['train'])} cases seen in training"
    stdout = trained.run(
        "transrender", "evaluate", trained.raw / "labelsTr", masks, "-o", output_directory, "--include-seen"
    )
    assert suffix in stdout
    for file in ("report.html", "paper_table.md", "paper_table.tex", "figures/masks_lesion_bland-altman.svg"):
        assert suffix in (output_directory / file).read_text("utf-8")
    assert {row["case"] for row in read_csv_rows(output_directory / "cases.csv") if row["seen"]} == set(split["train"])
    assert {row["seen_cases"] for row in read_csv_rows(output_directory / "paper_table.csv")} == {
        str(len(split["train"]))
    }
    assert read_json(output_directory / "summary.json")["seen_cases"] == len(split["train"])


@pytest.mark.parametrize("with_scans", [True, False])
@pytest.mark.slow
def test_renamed_copy_is_excluded_and_name_collision_is_scored(trained, masks, split, tmp_path, with_scans):
    copy_case(trained, split["train"][0], tmp_path, "renamed")
    copy_case(trained, split["val"][0], tmp_path, split["train"][1])
    shutil.copytree(tmp_path / "labelsTs", masks, dirs_exist_ok=True)
    if not with_scans:
        shutil.rmtree(tmp_path / "imagesTs")
    assert list_scored_cases(tmp_path / "labelsTs", masks) == [split["train"][1]]

    (tmp_path / "labelsTs" / f"{split['train'][1]}.nii.gz").unlink()
    with pytest.raises(TransRenderError, match=r"no case is left to score.*case renamed.*--include-seen"):
        list_scored_cases(tmp_path / "labelsTs", masks)


@pytest.mark.slow
def test_other_scan_of_a_training_patient_is_excluded_even_from_validation(trained, masks, split, tmp_path):
    dataset = shutil.copytree(trained.raw, tmp_path / trained.raw.name)
    visit, other = split["val"]
    (dataset / "cases.csv").write_text(f"case,group\n{visit},{split['train'][0]}\n")
    results = shutil.copytree(
        trained.get_model_directory(), tmp_path / "results", ignore=shutil.ignore_patterns("*best*")
    )
    assert list_scored_cases(dataset / "labelsTr", masks) == list_scored_cases(dataset / "labelsTr", results) == [other]


@pytest.mark.slow
def test_splits_identify_training_cases_when_the_model_is_missing(trained, masks, monkeypatch):
    for name in trained.variables:
        monkeypatch.delenv(name)
    references = trained.raw / "labelsTr"
    with pytest.raises(TransRenderError, match="does not record which folds predicted"):
        list_scored_cases(references, masks)
    assert list_scored_cases(references, masks, folds=[1]) == sorted(
        read_json(trained.raw / "splits_final.json")[1]["val"]
    )
    assert "its training cases are unknown" in evaluate(masks, {"model": masks}).warnings[0]


@pytest.mark.slow
def test_cross_validation_directory_is_scored_in_full(trained, masks):
    cross_validation = masks.rename(masks.with_name("crossval_results_folds_0_1_2_3_4"))
    assert len(list_scored_cases(trained.raw / "labelsTr", cross_validation)) == 6


@pytest.fixture(scope="module")
def predictor(trained):
    return load_predictor(trained.get_model_directory(), device="cpu", allow_tqdm=False, use_mirroring=False)


def predict_test_scans(predictor, root):
    predict_folder(predictor, root / "imagesTs", root / "predicted")
    return root / "predicted"


@pytest.mark.slow
def test_mask_provenance_detects_leakage_without_model_or_scans(trained, predictor, split, tmp_path):
    copy_case(trained, split["train"][0], tmp_path, "old")
    copy_case(trained, split["val"][0], tmp_path, "new")
    directory = predict_test_scans(predictor, tmp_path)
    shutil.rmtree(tmp_path / "imagesTs")
    evaluation = evaluate(tmp_path / "labelsTs", {"model": directory})
    assert ([case.name for case in evaluation.cases], evaluation.models[0].leaked_cases) == (["new"], {"old": "scan"})
    assert evaluation.notes == [f"model: predicted by {predictor.identity}"]
    assert "model was not found" in evaluation.warnings[0]

    stored = b"".join(file.read_bytes() for file in directory.rglob("*.json"))
    others = [
        fingerprint
        for fingerprint in predictor.training_cases.trained
        if fingerprint is not predictor.training_cases.trained[0]
    ]
    assert not [
        identifier
        for t in others
        for identifier in (t.name, t.mask, *t.scans, *t.patient)
        if identifier and identifier.encode() in stored
    ]
    assert b"strokecase" not in stored and str(trained.root).encode() not in stored


@pytest.mark.parametrize("model_location", ["in nnUNet_results", "named", "missing"])
@pytest.mark.slow
def test_training_cases_are_excluded_after_bias_correction(
    trained, predictor, split, tmp_path, monkeypatch, model_location
):
    for name in (split["train"][0], split["val"][0]):
        copy_case(trained, name, tmp_path, name)
    for file in (tmp_path / "imagesTs").iterdir():
        image = nib.load(file)
        save_array(file, image.get_fdata() * np.linspace(0.6, 1.5, image.shape[1])[:, None], image.affine)
    if model_location == "in nnUNet_results":
        monkeypatch.setenv("nnUNet_results", trained.variables["nnUNet_results"])
    paths = [trained.get_model_directory()] if model_location == "named" else []
    evaluation = evaluate(tmp_path / "labelsTs", {"a": predict_test_scans(predictor, tmp_path)}, model_paths=paths)
    assert evaluation.models[0].leaked_cases == {split["train"][0]: "case" if model_location == "missing" else "mask"}


@pytest.mark.slow
def test_training_subject_in_a_new_dataset_is_reported_as_suspect(trained, predictor, split, tmp_path):
    copy_case(trained, split["val"][0], tmp_path, "visit")
    (tmp_path / "cases.csv").write_text(f"case,subject\nvisit,{split['train'][0]}\n")
    directory = predict_test_scans(predictor, tmp_path)
    stdout = trained.run("transrender", "evaluate", tmp_path / "labelsTs", directory, "-o", tmp_path / "out")
    assert "suspect, as a training case has the same name or subject: case visit" in stdout


@pytest.mark.slow
def test_mixed_models_are_rejected_by_default(trained, predictor, split, tmp_path):
    for name in split["val"]:
        copy_case(trained, name, tmp_path, name)
    directory, other = predict_test_scans(predictor, tmp_path), copy.copy(predictor)
    other.identity = predictor.identity.model_copy(update={"id": "0123", "name": "Other"})
    scans = dict(zip("01", sorted((tmp_path / "imagesTs").iterdir()), strict=False))
    predict_folder(other, scans, directory / f"{min(split['val'])}.nii.gz")
    with pytest.raises(TransRenderError, match=r"several models \(Other, fold 0; Dataset001.*--mixed-models"):
        list_scored_cases(tmp_path / "labelsTs", directory)
    assert list_scored_cases(tmp_path / "labelsTs", directory, mixed_models=True) == sorted(split["val"])


@pytest.mark.slow
def test_unreviewed_prediction_is_excluded_as_reference(trained, predictor, tmp_path):
    predict_folder(predictor, trained.raw / "imagesTr", directory := tmp_path / "drafts")
    *corrected, draft = sorted(directory.glob("*.nii.gz"))
    for file in corrected:
        save_array(file, 1 - np.asarray(nib.load(file).dataobj), nib.load(file).affine)
    names = [file.name.removesuffix(".nii.gz") for file in (*corrected, draft)]
    evaluation = evaluate(directory, {"a": trained.raw / "labelsTr"})
    assert [case.name for case in evaluation.cases] == names[:-1]
    assert f"an unreviewed prediction: case {names[-1]}" in evaluation.warnings[-1]

    rows = "".join(f"{name},{trained.raw}/imagesTr/{name}_0000.nii.gz,drafts/{name}.nii.gz\n" for name in names)
    (tmp_path / "table.csv").write_text(f"case,dwi,mask\n{rows}")
    command = "transrender-convert", "table", tmp_path / "table.csv", "-d", 2, "--test-share", 0.5
    assert f"excluded from validation and test sets: {names[-1]}\n" in run(
        *command, env=create_nnunet_variables(tmp_path)
    )
    splits = read_json(tmp_path / "raw/Dataset002_Table/splits_final.json")
    assert splits and all(names[-1] in split["train"] for split in splits)


@pytest.mark.parametrize("table", ["", "subject", "group"])
def test_intervals_are_clustered_by_subject_group_or_bids_name(tmp_path, table):
    cases = {
        (patient, visit): f"sub-{patient}_ses-{visit}" if not table else f"c{patient}{visit}"
        for patient in range(5)
        for visit in range(4)
    }
    save_masks(tmp_path / "labelsTs", dict.fromkeys(cases.values(), CUBE))
    save_masks(tmp_path / "masks", {name: fill_boxes(np.s_[2 : 3 + key[0], 2:6, 2:6]) for key, name in cases.items()})
    if table:
        rows = "".join(f"{name},c{patient}0\n" for (patient, _), name in cases.items())
        (tmp_path / "cases.csv").write_text(f"case,{table}\n{rows}")
    summary = summarise(evaluate(tmp_path / "labelsTs", {"a": tmp_path / "masks"}))
    dice = summary.models["a"].labels["1"].metrics["dice"].mean
    assert (summary.cases, summary.subjects) == (20, 5) and dice.high - dice.low > 0.3

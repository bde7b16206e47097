import json
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from bids_validator import BIDSValidator
from bidsschematools import rules, schema

from nnunetv2_transrender.data.cases import Case
from nnunetv2_transrender.data.labels import Labels
from nnunetv2_transrender.errors import FailedCasesError, TransRenderError
from nnunetv2_transrender.evaluation.scoring import evaluate
from nnunetv2_transrender.inference.folder import predict_folder
from nnunetv2_transrender.lesions.report import report_masks
from nnunetv2_transrender.outputs.bids_derivatives import BidsDerivative
from nnunetv2_transrender.outputs.mask_directory import MaskDirectory, MaskProvenance
from tests.support.masks import read_csv_rows
from tests.support.synthetic_scans import save_test_nifti
from tests.support.workspace import compute_mask_dice, load_voxels

pytestmark = pytest.mark.slow

SESSION_1_MASK = "sub-01/ses-1/dwi/sub-01_ses-1_rec-TRACE_label-lesion_mask.nii.gz"
SESSION_2_MASK = "sub-01/ses-2/dwi/sub-01_ses-2_run-1_label-lesion_mask.nii.gz"


@pytest.fixture
def tree(patient, tmp_path):
    """Write a BIDS dataset of one patient, with trace and ADC images in session 1 and a 4D series in session 2."""
    root, affine = tmp_path / "study", patient[0].affine
    dwi, adc = (image.get_fdata(dtype=np.float32) for image in patient)
    save_test_nifti(root / "sub-01/ses-1/dwi/sub-01_ses-1_rec-TRACE_dwi.nii.gz", dwi, affine)
    save_test_nifti(root / "sub-01/ses-1/dwi/sub-01_ses-1_rec-ADC_dwi.nii", adc, affine)
    save_test_nifti(
        root / "sub-01/ses-2/dwi/sub-01_ses-2_run-1_dwi.nii.gz", np.stack([dwi * np.exp(adc), dwi], axis=-1), affine
    )
    (root / "dwi.bval").write_text("0 1000")
    (root / "participants.tsv").write_text("participant_id\tage\nsub-01\t71\n")
    return root


class DerivativeValidator(BIDSValidator):
    """Validates derivative file names. The base class loads only the schema's rules for raw data."""

    regexes = tuple(
        rule["regex"]
        for group in ("common", "deriv")
        for rule in rules.regexify_filename_rules(
            schema.load_schema().rules.files[group], schema.load_schema(), level=2
        )
    )


def find_invalid_bids_paths(directory):
    ignored = [line.lstrip("/") for line in (directory / ".bidsignore").read_text().split()] + [".*"]
    files = (file.relative_to(directory) for file in directory.rglob("*") if file.is_file())
    checked = [file.as_posix() for file in files if not any(Path(file.parts[0]).match(name) for name in ignored)]
    assert any(file.endswith(".nii.gz") for file in checked)
    return [file for file in checked if not DerivativeValidator.is_bids(f"/{file}")]


def test_bids_input_yields_valid_derivative(predictor, tree, expected_mask):
    output = tree / "derivatives" / "transrender"
    predict_folder(predictor, tree, output, report=True, save_probabilities=True)

    assert (
        np.array_equal(load_voxels(output / SESSION_1_MASK), expected_mask)
        and compute_mask_dice(load_voxels(output / SESSION_2_MASK), expected_mask) > 0.9
    )
    assert find_invalid_bids_paths(output) == []
    description = json.loads((output / "dataset_description.json").read_text())
    assert (description["DatasetType"], description["DatasetLinks"]) == ("derivative", {"raw": "../.."})
    sidecar = json.loads((output / SESSION_1_MASK.replace(".nii.gz", ".json")).read_text())
    assert sidecar["Type"] == "Lesion" and str(predictor.identity) in sidecar["Description"]
    assert [(tree / source.removeprefix("bids:raw:")).is_file() for source in sidecar["Sources"]] == [True, True]
    rows = read_csv_rows(output / "report/volumes.csv")
    assert [(row["subject"], row["session"], row["age"], row["first_session"]) for row in rows] == [
        ("sub-01", "ses-1", "71", "ses-1"),
        ("sub-01", "ses-2", "71", "ses-1"),
    ]
    (output / "sub-01/ses-1/dwi/sub-01_ses-1_lesion.nii.gz").touch()
    assert find_invalid_bids_paths(output) == ["sub-01/ses-1/dwi/sub-01_ses-1_lesion.nii.gz"]


def test_multi_label_and_brain_masks_have_valid_bids_names(predictor, tmp_path):
    output = BidsDerivative(tmp_path, tmp_path / "raw", Labels({"core": (1,), "oedema": (2,)}))
    case = Case("sub-1", {"T1": tmp_path / "raw/sub-1/anat/sub-1_run-2_space-orig_desc-brain_T1w.nii.gz"})
    for stem in (output.get_mask_stem(case), output.get_brain_mask_stem(case)):
        save_test_nifti(tmp_path / f"{stem}.nii.gz", np.zeros((2, 2, 2), np.uint8))
    output.write_dataset_files()
    output.write_sidecars(tmp_path, case, MaskProvenance(model=predictor.identity), has_brain=True)

    assert find_invalid_bids_paths(tmp_path) == []
    stem = "sub-1/anat/sub-1_run-2_space-orig_desc-lesion_dseg"
    assert (tmp_path / f"{stem}.tsv").read_text() == "index\tname\n1\tcore\n2\toedema\n"
    assert MaskDirectory(tmp_path).list_masks() == {"sub-1": tmp_path / f"{stem}.nii.gz"}


def test_second_run_requires_prefer_and_overwrite(predictor, tree, tmp_path):
    predict_folder(predictor, tree, output := tmp_path / "masks")
    assert not (output / "plans.json").exists()  # so nnUNetv2_apply_postprocessing fails, rather than doing nothing
    first = nib.load(tree / "sub-01/ses-2/dwi/sub-01_ses-2_run-1_dwi.nii.gz")
    noisier = first.get_fdata() * np.random.default_rng(0).uniform(0.9, 1.1, first.shape)
    save_test_nifti(tree / "sub-01/ses-2/dwi/sub-01_ses-2_run-2_dwi.nii.gz", noisier, first.affine)

    with pytest.raises(
        FailedCasesError, match=r"2 files match .*run-1_dwi.nii.gz, .*run-2_dwi.nii.gz\. .*--prefer run-1"
    ):
        predict_folder(predictor, tree, output, overwrite=False)
    with pytest.raises(FailedCasesError, match="the mask of another scan"):
        predict_folder(predictor, tree, output, overwrite=False, prefer=["run-2"])
    predict_folder(predictor, tree, output, overwrite=False, prefer=["run-2"], replace_any=True)

    assert MaskDirectory(output).list_masks()["sub-01_ses-2"] == output / SESSION_2_MASK.replace("run-1", "run-2")
    assert [file.name for file in output.glob("replaced/**/*.nii.gz")] == [Path(SESSION_2_MASK).name]


@pytest.mark.parametrize("relative_path", [".", "sub-01", "sub-02/masks", "derivatives/manual"])
def test_output_inside_another_bids_dataset_is_rejected(predictor, tree, expected_mask, relative_path):
    save_test_nifti(tree / "derivatives/manual" / SESSION_1_MASK, expected_mask)
    before = sorted(tree.rglob("*"))
    with pytest.raises(TransRenderError, match=r"must differ|part of another BIDS dataset"):
        predict_folder(predictor, tree, tree / relative_path, refresh=True)
    assert sorted(tree.rglob("*")) == before


def test_accepted_mask_is_protected_from_overwriting(predictor, tree, tmp_path):
    predict_folder(predictor, tree, output := tmp_path / "masks")
    directory, accepted = MaskDirectory(output), output / SESSION_1_MASK
    with pytest.raises(TransRenderError, match=r"no mask of case sub-01\. It has 2 cases: sub-01_ses-1"):
        directory.accept_masks(["sub-01_ses-1", "sub-01"])
    assert directory.is_unreviewed(accepted)

    directory.accept_masks(["sub-01_ses-1"])
    mtime = accepted.stat().st_mtime_ns
    with pytest.raises(TransRenderError, match="edited, accepted or written by another program"):
        predict_folder(predictor, tree, output)
    predict_folder(predictor, tree, output, refresh=True, report=True)
    assert accepted.stat().st_mtime_ns == mtime and not directory.is_unreviewed(accepted)
    assert [row["review_rank"] for row in read_csv_rows(output / "report/volumes.csv")] == ["", "1"]

    directory.accept_masks(["sub-01_ses-1"], accepted=False)
    assert directory.is_unreviewed(accepted)
    directory.accept_masks(["sub-01_ses-1"])
    predict_folder(predictor, tree, output, replace_any=True)
    assert directory.is_unreviewed(accepted) and len(list(output.glob(f"replaced/*/{SESSION_1_MASK}"))) == 1


def test_evaluate_and_report_accept_bids_trees(predictor, trained, tree, patient, expected_mask, tmp_path):
    training_case = json.loads((trained.raw / "splits_final.json").read_text())[0]["train"][-1]
    for file, relative_path in (
        (f"imagesTr/{training_case}_0000", "sub-02/dwi/sub-02_dwi"),
        (f"imagesTr/{training_case}_0001", "sub-02/dwi/sub-02_adc"),
        (f"labelsTr/{training_case}", "derivatives/manual/sub-02/dwi/sub-02_msk"),
    ):
        (tree / relative_path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(trained.raw / f"{file}.nii.gz", tree / f"{relative_path}.nii.gz")
    predict_folder(predictor, tree, output := tree / "derivatives" / "transrender")
    save_test_nifti(tree / "derivatives/manual" / SESSION_1_MASK, expected_mask, patient[0].affine)
    save_test_nifti(tree / "derivatives/manual" / SESSION_2_MASK, np.zeros_like(expected_mask), patient[0].affine)

    evaluation = evaluate(tree, {"ours": output}, by=["age"])
    assert any("left out as seen in training: case sub-02" in note for note in evaluation.warnings)
    assert evaluation.get_values("ours", next(iter(evaluation.regions)), "dice").tolist() == [1, 0]
    assert list(evaluation.cases[0].scans) == ["DWI", "ADC"] and len(set(evaluation.patients)) == 1
    with pytest.raises(TransRenderError, match="an unreviewed prediction"):
        evaluate(output / "sub-01", {"manual": tree / "derivatives/manual"})

    shutil.copy(
        tree / "derivatives/manual" / SESSION_2_MASK, output / SESSION_2_MASK.replace("_mask", "_desc-corrected_mask")
    )
    assert report_masks(output, tmp_path / "report")[1] == []
    first, second, _ = read_csv_rows(tmp_path / "report/volumes.csv")
    assert (first["edited"], second["edited"], second["age"]) == ("no", "yes", "71")
    assert float(second["change_ml"]) == -float(first["volume_ml"]) < 0

"""Tuning a real model whose references are its own masks at a known threshold."""

import json
import re
import shutil
import zipfile
from functools import partial

import nibabel as nib
import numpy as np
import pytest
from nnunetv2.model_sharing.model_export import export_pretrained_model

from nnunetv2_transrender import load_predictor, segment
from nnunetv2_transrender.data.protocols import ATLAS22
from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.evaluation.scoring import evaluate
from nnunetv2_transrender.inference import ensemble
from nnunetv2_transrender.inference.folder import predict_folder
from nnunetv2_transrender.models.checkpoint import BEST, FINAL, Checkpoint
from nnunetv2_transrender.models.operating_point import OperatingPoint
from nnunetv2_transrender.models.trained_model import ModelIdentity, TrainedModel
from nnunetv2_transrender.nnunet_compat import IS_NNUNET_2_9
from nnunetv2_transrender.outputs.mask_directory import MaskDirectory, MaskProvenance
from nnunetv2_transrender.tuning.postprocessing import filter_masks, write_size_filter
from nnunetv2_transrender.tuning.tables import describe_tuning
from nnunetv2_transrender.tuning.tuner import tune_model
from tests.support.commands import run
from tests.support.workspace import DATASET, Workspace, copy_workspace_tree, edit_json, load_voxels

pytestmark = pytest.mark.slow

THRESHOLD = 0.95
COPIES = [f"copy{number}" for number in range(20)]


def tune_directory(directory, folds=None, **options):
    return tune_model(TrainedModel(directory, folds), **options)


def read_stored_point(directory, checkpoint=FINAL):
    stored, _ = TrainedModel(directory, checkpoint=checkpoint).read_tuning()
    return stored and stored.point


def copy_workspace(source, root):
    copy_workspace_tree(source.root, root)
    workspace = Workspace(root)
    workspace.trainer_name = source.trainer_name
    return workspace


@pytest.fixture(scope="module")
def tuned(trained, tmp_path_factory):
    workspace = copy_workspace(trained, tmp_path_factory.mktemp("tuned"))
    data, validation = workspace.preprocessed, workspace.get_fold_directory() / "validation"
    case = workspace.case = max(validation.glob("*.npz")).stem
    image = nib.load(validation / f"{case}.nii.gz")
    as_trained = nib.as_closest_canonical(image)
    mask = (np.load(validation / f"{case}.npz")["probabilities"][1] > THRESHOLD).T.astype(np.uint8)
    assert 0 < mask.sum() < load_voxels(image.get_filename()).sum()
    for name in COPIES:
        nib.save(nib.Nifti1Image(mask, as_trained.affine), data / "gt_segmentations" / f"{name}.nii.gz")
        for file in data.glob(f"nnUNetPlans_2d/{case}[._]*"):
            shutil.copy(file, file.with_name(file.name.replace(case, name)))
    edit_json(data / "splits_final.json", lambda splits: splits[0].update(val=COPIES))
    workspace.printed = workspace.run("transrender", "tune", "-d", 1, "-device", "cpu")
    return workspace


@pytest.fixture
def model(tuned, tmp_path, monkeypatch):
    workspace = copy_workspace(tuned, tmp_path)
    for name, value in workspace.variables.items():
        monkeypatch.setenv(name, value)
    return workspace


@pytest.fixture(scope="module")
def zipped(tuned, tmp_path_factory):
    """Export the model with nnU-Net, after storing a size filter of 3 voxels."""
    model = copy_workspace(tuned, tmp_path_factory.mktemp("zipped"))
    TrainedModel(model.get_model_directory()).store_tuning(
        read_stored_point(model.get_model_directory()), OperatingPoint(least_voxels=3)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("nnUNet_results", model.variables["nnUNet_results"])
        patch.setattr(zipfile, "ZipFile", partial(zipfile.ZipFile, compresslevel=0))  # saves seconds
        export_pretrained_model(DATASET, model.root / "model.zip", ("2d",), model.trainer_name, folds=(0,))
    return model.root / "model.zip"


def test_known_threshold_is_selected_and_gain_is_reported(tuned):
    assert read_stored_point(tuned.get_model_directory()) == OperatingPoint(threshold=THRESHOLD)
    assert f"Chosen on fold 0: threshold {THRESHOLD}." in tuned.printed
    assert "Those under 0.1 mL" in tuned.printed
    dice = json.loads((tuned.get_model_directory() / "tuning.json").read_text())["point"]["dice"]
    assert dice["before"] < dice["after"] == 1


def test_exported_tuning_is_applied_in_prediction(model, tuned, zipped):
    scans = {name: model.raw / f"imagesTr/{tuned.case}_000{index}.nii.gz" for index, name in enumerate(("dwi", "adc"))}
    mask = nib.as_closest_canonical(segment(zipped, scans, device="cpu"))
    assert np.array_equal(mask.dataobj, load_voxels(model.preprocessed / "gt_segmentations/copy0.nii.gz"))
    untuned = segment(zipped, scans, device="cpu", tuned=False)
    assert np.array_equal(untuned.dataobj, load_voxels(model.get_fold_directory() / f"validation/{tuned.case}.nii.gz"))


def test_screening_uses_lowest_threshold_in_tuning_and_selected_one_in_prediction(model, tuned, monkeypatch):
    thresholds, screen = [], ensemble.screen_slices
    monkeypatch.setattr(
        ensemble, "screen_slices", lambda *arguments: thresholds.append(arguments[2]) or screen(*arguments)
    )
    (model.get_fold_directory() / "tuning_isles22.npz").unlink()
    tune_directory(model.get_model_directory(), device="cpu")
    scans = {name: model.raw / f"imagesTr/{tuned.case}_000{index}.nii.gz" for index, name in enumerate(("dwi", "adc"))}
    segment(model.get_model_directory(), scans, device="cpu")
    assert thresholds == [0.05] * len(COPIES) + [THRESHOLD]


@pytest.fixture
def stock_masks(model, tmp_path):
    """Write an nnUNetv2_predict output directory whose one mask has lesions of two and of three voxels."""
    shutil.copytree(model.get_model_directory(), masks := tmp_path / "masks", ignore=shutil.ignore_patterns("fold_*"))
    mask = np.zeros((8, 8, 4), np.uint8)
    mask[0, :2, 0] = mask[4, :3, 0] = 1
    nib.save(nib.Nifti1Image(mask, np.eye(4)), masks / "a.nii.gz")
    return masks


@pytest.mark.nnunet
def test_nnunet_postprocessing_runs_the_pickled_size_filter(zipped, stock_masks, tmp_path):
    printed = run("transrender", "tune", "-m", zipped, "--size-filter", tmp_path / "filter.pkl")
    assert "lesions under 3 voxels dropped" in printed
    assert ("transrender postprocess" in printed) == IS_NNUNET_2_9

    options = "-i", stock_masks, "-o", tmp_path / "out", "-pp_pkl_file", tmp_path / "filter.pkl", "-np", 1
    run("nnUNetv2_apply_postprocessing", *options, env={"nnUNet_allow_unsafe_pickle": "1"})
    assert np.argwhere(load_voxels(tmp_path / "out/a.nii.gz")).tolist() == [[4, 0, 0], [4, 1, 0], [4, 2, 0]]


@pytest.mark.nnunet
def test_postprocess_applies_the_size_filter_and_overwrites_nothing(zipped, stock_masks, tmp_path):
    command = "transrender", "postprocess", "-m", zipped, "-i", stock_masks, "-o"
    assert "lesions under 3 voxels dropped" in run(*command, tmp_path / "out")
    assert np.argwhere(load_voxels(tmp_path / "out/a.nii.gz")).tolist() == [[4, 0, 0], [4, 1, 0], [4, 2, 0]]
    assert {file.name for file in (tmp_path / "out").iterdir()} == {"a.nii.gz", "dataset.json", "plans.json"}

    assert "is not empty" in run(*command, stock_masks, succeeds=False)
    assert load_voxels(stock_masks / "a.nii.gz").sum() == 5
    (stock_masks / "b.nii.gz").write_text("truncated")
    assert "b.nii.gz" in run(*command, tmp_path / "partial", succeeds=False)
    assert not list(tmp_path.glob("*partial*"))


def test_postprocessed_prediction_stays_unreviewed(zipped, stock_masks, tmp_path):
    record = MaskProvenance(model=ModelIdentity(id="m", name="m", folds=("0",)))
    MaskDirectory(masks := tmp_path / "predicted").commit_files("a", stock_masks, ["a.nii.gz"], record, False)
    with TrainedModel.open(zipped) as model:
        filter_masks(model, masks, tmp_path / "out")
    assert load_voxels(mask := tmp_path / "out/a.nii.gz").sum() == 3 and MaskDirectory.is_unreviewed(mask)


def test_sweep_cache_is_invalidated_only_by_changed_inputs(model, capsys):
    def is_cache_miss(**options):
        tune_directory(model.get_model_directory(), device="cpu", **options)
        return "Predicting" in capsys.readouterr().out

    assert not is_cache_miss()
    edit_json(model.preprocessed / "splits_final.json", lambda splits: splits[0].update(val=COPIES[:1]))
    assert [is_cache_miss(), is_cache_miss(), is_cache_miss(protocol=ATLAS22)] == [True, False, True]
    shutil.copy(min((model.raw / "labelsTr").iterdir()), model.preprocessed / "gt_segmentations/copy0.nii.gz")
    assert is_cache_miss()


def test_each_fold_is_scored_at_point_selected_on_other_folds(model):
    """Fold 1's references are the untuned masks, so each fold's choice does not suit the other."""
    copy_workspace_tree(model.get_fold_directory(), model.get_fold_directory(1))
    (model.preprocessed / "splits_final.json").write_text(
        json.dumps([{"train": [], "val": part} for part in (COPIES[:10], COPIES[10:])])
    )
    for name in COPIES[10:]:
        untuned = max((model.get_fold_directory() / "validation").glob("*.nii.gz"))
        shutil.copy(untuned, model.preprocessed / "gt_segmentations" / f"{name}.nii.gz")
    printed = describe_tuning(tune_directory(model.get_model_directory(), device="cpu"))
    assert re.search(r"^0 +no change +(0\.\d+) to \1 ", printed, re.MULTILINE)
    assert re.search(rf"^1 +threshold {THRESHOLD} +1\.000 to 0\.", printed, re.MULTILINE)
    assert tune_directory(model.get_model_directory(), folds=[0]).outcome.point == OperatingPoint(threshold=THRESHOLD)


def test_cases_of_one_patient_count_once(model):
    (model.raw / "cases.csv").write_text("case,subject\n" + "".join(f"{name},P{len(name)}\n" for name in COPIES))
    outcome = tune_directory(model.get_model_directory()).outcome
    assert (len(set(outcome.patients)), outcome.point.changes_masks) == (2, False)
    assert TrainedModel(model.get_model_directory()).read_tuning()[1] == ""


def perturb_weights(model):
    file = model.get_fold_directory() / FINAL
    checkpoint = Checkpoint.from_path(file, resumable=True)
    next(iter(checkpoint.weights.values())).add_(1)
    checkpoint.save(file)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (perturb_weights, "fold 0 has been trained"),
        (
            lambda model: shutil.copytree(model.get_fold_directory(), model.get_fold_directory("all")),
            "fold all has been trained",
        ),
        (
            lambda model: shutil.copy(model.preprocessed / "dataset.json", model.get_model_directory()),
            "training has started",
        ),
    ],
)
def test_training_invalidates_tuning(model, tmp_path, change, reason):
    change(model)
    stored, stale_reason = TrainedModel(model.get_model_directory()).read_tuning()
    assert stored is None and reason in stale_reason
    with pytest.raises(TransRenderError, match=reason):
        write_size_filter(TrainedModel(model.get_model_directory()), tmp_path / "filter.pkl")


def test_tuning_does_not_apply_to_other_checkpoint(tuned):
    assert read_stored_point(tuned.get_model_directory(), BEST) is None


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("splits_final.json", lambda splits: splits[0].update(val=splits[0]["train"]), "did not hold out"),
        ("splits_final.json", lambda splits: splits.clear(), "there is no fold 0"),
        ("nnUNetPlans.json", lambda plans: plans["configurations"]["2d"].update(spacing=[9, 9]), "planned again"),
    ],
)
def test_changed_splits_or_plans_are_rejected(model, file, change, message):
    (model.get_fold_directory() / "tuning_isles22.npz").unlink()
    edit_json(model.preprocessed / file, change)
    with pytest.raises(TransRenderError, match=message):
        tune_directory(model.get_model_directory(), device="cpu")
    assert read_stored_point(model.get_model_directory()) == OperatingPoint(threshold=THRESHOLD)


def test_fold_all_and_zip_are_rejected(model, zipped):
    model.get_fold_directory().rename(model.get_fold_directory("all"))
    with pytest.raises(TransRenderError, match="trained on every case"):
        tune_directory(model.get_model_directory())
    assert "Tune, then export" in run("transrender", "tune", "-m", zipped, succeeds=False)


@pytest.mark.parametrize(
    ("table", "message"),
    [("case,subject\ncopy0,Müller\n".encode("cp1252"), "not Unicode"), (b"case,subject\na,1\na,2\n", "more than once")],
)
def test_invalid_case_table_stops_tuning_and_training(model, table, message):
    (model.raw / "cases.csv").write_bytes(table)
    with pytest.raises(TransRenderError, match=message):
        tune_directory(model.get_model_directory())
    with pytest.raises(TransRenderError, match=message):
        model.train("all")


def test_truncated_sweep_cache_is_recomputed(model):
    edit_json(model.preprocessed / "splits_final.json", lambda splits: splits[0].update(val=COPIES[:1]))
    file = model.get_fold_directory() / "tuning_isles22.npz"
    file.write_bytes(file.read_bytes()[:200])
    assert tune_directory(model.get_model_directory(), device="cpu").cases == COPIES[:1]


@pytest.mark.parametrize("is_zipped", [False, True])
def test_tuning_cases_count_as_leaked_only_for_tuned_masks(tuned, zipped, tmp_path, is_zipped):
    scans = {name: tuned.raw / f"imagesTr/{tuned.case}_000{index}.nii.gz" for index, name in enumerate(("dwi", "adc"))}
    (tmp_path / "references").mkdir()
    shutil.copy(tuned.raw / f"labelsTr/{tuned.case}.nii.gz", tmp_path / "references/renamed.nii.gz")
    predictors = (
        load_predictor(zipped if is_zipped else tuned.get_model_directory(), tuned=is_tuned)
        for is_tuned in (True, False)
    )
    for predictor, expected in zip(predictors, ({"renamed": "tuning"}, {}), strict=True):
        predict_folder(predictor, scans, tmp_path / "masks/renamed.nii.gz")
        assert (
            evaluate(tmp_path / "references", {"a": tmp_path / "masks"}, include_seen=True).models[0].leaked_cases
            == expected
        )

"""The folds of one model, and the directory that they share."""

import errno
import io
import json
import shutil
from pathlib import Path

import pytest

from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.models.checkpoint import read_fold_record
from nnunetv2_transrender.nnunet_compat import list_preprocessed_cases
from nnunetv2_transrender.training.fold_directory import lock_fold
from tests.support.training_runs import has_equal_weights, load_fold_checkpoint, read_training_log, train_and_interrupt
from tests.support.workspace import edit_json

pytestmark = pytest.mark.slow


def test_fold_of_different_model_is_rejected_and_plans_are_preserved(workspace):
    workspace.train()
    plans = (workspace.get_model_directory() / "plans.json").read_bytes()
    workspace.configure(point_share=0.5)
    for options in ({"fold": 1}, {"fold": 0, "resume": True}):
        with pytest.raises(TransRenderError, match=r"point_share was 0.125, now 0.5"):
            workspace.train(**options)
    assert (workspace.get_model_directory() / "plans.json").read_bytes() == plans


@pytest.mark.parametrize(("scheme", "is_rejected"), [("CTNormalization", True), ("ZScoreNormalization", False)])
def test_changed_intensity_statistics_are_rejected_if_normalization_uses_them(workspace, scheme, is_rejected):
    edit_json(
        workspace.plans_file, lambda plans: plans["configurations"]["2d"].update(normalization_schemes=[scheme] * 2)
    )
    train_and_interrupt(workspace, steps=0)
    plans = (workspace.get_model_directory() / "plans.json").read_bytes()
    edit_json(
        workspace.plans_file, lambda plans: plans["foreground_intensity_properties_per_channel"]["1"].update(mean=9)
    )
    if is_rejected:
        with pytest.raises(TransRenderError, match=r"normalisation was .* now .*'mean': 9"):
            workspace.train(1)
    else:
        train_and_interrupt(workspace, steps=0, fold=1)
    assert ((workspace.get_model_directory() / "plans.json").read_bytes() == plans) == is_rejected


def test_cases_missing_from_splits_are_logged(workspace):
    data = workspace.preprocessed / "nnUNetPlans_2d"
    case = min(list_preprocessed_cases(data))
    for file in list(data.glob(f"{case}*")):
        shutil.copy(file, data / file.name.replace(case, "added"))
    assert "In no fold of splits_final.json, so never trained on: case added" in read_training_log(
        train_and_interrupt(workspace, 0)
    )


def test_later_folds_inherit_settings_and_conflicting_settings_are_rejected(workspace):
    workspace.configure(slice_dice=0.1)
    first = workspace.train().settings
    edit_json(workspace.plans_file, lambda plans: plans["configurations"]["2d"].pop("transrender"))  # as planning does
    assert train_and_interrupt(workspace, steps=0, fold=1).settings == first

    workspace.configure(seed=3, pool_gb=1)
    assert train_and_interrupt(workspace, steps=0, fold=1).settings.seed == 3
    workspace.configure(epochs=9)
    with pytest.raises(TransRenderError, match="Fold 0 was trained with other settings: epochs was 1, now 9"):
        workspace.train(2)


def test_fold_without_finished_epoch_does_not_constrain_settings(workspace):
    workspace.configure(batch_size=4)
    train_and_interrupt(workspace, steps=0, fold=1)
    workspace.configure(batch_size=2)
    assert train_and_interrupt(workspace, steps=0).batch_size == 2


def test_fold_lock_rejects_concurrent_run_and_is_released(workspace):
    first = workspace.create_trainer()

    def start_second_run():
        del first.on_epoch_start
        with pytest.raises(TransRenderError, match="Another run is already working"):
            workspace.train()
        first.on_epoch_start()

    first.on_epoch_start = start_second_run
    first.run_training()
    assert not (workspace.get_fold_directory() / "earlier_runs").exists()
    with lock_fold(workspace.get_fold_directory()), pytest.raises(TransRenderError, match=r"delete .*training\.lock"):
        first.perform_actual_validation()


def test_full_disk_raises_and_preserves_trained_model(workspace, monkeypatch):
    workspace.train()
    trained, open_path = load_fold_checkpoint(workspace)["network_weights"], Path.open

    class FullDisk(io.BytesIO):
        def write(self, _):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(
        Path, "open", lambda path, mode="r", *a, **k: FullDisk() if mode == "wb" else open_path(path, mode, *a, **k)
    )
    with pytest.raises(OSError, match="No space left"):
        workspace.train()
    assert has_equal_weights(trained, load_fold_checkpoint(workspace)["network_weights"])


def test_only_staged_training_files_are_removed(workspace):
    workspace.get_fold_directory().mkdir(parents=True)
    staged, unrelated = (
        workspace.get_fold_directory() / f".partial-0123abcd-{name}" for name in ("checkpoint_best.pth", "study.json")
    )
    staged.touch()
    unrelated.touch()
    train_and_interrupt(workspace, steps=0)
    assert (staged.exists(), unrelated.exists()) == (False, True)


def test_record_stores_inputs_and_pseudonymized_training_cases(trained):
    text = (trained.get_fold_directory() / "record.json").read_text()
    content, record = json.loads(text), read_fold_record(trained.get_fold_directory())
    assert content == load_fold_checkpoint(trained)["transrender"]["record"] == record.model_dump(mode="json")
    assert (content["format_version"], content["channel_names"]) == (5, ["DWI", "ADC"])
    assert (content["labels"], record.appearance.slice_plane) == ({"background": 0, "lesion": 1}, "axial")
    assert (record.settings.epochs, record.parents) == (5, ())
    assert set(record.versions) == {"nnunetv2-transrender", "nnunetv2", "torch", "timm"}

    training = json.loads((trained.preprocessed / "splits_final.json").read_text())[0]["train"]
    assert (len(record.seen), len(record.held_out)) == (len(training), 6 - len(training))
    assert all(case.key and len(case.scans) == 2 for case in record.seen) and any(case.mask for case in record.seen)
    assert str(trained.root.parent) not in text and "strokecase" not in text

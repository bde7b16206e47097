"""The trainer as `nnUNetv2_train` drives it, in this process."""

import json
import shutil

import pytest
import timm
import torch
from safetensors.torch import save_file

from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.models.checkpoint import FINAL, LATEST
from nnunetv2_transrender.nnunet_compat import list_checkpoints
from nnunetv2_transrender.training.stop_criteria import should_stop_early
from tests.support.training_runs import (
    has_equal_weights,
    load_checkpoint_content,
    load_fold_checkpoint,
    train_and_interrupt,
)
from tests.support.workspace import edit_json

pytestmark = pytest.mark.slow


def test_resume_continues_mid_epoch_with_stored_settings(workspace):
    workspace.configure(epochs=2, iterations_per_epoch=3, checkpoint_minutes=0, min_points=64, point_weight=0.3)
    train_and_interrupt(workspace, steps=4)
    stored = load_fold_checkpoint(workspace, "latest")
    assert (stored["current_epoch"], stored["transrender"]["iteration_in_epoch"]) == (1, 1)

    # Planning again drops the user's settings, and so simulates changed defaults too.
    edit_json(workspace.plans_file, lambda plans: plans["configurations"]["2d"].pop("transrender"))
    trainer = workspace.train(resume=True)
    assert (trainer.settings.encoder, trainer.settings.min_points, trainer.loss.point_weight) == ("unet", 64, 0.3)
    assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {6}
    assert {len(values) for values in load_fold_checkpoint(workspace)["logging"].values()} == {2}
    assert not (workspace.get_fold_directory() / LATEST).exists()


def test_default_schedule_scales_with_dataset_and_is_stored(workspace):
    workspace.configure(epochs=None, iterations_per_epoch=None)
    edit_json(workspace.preprocessed / "dataset.json", lambda description: description.update(numTraining=50))
    train_and_interrupt(workspace, steps=0)
    (log,) = workspace.get_fold_directory().glob("training_log_*")
    assert "Training for 40 epochs of 250 steps of 2 slices" in log.read_text()  # 50 cases of 4 slices, 100 times

    workspace.configure(batch_size=4)
    assert workspace.create_trainer(resume=True).num_epochs == 40


def test_restart_archives_previous_run(workspace):
    workspace.train()
    first = load_fold_checkpoint(workspace)["network_weights"]
    workspace.configure(seed=1, min_points=16)
    train_and_interrupt(workspace, steps=0)

    (previous,) = (workspace.get_fold_directory() / "earlier_runs").iterdir()
    assert has_equal_weights(first, load_checkpoint_content(previous / FINAL)["network_weights"])
    assert json.loads((previous / "plans.json").read_text())["configurations"]["2d"]["transrender"]["min_points"] == 256
    assert workspace.create_trainer(resume=True).current_epoch == 0, "--c must find the new run"


def test_finished_run_resumes_only_with_more_epochs(workspace):
    workspace.train()
    first = load_fold_checkpoint(workspace)["network_weights"]
    workspace.train(resume=True)
    assert has_equal_weights(first, load_fold_checkpoint(workspace)["network_weights"])

    workspace.configure(epochs=3, checkpoint_minutes=0)
    train_and_interrupt(workspace, steps=3, resume=True)
    assert workspace.create_trainer(resume=True).current_epoch == 2
    assert len(list(workspace.get_fold_directory().glob(f"earlier_runs/*/{FINAL}"))) == 1


def test_same_seed_gives_equal_weights(workspace):
    first, second = (workspace.train().model.state_dict() for _ in range(2))
    assert has_equal_weights(first, second)


def test_early_stopping_writes_final_checkpoint_and_validation(workspace):
    workspace.configure(epochs=50, patience=2, learning_rate=0)
    trainer = workspace.train()
    trainer.perform_actual_validation()
    assert load_fold_checkpoint(workspace)["current_epoch"] == 3
    assert (workspace.get_fold_directory() / "validation" / "summary.json").exists()
    assert workspace.train(resume=True).current_epoch == 3


@pytest.mark.parametrize(
    ("scores", "patience", "stops"),
    [
        ([], 1, False),
        ([1, 2, 1], 2, False),
        ([1, 2, 1, 2], 2, True),
        ([2, 1, 1], 0, False),
        ([float("nan")] * 3, 1, False),
    ],
)
def test_patience_counts_epochs_since_best_score(scores, patience, stops):
    assert should_stop_early(scores, patience) == stops


def test_pretrained_weights_load_only_for_new_run(workspace, tmp_path):
    weights = timm.create_model("swin_tiny_patch4_window7_224").state_dict()
    save_file(weights, tmp_path / "swin.safetensors")
    workspace.configure(encoder="transrender", pretrained=str(tmp_path / "swin.safetensors"))
    key = "layers.2.blocks.0.mlp.fc1.weight"
    assert torch.equal(
        train_and_interrupt(workspace, steps=0).model.encoder.transformer.state_dict()[key], weights[key]
    )

    (tmp_path / "swin.safetensors").unlink()  # neither of the following may read it
    source = shutil.copy(workspace.get_fold_directory() / LATEST, tmp_path)
    train_and_interrupt(workspace, steps=0, resume=True)
    fine_tuning = train_and_interrupt(workspace, steps=0, fold="all", pretrained_weights=source)
    assert torch.equal(fine_tuning.model.encoder.transformer.state_dict()[key], weights[key])

    with pytest.raises(TransRenderError, match=r"pretrained=FILE.*pretrained=none"):
        workspace.train()
    assert not (workspace.get_fold_directory() / "earlier_runs").exists(), "a rejected start must move nothing"


def test_fine_tuning_supports_regions_with_ignore_label(workspace, tmp_path):
    workspace.train()
    source = shutil.move(workspace.get_fold_directory() / FINAL, tmp_path)
    shutil.rmtree(workspace.get_model_directory())
    labels = {"background": 0, "whole": [1, 2], "core": 2, "rim": 1, "ignore": 3}
    edit_json(workspace.preprocessed / "dataset.json", lambda d: d.update(labels=labels, regions_class_order=[1, 2, 1]))

    trainer = workspace.create_trainer("all", pretrained_weights=source)
    previous = load_checkpoint_content(source)["network_weights"]
    assert has_equal_weights(trainer.model.encoder.state_dict(prefix="encoder."), previous)
    trainer.run_training()

    from nnunetv2_transrender.inference.api import load_predictor

    outputs = load_predictor(workspace.get_model_directory(), ["all"], device="cpu").network.outputs
    assert (outputs.channels, outputs.regions) == (3, True)


def test_resume_rejects_split_that_validates_on_training_cases(workspace):
    workspace.train()
    edit_json(workspace.preprocessed / "splits_final.json", list.reverse)
    with pytest.raises(TransRenderError, match="was trained on"):
        workspace.create_trainer(resume=True)


def test_missing_reference_masks_are_rejected_before_training(workspace):
    shutil.rmtree(workspace.preprocessed / "gt_segmentations")
    with pytest.raises(TransRenderError, match=r"gt_segmentations lacks the masks .* labelsTr"):
        workspace.train()
    assert not list_checkpoints(workspace.get_fold_directory())


def test_out_of_range_fold_is_rejected(workspace):
    with pytest.raises(TransRenderError, match="no fold 5"):
        workspace.train(5)


def test_missing_splits_default_to_nnunet_splits(workspace):
    from nnunetv2.run.run_training import get_trainer_from_args

    splits = workspace.preprocessed / "splits_final.json"
    splits.unlink()
    (workspace.raw / splits.name).unlink()
    edit_json(workspace.preprocessed / "dataset.json", lambda description: description.pop("converted_by"))
    expected = get_trainer_from_args("1", "2d", 3, device=torch.device("cpu")).do_split()
    splits.unlink()
    assert (
        tuple(dataset.identifiers for dataset in train_and_interrupt(workspace, steps=0, fold=3).datasets) == expected
    )


def test_converted_dataset_is_never_split_randomly(workspace):
    splits = workspace.preprocessed / "splits_final.json"
    by_patient = json.loads(splits.read_text())
    splits.unlink()
    assert workspace.create_trainer(2).datasets[1].identifiers == by_patient[2]["val"]
    splits.unlink()
    (workspace.raw / splits.name).unlink()
    with pytest.raises(TransRenderError, match="could put a patient on both sides"):
        workspace.train()


def test_3d_configuration_is_rejected(workspace):
    with pytest.raises(TransRenderError, match="this is a 3D configuration"):
        workspace.create_trainer(configuration="3d_fullres")


def test_invalid_setting_in_plans_is_rejected(workspace):
    edit_json(workspace.plans_file, lambda plans: plans["configurations"]["2d"]["transrender"].update(beta=7))
    with pytest.raises(TransRenderError, match="beta must be less than or equal to 1, not 7"):
        workspace.create_trainer()


def test_divergence_stops_training_and_preserves_finite_checkpoint(workspace):
    workspace.configure(learning_rate=1e30, iterations_per_epoch=1000)
    with pytest.raises(TransRenderError, match=r"loss was NaN or infinite.*learning_rate"):
        workspace.train()
    assert all(
        tensor.isfinite().all() for tensor in load_fold_checkpoint(workspace, "latest")["network_weights"].values()
    )


def test_dataset_larger_than_pool_trains(workspace):
    workspace.configure(pool_gb=1e-5, batch_size=64, iterations_per_epoch=5)
    assert workspace.train().current_epoch == 1
    (log,) = workspace.get_fold_directory().glob("training_log_*")
    assert "Holding 1 of" in log.read_text()

"""The commands and conventions that nnU-Net 2.9 added. test_nnunet_commands.py covers those of both versions."""

import shutil
import signal

import numpy as np
import pytest
import torch
import yaml

from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.inference.api import load_predictor
from nnunetv2_transrender.models.checkpoint import BEST, FINAL, LATEST, Checkpoint, read_checkpoint_digest
from nnunetv2_transrender.models.operating_point import OperatingPoint
from nnunetv2_transrender.models.trained_model import TrainedModel
from nnunetv2_transrender.nnunet_compat import IS_NNUNET_2_9
from tests.support.commands import run, start
from tests.support.training_runs import has_equal_weights, load_fold_checkpoint, train_and_interrupt
from tests.support.workspace import DATASET, TRAINER, compute_mask_dice, load_voxels

pytestmark = [pytest.mark.slow, pytest.mark.nnunet, pytest.mark.skipif(not IS_NNUNET_2_9, reason="needs nnU-Net 2.9")]
TRAIN = ("nnUNetv2_train", 1, "2d", 0, "-tr", TRAINER, "-device", "cpu")


def test_training_writes_no_pickles(trained):
    from nnunetv2.utilities.checkpoints import read_checkpoint_metadata

    files = [file for file in trained.get_model_directory().rglob("*") if file.is_file()]
    assert not [file for file in files if file.suffix in (".pth", ".pkl")]
    assert len([file for file in files if file.name.endswith("_properties.json")]) == 2
    header = read_checkpoint_metadata(str(trained.get_fold_directory() / "checkpoint_final.safetensors"))
    assert header["trainer_name"] == trained.trainer_name
    assert (header["fold"], header["current_epoch"], header["contains_training_state"]) == (0, 5, False)


def test_package_is_registered_as_a_plugin():
    from nnunetv2.utilities.get_network_from_plans import trusted_packages

    assert "nnunetv2_transrender" in trusted_packages()


def test_continue_keeps_optimizer_state_when_best_checkpoint_is_newer(workspace):
    workspace.configure(epochs=3, iterations_per_epoch=2, checkpoint_minutes=0)
    trainer = workspace.create_trainer()
    trainer.on_epoch_start = lambda start=trainer.on_epoch_start: exit() if trainer.current_epoch else start()
    with pytest.raises(SystemExit):
        trainer.run_training()
    assert (
        load_fold_checkpoint(workspace, "best")["current_epoch"],
        load_fold_checkpoint(workspace, "latest")["current_epoch"],
    ) == (1, 0)

    resumed = workspace.train(resume=True)
    assert {int(state["step"]) for state in resumed.optimizer.state.values()} == {6}


def test_sigusr1_stops_training_after_its_epoch(workspace):
    workspace.configure(epochs=500, iterations_per_epoch=3)
    with start(*TRAIN, env=workspace.variables | {"PYTHONUNBUFFERED": "1"}) as process:
        assert any("Epoch 0" in line for line in process.stdout)
        process.send_signal(signal.SIGUSR1)
        output = process.stdout.read()
    assert process.returncode == 0 and "Resume with --c" in output
    stopped = Checkpoint.from_path(workspace.get_fold_directory() / LATEST, resumable=True)
    assert (stopped.epoch, stopped.iteration_in_epoch) == (output.count("Epoch time"), 0)
    assert not (workspace.get_fold_directory() / FINAL).exists()

    workspace.configure(epochs=stopped.epoch + 1)
    resumed = workspace.train(resume=True)
    assert {int(state["step"]) for state in resumed.optimizer.state.values()} == {3 * (stopped.epoch + 1)}


@pytest.mark.parametrize(("configuration", "folds"), [("2d", (0, 1)), ("2p5d", (0,))])
def test_streaming_prediction_matches_plain_prediction(workspace, tmp_path, fp32, configuration, folds):
    workspace.configure(configuration, iterations_per_epoch=30, batch_size=4)
    workspace.train(0, configuration)
    for fold in folds[1:]:
        shutil.copytree(
            workspace.get_fold_directory(0, configuration), workspace.get_fold_directory(fold, configuration)
        )
    (scans := tmp_path / "scans").mkdir()
    for file in sorted((workspace.raw / "imagesTr").iterdir())[:2]:
        shutil.copy(file, scans)

    model = ("-d", 1, "-c", configuration, "-tr", TRAINER, "-f", *folds, "-device", "cpu")
    workspace.run("nnUNetv2_predict", "-i", scans, "-o", tmp_path / "plain", *model, "-npp", 0, "-nps", 0)
    output = workspace.run("nnUNetv2_predict_streaming", "-i", scans, "-o", tmp_path / "streamed", *model)
    assert "Falling back" not in output
    (mask,) = (tmp_path / "plain").glob("*.nii.gz")
    assert compute_mask_dice(load_voxels(mask), load_voxels(tmp_path / "streamed" / mask.name)) >= 0.99


def test_checkpoint_conversion_keeps_model_id_and_tuning(workspace):
    workspace.train()
    final = workspace.get_fold_directory() / FINAL
    Checkpoint.from_path(final).save(final.with_suffix(".pth"))  # as under nnU-Net 2.8.1
    final.unlink()
    TrainedModel(workspace.get_model_directory()).store_tuning(OperatingPoint(threshold=0.2), OperatingPoint())
    expected = load_predictor(workspace.get_model_directory(), device="cpu").identity

    workspace.run("nnUNetv2_convert_checkpoints_to_safetensors", "-i", workspace.get_model_directory())
    assert final.exists() and not final.with_suffix(".pth").exists()
    converted = load_predictor(workspace.get_model_directory(), device="cpu")
    assert (converted.identity, converted.operating_point.threshold) == (expected, 0.2)


def test_pretrained_weights_may_be_a_bare_safetensors_file(workspace, tmp_path):
    from safetensors.torch import save_file

    weights = {
        key: value.contiguous() + 1 for key, value in train_and_interrupt(workspace, 0).model.state_dict().items()
    }
    save_file(weights, tmp_path / "weights.safetensors")
    trainer = workspace.create_trainer("all", pretrained_weights=tmp_path / "weights.safetensors")
    assert has_equal_weights(trainer.model.encoder.state_dict(prefix="encoder."), weights)


@pytest.mark.parametrize("length", [0, 100, 5000])
def test_truncated_safetensors_checkpoint_is_rejected(trained, tmp_path, length):
    with (trained.get_fold_directory() / BEST).open("rb") as source:
        (tmp_path / BEST).write_bytes(source.read(length))
    assert read_checkpoint_digest(tmp_path / BEST) == "unreadable"
    with pytest.raises(TransRenderError, match="truncated"):
        Checkpoint.from_path(tmp_path / BEST)


def fill_placeholders(value):
    if isinstance(value, dict):
        return {key: fill_placeholders(item) for key, item in value.items()}
    return "placeholder" if value == "TODO" else value


def test_hub_package_of_five_folds_predicts_like_the_original(workspace, tmp_path):
    for fold in range(5):
        workspace.train(fold).perform_actual_validation()
    package = tmp_path / "package"
    command = ("nnUNetv2_hub", "package", "-d", 1, "-o", package)
    assert "Wrote templates" in workspace.run(*command, succeeds=False)

    external_trainer = {"url": "https://example.invalid", "commit": "0.5.0", "instructions": "pip install ."}
    answers = {
        "dataset.yaml": {"license": "CC0-1.0", "imaging_modality": {"0": "MRI", "1": "MRI"}, "preview": "not allowed"},
        "hub.yaml": {"weights_license": "CC0-1.0", "external_trainer": external_trainer},
    }
    for name, fields in answers.items():
        template = yaml.safe_load((package / name).read_text())
        (package / name).write_text(yaml.safe_dump(fill_placeholders(template) | fields))
    run(*command, env=workspace.variables)

    packaged = load_predictor(package / DATASET, device="cpu")
    original = load_predictor(workspace.get_model_directory(), device="cpu")
    assert packaged.identity == original.identity and len(packaged.identity.folds) == 5
    volume = torch.randn(2, 2, 30, 30)
    np.testing.assert_array_equal(*(p.predict_logits_from_preprocessed_data(volume) for p in (packaged, original)))

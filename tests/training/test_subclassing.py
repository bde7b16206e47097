"""Changing a training as nnU-Net's users do."""

import re
from pathlib import Path

import pytest
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.models.checkpoint import read_fold_record
from nnunetv2_transrender.training.subclassing import UNSUPPORTED_FLAGS, UNSUPPORTED_HOOKS
from nnunetv2_transrender.training.trainer import nnUNetTrainerTransRender
from tests.support.training_runs import read_training_log, train_and_interrupt
from tests.support.workspace import edit_json

pytestmark = pytest.mark.slow


def make_subclass(**values):
    class AssigningTrainer(nnUNetTrainerTransRender):
        def __init__(self, plans, configuration, fold, dataset_json, device):
            super().__init__(plans, configuration, fold, dataset_json, device)
            for name, value in values.items():
                setattr(self, name, value(self) if callable(value) else value)

    return AssigningTrainer


@pytest.mark.parametrize("overrides", [{}, {"learning_rate": 0.004, "transformer_learning_rate": 0.001}])
def test_assigned_attributes_override_settings_on_resume_and_in_later_folds(workspace, overrides):
    workspace.configure(epochs=None, checkpoint_minutes=0, **overrides)
    trainer_class = make_subclass(
        initial_lr=lambda self: self.initial_lr / 20, weight_decay=0.2, num_epochs=7, num_val_iterations_per_epoch=3
    )
    rate, ratio = (0.0002, 0.25) if overrides else (0.00012, 0.15)
    first = train_and_interrupt(workspace, steps=2, trainer_class=trainer_class)
    assert f"Current learning rate: {rate}" in read_training_log(first)
    for options in ({"resume": True}, {"fold": 1}):
        trainer = train_and_interrupt(workspace, steps=0, trainer_class=trainer_class, **options)
        settings = read_fold_record(trainer.fold_directory).settings
        assert (trainer.num_epochs, settings.epochs, trainer.num_val_iterations_per_epoch) == (7, 7, 3)
        assert (settings.learning_rate, settings.transformer_learning_rate) == pytest.approx((rate, rate * ratio))
    assert [group["weight_decay"] for group in trainer.optimizer.param_groups] == [0, 0.2]
    assert [group["lr"] for group in trainer.optimizer.param_groups] == pytest.approx([rate, rate])


def test_assigned_rate_preserves_transformer_ratio_and_is_logged(workspace):
    workspace.configure(encoder="transrender", epochs=None)
    trainer = workspace.create_trainer(
        trainer_class=make_subclass(initial_lr=0.002, num_epochs=1)
    )  # equal to the default rate
    trainer.configuration_manager.configuration["batch_size"] = 5
    logged = {}
    trainer.logger.update_config = logged.update
    trainer.initialize()
    assert [group["lr"] for group in trainer.optimizer.param_groups] == pytest.approx([2e-3, 2e-3, 3e-4, 3e-4])
    assert {"initial_lr": 0.002, "num_epochs": 1, "batch_size": 5}.items() <= logged["hparas"].items()
    assert trainer.batch_size == 5


@pytest.mark.parametrize("labels", [None, {"background": 0, "whole": [1, 2], "core": 2, "ignore": 3}])
def test_stock_loss_optimiser_and_train_step_are_supported(workspace, labels):
    if labels:
        edit_json(
            workspace.preprocessed / "dataset.json", lambda d: d.update(labels=labels, regions_class_order=[1, 2])
        )
    calls = []

    class StockHookTrainer(nnUNetTrainerTransRender):
        _build_loss, configure_optimizers = nnUNetTrainer._build_loss, nnUNetTrainer.configure_optimizers

        def train_step(self, batch):
            calls.append("train")
            return nnUNetTrainer.train_step(self, batch)

        def validation_step(self, batch):
            calls.append("validate")
            return super().validation_step(batch)

    workspace.configure(epochs=2, learning_rate=0.01)
    trainer = workspace.train(trainer_class=StockHookTrainer)
    assert calls == ["train", "train", "validate"] * 2
    assert type(trainer.loss.final).__name__ == ("DC_and_BCE_loss" if labels else "DC_and_CE_loss")
    assert isinstance(trainer.optimizer, torch.optim.SGD)
    assert trainer.logger.get_value("lrs", None) == pytest.approx([0.01, 0.01 * 0.5**0.9])


@pytest.mark.parametrize("name", [*UNSUPPORTED_HOOKS, *UNSUPPORTED_FLAGS])
def test_unsupported_override_is_rejected(workspace, name):
    trainer_class = (
        type("CustomTrainer", (nnUNetTrainerTransRender,), {name: print})
        if name in UNSUPPORTED_HOOKS
        else make_subclass(**{name: True})
    )
    with pytest.raises(TransRenderError, match=f"{name}, which TransRender .* instead"):
        workspace.train(trainer_class=trainer_class)


def test_documented_subclass_trains_and_predicts(workspace, tmp_path):
    manual = (Path(__file__).parents[2] / "docs" / "training.md").read_text(encoding="utf-8")
    code = re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1]
    (tmp_path / "trainers").mkdir()
    (tmp_path / "trainers" / "mine.py").write_text(code)
    name, variables = re.search(r"class (\w+)", code)[1], {"nnUNet_extTrainer": str(tmp_path / "trainers")}
    log = workspace.run("nnUNetv2_train", 1, "2d", 0, "-tr", name, "-device", "cpu", env=variables)
    assert "final " in log
    assert "Current learning rate: 0.001" in log
    model = "-d", 1, "-tr", name, "-f", 0, "-device", "cpu"
    workspace.run(
        "transrender", "predict", "-i", workspace.raw / "imagesTr", "-o", tmp_path / "out", *model, env=variables
    )
    assert len(list((tmp_path / "out").glob("*.nii.gz"))) == 6

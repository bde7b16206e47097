"""Networks other than TransRender, through the whole pipeline."""

import json
import sys

import pytest
import timm
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.training.logging.nnunet_logger import MetaLogger
from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name

from nnunetv2_transrender import load_predictor, segment
from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.models.card import describe_model
from nnunetv2_transrender.models.checkpoint import FINAL
from nnunetv2_transrender.models.trained_model import TrainedModel
from nnunetv2_transrender.network.transrender import unfold_context_slices
from nnunetv2_transrender.training.trainer import nnUNetTrainerTransRender
from nnunetv2_transrender.tuning.tuner import tune_model
from tests.support.training_runs import (
    has_equal_weights,
    load_fold_checkpoint,
    read_training_log,
    save_checkpoint_content,
    train_and_interrupt,
)
from tests.support.workspace import edit_json, load_voxels

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::nnunetv2_transrender.inference.api.UnfamiliarScanWarning"),
]
TRUST_VARIABLE = "TRANSRENDER_NETWORK_MODULES"
ODD_SIZE = [37, 45]
DILATED = "my_networks:Dilated"
NETWORKS = [
    *({"encoder": name} for name in ("transrender", "timm:convnext_atto")),
    *({"encoder": name, "decoder": "conv"} for name in ("unet", "attention_unet", "transunet")),
    *({"network": name} for name in ("transfuse", "dunet", "clcinet", "sannet", "xnet", "sthardnet")),
    *({"network": f"library_networks:{name}"} for name in ("deeplab_v3_plus", "pspnet", "swin_unetr", "unetr")),
    {"network": DILATED, "context": 1},
    {"network": "pyramid:Pyramid"},
]


@pytest.fixture(autouse=True)
def disable_diagnostic_files(monkeypatch):
    """Skip progress.png and debug.json, which nothing reads. Drawing the plot takes longer than these trainings."""
    monkeypatch.setattr(nnUNetTrainerTransRender, "_save_debug_information", lambda self: None)
    monkeypatch.setattr(MetaLogger, "plot_progress_png", lambda self, directory: None)


class NoCheckpointTrainer(nnUNetTrainerTransRender):
    """A trainer for the tests that read no checkpoint."""

    def initialize(self):
        self.disable_checkpointing = True
        super().initialize()


def set_odd_patch_size(workspace):
    edit_json(workspace.plans_file, lambda plans: plans["configurations"]["2d"].update(patch_size=ODD_SIZE))


def compute_trainer_logits(trainer, volume):
    with torch.no_grad():
        slices = unfold_context_slices(volume, trainer.settings.context).flatten(1, 2)
        return trainer.model.eval()(slices).logits.transpose(0, 1)


def read_record_json(workspace, configuration="2d"):
    return json.loads((workspace.get_fold_directory(0, configuration) / "record.json").read_text())


def load_stock_predictor(directory):
    """Load the predictor that `nnUNetv2_predict` runs."""
    predictor = nnUNetPredictor(use_gaussian=False, use_mirroring=False, device=torch.device("cpu"), allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(directory), (0,))
    return predictor


@pytest.mark.parametrize("settings", NETWORKS, ids=lambda settings: next(iter(settings.values())))
def test_network_trains_saves_loads_and_predicts_at_odd_size(workspace, custom_code, monkeypatch, fp32, settings):
    monkeypatch.setenv(TRUST_VARIABLE, "library_networks, my_networks,pyramid")
    set_odd_patch_size(workspace)
    workspace.configure("net", iterations_per_epoch=1, **settings)
    (trainer := workspace.create_trainer(0, "net", trainer_class=nnUNetTrainerTransRender)).initialize()
    save = trainer.save_checkpoint  # of up to 400 MB, so once is enough
    trainer.save_checkpoint = lambda file: save(file) if file.name == FINAL else file.touch()
    volume = torch.randn(2, 2, *ODD_SIZE)
    before = [parameter.sum().item() for parameter in trainer.model.parameters()]
    trainer.run_training()
    changed = [old != parameter.sum() for old, parameter in zip(before, trainer.model.parameters(), strict=True)]
    assert sum(changed) > len(changed) / 2 or "pspnet" in trainer.model.name  # which leaves most of its ResNet unused
    assert changed[0] or "unetr" in trainer.model.name
    assert read_record_json(workspace, "net")["network"] == settings.get("network", "transrender")

    predictor = load_predictor(workspace.get_model_directory("net"), device="cpu", use_mirroring=False)
    logits = predictor.predict_logits_from_preprocessed_data(volume)
    torch.testing.assert_close(logits.float(), compute_trainer_logits(trainer, volume), atol=2e-3, rtol=2e-3)
    scans = sorted((workspace.raw / "imagesTr").iterdir())[:2]
    assert segment(predictor, dict(zip(("dwi", "adc"), scans, strict=True))).shape == load_voxels(scans[0]).shape


def test_subclass_network_gets_padding_context_and_record(workspace, custom_code, monkeypatch, fp32):
    set_odd_patch_size(workspace)
    workspace.configure("2p5d", pretrained=None, encoder=None)
    workspace.trainer_name = "BareTrainer"
    trainer = workspace.train(0, "2p5d", trainer_class=recursive_find_trainer_class_by_name("BareTrainer"))
    stored = read_record_json(workspace, "2p5d")
    assert (stored["network"], stored["built_by_trainer"]) == ("bare_trainer:Bare", True)
    assert stored["settings"]["pretrained"] == "none"
    assert "Prediction needs BareTrainer in a directory" in describe_model(
        TrainedModel(workspace.get_model_directory("2p5d"))
    )

    volume, directory = torch.randn(2, 3, *ODD_SIZE), workspace.get_model_directory("2p5d")
    for predictor in (load_predictor(directory, device="cpu", use_mirroring=False), load_stock_predictor(directory)):
        logits = predictor.predict_logits_from_preprocessed_data(volume)
        torch.testing.assert_close(logits.float(), compute_trainer_logits(trainer, volume), atol=1e-2, rtol=1e-2)

    (custom_code / "trainers" / "bare_trainer.py").unlink()
    with pytest.raises(TransRenderError, match="bare_trainer:Bare, is built by the trainer BareTrainer"):
        load_predictor(directory, device="cpu")


def test_untrusted_network_module_is_never_imported(workspace, custom_code, monkeypatch):
    workspace.configure(network=DILATED)
    workspace.train()
    directory = workspace.get_model_directory()
    workspace.configure(network=None)
    del sys.modules["my_networks"]
    monkeypatch.setenv(TRUST_VARIABLE, "my,my_networks_too")

    for attempt in (
        lambda: load_predictor(directory, device="cpu"),
        lambda: load_stock_predictor(directory),
        lambda: tune_model(TrainedModel(directory), device="cpu"),
        lambda: workspace.create_trainer(resume=True),
        lambda: workspace.train(1),
        lambda: workspace.configure("child", start_from=str(directory)),
    ):
        with pytest.raises(
            TransRenderError, match=f"If you trust it, set the environment variable {TRUST_VARIABLE}=my_networks"
        ):
            attempt()
    card = describe_model(TrainedModel(directory))
    assert f"Network: {DILATED}, context=0\n" in card
    assert TRUST_VARIABLE in card
    assert "my_networks" not in sys.modules

    monkeypatch.setenv(TRUST_VARIABLE, "my_networks")
    assert load_stock_predictor(directory).network.network.name == DILATED


def test_stored_plans_cannot_import_module_through_stock_trainer(workspace, custom_code):
    workspace.train()
    content = load_fold_checkpoint(workspace)
    stored = content["transrender"]["record"]
    stored["trainer"] = "nnUNetTrainer"
    stored["plans"]["configurations"]["2d"]["architecture"]["network_class_name"] = "my_networks.Dilated"
    save_checkpoint_content(content, workspace.get_fold_directory() / FINAL)
    assert load_predictor(workspace.get_model_directory(), device="cpu").network.network.name == "transrender"
    assert "my_networks" not in sys.modules


def test_interrupted_custom_network_resumes_mid_epoch(workspace, custom_code):
    workspace.configure(network=DILATED, iterations_per_epoch=3, checkpoint_minutes=0)
    stopped = train_and_interrupt(workspace, steps=2).model.state_dict()
    trainer = workspace.create_trainer(resume=True)
    assert has_equal_weights(stopped, trainer.model.state_dict())
    trainer.run_training()
    assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {3}


def test_batches_are_independent_of_network_rng_use(workspace, custom_code):
    batches = []
    for name, network in {"draws_points": "transrender", "draws_nothing": DILATED}.items():
        workspace.configure(name, network=network, iterations_per_epoch=3)
        trainer = workspace.create_trainer(0, name, trainer_class=NoCheckpointTrainer)
        trainer.train_step = lambda batch, step=trainer.train_step: (batches.append(batch["data"]), step(batch))[1]
        trainer.run_training()
    assert torch.equal(torch.stack(batches[:3]), torch.stack(batches[3:]))
    assert not torch.equal(*batches[:2])


def test_custom_network_weights_rates_and_loss_are_used(workspace, custom_code, monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(
        timm,
        "create_model",
        lambda name, pretrained=False, **options: fill_pretrained_weights(create(name, **options), pretrained),
    )
    workspace.configure(network="pyramid:Pyramid", pretrained=None, transformer_learning_rate=0)
    trainer = workspace.train(trainer_class=NoCheckpointTrainer)
    module = trainer.model.module
    assert trainer.settings.pretrained == "resnet18.a1_in1k"
    assert (module.encoder.conv1.weight == 0.01).all()
    assert {group["lr"] > 0 for group in trainer.optimizer.param_groups} == {True, False}

    monkeypatch.setattr(type(module), "loss", lambda self, outputs, target: 0 * outputs[1].sum() + 7)
    assert "train_loss 7.0000" in read_training_log(workspace.train(trainer_class=NoCheckpointTrainer))


def fill_pretrained_weights(model, pretrained):
    """Fill the first layer with a constant instead of downloading weights."""
    if pretrained:
        torch.nn.init.constant_(model.conv1.weight, 0.01)
    return model


def test_fine_tuning_without_input_layers_requires_same_inputs(workspace, custom_code):
    workspace.configure(network=DILATED)
    parent = dict(workspace.train().model.named_parameters())
    workspace.configure("child", start_from=str(workspace.get_model_directory()), learning_rate=0)
    assert has_equal_weights(parent, workspace.train(0, "child").model.state_dict())
    workspace.configure("slabs", start_from=str(workspace.get_model_directory()), context=1)
    with pytest.raises(TransRenderError, match="names no input_layers"):
        workspace.train(0, "slabs")


def test_sannet_receives_site_indices_from_case_table(workspace):
    cases = sorted(file.name.partition(".")[0] for file in (workspace.raw / "labelsTr").iterdir())
    sites = dict(zip(cases, ("Bern", "BERN", "Munich", "Hamburg", "Munich", ""), strict=True))
    (workspace.raw / "cases.csv").write_text("case,site\n" + "".join(f"{c},{s}\n" for c, s in sites.items()))
    workspace.configure(network="sannet")
    (trainer := workspace.create_trainer(trainer_class=NoCheckpointTrainer)).initialize()
    assert "names 3 sites, for 5 cases" in read_training_log(trainer)

    trainer.on_train_start()
    source, indices = trainer.dataloader_train, {"bern": 0, "hamburg": 1, "munich": 2, "": -1}
    slots = torch.arange(len(source.sampler.pool))
    source.sampler.sample_cases = lambda: slots[-2:]
    expected = [indices[sites[case].lower()] for case in trainer.datasets[0].identifiers]
    batch = next(source)
    assert (source.sampler.pool.sites.tolist(), batch["sites"].tolist()) == (expected, expected[-2:])
    trainer.train_step(batch)
    assert trainer.model.module.site_classifier[-1].weight.grad.any(dim=1).tolist() == [True] * 3

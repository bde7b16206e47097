"""An exported model works on another machine, and identifies no patient or host."""

import re
import shutil
import socket
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

from nnunetv2_transrender import load_predictor
from nnunetv2_transrender.cli.options import parse_setting
from nnunetv2_transrender.data.planned_dataset import PlannedDataset
from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.models.card import describe_model
from nnunetv2_transrender.models.checkpoint import BEST, FINAL, Checkpoint
from nnunetv2_transrender.models.export import export_model
from nnunetv2_transrender.models.lookup import list_model_directories
from nnunetv2_transrender.models.operating_point import OperatingPoint
from nnunetv2_transrender.models.trained_model import TrainedModel
from nnunetv2_transrender.utils.files import read_json, write_json
from tests.support.commands import create_nnunet_variables, run
from tests.support.workspace import TRAINER, edit_json

pytestmark = pytest.mark.slow
DICES = [0.123457, 0.234568, 0.345679, 0.456781, 0.567892]


def write_validation_scores(model, dices):
    cases = [{"metrics": {"1": {"Dice": dice}}, "prediction_file": "/home/strokecase.nii.gz"} for dice in dices]
    (model.directory / "fold_0/validation").mkdir(exist_ok=True)
    write_json(model.directory / "fold_0/validation/summary.json", {"metric_per_case": cases})


@pytest.fixture
def model(workspace):
    """Return a tuned model that was fine-tuned from a path, and whose dataset.json names a patient."""
    workspace.train()
    edit_json(workspace.preprocessed / "dataset.json", lambda content: content.update(note="ask about strokecase0001"))
    workspace.configure("child", start_from=str(workspace.get_model_directory()))
    workspace.train(0, "child")
    model = TrainedModel(workspace.get_model_directory("child"))
    model.store_tuning(OperatingPoint(threshold=0.3), OperatingPoint())
    write_validation_scores(model, DICES)
    return model


def test_exported_model_is_anonymous_and_usable(workspace, model, tmp_path, monkeypatch):
    file = tmp_path / "shared" / "model.zip"
    workspace.run("transrender", "export", "-d", 1, "-c", "child", "-o", file, "--licence", "CC0-1.0")
    with zipfile.ZipFile(file) as archive:
        members = {Path(name).name: archive.read(name) for name in archive.namelist()}
        assert all(member.compress_type == zipfile.ZIP_STORED for member in archive.infolist())  # so bytes are plain
    (key,) = (workspace.root / "results/.transrender_keys").iterdir()
    content = file.read_bytes()
    for secret in ("strokecase", str(tmp_path.parent), key.read_text(), *map(str, DICES)):
        assert secret.encode() not in content, secret
    texts = b" ".join(text for name, text in members.items() if not name.endswith(FINAL))
    assert not re.search(rf"\b{re.escape(socket.gethostname())}\b".encode(), texts)
    assert set(members) == {"model_card.txt", "dataset.json", "plans.json", FINAL}

    card = run("transrender", "info", file)
    assert card == members["model_card.txt"].decode()
    for fact in ("4 cases of 4 patients", "mean 0.346, SD 0.176", "threshold 0.3", "CC0-1.0", "Fine-tuned from"):
        assert fact in card
    assert load_predictor(file, device="cpu").identity == load_predictor(model.directory, device="cpu").identity

    workspace.configure("grandchild", start_from=str(file))
    assert len(workspace.train(0, "grandchild").record.parents) == 2

    elsewhere = create_nnunet_variables(tmp_path / "elsewhere")
    monkeypatch.setenv("nnUNet_results", elsewhere["nnUNet_results"])
    run("nnUNetv2_install_pretrained_model_from_zip", file, env=elsewhere)
    (installed,) = Path(elsewhere["nnUNet_results"]).glob("*/*")
    assert f"-p {installed.name.split('__')[1]} -c child" in " ".join(card.split())
    stock = nnUNetPredictor(device=load_predictor(installed, device="cpu").device, allow_tqdm=False)
    stock.initialize_from_trained_model_folder(str(installed), None)
    scans = np.random.default_rng(0).random((2, 2, 30, 30), np.float32)
    assert stock.predict_single_npy_array(scans, {"spacing": [5, 5, 5]}).shape == (2, 30, 30)

    dataset = PlannedDataset(workspace.plans_file)
    overlap = TrainedModel(installed).find_overlap(dataset, dataset.names)
    assert overlap.seen == dict.fromkeys(dataset.get_split(0)["train"], "scan") and not overlap.has_keys


def test_installing_a_zip_keeps_the_models_of_a_dataset_with_that_name(workspace, tmp_path):
    workspace.train()
    directory, results = workspace.get_model_directory(), workspace.root / "results"
    export_model(model := TrainedModel(directory), tmp_path / "untuned.zip")
    model.store_tuning(OperatingPoint(threshold=0.3), OperatingPoint())
    export_model(model, tmp_path / "tuned.zip")
    for name in ("untuned.zip", "tuned.zip"):
        with zipfile.ZipFile(tmp_path / name) as archive:
            assert not any((results / member).exists() for member in archive.namelist())
        workspace.run("nnUNetv2_install_pretrained_model_from_zip", tmp_path / name)

    assert len(list_model_directories(results, str(directory.relative_to(results)))) == 3
    with TrainedModel.open(directory.parent) as default:
        assert default.directory == directory
    with TrainedModel.open(tmp_path / "tuned.zip", selector=(TRAINER, "nnUNetPlans", "2d")) as packed:
        assert packed.read_tuning()[0]


def test_card_scores_only_the_weights_that_were_validated(workspace, tmp_path, monkeypatch):
    monkeypatch.setattr("nnunetv2_transrender.models.card.MIN_SCORED_CASES", 2)
    trainer, fold = workspace.train(), workspace.get_fold_directory()
    best = Checkpoint.from_path(fold / BEST, resumable=True)
    replace(best, weights={key: tensor * 0 for key, tensor in best.weights.items()}).save(fold / BEST)

    def list_scored_checkpoints():
        cards = {name: describe_model(TrainedModel(fold.parent, checkpoint=name)) for name in (BEST, FINAL)}
        return [name for name, card in cards.items() if "was scored" in card]

    trainer.perform_actual_validation()
    assert list_scored_checkpoints() == [FINAL]
    export_model(TrainedModel(fold.parent, checkpoint=BEST), tmp_path / "best.zip")
    with TrainedModel.open(tmp_path / "best.zip") as packed:
        assert "Not measured for these weights" in describe_model(packed)
    trainer.load_checkpoint(fold / BEST)  # as --val_best does
    trainer.perform_actual_validation()
    assert list_scored_checkpoints() == [BEST]
    write_validation_scores(TrainedModel(fold.parent), DICES)  # as 0.4.1 did, without a digest
    assert list_scored_checkpoints() == [FINAL]


def test_card_omits_mean_of_few_cases_and_control_codes(model):
    write_validation_scores(model, DICES[:2])
    card = describe_model(model, licence="free\x1b[2J")
    assert "fewer than 5 cases" in card and "mean" not in card and "\x1b" not in card


def test_hub_model_is_loaded_from_cache(trained, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--lab--stroke", "0" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    export_model(TrainedModel(trained.get_model_directory()), file := repository / "snapshots" / commit / "model.zip")
    offline = {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    for name, value in offline.items():
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)

    with TrainedModel.open(Path("hf://lab/stroke")) as fetched:
        assert read_json(fetched.directory / "dataset.json")["numTraining"] == 6
    shutil.copy(file, file.with_name("other.zip"))
    for name, message in (("lab/stroke", "several zips.*lab/stroke/model.zip"), ("lab/none", "could not be fetched")):
        with pytest.raises(TransRenderError, match=message), TrainedModel.open(Path(f"hf://{name}")):
            pass
    with TrainedModel.open(Path(f"hf://lab/stroke@{commit}/other.zip")) as fetched:
        assert list(fetched.folds) == ["0"]
    assert parse_setting("start_from=hf://lab/stroke") == ("start_from", "hf://lab/stroke")

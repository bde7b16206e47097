"""TransRender through nnU-Net's installed commands."""

import json
import os
import shutil
import signal
import sys
import time

import nibabel as nib
import numpy as np
import pytest
from nibabel.orientations import axcodes2ornt, ornt_transform

from nnunetv2_transrender.models.checkpoint import FINAL, LATEST, Checkpoint
from nnunetv2_transrender.nnunet_compat import list_checkpoints
from tests.support.commands import create_nnunet_variables, run, start
from tests.support.training_runs import has_equal_weights
from tests.support.workspace import DATASET, TRAINER, compute_mask_dice, load_voxels

OFFLINE = {"HF_HUB_OFFLINE": "1"}
pytestmark = [pytest.mark.slow, pytest.mark.nnunet]
IN_ONE_PROCESS = ("-device", "cpu", "-npp", 0, "-nps", 0)


def test_log_lists_each_loss_term(trained):
    terms = [line.split()[2::2] for line in trained.log.splitlines() if "render/1 " in line]
    assert terms == [["dice", "coarse/32", "render/16", "render/8", "render/4", "render/2", "render/1"]] * 5
    assert "training on the CPU will take about" in trained.log


def test_exported_model_reproduces_its_validation_in_any_voxel_order(trained, tmp_path):
    model = ("-d", 1, "-c", "2d", "-f", 0, "-tr", trained.trainer_name)
    trained.run("nnUNetv2_export_model_to_zip", *model, "-o", tmp_path / "model.zip")
    other_machine = (
        create_nnunet_variables(tmp_path / "other_machine") | OFFLINE | {"HF_HOME": str(tmp_path / "no cache")}
    )
    run("nnUNetv2_install_pretrained_model_from_zip", tmp_path / "model.zip", env=other_machine)

    validated = min((trained.get_fold_directory() / "validation").glob("*.nii.gz"))
    (tmp_path / "scans").mkdir()
    for channel in ("_0000.nii.gz", "_0001.nii.gz"):
        scan = nib.load(trained.raw / "imagesTr" / validated.name.replace(".nii.gz", channel))
        reoriented = scan.as_reoriented(ornt_transform(axcodes2ornt("RAS"), axcodes2ornt("PIL")))
        nib.save(scan, tmp_path / "scans" / f"same{channel}")
        nib.save(reoriented, tmp_path / "scans" / f"reoriented{channel}")
    run(
        "nnUNetv2_predict",
        "-i",
        tmp_path / "scans",
        "-o",
        tmp_path / "masks",
        *model,
        *IN_ONE_PROCESS,
        env=other_machine,
    )

    assert compute_mask_dice(load_voxels(validated), load_voxels(tmp_path / "masks" / "same.nii.gz")) >= 0.999
    mask = nib.load(tmp_path / "masks" / "reoriented.nii.gz")
    assert mask.shape == reoriented.shape
    np.testing.assert_allclose(mask.affine, reoriented.affine, atol=1e-4)
    assert np.array_equal(nib.as_closest_canonical(mask).dataobj, load_voxels(tmp_path / "masks" / "same.nii.gz"))


def test_nan_voxel_fails_prediction_with_a_message(trained, tmp_path):
    for channel, file in enumerate(sorted((trained.raw / "imagesTr").iterdir())[:2]):
        scan = nib.load(file)
        data = scan.get_fdata()
        data[16, 16, 2] = np.nan if channel else data[16, 16, 2]
        nib.save(nib.Nifti1Image(data, scan.affine), tmp_path / f"case_000{channel}.nii.gz")
    model = ("-d", 1, "-c", "2d", "-f", 0, "-tr", trained.trainer_name, "-device", "cpu", "-npp", 1, "-nps", 1)
    output = trained.run("nnUNetv2_predict", "-i", tmp_path, "-o", tmp_path / "masks", *model, succeeds=False)
    assert "The scan contains NaN" in output
    assert not list((tmp_path / "masks").glob("*.nii.gz"))


def test_ensembling_and_model_selection_with_a_stock_model(trained, workspace, tmp_path):
    import torch
    from nnunetv2.run.run_training import get_trainer_from_args

    shutil.copytree(trained.root / "results", workspace.root / "results", dirs_exist_ok=True, copy_function=os.link)
    stock = get_trainer_from_args("1", "2d", 0, device=torch.device("cpu"))
    stock.configuration_manager.configuration["batch_size"] = 2
    stock.num_epochs = stock.num_iterations_per_epoch = stock.num_val_iterations_per_epoch = 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("nnUNet_n_proc_DA", "0")
        stock.run_training()
    one_process = workspace.variables | {"nnUNet_def_n_proc": "1"}
    run("nnUNetv2_train", 1, "2d", 0, "--val", "--npz", "-device", "cpu", env=one_process)

    trainers = ("nnUNetTrainer", trained.trainer_name)
    run("nnUNetv2_find_best_configuration", 1, "-c", "2d", "-tr", *trainers, "-f", 0, "-np", 1, env=one_process)
    results = workspace.root / "results" / DATASET
    scores = json.loads((results / "inference_information.json").read_text())["all_results"]
    assert len(scores) == 3
    assert scores[f"{trained.trainer_name}__nnUNetPlans__2d"] > 0.5

    directories = [tmp_path / trainer for trainer in trainers]
    for trainer, directory in zip(trainers, directories, strict=True):
        shutil.copytree(results / f"{trainer}__nnUNetPlans__2d" / "fold_0" / "validation", directory)
        for name in ("plans.json", "dataset.json"):
            shutil.copy(results / f"{trainer}__nnUNetPlans__2d" / name, directory)
    run("nnUNetv2_ensemble", "-i", *directories, "-o", tmp_path / "ensemble", "-np", 1, env=one_process)
    mask = min((tmp_path / "ensemble").glob("*.nii.gz"))
    mean = sum(np.load(directory / mask.name.replace(".nii.gz", ".npz"))["probabilities"] for directory in directories)
    assert compute_mask_dice(mean.argmax(axis=0).T, load_voxels(mask)) == 1


def test_run_killed_during_checkpoint_write_resumes_offline_and_validates(workspace):
    workspace.configure(epochs=3, iterations_per_epoch=1, checkpoint_minutes=0)
    command, fold = ("nnUNetv2_train", 1, "2d", 0, "-tr", TRAINER, "-device", "cpu"), workspace.get_fold_directory()
    process = start(*command, env=workspace.variables)
    writes = set()
    while len(writes) < 4:  # one at the start, and then one before each step
        assert process.poll() is None, process.stdout.read()
        writes.update(file.name.split(".partial-")[-1][:8] for file in fold.glob(f".partial-*{LATEST}*"))
        time.sleep(0.002)
    process.send_signal(signal.SIGKILL)
    process.communicate()

    # Without a compiler too, which must cost speed and nothing else.
    no_compiler = {"nnUNet_compile": "true", "CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(fold / "cache")}
    output = workspace.run(*command, "--c", env=OFFLINE | no_compiler)
    assert "Training without torch.compile" in output
    assert "Epoch 2" in output
    assert "Epoch 0" not in output
    assert not list(fold.glob(".partial-*"))

    shutil.rmtree(fold / "validation")
    assert "Epoch 2" not in run(*command, "--val", "--val_best", env=workspace.variables)
    assert (fold / "validation" / "summary.json").exists()


def test_pretrained_weights_flag_starts_from_a_checkpoint(workspace, tmp_path):
    parent = workspace.train()
    source = shutil.move(workspace.get_fold_directory() / FINAL, tmp_path)
    shutil.rmtree(workspace.get_model_directory())
    workspace.configure(seed=1, learning_rate=0.0, transformer_learning_rate=0.0)
    workspace.run("nnUNetv2_train", 1, "2d", 0, "-tr", TRAINER, "-device", "cpu", "-pretrained_weights", source)
    child = Checkpoint.from_path(workspace.get_fold_directory() / FINAL)
    assert child.record.parents == (parent.record.name,)
    assert has_equal_weights(dict(parent.model.encoder.named_parameters(prefix="encoder")), child.weights)
    assert "Mean Validation Dice" in workspace.run(
        "nnUNetv2_train", 1, "2d", 0, "-tr", TRAINER, "-device", "cpu", "--val"
    )


def test_unavailable_pretrained_weights_fail_training(workspace, tmp_path):
    workspace.configure(encoder="transrender", pretrained=None)
    offline = OFFLINE | {"HF_HUB_CACHE": str(tmp_path / "no cache")}
    output = workspace.run("nnUNetv2_train", 1, "2d", 0, "-tr", TRAINER, "-device", "cpu", env=offline, succeeds=False)
    assert "pretrained=FILE" in output
    assert "pretrained=none" in output
    assert not list_checkpoints(workspace.get_fold_directory())


@pytest.mark.parametrize(
    "settings",
    [
        *({"encoder": name} for name in ("unet", "attention_unet", "transunet")),
        {"encoder": "transrender", "decoder": "conv"},
        {"network": "sthardnet"},
    ],
    ids=str,
)
def test_variants_train_and_predict(workspace, monkeypatch, tmp_path, settings):
    """Through the commands' entry points, which spares ten interpreter starts. test_networks.py has the others."""
    from nnunetv2.inference.predict_from_raw_data import predict_entry_point
    from nnunetv2.run.run_training import run_training_entry

    workspace.configure(iterations_per_epoch=1, **settings)
    monkeypatch.setattr(sys, "argv", ["nnUNetv2_train", "1", "2d", "0", "-tr", TRAINER, "-device", "cpu", "--npz"])
    run_training_entry()

    validated = min((workspace.get_fold_directory() / "validation").glob("*.npz"))
    (tmp_path / "scans").mkdir()
    for file in (workspace.raw / "imagesTr").glob(f"{validated.stem}_*"):
        shutil.copy(file, tmp_path / "scans")
    arguments = ("-i", tmp_path / "scans", "-o", tmp_path / "masks", "-d", 1, "-c", "2d", "-f", 0, "-tr", TRAINER)
    monkeypatch.setattr(
        sys, "argv", ["nnUNetv2_predict", *map(str, arguments + IN_ONE_PROCESS), "--save_probabilities"]
    )
    predict_entry_point()
    predicted, expected = (np.load(file)["probabilities"] for file in (tmp_path / "masks" / validated.name, validated))
    assert np.abs(predicted - expected).mean() < 2**-8 * expected[1].mean()  # nnU-Net blends in half precision

"""Tests that require a CUDA device."""

import copy
import threading

import pytest
import torch

from nnunetv2_transrender.inference.api import load_predictor
from nnunetv2_transrender.network.building import assemble_network
from nnunetv2_transrender.network.outputs import OutputSpace
from nnunetv2_transrender.runtime.cuda_graphs import WARM_UP_CALLS, wrap_in_cuda_graph
from nnunetv2_transrender.runtime.segmenter import Segmenter
from nnunetv2_transrender.settings import Settings
from nnunetv2_transrender.training.epochs import run_validation_epoch
from nnunetv2_transrender.training.memory import estimate_step_memory
from tests.support.workspace import TRAINER, compute_mask_dice, edit_json, load_voxels

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
    pytest.mark.filterwarnings("error:Running without a CUDA graph"),
    pytest.mark.usefixtures("seeded"),
]


@pytest.mark.parametrize("device_index", range(torch.cuda.device_count()))
def test_replay_matches_eager_results_and_random_numbers_on_every_gpu(device_index):
    def add_noise(value):
        return (value + torch.rand_like(value),)

    device, results = torch.device("cuda", device_index), []
    for function in (add_noise, wrap_in_cuda_graph(add_noise, device)):
        torch.manual_seed(0)
        results.append(torch.stack([function(value)[0] for value in torch.arange(8.0, device=device)]))
    assert torch.equal(*results)


def test_replay_tracks_weights_and_shapes_while_another_thread_uses_the_gpu():
    folds = [
        Segmenter(assemble_network(Settings(point_share=1), 1, (64, 48), OutputSpace(2, False))).cuda()
        for _ in range(2)
    ]
    network, stop = copy.deepcopy(folds[0]), threading.Event()

    def copy_to_gpu_until_stopped():
        while not stop.is_set():
            torch.ones(64, 48).cuda()

    threading.Thread(target=copy_to_gpu_until_stopped, daemon=True).start()
    try:
        with torch.inference_mode(), torch.autocast("cuda"):
            for size in ((64, 48), (40, 72), (64, 48)):
                for fold in folds:
                    network.load_state_dict(fold.state_dict())
                    inputs = torch.randn(WARM_UP_CALLS + 2, 1, 1, *size, device="cuda")
                    for logits, slices in zip([network(slices) for slices in inputs], inputs, strict=True):
                        torch.testing.assert_close(logits, fold.predict(slices).logits, atol=0.02, rtol=0.01)
    finally:
        stop.set()


@pytest.mark.parametrize(
    ("configuration", "compile_flag", "precision"),
    [("2d", "false", "auto"), ("2p5d", "true", "auto"), ("2d", "true", "fp16"), ("2d", "false", "fp32")],
)
def test_training_converges_and_both_predictors_agree(
    workspace, tmp_path, monkeypatch, configuration, compile_flag, precision
):
    monkeypatch.setenv("TRANSRENDER_PRECISION", precision)
    workspace.configure(
        configuration, encoder="transrender", epochs=3, iterations_per_epoch=50, batch_size=16, pool_gb=1e-4
    )
    log = workspace.run("nnUNetv2_train", 1, configuration, 0, "-tr", TRAINER, env={"nnUNet_compile": compile_flag})
    assert "Running without a CUDA graph" not in log
    assert "without torch.compile" not in log
    assert float(log.split("Mean Validation Dice:")[1].split()[0]) > 0.5

    model_arguments = ("-i", workspace.raw / "imagesTr", "-d", 1, "-c", configuration, "-f", 0, "-tr", TRAINER)
    workspace.run("nnUNetv2_predict", *model_arguments, "-o", tmp_path / "stock")
    workspace.run("transrender", "predict", *model_arguments, "-o", tmp_path / "transrender")
    for mask_path in (tmp_path / "stock").glob("*.nii.gz"):
        # Not 1, because the lesions have only a few dozen voxels.
        assert compute_mask_dice(load_voxels(mask_path), load_voxels(tmp_path / "transrender" / mask_path.name)) >= 0.99
    assert load_predictor(workspace.get_model_directory(configuration), [0], device="cpu").network.context == (
        configuration == "2p5d"
    )


def test_graphed_steps_match_eager_steps_and_skip_a_non_finite_batch(workspace, monkeypatch, fp32):
    monkeypatch.setenv("nnUNet_compile", "false")
    workspace.configure(point_share=1, batch_size=8, learning_rate=1e-4)
    losses = []
    for graphs_flag in ("0", "1"):
        monkeypatch.setenv("TRANSRENDER_CUDA_GRAPHS", graphs_flag)
        trainer = workspace.create_trainer(device="cuda")
        trainer.on_train_start()
        batches = [next(trainer.dataloader_train) for _ in range(10)]
        assert len({float(batch["data"].sum()) for batch in batches}) == len(batches)
        batch = batches[0]  # the first batch is sampled eagerly in both modes
        non_finite_batch = batch | {"data": batch["data"] / 0}
        step_batches = [non_finite_batch if step == 6 else batch for step in range(12)]
        losses.append(torch.stack([trainer.train_step(step_batch)["loss"] for step_batch in step_batches]))
        assert all(tensor.isfinite().all() for tensor in trainer.model.state_dict().values())
    assert losses[1][-1] < losses[1][7] < losses[1][5]
    torch.testing.assert_close(*losses, rtol=0.02, atol=0, equal_nan=True)


def test_train_step_does_not_synchronize_and_default_batch_fits_8_gb(workspace, monkeypatch):
    monkeypatch.setenv("nnUNet_compile", "false")
    workspace.configure(encoder="transrender", batch_size=None, iterations_per_epoch=30)
    edit_json(
        workspace.plans_file, lambda plans: plans["configurations"]["2d"].update(patch_size=[256, 224], batch_size=57)
    )
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    trainer = workspace.create_trainer(device="cuda")
    trainer.on_train_start()
    trainer.train_step(next(trainer.dataloader_train))
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.train_step(next(trainer.dataloader_train))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for _ in range(WARM_UP_CALLS + 1):
        trainer.train_step(next(trainer.dataloader_train))
    run_validation_epoch(trainer)
    assert trainer.batch_size == 32
    memory = estimate_step_memory(trainer, trainer.model)
    assert torch.cuda.max_memory_reserved() / 1e9 < memory.fixed_gb + 32 * memory.slice_gb < 7.5

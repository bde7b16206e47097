"""Two nodes of one rank each, under torchrun and over gloo. Both have local rank 0."""

import json
import os
import signal
import socket
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from nnunetv2.utilities.label_handling.label_handling import LabelManager

from nnunetv2_transrender.models.checkpoint import FINAL
from nnunetv2_transrender.nnunet_compat import IS_NNUNET_2_9
from nnunetv2_transrender.training.loss import DiceLoss, TargetEncoder

pytestmark = [pytest.mark.slow, pytest.mark.nnunet]


def compute_dice_gradient(samples, distributed):
    torch.manual_seed(0)
    logits, lesion, gain = torch.randn(4, 2, 5, 5), torch.rand(4, 1, 5, 5).round(), torch.ones((), requires_grad=True)
    encode = TargetEncoder(LabelManager({"background": 0, "lesion": 1}, None), torch.device("cpu"))
    loss = DiceLoss(encode, 0.5, distributed)(gain * logits[samples], lesion[samples])
    return torch.stack([loss.detach(), *torch.autograd.grad(loss, gain)])


def create_cpu_trainer(resume):
    """Create the trainer as nnUNetv2_train does, without nnU-Net's requirement that DDP run on CUDA."""
    from nnunetv2.run.run_training import get_trainer_from_args, maybe_load_checkpoint
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    base_init = nnUNetTrainer.__init__

    def init_on_cpu(self, plans, configuration, fold, dataset_json, device):
        with (
            mock.patch("torch.cuda.set_device"),
            mock.patch("nnunetv2.training.nnUNetTrainer.nnUNetTrainer.GradScaler"),
        ):
            base_init(self, plans, configuration, fold, dataset_json, torch.device("cuda"))
        self.device = device

    with mock.patch.object(nnUNetTrainer, "__init__", init_on_cpu):
        trainer = get_trainer_from_args(
            "1", "2d", "all", "nnUNetTrainerTransRender", "nnUNetPlans", resume, torch.device("cpu")
        )
    maybe_load_checkpoint(trainer, resume, False)
    return trainer


def run_rank(root):
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    rank, written, batches = dist.get_rank(), set(), []
    # Every shared file is published by a rename.
    sys.addaudithook(lambda event, arguments: event == "os.rename" and written.add(str(arguments[1])))
    if IS_NNUNET_2_9:
        signalled = create_cpu_trainer(resume=False)
        if rank == 1:
            os.kill(os.getpid(), signal.SIGUSR1)
        with pytest.raises(SystemExit):
            signalled.run_training()
        assert signalled.current_epoch == 1
    trainer = create_cpu_trainer(resume=IS_NNUNET_2_9)
    if not trainer.was_initialized:
        trainer.initialize()
    trainer.model.register_forward_pre_hook(lambda _, inputs: batches.append(inputs[0]))
    trainer.run_training()
    trainer.perform_actual_validation()
    result = {
        "parameters": torch.cat([parameter.flatten()[:50] for parameter in trainer.model.parameters()]),
        "batch": batches[0],
        "dice": compute_dice_gradient(slice(2 * rank, 2 * rank + 2), distributed=True),
        "written": sorted(os.path.basename(path) for path in written if path.startswith(root)),  # noqa: PTH119
    }
    torch.save(result, f"{root}/rank_{rank}.pt")
    dist.destroy_process_group()


def test_two_ranks_train_one_model_and_global_rank_0_writes_it(workspace):
    workspace.configure(encoder="transrender", batch_size=5, epochs=2, iterations_per_epoch=2, pool_gb=1e-4)
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    nodes = [
        subprocess.Popen(
            [*torchrun, f"--master-port={port}", f"--node-rank={rank}", __file__, workspace.root], env=environment
        )
        for rank in (0, 1)
    ]
    try:
        assert [process.wait(timeout=900) for process in nodes] == [0, 0]
    finally:
        for process in nodes:
            process.terminate()

    first, second = (torch.load(workspace.root / f"rank_{rank}.pt") for rank in (0, 1))
    assert torch.equal(first["parameters"], second["parameters"])
    assert (len(first["batch"]), len(second["batch"])) == (3, 2)
    assert not torch.equal(first["batch"][0], second["batch"][0])
    # DDP averages over the ranks, which must give what one process would for the whole batch.
    expected = compute_dice_gradient(slice(None), distributed=False)
    torch.testing.assert_close((first["dice"] + second["dice"]) / 2, expected)
    summary = json.loads((workspace.get_fold_directory("all") / "validation" / "summary.json").read_text())
    assert len(summary["metric_per_case"]) == 6
    assert {FINAL, "plans.json", "record.json", "summary.json"} <= set(first["written"])
    assert [name.partition(".")[2] for name in second["written"]] == ["nii.gz"] * 3  # its validation masks


if __name__ == "__main__":
    run_rank(sys.argv[1])

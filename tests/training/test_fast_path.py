"""Compiled and replayed steps match eager steps, or fall back to them."""

import copy
import random
from functools import partial

import pytest
import torch

from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.models.checkpoint import FINAL
from nnunetv2_transrender.network.render import Fusion
from nnunetv2_transrender.runtime.compilation import CompiledForward
from nnunetv2_transrender.runtime.cuda_graphs import WARM_UP_CALLS
from nnunetv2_transrender.training.steps import StepRunner
from nnunetv2_transrender.training.trainer import nnUNetTrainerTransRender
from tests.support.emulated_gpu import EmulatedGraph
from tests.support.tiny_network import LOSS, TinyNetwork, make_speck_batch
from tests.support.training_runs import has_equal_weights, read_training_log

pytestmark = pytest.mark.usefixtures("seeded")
CHANGE_STEP = WARM_UP_CALLS + 2


def train_tiny_network(change=lambda *_: None, compiles=False):
    """Return the trained weights and the log. `change(network, loss)` runs before each step from `CHANGE_STEP`."""
    torch.manual_seed(0)
    random.seed(0)
    network, loss, log = TinyNetwork(), copy.deepcopy(LOSS), []
    network.encoder.projection.requires_grad_(False)
    optimiser = torch.optim.SGD(network.parameters(), 0.1)
    steps = StepRunner(network, loss, optimiser, torch.GradScaler("cpu", growth_interval=2), compiles, log.append)
    for step in range(2 * CHANGE_STEP):
        if step >= CHANGE_STEP:
            change(network, loss)
        steps.train_batch(*make_speck_batch(2))
    return network.state_dict(), log


class RandomGain(torch.nn.Module):
    def forward(self, features):
        return features * random.choice([0.5, 2])


def apply_once(change):
    def apply_change(network, loss):
        if not hasattr(network, "_changed"):
            network._changed = change(network, loss)

    return apply_change


CHANGES = {
    "nothing": (lambda *_: None, 1),
    "zero_grad": (lambda network, _: network.zero_grad(), 1),
    "unfreezing": (lambda network, _: network.requires_grad_(), 2),
    "eval": (lambda network, _: network.eval(), 2),
    "point_weight": (lambda _, loss: setattr(loss, "point_weight", 0.1), 2),
    "a weight that ramps": (lambda _, loss: setattr(loss, "point_weight", loss.point_weight / 2), 1),
    "new memory": (apply_once(lambda network, _: setattr(network.head.bias, "data", torch.ones(2))), 2),
    "a hook": (apply_once(lambda network, _: network.encoder.register_forward_hook(lambda *a: RandomGain()(a[2]))), 1),
    "a gradient hook": (apply_once(lambda network, _: network.head.weight.register_hook(RandomGain())), 1),
    "a custom module": (apply_once(lambda network, _: network.encoder.projection.append(RandomGain())), 1),
}


@pytest.mark.parametrize(("change", "captures"), CHANGES.values(), ids=CHANGES)
def test_graph_replay_reflects_changes_to_network_and_loss(graphs, monkeypatch, change, captures):
    weights, log = train_tiny_network(change)
    assert (log, len(graphs)) == ([], captures)
    monkeypatch.setenv("TRANSRENDER_CUDA_GRAPHS", "0")
    assert has_equal_weights(weights, train_tiny_network(change)[0])


def test_graph_with_incomplete_backward_pass_is_discarded(graphs, monkeypatch):
    def replay_incompletely(graph, replay=EmulatedGraph.replay):
        graph.kernels = [kernel for kernel in graph.kernels if "convolution_backward" not in str(kernel[0])]
        replay(graph)

    monkeypatch.setattr(EmulatedGraph, "replay", replay_incompletely)
    weights, (line,) = train_tiny_network()
    assert "without a CUDA graph, as it differs from an eager call in the gradient of" in line
    monkeypatch.setenv("TRANSRENDER_CUDA_GRAPHS", "0")
    assert has_equal_weights(weights, train_tiny_network()[0])


def raise_kernel_error(*_):
    raise RuntimeError("no kernel\nand further lines")


def register_backward_hook(hook, output):
    output.register_hook(hook)
    return output


def fail_in_later_backward(calls, output):
    return output if next(calls, False) else register_backward_hook(raise_kernel_error, output)


COMPILER_FAULTS = {
    "right": (lambda: lambda output: output, None),
    "fails at apply_once": (lambda: raise_kernel_error, "it failed (no kernel)"),
    "fails backwards": (lambda: partial(register_backward_hook, raise_kernel_error), "it failed (no kernel)"),
    "wrong values": (lambda: lambda output: output + 3, "it differs from the eager step in output 0"),
    "wrong gradients": (
        lambda: partial(register_backward_hook, torch.neg),
        "it differs from the eager step in the gradient of",
    ),
}


def patch_compiler(monkeypatch, corrupt):
    def compiled(forward, *inputs):
        is_eager = torch._dynamo.eval_frame._stance.stance == "force_eager"
        return forward(*inputs) if is_eager else corrupt(forward(*inputs))

    monkeypatch.setattr(torch, "compile", lambda forward, **_: partial(compiled, forward))


@pytest.mark.parametrize(("make_fault", "reason"), COMPILER_FAULTS.values(), ids=COMPILER_FAULTS)
def test_faulty_compilation_falls_back_to_eager_with_equal_weights(graphs, monkeypatch, make_fault, reason):
    patch_compiler(monkeypatch, make_fault())
    weights, log = train_tiny_network(compiles=True)
    assert [f"Training without torch.compile, as {reason}" in line for line in log] == ([True] if reason else [])
    assert graphs[0].replay_count
    assert has_equal_weights(weights, train_tiny_network()[0])


def test_compilation_failure_after_self_check_falls_back_to_eager(monkeypatch):
    patch_compiler(monkeypatch, partial(fail_in_later_backward, iter([True] * 4)))
    assert train_tiny_network(compiles=True)[1] == ["Training without torch.compile, as it failed (no kernel)."]


def test_compilation_restores_dynamo_config():
    config, fusion = torch._dynamo.config, Fusion(1, 2)
    before = config.suppress_errors, config.recompile_limit
    with torch.compiler.set_stance("force_eager"):
        CompiledForward(fusion.forward, fusion, raise_kernel_error)([torch.ones(1, 2, 2, 2)])
    assert (config.suppress_errors, config.recompile_limit) == before == (False, 8)


@pytest.mark.slow
def test_training_with_cuda_graphs_equals_eager_training(workspace, graphs, monkeypatch):
    class ReplayTrainer(nnUNetTrainerTransRender):
        def on_train_start(self):
            self.num_val_iterations_per_epoch = CHANGE_STEP
            super().on_train_start()

    monkeypatch.setattr("nnunetv2_transrender.training.pool.SAMPLES_PER_REPLACEMENT", 2)  # so that the pool rotates
    workspace.configure(encoder="transrender", iterations_per_epoch=CHANGE_STEP, pool_gb=1e-5)
    replaying = workspace.train(trainer_class=ReplayTrainer)
    assert [graph.replay_count for graph in graphs] == [3, 3, 3]  # batches, steps and validation
    assert "without a CUDA graph" not in read_training_log(replaying)
    monkeypatch.setenv("TRANSRENDER_CUDA_GRAPHS", "0")
    eager = workspace.train(trainer_class=ReplayTrainer)
    assert has_equal_weights(replaying.model.state_dict(), eager.model.state_dict())
    assert replaying.logger.get_value("val_losses", 0) == eager.logger.get_value("val_losses", 0)


@pytest.mark.parametrize(("epochs", "steps"), [(1, 3), (6, 25)])
@pytest.mark.slow
def test_persistently_non_finite_gradients_stop_training(workspace, epochs, steps):
    workspace.configure(epochs=epochs, iterations_per_epoch=min(steps, 10))
    trainer = workspace.create_trainer()
    trainer.initialize()
    next(trainer.model.parameters()).register_hook(lambda gradient: gradient * torch.nan)
    with pytest.raises(TransRenderError, match=f"gradients were NaN or infinite in all of the last {steps} steps"):
        trainer.run_training()
    assert f"Skipped {min(steps, 10)} of {min(steps, 10)} steps" in read_training_log(trainer)
    assert not (workspace.get_fold_directory() / FINAL).exists()

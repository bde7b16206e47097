import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from nnunetv2_transrender.network.building import assemble_network
from nnunetv2_transrender.network.outputs import Prediction, to_point_prediction
from nnunetv2_transrender.settings import Settings
from nnunetv2_transrender.training.augmentation import Augmentation
from nnunetv2_transrender.training.batches import BatchSource, SliceSampler
from nnunetv2_transrender.training.optimiser import WarmUpPolyScheduler, build_optimiser
from nnunetv2_transrender.training.pool import CasePool
from nnunetv2_transrender.training.settings_resolution import PEAK_RATES
from nnunetv2_transrender.training.steps import StepRunner
from tests.support.emulated_gpu import is_synchronizing
from tests.support.memory_dataset import MemoryDataset
from tests.support.tiny_network import BINARY, CPU, LOSS, make_speck_batch

pytestmark = pytest.mark.usefixtures("seeded")


def build_step_runner(network):
    optimiser = build_optimiser(network, Settings(**PEAK_RATES))
    return StepRunner(network, LOSS, optimiser, torch.GradScaler("cpu")), optimiser


def build_small_network(**settings):
    return assemble_network(Settings(**settings), 1, (32, 32), BINARY)


@pytest.mark.slow
def test_network_learns_a_two_by_two_pixel_lesion():
    steps, optimiser = build_step_runner(network := build_small_network())
    scheduler = WarmUpPolyScheduler(optimiser, 1, 100)
    for step in range(100):
        scheduler.step(0, step)
        steps.train_batch(*make_speck_batch(8))
    network.eval()
    counts = steps.validate_batch(*make_speck_batch(64))
    assert 2 * counts["tp_hard"] / (2 * counts["tp_hard"] + counts["fp_hard"] + counts["fn_hard"]) > 0.8


@pytest.mark.slow
def test_non_finite_step_preserves_weights_and_running_statistics():
    steps, _ = build_step_runner(network := build_small_network(encoder="unet"))

    def copy_state():
        return [value.clone() for value in network.state_dict().values() if value.is_floating_point()]

    data, target = make_speck_batch(2)
    before = copy_state()
    assert not steps.train_batch(data.index_fill(3, torch.tensor(5), torch.inf), target)["loss"].isfinite()
    assert all(map(torch.equal, before, copy_state()))
    assert steps.train_batch(data, target)["loss"].isfinite()
    assert not any(map(torch.equal, before[:5], copy_state()))


def test_validation_counts_true_positives_false_positives_and_false_negatives():
    labels = torch.tensor([1, 1, 1, 0, 0, 0, 0]).view(1, 1, 1, 7)
    lesion = torch.tensor([1.0, -1, -1, 1, 1, 1, -1]).view(1, 1, 1, 7)
    logits = torch.cat([-lesion, lesion], dim=1)
    steps, _ = build_step_runner(network := build_small_network(encoder="unet"))
    network.forward = lambda _: Prediction(logits, {1: to_point_prediction(logits)})
    counts = steps.validate_batch(lesion, labels)
    assert [counts[key].item() for key in ("tp_hard", "fp_hard", "fn_hard")] == [1, 3, 2]


class SynchronizationRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.synchronizing = set()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if is_synchronizing(operation, arguments):
            self.synchronizing.add(operation.overloadpacket.__name__)
        return operation(*arguments, **(options or {}))


@pytest.mark.slow
def test_steps_never_synchronize_with_the_device():
    dataset = MemoryDataset([(np.ones((1, 3, 30, 34)), np.ones((3, 30, 34)))])
    sampler = SliceSampler(CasePool(dataset, 1e9, CPU, 0), 2, (32, 32), 0.33, context=1, margin=(3, 3))
    source = BatchSource(sampler, LOSS.encode, Augmentation((32, 32), 2, [True], CPU))
    steps, _ = build_step_runner(build_small_network(context=1))
    steps.train_batch(*next(source).values())
    with SynchronizationRecorder() as operations:
        steps.train_batch(*next(source).values())
        steps.validate_batch(*next(source).values())
    assert operations.synchronizing == set()

    with SynchronizationRecorder() as operations:
        float(steps.train_batch(*next(source).values())["loss"])
    assert operations.synchronizing == {"_local_scalar_dense"}


@pytest.mark.slow
def test_each_compiled_block_type_traces_as_one_graph():
    steps, _ = build_step_runner(network := build_small_network())
    blocks = {type(module): module for module in network.modules() if isinstance(module, network.compiled_blocks)}
    assert len(blocks) == 4
    for block in blocks.values():
        block.compile(backend="aot_eager", fullgraph=True, dynamic=False)
    assert steps.train_batch(*make_speck_batch(2))["loss"].isfinite()


def test_untrained_resnet_uses_the_full_rate_without_changing_parameter_order():
    with torch.device("meta"):
        network = build_small_network(encoder="transunet")
    names = {parameter: name for name, parameter in network.named_parameters()}
    pretrained_rates, untrained_rates = (
        {
            names[p]: group["lr"]
            for group in build_optimiser(
                network, Settings(learning_rate=1, transformer_learning_rate=0.1, pretrained=pretrained)
            ).param_groups
            for p in group["params"]
        }
        for pretrained in (None, "none")
    )
    assert list(pretrained_rates) == list(untrained_rates)
    assert pretrained_rates == {name: 0.1 if ".transformer." in name else 1 for name in pretrained_rates}
    assert untrained_rates == pretrained_rates | {name: 1 for name in untrained_rates if ".backbone." in name}


def test_learning_rate_warms_up_then_decays():
    optimiser = torch.optim.SGD([{"params": [torch.zeros(1)], "lr": peak} for peak in (1, 0.1)])
    scheduler = WarmUpPolyScheduler(optimiser, epochs=10, steps_per_epoch=100)
    for position, fraction in {(0, 0): 1 / 50, (0, 49): 0.951**0.9, (5, 0): 0.5**0.9, (9, 99): 0.001**0.9}.items():
        scheduler.step(*position)
        assert [group["lr"] for group in optimiser.param_groups] == pytest.approx([fraction, fraction / 10])

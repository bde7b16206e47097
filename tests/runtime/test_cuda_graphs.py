"""Tests of `GraphedFunction`, with CUDA graphs emulated on the CPU."""

import itertools
from contextlib import contextmanager

import pytest
import torch

from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.network.building import assemble_network
from nnunetv2_transrender.network.outputs import OutputSpace
from nnunetv2_transrender.runtime.cuda_graphs import WARM_UP_CALLS, wrap_in_cuda_graph
from nnunetv2_transrender.runtime.segmenter import Segmenter
from nnunetv2_transrender.settings import Settings
from tests.support.emulated_gpu import EmulatedGraph

pytestmark = pytest.mark.usefixtures("seeded")
CPU = torch.device("cpu")
INPUTS = torch.arange(1.0, WARM_UP_CALLS + 5)


def test_replay_matches_eager_results_and_random_numbers(graphs):
    def add_noise(value):
        return (value + torch.rand(3),)

    results = []
    for function in (add_noise, wrap_in_cuda_graph(add_noise, CPU)):
        torch.manual_seed(0)
        results.append(torch.stack([function(value)[0] for value in INPUTS]))
    assert torch.equal(*results)
    assert graphs[0].replay_count == 5  # includes the verification replay


def test_graph_with_stale_outputs_falls_back_to_eager(graphs, monkeypatch):
    monkeypatch.setattr(EmulatedGraph, "replay", lambda _: None)
    double = wrap_in_cuda_graph(lambda value: (2 * value,), CPU)
    with pytest.warns(UserWarning, match="without a CUDA graph, as it differs from an eager call in output 0"):
        assert torch.equal(torch.stack([double(value)[0] for value in INPUTS]), 2 * INPUTS)
    assert len(graphs) == 1


def test_uncapturable_function_falls_back_to_eager(graphs):
    messages = []
    double = wrap_in_cuda_graph(lambda value: (torch.full((), 2 * value.item()),), CPU, log=messages.append)
    assert torch.equal(torch.stack([double(value)[0] for value in INPUTS]), 2 * INPUTS)
    assert len(messages) == 1
    assert "as it failed (CUDA error" in messages[0]


def test_failed_graph_capture_reports_corrupt_rng_state(graphs, monkeypatch):
    def raise_rng_error(*_, **__):
        raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")

    monkeypatch.setattr(torch, "rand", raise_rng_error)
    function = wrap_in_cuda_graph(lambda value: (value.nonzero(),), CPU)
    with pytest.raises(TransRenderError, match="Restart with TRANSRENDER_CUDA_GRAPHS=0"):
        list(map(function, INPUTS))


def test_capture_is_deferred_until_outputs_are_finite(graphs):
    messages = []
    invert = wrap_in_cuda_graph(lambda value: (1 / value,), CPU, log=messages.append)
    for value in [0.0] * (WARM_UP_CALLS + 2) + [2.0, 4.0]:
        (result,) = invert(torch.tensor(value))
    assert (result, messages, [graph.replay_count for graph in graphs]) == (0.25, [], [3])


def test_capture_and_replay_run_on_the_given_device(graphs, monkeypatch):
    second_device, device_stack, used_devices = torch.device("cpu", 1), [None], []

    @contextmanager
    def use_device(device):
        device_stack.append(device)
        yield
        device_stack.pop()

    monkeypatch.setattr(torch.cuda, "device", use_device)
    monkeypatch.setattr(
        EmulatedGraph,
        "replay",
        lambda graph, replay=EmulatedGraph.replay: used_devices.append(device_stack[-1]) or replay(graph),
    )
    list(
        map(wrap_in_cuda_graph(lambda value: used_devices.append(device_stack[-1]) or (-value,), second_device), INPUTS)
    )
    assert set(used_devices) == {second_device}
    torch.cuda.Stream.assert_called_once_with(second_device)


def test_environment_variable_disables_graphs(graphs, monkeypatch):
    monkeypatch.setenv("TRANSRENDER_CUDA_GRAPHS", "0")
    assert wrap_in_cuda_graph(abs, CPU) is abs


@pytest.mark.filterwarnings("error:Running without a CUDA graph")
def test_graphed_prediction_matches_eager_across_tiles_folds_and_shapes(graphs):
    first, second = (
        Segmenter(assemble_network(Settings(encoder="unet"), 1, (32, 32), OutputSpace(2, False))) for _ in "ab"
    )
    folds = [{key: value.clone() for key, value in fold.state_dict().items()} for fold in (first, second)]
    with torch.inference_mode():
        for shape, weights in itertools.product([(1, 1, 32, 32), (3, 1, 16, 48)], folds):
            first.load_state_dict(weights)
            for tile in torch.randn(WARM_UP_CALLS + 1, *shape):
                expected = first.predict(tile).logits
                assert torch.equal(first._replay(tile), expected)
    assert [graph.replay_count for graph in graphs] == [WARM_UP_CALLS + 3] * 2

    first.network.register_forward_hook(lambda _, __, output: output._replace(logits=-output.logits))
    with torch.inference_mode():
        assert torch.equal(first._replay(tile), -expected)

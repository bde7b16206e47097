"""The contract between a custom network and its adapter."""

import sys
from types import SimpleNamespace

import pytest
import torch

from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.network.building import assemble_network
from nnunetv2_transrender.network.contract import Adapter
from nnunetv2_transrender.network.outputs import OutputSpace
from nnunetv2_transrender.settings import Settings

ODD_SIZE = [37, 45]


class FixedSizeNetwork(torch.nn.Module):
    """A network for one slice size, whose `size_multiple` is an instance attribute."""

    def __init__(self, channels, classes, slice_size):
        super().__init__()
        self.size_multiple, self.positions = 4, torch.zeros(classes, *slice_size)

    def forward(self, slices):
        return slices + self.positions


def test_network_receives_padded_slice_size(monkeypatch):
    monkeypatch.setitem(sys.modules, "positioned", SimpleNamespace(Net=FixedSizeNetwork))
    network = assemble_network(Settings(network="positioned:Net"), 1, ODD_SIZE, OutputSpace(2, False))
    assert network.module.positions.shape == (2, 40, 48)
    assert network(torch.zeros(1, 1, *ODD_SIZE)).logits.shape == (1, 2, *ODD_SIZE)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda x: {"out": x}, r"must return logits of shape \(1, 2, 32, 64\).* but it returned dict"),
        (lambda x: x[..., ::2, ::2], r"but it returned \(1, 2, 16, 32\)"),
        (lambda x: [x, x.mean(dim=(2, 3))], "not all of which are maps of 2 logits"),
    ],
)
def test_invalid_network_output_is_rejected(forward, message):
    module = torch.nn.Module()
    module.forward = forward
    with pytest.raises(TransRenderError, match=message):
        Adapter(module, "mine", (20, 40), OutputSpace(2, False), 0)(torch.zeros(1, 2, 20, 40))

"""Checkpoints store weights by name. A failure here means that users' models would predict different masks."""

import zlib

import numpy as np
import pytest
import torch

from nnunetv2_transrender.network.building import assemble_network
from nnunetv2_transrender.network.outputs import OutputSpace
from nnunetv2_transrender.settings import Settings

# Recorded from format version 1: the mean and deviation of the logits, and the last of them.
EXPECTED_STATISTICS = {
    ("transrender", "render"): [0.22417, 0.33161, 0.5399],
    ("attention_unet", "conv"): [-0.06973, 0.56419, -0.47495],
}


def make_seeded_tensor(name, shape):
    """Return uniform random values that depend only on `name` and `shape`."""
    return torch.from_numpy(np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape)).double()


def compute_logit_statistics(encoder, decoder):
    settings = Settings(encoder=encoder, decoder=decoder, context=1, point_share=0.125, min_points=256)
    network = assemble_network(settings, 2, (70, 45), OutputSpace(3, False)).eval().requires_grad_(False)
    for name, parameter in network.named_parameters():
        parameter.copy_(make_seeded_tensor(name, parameter.shape) / (parameter[0].numel() / 3) ** 0.5 / 2)
    logits = network(make_seeded_tensor("slices", (1, 6, 70, 45)).float()).logits
    return [float(value) for value in (logits.mean(), logits.std(), logits[0, -1, -1, -1])]


@pytest.mark.parametrize("variant", EXPECTED_STATISTICS)
def test_stored_weights_give_the_recorded_logits(variant):
    assert compute_logit_statistics(*variant) == pytest.approx(EXPECTED_STATISTICS[variant], rel=1e-3)

import copy

import pytest
import torch
from torch import nn

from nnunetv2_transrender.network.building import assemble_network
from nnunetv2_transrender.network.conv2d import LocalLevel
from nnunetv2_transrender.network.outputs import OutputSpace
from nnunetv2_transrender.runtime.device import is_x86
from nnunetv2_transrender.runtime.packing import PackedForward, pack_layers
from nnunetv2_transrender.runtime.segmenter import Segmenter
from nnunetv2_transrender.settings import Settings

pytestmark = [
    pytest.mark.usefixtures("seeded", "fp32"),
    pytest.mark.skipif(not (is_x86() and torch.backends.mkldnn.is_available()), reason="needs oneDNN on x86"),
]


def build_random_network(encoder):
    """Build a network whose batch normalisation, PReLU slopes and layer scales all affect its logits."""
    network = assemble_network(Settings(encoder=encoder, point_share=1), 2, (70, 45), OutputSpace(2, False)).eval()
    for name, tensor in network.state_dict().items():
        if tensor.ndim == 1:
            tensor.uniform_(*((0.5, 1.5) if name.endswith("running_var") else (-1, 1)))
    return network.requires_grad_(False)


@pytest.mark.parametrize(
    "encoder",
    [
        pytest.param("transrender", marks=pytest.mark.slow),
        pytest.param("attention_unet", marks=pytest.mark.slow),
        pytest.param("timm:mobilenetv3_small_050", marks=pytest.mark.slow),
        "timm:convnext_atto",
    ],
)
def test_packed_logits_match_the_plain_network_after_reloading_and_copying(encoder):
    first, second, slices = build_random_network(encoder), build_random_network(encoder), torch.randn(3, 2, 70, 45)
    segmenter = Segmenter(copy.deepcopy(first))
    for network in (first, second):
        segmenter.load_state_dict(network.state_dict())
        expected = network(slices).logits
        torch.testing.assert_close(segmenter.predict_logits(slices), expected, atol=1e-4, rtol=1e-4)
        assert isinstance(segmenter.network.input_layers[0].forward, PackedForward)
        torch.testing.assert_close(segmenter.state_dict(), network.state_dict(), atol=0, rtol=0)
    assert torch.equal(copy.deepcopy(segmenter).predict_logits(slices), segmenter.predict_logits(slices))


def test_packed_layers_use_the_plain_forward_under_autocast_or_autograd():
    plain, features = LocalLevel(2, 8, 2).eval(), torch.randn(1, 2, 8, 8)
    pack_layers(packed := copy.deepcopy(plain))
    assert packed(features).requires_grad
    with torch.inference_mode(), torch.autocast("cpu"):
        assert torch.equal(packed(features), plain(features))


def test_subclasses_and_other_padding_modes_are_not_packed():
    class CustomLinear(nn.Linear):
        pass

    layers = [CustomLinear(2, 2), nn.Conv2d(2, 2, 3, padding="same"), nn.Conv2d(2, 2, 3, padding_mode="reflect")]
    pack_layers(nn.ModuleList(layers))
    assert not any(isinstance(layer.forward, PackedForward) for layer in layers)

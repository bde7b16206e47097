import copy

import pytest
import torch
from torch import nn

from nnunetv2_transrender.network.depthwise import DepthwiseConv2d, convert_depthwise_layers

pytestmark = pytest.mark.usefixtures("seeded")


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("kernel_size", "padding", "shape"),
    [(7, 3, (3, 6, 12, 10)), (7, 3, (1, 6, 1, 2)), (5, 0, (2, 6, 8, 9)), ((1, 11), (0, 5), (2, 6, 4, 7))],
)
def test_output_and_gradients_match_torch(kernel_size, padding, shape, memory_format):
    reference = nn.Conv2d(6, 6, kernel_size, padding=padding, groups=6).to(memory_format=memory_format)
    convert_depthwise_layers(converted := copy.deepcopy(reference))
    assert type(converted) is DepthwiseConv2d
    features = torch.randn(shape).contiguous(memory_format=memory_format).requires_grad_()
    output_gradient = torch.randn_like(reference(features))
    actual, expected = (
        (output := layer(features), torch.autograd.grad(output, (features, *layer.parameters()), output_gradient))
        for layer in (converted, reference)
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 3},
        {"groups": 3},
        {"out_channels": 12},
        {"stride": 2},
        {"dilation": 2},
        {"bias": False},
        {"padding": "same"},
        {"padding_mode": "reflect"},
    ],
)
def test_other_convolutions_are_not_converted(options):
    layer = nn.Conv2d(**{"in_channels": 6, "out_channels": 6, "kernel_size": 7, "groups": 6} | options)
    convert_depthwise_layers(layer)
    assert type(layer) is nn.Conv2d

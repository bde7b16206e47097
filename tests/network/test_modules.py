"""Each of the paper's modules against an independent implementation of its equation."""

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from scipy.ndimage import correlate

from nnunetv2_transrender.network.conv2d import Conv2DModule, PReLU
from nnunetv2_transrender.network.outputs import OutputSpace
from nnunetv2_transrender.network.points import PointSelection
from nnunetv2_transrender.network.render import Fusion, Render
from nnunetv2_transrender.network.swin import Swin

pytestmark = pytest.mark.usefixtures("seeded")


def randomize_parameters(module, deviation=1.0):
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=deviation)
    return module.requires_grad_(False)


def test_transformer_layer_matches_equations_1_to_4():
    swin = randomize_parameters(Swin(2, (12, 20)), 0.1)  # 3 x 5 patches make one window
    image, block = torch.randn(1, 2, 12, 20), swin.layers[0].blocks[0]
    patches = F.unfold(image, 4, stride=4)[0].T
    tokens = swin.patch_embed.norm(patches @ swin.patch_embed.proj.weight.flatten(1).T + swin.patch_embed.proj.bias)

    cells = torch.cartesian_prod(torch.arange(3), torch.arange(5))
    offsets = cells[:, None] - cells[None] + 7
    bias = block.attn.relative_position_bias_table.view(15, 15, 3)[offsets[..., 0], offsets[..., 1]]
    q, k, v = block.attn.qkv(block.norm1(tokens)).view(15, 3, 3, 32).unbind(1)
    heads = [(q[:, i] @ k[:, i].T / 32**0.5 + bias[..., i]).softmax(1) @ v[:, i] for i in range(3)]
    attended = block.attn.proj(torch.cat(heads, dim=1)) + tokens
    expected = block.mlp(block.norm2(attended)) + attended

    torch.testing.assert_close(block(swin.patch_embed(image)).view(15, 96), expected)


@pytest.mark.parametrize("slope", [0.25, -0.5, 1.5])
def test_prelu_gradients_match_torch(slope):
    features, output_gradient = torch.randn(2, 3, 5, 5).round(decimals=1).requires_grad_(), torch.randn(2, 3, 5, 5)
    actual, expected = (
        (output := layer(features), torch.autograd.grad(output, (features, layer.weight), output_gradient))
        for layer in (PReLU(init=slope), torch.nn.PReLU(init=slope))
    )
    torch.testing.assert_close(actual, expected)


def test_bf16_shifted_window_attention_approximates_fp32():
    block = randomize_parameters(Swin(1, (64, 48)).layers[0].blocks[1], 0.2).requires_grad_()
    windows, table = torch.randn(8, 48, 96), block.attn.relative_position_bias_table
    results = []
    for enabled in (False, True):
        with torch.autocast("cpu", enabled=enabled):
            output = block.attn(windows, block.attn_mask).float()
        results.append((output, *torch.autograd.grad(output.square().sum(), table)))
    for exact, rounded in zip(*results, strict=True):
        assert (exact - rounded).norm() < 0.05 * exact.norm()


def test_swin_matches_timm_at_the_same_window_size():
    swin = Swin(3, (256, 256)).eval()
    reference = timm.create_model(Swin.architecture, img_size=256, window_size=8).eval()
    reference.load_state_dict(swin.state_dict(), strict=False)
    image = torch.randn(1, 3, 256, 256)
    with torch.no_grad():
        expected = reference.layers(reference.patch_embed(image))
        torch.testing.assert_close(swin(image)[32], expected, atol=1e-4, rtol=1e-4)


def test_shifted_window_mask_gives_exact_zeros_instead_of_denormals():
    block = Swin(1, (64, 48)).layers[0].blocks[1]
    windows = torch.randn(4, 48, 96, requires_grad=True)
    block.attn(windows, block.attn_mask)[-1, 0].sum().mul(1e20).backward()
    assert torch.equal(windows.grad[-1].any(dim=1), block.attn_mask[-1, 0] == 0)


def test_conv2d_module_matches_equation_5():
    module, x = randomize_parameters(Conv2DModule(1)), torch.randn(1, 1, 6, 7)

    def apply_block(layers, plane):
        kernel, gain, shift, slope = (parameter.numpy().squeeze() for parameter in layers.parameters())
        convolved = correlate(plane, kernel, mode="constant")
        normalised = (convolved - convolved.mean()) / np.sqrt(convolved.var() + 1e-5) * gain + shift
        return np.where(normalised > 0, normalised, slope * normalised)

    hidden = apply_block(module.first, x[0, 0].numpy()) + x[0, 0].numpy()
    np.testing.assert_allclose(module(x)[0, 0], apply_block(module.second, hidden) + hidden, atol=1e-5)


def test_fusion_matches_equation_8():
    fusion = randomize_parameters(Fusion(levels=3, channels=2))
    levels = [torch.randn(2, 2, 3 * size, 2 * size) for size in (1, 2, 4)]

    def upsample_twofold(maps):
        return F.interpolate(maps, scale_factor=2, mode="bilinear")

    x = torch.cat([upsample_twofold(upsample_twofold(levels[0])), upsample_twofold(levels[1]), levels[2]], dim=1)
    attended = x + x * torch.sigmoid(fusion.attention(x.mean(dim=(2, 3))))[..., None, None]
    expected = F.conv2d(attended, torch.cat(list(fusion.mix), dim=1)[..., None, None])
    torch.testing.assert_close(fusion(levels), expected)


def test_untrained_fusion_returns_the_finest_level():
    levels = [torch.randn(1, 3, size, size) for size in (2, 4, 7)]
    torch.testing.assert_close(Fusion(levels=3, channels=3)(levels), levels[-1])


@pytest.mark.parametrize("is_residual", [False, True])
@pytest.mark.parametrize("training", [True, False])
def test_render_changes_only_the_selected_points(training, is_residual):
    render = Render(8, 8, 1, OutputSpace(2, False), PointSelection(3, 0.7, 1 / 8, 4), is_residual)
    randomize_parameters(render, 0.3).train(training)
    coarse, local_map, global_map = torch.randn(1, 2, 5, 6), torch.randn(1, 8, 10, 12), torch.randn(1, 8, 10, 12)
    logits, (points, _) = render(coarse, local_map, global_map)

    upsampled = F.interpolate(coarse, scale_factor=2, mode="bilinear")
    changed = (logits != upsampled).any(dim=1).flatten().nonzero().flatten()
    assert changed.tolist() == sorted(points[0].tolist())
    assert len(changed) == 15

    row, column = divmod(int(changed[0]), 12)
    joined = torch.cat([local_map, global_map, upsampled.softmax(1)], dim=1)[0, :, row, column]
    weight = torch.cat([render.embed_features.weight, render.seg_layers["embed_probabilities"].weight], dim=1)
    expected = render.seg_layers["classify"]((weight @ joined + render.embed_features.bias).relu())
    if is_residual:
        expected += upsampled[0, :, row, column]
    torch.testing.assert_close(logits[0, :, row, column], expected)

"""The baseline networks against their publications."""

import math

import pytest
import timm
import torch
from safetensors.torch import save_file

from nnunetv2_transrender.network.baselines.dunet import DUNet
from nnunetv2_transrender.network.baselines.sannet import AdaptiveNormalisation, SANNet
from nnunetv2_transrender.network.baselines.sthardnet import HarmonicBlock
from nnunetv2_transrender.network.baselines.transfuse import TransFuse
from nnunetv2_transrender.network.building import assemble_network
from nnunetv2_transrender.network.outputs import OutputSpace
from nnunetv2_transrender.network.target import NO_SITE, Target
from nnunetv2_transrender.settings import Settings

pytestmark = pytest.mark.usefixtures("seeded")
PARAMETERS_IN_MILLIONS = {
    "transfuse": 26.25,
    "dunet": 8.63,
    "clcinet": 36.8,
    "sannet": 29.6,
    "xnet": 15.07,
    "sthardnet": 10.4,
}
ONE_REGION = OutputSpace(1, regions=True)


def build_on_meta_device(name, sites=0):
    with torch.device("meta"):
        return assemble_network(Settings(network=name, context=2 * (name == "dunet")), 1, (224, 192), ONE_REGION, sites)


def count_million_parameters(network):
    return sum(parameter.numel() for parameter in network.parameters()) / 1e6


@pytest.mark.parametrize("name", PARAMETERS_IN_MILLIONS)
def test_parameter_count_matches_the_publication(name):
    assert count_million_parameters(build_on_meta_device(name)) == pytest.approx(PARAMETERS_IN_MILLIONS[name], rel=0.01)


@pytest.mark.parametrize("name", PARAMETERS_IN_MILLIONS)
@pytest.mark.parametrize("outputs", [OutputSpace(3, regions=False), OutputSpace(3, regions=True)])
def test_loss_is_zero_for_a_perfect_prediction_and_skips_ignored_pixels(name, outputs):
    labels, annotated = torch.randint(3, (2, 1, 12, 10)), torch.rand(2, 1, 12, 10) < 0.8
    covered = labels == torch.arange(3)[:, None, None]
    target = Target((covered & annotated).float(), annotated.float(), outputs)
    module = build_on_meta_device(name).module

    def compute_loss(logits):
        return module.loss([logits] if name in ("transfuse", "sannet") else logits, target)

    assert compute_loss(torch.where(annotated, 40.0 * covered - 20, 20 * torch.randn(covered.shape))) == pytest.approx(
        0, abs=1e-5
    )
    random_logits = torch.randn(covered.shape, requires_grad=True)
    (loss := compute_loss(random_logits)).backward()
    assert loss > 0.3
    assert torch.equal(random_logits.grad.any(dim=1, keepdim=True), annotated)


def test_dunet_mixing_loss_matches_the_formula():
    probabilities, mask = torch.tensor([[[[0.9, 0.2]]]]), torch.tensor([[[[1.0, 0.0]]]])
    focal = -(0.48 * 0.1**1.1 * math.log(0.9) + 0.52 * 0.2**1.1 * math.log(0.8)) / 2
    loss = build_on_meta_device("dunet").module.loss(
        probabilities.logit(), Target(mask, torch.ones_like(mask), ONE_REGION)
    )
    assert loss == pytest.approx(focal - math.log((2 * 0.9 + 1) / (0.81 + 0.04 + 1 + 1)), rel=1e-5)


def test_dunet_reads_two_slices_below_and_one_above():
    slices = torch.randn(1, 2 * 5, 16, 16, requires_grad=True)
    DUNet(2 * 5, 2).eval()(slices).sum().backward()
    assert slices.grad.flatten(2).any(dim=2).tolist() == [[True, True, True, True, False] * 2]


def test_harmonic_block_links_by_powers_of_two():
    block = HarmonicBlock(48, units=8, growth=10)
    assert block.links == [[0], [1, 0], [2], [3, 2, 0], [4], [5, 4], [6], [7, 6, 4, 0]]
    assert [layer[0].out_channels for layer in block.units] == [10, 18, 10, 28, 10, 18, 10, 50]


def test_sannet_normalisation_leaves_the_background_zero():
    head = torch.rand(2, 2, 9, 7) < 0.5
    assert torch.equal(AdaptiveNormalisation(2)(torch.randn(head.shape) * head) != 0, head)


def test_sannet_reverses_the_site_classifier_gradient():
    assert count_million_parameters(build_on_meta_device("sannet", sites=9)) - count_million_parameters(
        build_on_meta_device("sannet")
    ) == pytest.approx(18.9, rel=0.01)
    network, activations = SANNet(1, 2, sites=3), []
    network.encoder[-1].register_forward_hook(lambda _, __, bottom: activations.append(bottom))
    network.site_classifier.register_forward_pre_hook(lambda _, inputs: activations.append(inputs[0]))
    _, site_logits = network(torch.randn(3, 1, 32, 32))
    target = Target(None, None, ONE_REGION, torch.tensor([2, NO_SITE, 0]))
    loss = target.site_cross_entropy(site_logits)
    assert loss.item() == pytest.approx(-site_logits.log_softmax(dim=1)[[0, 2], [2, 0]].mean().item())

    at_encoder, at_classifier = torch.autograd.grad(loss, activations)
    assert at_classifier.any()
    assert torch.equal(*activations)
    assert torch.equal(at_encoder, -at_classifier)


@pytest.mark.slow
def test_transfuse_loads_both_branches_from_files(tmp_path):
    network, expected, files = TransFuse(3, 2), [], []
    for branch in (network.resnet, network.deit):
        expected.append(timm.create_model(branch.architecture).state_dict())
        files.append(str(tmp_path / f"{branch.architecture}.safetensors"))
        save_file(expected[-1], files[-1])
    network.load_pretrained(",".join(files))
    for branch, weights in zip((network.resnet, network.deit), expected, strict=True):
        assert all(torch.equal(value, weights[key]) for key, value in branch.state_dict().items())

import math

import pytest
import torch
import torch.nn.functional as F
from nnunetv2.utilities.label_handling.label_handling import LabelManager

from nnunetv2_transrender.network.building import assemble_network
from nnunetv2_transrender.network.contract import Adapter
from nnunetv2_transrender.network.outputs import OutputSpace, PointPrediction, Prediction, to_point_prediction
from nnunetv2_transrender.settings import Settings
from nnunetv2_transrender.training.loss import (
    DiceLoss,
    TargetEncoder,
    TransRenderLoss,
    compute_point_bce,
    count_label_values,
)

pytestmark = pytest.mark.usefixtures("seeded")
BINARY = LabelManager({"background": 0, "lesion": 1}, None)
CLASSES = LabelManager({"background": 0, "core": 1, "rim": 2, "ignore": 3}, None)
REGIONS = LabelManager({"background": 0, "whole": [1, 2], "core": 1, "ignore": 3}, [2, 1])


def build_loss_and_encoder(labels, slice_dice=0.5):
    encode = TargetEncoder(labels, torch.device("cpu"))
    return TransRenderLoss(DiceLoss(encode, slice_dice, False), encode, 0.7), encode.to_nnunet_target


def make_binary_logits(probabilities):
    lesion = torch.tensor(probabilities).logit()
    return torch.stack([torch.zeros_like(lesion), lesion])[None]


def test_loss_matches_equations_9_to_11():
    loss, encode = build_loss_and_encoder(BINARY)
    final, coarse = make_binary_logits([[0.9, 0.2], [0.5, 0.1]]), make_binary_logits([[0.4]])
    points = PointPrediction(torch.tensor([[0, 2]]), make_binary_logits([0.8, 0.3]).transpose(1, 2))
    terms = loss.compute_terms(
        Prediction(final, {2: to_point_prediction(coarse), 1: points}), encode(torch.tensor([[[1, 0], [0, -1]]]))
    )

    dice = 1 - (2 * 0.9 + 1) / (0.81 + 0.04 + 0.25 + 0.01 + 1 + 1)
    coarse_bce = -(0.25 * math.log(0.4) + 0.75 * math.log(0.6))
    fine_bce = -(math.log(0.8) + math.log(0.7)) / 2
    assert terms.tolist() == pytest.approx([dice + 0.7 * (coarse_bce + fine_bce), dice, coarse_bce, fine_bce], rel=1e-5)


@pytest.mark.parametrize("slice_dice", [0, 0.25, 1])
def test_slice_dice_penalises_a_small_false_positive_beside_a_large_lesion(slice_dice):
    """One slice is all lesion and predicted correctly; the other is healthy, with three false positive pixels."""
    loss, encode = build_loss_and_encoder(BINARY, slice_dice)
    labels, logits = torch.zeros(2, 20, 20, dtype=torch.long), torch.zeros(2, 2, 20, 20)
    labels[0] = 1
    logits[:, 1] = 60 * labels - 30
    logits[1, 1, 0, :3] = 30
    pooled, by_slice = 1 - 801 / 804, (0 + 3 / 4) / 2
    assert loss.final(logits, encode(labels)) == pytest.approx(
        (1 - slice_dice) * pooled + slice_dice * by_slice, rel=1e-4
    )


@pytest.mark.parametrize("labels", [BINARY, CLASSES, REGIONS])
def test_slice_dice_is_the_mean_of_per_slice_losses(labels):
    (by_slice, encode), (pooled, _) = build_loss_and_encoder(labels, 1), build_loss_and_encoder(labels, 0)
    label_map, logits = (
        torch.randint(count_label_values(labels), (5, 3, 4)),
        torch.randn(5, labels.num_segmentation_heads, 3, 4),
    )
    slice_losses = [pooled.final(logits[[index]], encode(label_map[[index]])) for index in range(5)]
    torch.testing.assert_close(by_slice.final(logits, encode(label_map)), torch.stack(slice_losses).mean())


def test_regions_use_binary_cross_entropy():
    loss, encode = build_loss_and_encoder(REGIONS)
    labels, logits = torch.randint(3, (2, 4, 5)), torch.randn(2, 2, 4, 5)
    expected = F.binary_cross_entropy_with_logits(logits, torch.stack([labels > 0, labels == 1], dim=1).float())
    torch.testing.assert_close(compute_point_bce(to_point_prediction(logits), loss.encode(encode(labels))), expected)


def test_classes_use_cross_entropy_over_annotated_pixels():
    loss, encode = build_loss_and_encoder(CLASSES)
    labels, logits = torch.randint(4, (2, 4, 5)), torch.randn(2, 3, 4, 5)
    expected = F.cross_entropy(logits, labels, ignore_index=3)
    torch.testing.assert_close(compute_point_bce(to_point_prediction(logits), loss.encode(encode(labels))), expected)


@pytest.mark.parametrize("labels", [CLASSES, REGIONS])
def test_ignored_pixels_get_no_gradient(labels):
    loss, encode = build_loss_and_encoder(labels)
    label_map = torch.randint(4, (2, 6, 6))
    logits = torch.randn(2, labels.num_segmentation_heads, 6, 6, requires_grad=True)
    loss(Prediction(logits, {1: to_point_prediction(logits)}), encode(label_map)).backward()
    assert torch.equal(logits.grad.any(dim=1), label_map != 3)


def test_fully_ignored_batch_has_zero_loss():
    loss, encode = build_loss_and_encoder(CLASSES)
    logits = torch.randn(1, 3, 4, 4)
    assert loss(Prediction(logits, {1: to_point_prediction(logits)}), encode(torch.full((1, 4, 4), 3))) == 0


def test_corner_pixel_of_an_odd_size_survives_pooling():
    labels = torch.zeros(1, 33, 35, dtype=torch.long)
    labels[0, 32, 34] = 1
    loss, encode = build_loss_and_encoder(BINARY)
    target = loss.encode(encode(labels))
    for _ in range(5):
        target = target.pooled(2)
    assert (target.covered / target.annotated)[0, 1].flatten().tolist() == pytest.approx([0, 0, 0, 1 / 3])


@pytest.mark.parametrize("labels", [BINARY, CLASSES, REGIONS])
@pytest.mark.slow
def test_every_parameter_gets_a_gradient(labels):
    loss, encode = build_loss_and_encoder(labels)
    network = assemble_network(Settings(), 2, (64, 48), OutputSpace(labels.num_segmentation_heads, labels.has_regions))
    target = encode(torch.randint(count_label_values(labels), (2, 64, 48)))
    loss(network(torch.randn(2, 2, 64, 48)), target).backward()
    assert [name for name, value in network.named_parameters() if value.grad is None or not value.grad.any()] == []


def test_perfect_prediction_has_zero_loss_with_non_consecutive_strides():
    loss, encode = build_loss_and_encoder(BINARY)
    coarse = torch.randint(2, (2, 3, 4))
    fine = coarse.repeat_interleave(4, dim=1).repeat_interleave(4, dim=2)
    logits = {stride: 30.0 * F.one_hot(labels, 2).movedim(3, 1) for stride, labels in ((1, fine), (4, coarse))}
    levels = {stride: to_point_prediction(level) for stride, level in logits.items()}
    assert loss.compute_terms(Prediction(logits[1], levels), encode(fine)).tolist() == pytest.approx([0] * 4, abs=1e-6)


class WithSideOutputs(torch.nn.Module):
    """Returns its input as logits, with two side outputs."""

    size_multiple = 8

    def forward(self, slices):
        return [slices, 2 * slices, slices[..., ::4, ::4]]


@pytest.mark.parametrize("labels", [CLASSES, REGIONS])
def test_side_output_losses_exclude_padding(labels):
    loss, encode = build_loss_and_encoder(labels)
    label_map = torch.randint(4, (2, 5, 10))
    slices = torch.randn(2, labels.num_segmentation_heads, 5, 10)
    network = Adapter(WithSideOutputs(), "sides", (5, 10), OutputSpace(slices.shape[1], labels.has_regions), 0)
    total, dice, *bces = loss.compute_terms(network(slices), encode(label_map)).tolist()

    blocks = slices[..., ::4, ::4].repeat_interleave(4, dim=2).repeat_interleave(4, dim=3)[..., :5, :10]
    target = loss.encode(encode(label_map))
    assert bces == pytest.approx(
        [compute_point_bce(to_point_prediction(full), target).item() for full in (slices, 2 * slices, blocks)], 1e-5
    )
    assert total == pytest.approx(dice + 0.7 * sum(bces))

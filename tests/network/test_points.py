import pytest
import torch
import torch.nn.functional as F

from nnunetv2_transrender.network.points import (
    PointSelection,
    compute_uncertainty,
    interpolate_points,
    read_points,
    write_points,
)

pytestmark = pytest.mark.usefixtures("seeded")
PAPER_SELECTION = PointSelection(k=3, beta=0.7, fraction=1 / 8, min_count=256)


@pytest.mark.parametrize(("cells", "count"), [(100, 100), (1000, 256), (256 * 224, 7168)])
def test_point_count_is_an_eighth_of_the_cells_within_limits(cells, count):
    assert PAPER_SELECTION.count_points(cells) == count


def test_binary_uncertainty_ranks_cells_as_equation_7():
    logits = torch.randn(3, 2, 5, 7, dtype=torch.float64)
    distance = (logits.softmax(1)[:, 1] - 0.5).abs().flatten(1)
    assert torch.equal(compute_uncertainty(logits, regions=False).argsort(descending=True), distance.argsort())


@pytest.mark.parametrize("classes", [2, 3, 6])
def test_class_uncertainty_is_the_negative_top_two_margin(classes):
    logits = torch.randn(2, classes, 4, 5)
    ranked = logits.flatten(2).sort(dim=1).values
    torch.testing.assert_close(compute_uncertainty(logits, regions=False), ranked[:, -2] - ranked[:, -1])


def test_region_uncertainty_uses_the_logit_nearest_zero():
    logits = torch.tensor([[4.0, -0.5], [-3.0, 2.0]]).view(1, 2, 1, 2)
    assert compute_uncertainty(logits, regions=True).tolist() == [[-3.0, -0.5]]


def test_prediction_selects_the_most_uncertain_cells():
    scores = torch.randperm(1000).float()[None]
    assert scores.gather(1, PAPER_SELECTION.select_most_uncertain(scores)).min() == 1000 - 256


@pytest.mark.parametrize("seed", range(20))
def test_sampled_points_are_n_distinct_cells(seed):
    torch.manual_seed(seed)
    cells, k, beta = int(torch.randint(1, 3000, ())), 1 + 4 * float(torch.rand(())), seed % 5 / 4
    selection = PointSelection(k, beta, fraction=float(torch.rand(())), min_count=16)
    for points in selection.sample_points(torch.randn(3, cells)):
        assert len(points.unique()) == len(points) == selection.count_points(cells)
        assert 0 <= points.min() <= points.max() < cells


@pytest.mark.parametrize(("k", "beta"), [(3, 0.7), (1, 0.7), (5, 0.5), (2, 0.1)])
def test_training_keeps_the_top_beta_n_of_k_n_candidates(k, beta):
    ranks = torch.linspace(0, 1, 8000).expand(64, -1)
    sampled = ranks.gather(1, PointSelection(k, beta, fraction=1 / 8, min_count=1).sample_points(ranks))
    uncertain, others = sampled.split([round(beta * 1000), 1000 - round(beta * 1000)], dim=1)
    # They are the top β/k of a uniform sample, and the others are uniform over what remains.
    expected = 1 - beta / k / 2
    assert uncertain.mean() == pytest.approx(expected, abs=0.005)
    assert others.mean() == pytest.approx((4000 - beta * 1000 * expected) / (8000 - beta * 1000), abs=0.01)


def test_points_are_read_and_written_at_their_row_and_column():
    maps, points = torch.randn(2, 3, 4, 5), torch.tensor([[7, 19], [0, 11]])
    assert torch.equal(read_points(maps, points)[1, 1], maps[1, :, 2, 1])
    written = write_points(maps, points, torch.full((2, 2, 3), 9.0))
    assert (written != maps).any(dim=1).nonzero().tolist() == [[0, 1, 2], [0, 3, 4], [1, 0, 0], [1, 2, 1]]


@pytest.mark.parametrize("zoom", [2, 4])
def test_interpolated_points_equal_the_upsampled_map(zoom):
    maps = torch.randn(2, 3, 5, 4)
    dense = F.interpolate(maps, scale_factor=zoom, mode="bilinear")[..., :-1, :-1]  # an odd-sized level
    points = torch.arange(dense[0, 0].numel()).expand(2, -1)
    torch.testing.assert_close(interpolate_points(maps, points, dense.shape[3], zoom), read_points(dense, points))

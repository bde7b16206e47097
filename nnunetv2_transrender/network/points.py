"""Selecting uncertain points, and reading and writing feature maps at them (section 3.2).

A point is a cell of an h x w level, given by its index row * w + column. A slice's points are distinct.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class PointSelection:
    """The paper's point selection strategy. N is `fraction` of a level's cells, but at least `min_count`."""

    k: float
    beta: float
    fraction: float
    min_count: int

    def count_points(self, cell_count: int) -> int:
        """Return N for a level of `cell_count` cells."""
        return min(cell_count, max(self.min_count, round(self.fraction * cell_count)))

    def select_most_uncertain(self, uncertainty: Tensor) -> Tensor:
        """Return the (B, N) points with the highest (B, h * w) `uncertainty`, for prediction."""
        return _find_top_indices(uncertainty, self.count_points(uncertainty.shape[1]))

    def sample_points(self, uncertainty: Tensor) -> Tensor:
        """Sample (B, N) training points: the βN most uncertain of kN random candidates, then (1 − β)N random ones."""
        cell_count = uncertainty.shape[1]
        count = self.count_points(cell_count)
        candidates = _find_top_indices(torch.rand_like(uncertainty), min(cell_count, round(self.k * count)))
        uncertain_points = candidates.gather(
            1, _find_top_indices(uncertainty.gather(1, candidates), round(self.beta * count))
        )
        random_points = _find_top_indices(
            torch.rand_like(uncertainty).scatter(1, uncertain_points, -1.0), count - uncertain_points.shape[1]
        )
        return torch.cat([uncertain_points, random_points], dim=1)


def _find_top_indices(scores: Tensor, count: int) -> Tensor:
    """Return the indices of the `count` highest `scores` of each row, in no particular order."""
    return scores.topk(count, dim=1, sorted=False).indices


def compute_uncertainty(logits: Tensor, regions: bool) -> Tensor:
    """Apply eq. 7 to (B, K, h, w) `logits`; return (B, h * w) scores that peak at 0 on the decision boundary.

    Logits rank the cells as |p − 0.5| does, without the ties of saturated probabilities.
    """
    logits = logits.flatten(2)
    if regions:
        return -logits.abs().amin(dim=1)
    # A running top two is several times faster than topk over so short an axis.
    best, second = logits[:, 0], torch.full_like(logits[:, 0], -torch.inf)
    for logit in logits[:, 1:].unbind(1):
        best, second = best.maximum(logit), second.maximum(best.minimum(logit))
    return second - best


def read_points(maps: Tensor, points: Tensor) -> Tensor:
    """Return the (B, N, C) values of (B, C, h, w) `maps` at (B, N) `points`."""
    batch, channels, height, width = maps.shape
    rows = maps.permute(0, 2, 3, 1).reshape(-1, channels)  # a view, as maps are channels-last
    offsets = torch.arange(batch, device=points.device)[:, None] * (height * width)
    return rows.index_select(0, (points + offsets).flatten()).view(batch, -1, channels)


def interpolate_points(maps: Tensor, points: Tensor, width: int, scale_factor: int) -> Tensor:
    """Sample `maps` bilinearly at the `points` of a level that is `width` cells wide and `scale_factor` times finer.

    The shapes are those of `read_points`.
    """
    # Clamping to the outer cells' centres is border padding, which Apple's GPUs lack.
    x, y = (
        ((index + 0.5) / scale_factor).clamp(0.5, length - 0.5) / length
        for index, length in ((points % width, maps.shape[3]), (points // width, maps.shape[2]))
    )
    grid = torch.stack([x, y], dim=-1)[:, None] * 2 - 1
    return F.grid_sample(maps, grid, align_corners=False)[:, :, 0].transpose(1, 2)


def write_points(maps: Tensor, points: Tensor, values: Tensor) -> Tensor:
    """Return a copy of (B, C, h, w) `maps` with (B, N, C) `values` written at (B, N) `points`."""
    index = points[:, None].expand(-1, maps.shape[1], -1)
    return maps.flatten(2).scatter(2, index, values.transpose(1, 2)).view(maps.shape)

"""The reference masks of a batch, in one form for classes, regions and the ignore label."""

from dataclasses import dataclass, replace

import torch.nn.functional as F
from torch import Tensor

from nnunetv2_transrender.network.outputs import OutputSpace

DICE_SMOOTHING = 1.0
NO_SITE = -1


@dataclass(frozen=True)
class Target:
    """The reference masks that a loss receives. Its methods take (B, K, h, w) logits of the same resolution."""

    covered: Tensor
    """(B, K, h, w): the fraction of each cell that belongs to each class or region."""
    annotated: Tensor
    """(B, 1, h, w): the fraction of each cell that is neither padding nor the ignore label."""
    outputs: OutputSpace
    sites: Tensor | None = None
    """(B,): each slice's site index, or NO_SITE."""

    @property
    def foreground(self) -> Tensor:
        """The foreground channels of `covered`."""
        return self.covered[:, self.outputs.foreground]

    def found(self, logits: Tensor) -> Tensor:
        """Return the predicted probabilities of the `foreground` channels, zeroed where nothing is annotated."""
        return self.outputs.compute_probabilities(logits)[:, self.outputs.foreground] * self.annotated

    def cross_entropy(self, logits: Tensor) -> Tensor:
        """Return the (B, 1, h, w) cross-entropy of each cell."""
        return self.outputs.compute_cross_entropy(logits, self.covered, self.annotated)

    def mean(self, losses: Tensor) -> Tensor:
        """Average (B, 1, h, w) `losses`, which must be zero where nothing is annotated, over the annotated area."""
        return losses.sum() / self.annotated.sum().clamp(min=1)

    def dice(self, logits: Tensor) -> Tensor:
        """Return the soft Dice of each foreground channel over the whole batch, with a squared denominator."""
        p, g = self.found(logits), self.foreground
        return (2 * (p * g).sum(dim=(0, 2, 3)) + DICE_SMOOTHING) / ((p * p + g * g).sum(dim=(0, 2, 3)) + DICE_SMOOTHING)

    def site_cross_entropy(self, logits: Tensor) -> Tensor:
        """Return the mean cross-entropy of (B, site_count) `logits` over the slices whose site is known."""
        assert self.sites is not None
        total = F.cross_entropy(logits, self.sites, ignore_index=NO_SITE, reduction="sum")
        return total / (self.sites != NO_SITE).sum().clamp(min=1)

    def pooled(self, stride: int) -> "Target":
        """Average-pool the target by `stride`. Unlike subsampling, that preserves tiny lesions as small fractions."""
        if stride == 1:
            return self
        covered, annotated = (
            F.avg_pool2d(fractions, stride, ceil_mode=True, divisor_override=stride**2)
            for fractions in (self.covered, self.annotated)
        )
        return replace(self, covered=covered, annotated=annotated)

    def padded(self, like: Tensor) -> "Target":
        """Pad the target at the bottom and right, as the slices are padded, to the size of `like`."""
        padding = (0, like.shape[3] - self.covered.shape[3], 0, like.shape[2] - self.covered.shape[2])
        return replace(self, covered=F.pad(self.covered, padding), annotated=F.pad(self.annotated, padding))

    def shrunk(self, like: Tensor) -> "Target":
        """Average-pool the target to the size of `like`, a map with the same field of view."""
        size = like.shape[2], like.shape[3]
        covered, annotated = (F.adaptive_avg_pool2d(fractions, size) for fractions in (self.covered, self.annotated))
        return replace(self, covered=covered, annotated=annotated)

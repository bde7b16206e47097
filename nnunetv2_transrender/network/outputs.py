"""The types that a network passes along: feature maps, and logits per class or region."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Features(NamedTuple):
    """An encoder's output: (B, C, h, w) feature maps, keyed by stride."""

    local_maps: dict[int, Tensor]
    global_maps: dict[int, Tensor]


def upsample(coarse: Tensor, like: Tensor) -> Tensor:
    """Upsample `coarse` bilinearly by 2, and crop it to the height and width of `like`, which may be odd."""
    doubled = F.interpolate(coarse, scale_factor=2.0, mode="bilinear")
    return doubled[..., : like.shape[-2], : like.shape[-1]]


LESION_BIAS = -4.0


@dataclass(frozen=True)
class OutputSpace:
    """The meaning of the logits: `channels` exclusive classes, background first, or overlapping `regions`."""

    channels: int
    regions: bool

    @property
    def foreground(self) -> slice:
        """The slice of channels that are not background."""
        return slice(0 if self.regions else 1, self.channels)

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        """Apply a sigmoid to region `logits`, or a softmax over axis 1 to class `logits`."""
        return logits.sigmoid() if self.regions else logits.softmax(dim=1)

    def compute_cross_entropy(self, logits: Tensor, covered: Tensor, annotated: Tensor) -> Tensor:
        """Return eq. 11 per position as (B, 1, ...). Two classes give the same value as one region.

        `logits` are (B, K, ...). `covered` and `annotated` are area fractions, as in `Target`.
        """
        if self.regions:
            likelihood = covered * F.logsigmoid(logits) + (annotated - covered) * F.logsigmoid(-logits)
            return -likelihood.mean(dim=1, keepdim=True)
        return -(covered * logits.log_softmax(dim=1)).sum(dim=1, keepdim=True)

    def initialize_bias(self, bias: Tensor | None) -> None:
        """Set a head's `bias` in place to predict background. Lesions are rare, so this avoids large early errors."""
        assert bias is not None
        nn.init.zeros_(bias)
        with torch.no_grad():
            bias[self.foreground] = LESION_BIAS


class PointPrediction(NamedTuple):
    """The (B, N, K) `logits` at the (B, N) `points` of one level."""

    points: Tensor
    logits: Tensor


class Prediction(NamedTuple):
    """The final (B, K, H, W) `logits`, and the intermediate point predictions as `levels`, keyed by stride."""

    logits: Tensor
    levels: dict[int, PointPrediction]
    raw: Tensor | Sequence[Tensor] = ()
    """What a plain module returned for the padded slices: its logits, and then any side outputs."""

    @property
    def maps(self) -> Sequence[Tensor]:
        """The `raw` outputs that are (B, K, h, w) logit maps, of any resolution."""
        raw = [self.raw] if isinstance(self.raw, Tensor) else self.raw
        return [
            output for output in raw if output.ndim == self.logits.ndim and output.shape[:2] == self.logits.shape[:2]
        ]


def apply_in_fp32(head: nn.Module, features: Tensor) -> Tensor:
    """Apply `head` without autocast. 16-bit logits would tie, making point selection depend on rounding."""
    with torch.autocast(features.device.type, enabled=False):
        return head(features.float())


def to_point_prediction(logits: Tensor) -> PointPrediction:
    """Convert dense (B, K, h, w) `logits` to a `PointPrediction` with one point per cell."""
    rows = logits.flatten(2).transpose(1, 2)
    points = torch.arange(rows.shape[1], device=rows.device).expand(len(rows), -1)
    return PointPrediction(points, rows)

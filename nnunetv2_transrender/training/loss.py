"""The paper's loss: Dice on the final output plus λ times each render's point BCE (eq. 9 to 11), and its targets."""

from collections.abc import Callable, Iterator
from itertools import pairwise

import torch
from nnunetv2.utilities.ddp_allgather import AllGatherGrad
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from torch import Tensor, nn

from nnunetv2_transrender.network.outputs import OutputSpace, PointPrediction, Prediction
from nnunetv2_transrender.network.points import read_points
from nnunetv2_transrender.network.target import DICE_SMOOTHING, Target


def count_label_values(labels: LabelManager) -> int:
    """Return the number of label values from 0 to the highest, including the ignore label."""
    return int(max(labels.all_labels)) + 1 + labels.has_ignore_label


class TargetEncoder:
    """Converts label maps to nnU-Net's target format, and that format to a `Target`."""

    def __init__(self, labels: LabelManager, device: torch.device) -> None:
        outputs = labels.foreground_regions if labels.has_regions else labels.all_labels
        table = torch.zeros(len(outputs) + 1, count_label_values(labels))
        for channel, label_values in enumerate(outputs):
            table[channel, torch.tensor(label_values)] = 1
        table[-1, labels.all_labels] = 1
        self._table = table.to(device)
        self._outputs = OutputSpace(len(outputs), labels.has_regions)
        self._has_ignore_label = labels.has_ignore_label

    def to_nnunet_target(self, labels: Tensor) -> Tensor:
        """Convert (B, H, W) `labels` to the target of nnU-Net's losses. −1, outside the scan, becomes background.

        That is (B, 1, H, W) labels, or a boolean channel per region and then one for the ignore label, if any.
        """
        labels = labels.clamp(min=0)[:, None]
        if not self._outputs.regions:
            return labels
        covered, annotated = self._look_up_labels(labels)
        return torch.cat([covered, 1 - annotated] if self._has_ignore_label else [covered], dim=1).bool()

    def __call__(self, target: Tensor, sites: Tensor | None = None) -> Target:
        """Convert nnU-Net's `target` and the optional (B,) `sites` to a `Target`."""
        if not self._outputs.regions:
            covered, annotated = self._look_up_labels(target)
        elif self._has_ignore_label:
            covered, annotated = target[:, :-1].float(), 1 - target[:, -1:].float()
        else:
            covered, annotated = target.float(), torch.ones_like(target[:, :1], dtype=torch.float32)
        return Target(covered, annotated, self._outputs, sites)

    def _look_up_labels(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return `Target.covered` and `Target.annotated` for (B, 1, H, W) `labels`."""
        masks = self._table[:, labels[:, 0].long()].transpose(0, 1)
        return masks[:, :-1], masks[:, -1:]


class DiceLoss(nn.Module):
    """Eq. 10: the per-slice Dice loss with weight `slice_dice`, plus the loss pooled over all ranks' slices.

    A tiny false positive barely changes the pooled loss, but dominates the loss of an otherwise empty slice.
    """

    def __init__(self, encode: TargetEncoder, slice_dice: float, distributed: bool) -> None:
        super().__init__()
        self.encode = encode
        self.slice_dice = slice_dice
        self.distributed = distributed

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        """Return the scalar loss of (B, K, H, W) `logits` for `target`, in nnU-Net's format."""
        encoded = self.encode(target)
        p, g = encoded.found(logits), encoded.foreground
        by_slice = torch.stack([(p * g).sum(dim=(2, 3)), (p * p + g * g).sum(dim=(2, 3))])
        pooled = by_slice.sum(dim=1)
        if self.distributed:
            pooled = AllGatherGrad.apply(pooled).sum(dim=0)
        return _compute_dice_loss(*pooled).lerp(_compute_dice_loss(*by_slice), self.slice_dice)


class TransRenderLoss(nn.Module):
    """Eq. 9, or `custom_loss` if given. `final` is the loss of the final logits, with nnU-Net's signature.

    A plain module predicts no points, so every cell of each logit map that it returns counts as one.
    """

    def __init__(
        self,
        final: nn.Module,
        encode: TargetEncoder,
        point_weight: float,
        custom_loss: Callable[[Prediction, Target], Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.final = final
        self.encode = encode
        self.point_weight = point_weight
        self.custom_loss = custom_loss

    def forward(self, prediction: Prediction, target: Tensor, sites: Tensor | None = None) -> Tensor:
        """Return the scalar loss of `prediction` for `target`, in nnU-Net's format."""
        return self.compute_terms(prediction, target, sites)[0]

    def compute_terms(self, prediction: Prediction, target: Tensor, sites: Tensor | None = None) -> Tensor:
        """Return a vector of the total loss and its unweighted terms: `final`, then each level's or map's BCE."""
        encoded = self.encode(target, sites)
        if self.custom_loss:
            return self.custom_loss(prediction, encoded).reshape(1)
        final = self.final(prediction.logits, target)
        bces = [*_compute_level_bces(prediction, encoded), *_compute_map_bces(prediction, encoded)]
        return torch.stack([final + self.point_weight * sum(bces), final, *bces])


def compute_point_bce(prediction: PointPrediction, target: Target) -> Tensor:
    """Return eq. 11, averaged over the annotated area of the points. `target` must have the level's resolution."""
    covered, annotated = (read_points(masks, prediction.points).mT for masks in (target.covered, target.annotated))
    losses = target.outputs.compute_cross_entropy(prediction.logits.mT, covered, annotated)
    return losses.sum() / annotated.sum().clamp(min=1)


def _compute_level_bces(prediction: Prediction, target: Target) -> list[Tensor]:
    """Return the point BCE of each level, coarse to fine."""
    bces = []
    for finer, stride in pairwise((1, *sorted(prediction.levels))):
        target = target.pooled(stride // finer)
        bces.append(compute_point_bce(prediction.levels[stride], target))
    return bces[::-1]


def _compute_map_bces(prediction: Prediction, target: Target) -> Iterator[Tensor]:
    """Yield the mean BCE of each dense logit map of a plain module."""
    for logits in prediction.maps:
        encoded = target.padded(like=prediction.maps[0]).shrunk(like=logits)
        yield encoded.mean(encoded.cross_entropy(logits))


def _compute_dice_loss(overlap: Tensor, squares: Tensor) -> Tensor:
    return 1 - ((2 * overlap + DICE_SMOOTHING) / (squares + DICE_SMOOTHING)).mean()

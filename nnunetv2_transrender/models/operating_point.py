"""The probability threshold and minimum lesion size that `transrender tune` selects. Imports no torch."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import cc3d
import numpy as np
from pydantic import BaseModel, ConfigDict, Field

if TYPE_CHECKING:
    from nnunetv2.utilities.label_handling.label_handling import LabelManager

DEFAULT_THRESHOLD = 0.5

LesionClass = tuple[tuple[int, ...], int]
"""The values that make up a label or region, and the value that replaces a removed lesion."""


class OperatingPoint(BaseModel):
    """A threshold and a minimum lesion size. The defaults reproduce nnU-Net's masks.

    Its `str` is hashed into model IDs, and its `repr` into cache keys, so neither may change.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    threshold: float = Field(default=DEFAULT_THRESHOLD, gt=0, lt=1)
    """With several labels, it applies to p(label) / (p(label) + p(background)) for the most probable one."""
    least_ml: float = Field(default=0, ge=0)
    least_voxels: int = Field(default=0, ge=0)  # for when the spacing is unknown
    connectivity: Literal[6, 26] = 26

    def __str__(self) -> str:
        min_size = f"{self.least_ml:g} mL" if self.least_ml else f"{self.least_voxels} voxels"
        parts = [] if self.threshold == DEFAULT_THRESHOLD else [f"threshold {self.threshold:g}"]
        if self.least_ml or self.least_voxels:
            parts.append(f"lesions under {min_size} dropped")
        return ", ".join(parts) or "no change"

    @property
    def changes_masks(self) -> bool:
        """Whether the masks can differ from nnU-Net's."""
        return self != OperatingPoint(connectivity=self.connectivity)

    def shift_logits(self, logits: np.ndarray, labels: "LabelManager") -> np.ndarray:
        """Return a copy of the (K, ...) `logits`, offset so that nnU-Net's decision rule applies `threshold`."""
        shifted = logits.astype(np.float32)
        shifted[0 if labels.has_regions else 1 :] -= math.log(self.threshold / (1 - self.threshold))
        return shifted

    def get_min_voxels(self, spacing: Sequence[float]) -> int:
        """Return the minimum lesion size in voxels of `spacing` mm, rounded first to absorb float32 errors."""
        return max(self.least_voxels, math.ceil(round(self.least_ml * 1000 / math.prod(spacing), 3)))

    def remove_small_lesions(self, mask: np.ndarray, labels: "LabelManager", spacing: Sequence[float]) -> np.ndarray:
        """Return `mask` without the lesions below the minimum size."""
        min_voxels = self.get_min_voxels(spacing)
        return drop_small_lesions(mask, list_lesion_classes(labels), min_voxels, self.connectivity)


class StoredTuning(BaseModel):
    """The result of a tuning, and the weights for which it is valid."""

    point: OperatingPoint
    size_filter: OperatingPoint  # for nnU-Net's postprocessing, which has neither probabilities nor spacing
    checkpoint: str
    weights: dict[str, str]  # the digest of each fold that was trained by then
    folds: tuple[str, ...]  # whose validation cases were used


def list_lesion_classes(labels: "LabelManager") -> list[LesionClass]:
    """Return each foreground class. Lesions removed from a nested region take the value of the one around it."""
    if not labels.has_regions:
        return [((int(label),), 0) for label in labels.foreground_labels]
    regions = [set(np.ravel(region).tolist()) for region in labels.foreground_regions]
    ordered = list(zip(regions, labels.regions_class_order, strict=True))
    return [
        (tuple(sorted(region)), next((int(value) for outer, value in reversed(ordered) if outer > region), 0))
        for region in regions
    ]


def drop_small_lesions(
    mask: np.ndarray, classes: Sequence[LesionClass], least_voxels: int, connectivity: Literal[6, 26]
) -> np.ndarray:
    """Remove components under `least_voxels`. Users' pickles name this function and its parameters: keep both."""
    if least_voxels <= 1:
        return mask
    mask = mask.copy()
    for values, fallback in classes:
        inside = np.isin(mask, values)
        components = cc3d.connected_components(inside.view(np.uint8), connectivity=connectivity)[inside]
        mask[inside] = np.where(np.bincount(components)[components] < least_voxels, fallback, mask[inside])
    return mask

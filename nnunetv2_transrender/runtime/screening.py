"""Screening: deciding from a slice's first forward pass whether it needs the other folds and mirrors."""

import os

from torch import Tensor

from nnunetv2_transrender.errors import TransRenderError

SCREENING_MARGIN = 50  # the remaining passes almost never raise a probability by this factor
EVERY_SLICE_VARIABLE = "TRANSRENDER_EVERY_SLICE"


def compute_lesion_log_odds(logits: Tensor, regions: bool) -> Tensor:
    """Reduce (..., K, H, W) `logits` to the (..., H, W) log-odds that `tune` thresholds.

    That is the highest region logit, or the highest foreground class logit minus the background's.
    """
    return logits.amax(dim=-3) if regions else logits[..., 1:, :, :].amax(dim=-3) - logits[..., 0, :, :]


def screen_slices(logits: Tensor, regions: bool, threshold: float = 0.5) -> list[bool]:
    """Return whether each slice is a candidate for the remaining passes, given its first (B, K, H, W) `logits`.

    `threshold` is the lowest probability that will count as a lesion; 0 selects every slice. Raises
    `TransRenderError` if TRANSRENDER_EVERY_SLICE is invalid.
    """
    every_slice = os.environ.get(EVERY_SLICE_VARIABLE) or "0"
    if every_slice not in ("0", "1"):
        raise TransRenderError(f"{EVERY_SLICE_VARIABLE} must be 0 or 1, not {every_slice!r}.")
    min_probability = 0 if every_slice == "1" else threshold / SCREENING_MARGIN
    return (compute_lesion_log_odds(logits, regions).amax(dim=(1, 2)).sigmoid() >= min_probability).tolist()

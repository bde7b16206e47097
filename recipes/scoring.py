"""The Dice of predicted masks, and its summary as lines of a model card."""

from collections import ChainMap
from itertools import pairwise

import numpy as np

from nnunetv2_transrender.evaluation.metrics import compute_dice
from nnunetv2_transrender.evaluation.statistics import estimate_mean
from nnunetv2_transrender.imaging.io import read_mask
from nnunetv2_transrender.outputs.mask_directory import MaskDirectory


def score_mask(mask_file, reference_file):
    """Return a mask's Dice, its reference's volume in mL and its own. Without `reference_file`, there is no lesion."""
    mask = read_mask(mask_file)
    predicted = mask.voxels > 0
    reference = read_mask(reference_file, mask).voxels > 0 if reference_file else np.zeros_like(predicted)
    counts = reference.sum(), predicted.sum()
    return compute_dice((reference & predicted).sum(), *counts), *(count * mask.voxel_ml for count in counts)


def score_masks(directories, patients):
    """Return the Dice and the reference volume in mL of each of `patients`, from the masks in `directories`."""
    files = ChainMap(*(MaskDirectory(directory).list_masks() for directory in directories))
    return np.array([score_mask(files[patient["case"]], patient["mask"]) for patient in patients]).T[:2]


def describe_dice(title, dice):
    """Return `title` with the mean of `dice` and its 95% interval."""
    mean = estimate_mean(dice, np.arange(len(dice)))
    interval = f" ({mean.low:.3f} to {mean.high:.3f})" if mean.low is not None else ""
    return f"{title}: Dice {mean.value:.3f}{interval}, {len(dice)} patients"


def describe_dice_by_size(dice, volumes_ml, limits_ml):
    """Yield `describe_dice` for each range of lesion volume that `limits_ml` delimit."""
    for low, high in pairwise([0, *limits_ml, np.inf]):
        title = f"Lesions of {low} to {high} mL" if np.isfinite(high) else f"Lesions over {low} mL"
        yield describe_dice(title, dice[(volumes_ml >= low) & (volumes_ml < high)])

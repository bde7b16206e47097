"""Measure where each render's points fall and what they change, on a fold's validation cases.

python -m benchmarks.accuracy.rendering MODEL -f FOLD

The model must have the render decoder, and its dataset must be preprocessed. Each tile is predicted once, without
mirroring, and all foreground labels count as one lesion. A cell is lesion if the reference covers half of it.
"""

import argparse
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from nnunetv2_transrender.data.planned_dataset import PlannedDataset, open_preprocessed_dataset
from nnunetv2_transrender.evaluation.metrics import compute_dice
from nnunetv2_transrender.inference.api import load_predictor
from nnunetv2_transrender.inference.tiling import TiledVolume
from nnunetv2_transrender.network.outputs import upsample
from nnunetv2_transrender.network.points import write_points
from nnunetv2_transrender.network.render import Render
from nnunetv2_transrender.network.strides import COARSE_STRIDE, RENDER_STRIDES
from nnunetv2_transrender.nnunet_compat import load_preprocessed_case
from nnunetv2_transrender.reports.text_tables import TextTable
from nnunetv2_transrender.runtime.screening import compute_lesion_log_odds

BATCH_SIZE = 8


def iter_batches(network, image, labels):
    """Yield batches of a preprocessed case's tiles, each with its (B, 1, H, W) reference."""
    volume, reference = (
        TiledVolume(torch.from_numpy(voxels), network.slice_size, context, step=1)
        for voxels, context in ((image[:], network.context), ((labels[:] > 0).astype(np.float32), 0))
    )
    for start in range(0, len(volume.tiles), BATCH_SIZE):
        tiles = volume.tiles[start : start + BATCH_SIZE]
        yield volume.extract_tiles(tiles, "cpu"), reference.extract_tiles(tiles, "cpu")


def threshold_logits(logits, regions):
    """Return the (B, 1, h, w) lesion mask of (B, K, h, w) `logits`."""
    return compute_lesion_log_odds(logits, regions)[:, None] > 0


def count_overlap(mask, reference):
    """Return the arguments of `compute_dice` as an array, which can be summed over batches."""
    return np.array([(mask * reference).sum(), reference.sum(), mask.sum()])


def count_point_effects(before, after, points, reference):
    """Count a render's points and errors. `before`, `after` and `reference` are the level's (B, 1, h, w) masks."""
    is_point = write_points(torch.zeros_like(before), points, torch.ones_like(points, dtype=torch.bool)[..., None])
    dilated, eroded = (sign * F.max_pool2d(sign * reference.float(), 3, 1, 1) for sign in (1, -1))
    was_wrong, is_wrong = before != reference, after != reference
    masks = {
        "cells": torch.ones_like(before),
        "points": is_point,
        "boundary_points": is_point & (dilated != eroded),
        "errors": was_wrong,
        "selected_errors": was_wrong & is_point,
        "corrected": was_wrong & ~is_wrong,
        "introduced": is_wrong & ~was_wrong,
    }
    return {name: int(mask.sum()) for name, mask in masks.items()}


def measure_case(network, image, labels, effects):
    """Return the case's Dice by level, as if decoding stopped there. Add each render's counts to `effects`."""
    regions, overlaps = network.outputs.regions, defaultdict(int)
    for slices, reference in iter_batches(network, image, labels):
        prediction = network.predict(slices)
        covered = {
            stride: F.avg_pool2d(reference, stride, ceil_mode=True, divisor_override=stride**2)
            for stride in prediction.levels
        }
        logits = prediction.levels[COARSE_STRIDE].logits.mT.unflatten(2, covered[COARSE_STRIDE].shape[2:])
        for stride in RENDER_STRIDES:
            upsampled = upsample(logits, like=covered[stride])
            logits = write_points(upsampled, *prediction.levels[stride])
            before, after = (threshold_logits(each, regions) for each in (upsampled, logits))
            points = prediction.levels[stride].points
            effects[stride].update(count_point_effects(before, after, points, covered[stride] >= 0.5))
            enlarged = F.interpolate(logits, scale_factor=stride, mode="bilinear")
            mask = threshold_logits(enlarged, regions)[..., : slices.shape[2], : slices.shape[3]]
            overlaps[stride] += count_overlap(mask, reference)
        overlaps["fused"] += count_overlap(threshold_logits(prediction.logits, regions), reference)
    return {level: compute_dice(*counts) for level, counts in overlaps.items()}


def format_level(stride, counts, dice):
    """Return a render's row of the table."""
    error_count = max(counts["errors"], 1)
    return {
        "Stride": str(stride),
        "Cells that are points": f"{counts['points'] / counts['cells']:.0%}",
        "Points at a boundary": f"{counts['boundary_points'] / counts['points']:.1%}",
        "Errors selected": f"{counts['selected_errors'] / error_count:.0%}",
        "Corrected": f"{counts['corrected'] / error_count:.0%}",
        "Introduced": f"{counts['introduced'] / error_count:.0%}",
        "Dice": f"{dice:.3f}",
    }


@torch.inference_mode()
def main():
    """Print a row for each render, and the Dice after their fusion."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="its results directory")
    parser.add_argument("-f", dest="fold", type=int, default=0)
    arguments = parser.parse_args()
    predictor = load_predictor(arguments.model, [arguments.fold], device="cpu")
    network, plans = predictor.network, predictor.plans_manager
    if not any(isinstance(module, Render) for module in network.modules()):
        parser.error(f"{arguments.model} has no render decoder")

    dataset = PlannedDataset.from_name(plans.dataset_name, plans.plans_name)
    data = open_preprocessed_dataset(dataset.preprocessed / predictor.configuration_manager.data_identifier)
    effects = defaultdict(Counter)
    scores = [
        measure_case(network, *load_preprocessed_case(data, name)[:2], effects)
        for name in dataset.get_split(arguments.fold)["val"]
    ]
    dice = {level: np.mean([case[level] for case in scores]) for level in scores[0]}
    records = [format_level(stride, counts, dice[stride]) for stride, counts in effects.items()]
    print(TextTable.from_records(f"The renders on {len(scores)} validation cases", records).to_text())
    print(f"Dice after the fusion: {dice['fused']:.3f}")


if __name__ == "__main__":
    main()

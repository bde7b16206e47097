"""Compare masks predicted with and without screening, at the default threshold and at the lowest of tuning.

A lesion is 26-connected, and is retained if the screened mask has any of its voxels.
"""

import argparse
from dataclasses import replace

import cc3d
import numpy as np

from nnunetv2_transrender.data.dataset import Dataset
from nnunetv2_transrender.inference.api import load_predictor
from nnunetv2_transrender.models.operating_point import DEFAULT_THRESHOLD, OperatingPoint
from nnunetv2_transrender.tuning.sweep import THRESHOLDS

SCREENING_HEADER = (
    "| Threshold | Cases | Same masks | Lesions | Retained | Largest lost (voxels) | Mean Dice | Lowest Dice |"
)


def compare_screened_mask(full, screened):
    """Return the two masks' Dice, the number of lesions in `full`, and the sizes of those that `screened` lacks."""
    lesions, count = cc3d.connected_components(full, return_N=True)
    lost = np.setdiff1d(lesions[full], lesions[screened])
    voxel_count = full.sum() + screened.sum()
    dice = 2 * (full & screened).sum() / voxel_count if voxel_count else 1
    return dice, count, [(lesions == label).sum() for label in lost]


def main():
    """Print one table row per threshold."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="its results directory or zip")
    parser.add_argument("scans", help="a directory or a table")
    parser.add_argument("-device")
    arguments = parser.parse_args()
    screening, thorough = (
        load_predictor(arguments.model, device=arguments.device, every_slice=every) for every in (False, True)
    )
    results = {DEFAULT_THRESHOLD: [], min(THRESHOLDS): []}
    for case in Dataset.from_scans(arguments.scans, thorough.channels).cases:
        scan = thorough.preprocess_case(case)
        full = thorough.segment_scan(scan)
        for threshold, cases in results.items():
            screening.operating_point = OperatingPoint(threshold=threshold)
            full_mask = replace(full, operating_point=screening.operating_point).labels > 0
            cases.append(compare_screened_mask(full_mask, screening.segment_scan(scan).labels > 0))

    print(f"\n{SCREENING_HEADER}\n{'|---:' * 8}|")
    for threshold, cases in results.items():
        dice, counts, lost = zip(*cases, strict=True)
        sizes = [size for case in lost for size in case]
        cells = threshold, len(cases), dice.count(1), sum(counts), sum(counts) - len(sizes), max(sizes, default="–")
        print(f"| {' | '.join(map(str, cells))} | {np.mean(dice):.5f} | {min(dice):.5f} |")


if __name__ == "__main__":
    main()

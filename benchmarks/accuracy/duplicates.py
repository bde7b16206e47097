"""Count the false negatives and false positives of duplicate detection, on scans of different patients.

python -m benchmarks.accuracy.duplicates 'Dataset004_Hippocampus/imagesTr/*.nii.gz' 'phantoms/**/*_dwi.nii.gz'
"""

import argparse
import glob
from collections import Counter
from pathlib import Path

import numpy as np

from nnunetv2_transrender.imaging.io import read_scan
from nnunetv2_transrender.imaging.signatures import compute_scan_signature, group_duplicates
from tests.support.duplicate_scans import DUPLICATE_TRANSFORMS, make_duplicate_scan


def crop_to_fraction(fraction: float, scan: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a box at a random position, with `fraction` of each side's length."""
    sides = np.ceil(np.multiply(scan.shape, fraction)).astype(int)
    starts = rng.integers(scan.shape - sides + 1)
    return scan[tuple(slice(start, start + side) for start, side in zip(starts, sides, strict=True))]


COPY_TRANSFORMS = DUPLICATE_TRANSFORMS | {
    "several at once": make_duplicate_scan,
    "cropped to 80% of each side": lambda scan, rng: crop_to_fraction(0.8, scan, rng),
    "cropped to 65% of each side": lambda scan, rng: crop_to_fraction(0.65, scan, rng),
}


def count_matching_errors(paths: list[Path], seed: int) -> None:
    """Print, for each transform, the copies that are missed and the patients that are merged."""
    rng = np.random.default_rng(seed)
    originals: list[list[str]] = []
    copies: dict[str, list[list[str]]] = {name: [] for name in COPY_TRANSFORMS}
    for path in paths:
        scan = read_scan(path).voxels.astype(np.float32)
        originals.append([compute_scan_signature(scan)])
        for name, transform in COPY_TRANSFORMS.items():
            copies[name].append([compute_scan_signature(transform(scan, rng))])
    for name, signatures in copies.items():
        original_groups, copy_groups = np.reshape(
            group_duplicates(originals + signatures, [()] * 2 * len(paths)), (2, -1)
        )
        group_sizes = Counter(group for pair in zip(original_groups, copy_groups, strict=True) for group in set(pair))
        merged_count = sum(count for count in group_sizes.values() if count > 1)
        missed_count = np.count_nonzero(original_groups != copy_groups)
        print(f"  {name:30}{missed_count:4} copies missed {merged_count:4} patients wrongly merged")


def main() -> None:
    """Print the error counts for each pattern."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="+", help="each matches one scan per patient")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    for pattern in arguments.patterns:
        paths = sorted(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207 (the pattern may be absolute)
        print(f"{pattern}: {len(paths)} scans")
        count_matching_errors(paths, arguments.seed)


if __name__ == "__main__":
    main()

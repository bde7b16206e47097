"""Compare scoring speed with MONAI, and measure how `transrender evaluate` and `report` scale with the case count.

MASK_DIR contains binary lesion masks as .nii.gz files in the space of ATLAS.
Needs the `test` extra, and Linux for the memory figures.
"""

import argparse
import itertools
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
import timeit
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from scipy import ndimage

from nnunetv2_transrender.evaluation.metric_config import DEFAULT_TOLERANCE_MM, MetricConfig
from nnunetv2_transrender.evaluation.metrics import score_masks
from nnunetv2_transrender.imaging.io import read_volume, write_volume
from nnunetv2_transrender.imaging.volume import Volume

SPACINGS = ((1.0, 1.0, 1.0), (0.9, 0.9, 3.0))
CASE_COUNTS = (24, 240, 2400)
REPEAT_COUNT = 3


def main() -> None:
    """Print both tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("masks", type=Path, metavar="MASK_DIR")
    parser.add_argument("atlas", type=Path, metavar="ATLAS")
    parser.add_argument("names", type=Path, metavar="NAMES")
    arguments = parser.parse_args()
    files = sorted(arguments.masks.resolve().glob("*.nii.gz"))
    # First, since Linux counts a parent's memory, which importing torch increases, in its child's peak.
    measure_commands(files, arguments.atlas, arguments.names)
    measure_scoring(files)


def measure_commands(files: list[Path], atlas: Path, names: Path) -> None:
    """Print the cost of both commands for each of `CASE_COUNTS`, repeating the masks in `files`."""
    print("| Command | Cases | Wall time | CPU time | Peak memory |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        for file in files:
            mask = read_volume(file)
            write_volume(root / file.name, Volume(perturb_mask(mask.voxels != 0), mask.affine))
        # The largest masks come first, so that every run includes the costliest cases.
        ordered = sorted(files, key=lambda file: -file.stat().st_size)
        for count in CASE_COUNTS:
            references, predictions = root / f"references{count}", root / f"predictions{count}"
            references.mkdir()
            predictions.mkdir()
            for index, file in zip(range(count), itertools.cycle(ordered)):
                (references / f"{index:04}.nii.gz").symlink_to(file)
                (predictions / f"{index:04}.nii.gz").symlink_to(root / file.name)
            for command, *inputs in (
                ("evaluate", references, predictions),
                ("report", references, "--atlas", atlas, "--atlas-labels", names),
            ):
                cost = time_transrender_command(command, *inputs, "-o", root / f"{command}{count}")
                print(f"| {command} | {count} | {cost} |", flush=True)


def time_transrender_command(*arguments: str | Path) -> str:
    """Run `transrender`, and return its wall time, CPU time and peak memory as table cells."""
    start = time.perf_counter()
    command = [Path(sysconfig.get_path("scripts"), "transrender"), *arguments]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"transrender {arguments[0]} failed")
    wall, cpu = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    return f"{wall:.1f} s | {cpu:.1f} s | {usage.ru_maxrss / 1024:.0f} MB"


def measure_scoring(files: list[Path]) -> None:
    """Print our scoring time and MONAI's on the largest mask and on small lesions, and assert equal metrics."""
    largest = max((read_volume(file).voxels != 0 for file in files), key=np.count_nonzero)
    few, many = make_small_lesions(largest.shape, 1000), make_small_lesions(largest.shape, 10000)
    mask_pairs = {
        f"One lesion of {np.count_nonzero(largest):,} voxels": (largest, perturb_mask(largest)),
        "The same, predicted in the other hemisphere": (largest, np.asfortranarray(largest[::-1])),
        "1,000 small lesions": (few, perturb_mask(few)),
        "10,000 small lesions": (many, perturb_mask(many)),
    }
    print("\n| Masks | Spacing (mm) | Ours | MONAI | Speed-up |\n|---|---|---|---|---|")
    for (name, masks), spacing in itertools.product(mask_pairs.items(), SPACINGS):
        reference, prediction = (Volume(mask, np.diag([*spacing, 1])) for mask in masks)
        our_scorer, monai_scorer = (
            partial(score_masks, reference, prediction, MetricConfig()),
            build_monai_scorer(*masks, spacing),
        )
        values = our_scorer().values
        for metric, value in monai_scorer().items():
            np.testing.assert_allclose(values[metric], value, rtol=1e-4, err_msg=metric)
        our_time, monai_time = measure_cpu_seconds(our_scorer), measure_cpu_seconds(monai_scorer)
        times = f"{our_time * 1000:.0f} ms | {monai_time * 1000:.0f} ms | {monai_time / our_time:.1f}×"
        print(f"| {name} | {'×'.join(f'{size:g}' for size in spacing)} | {times} |", flush=True)


def measure_cpu_seconds(scorer: Callable[[], object]) -> float:
    """Return the minimum CPU time of `scorer` over `REPEAT_COUNT` calls."""
    return min(timeit.repeat(scorer, timer=time.process_time, number=1, repeat=REPEAT_COUNT))


def build_monai_scorer(reference: np.ndarray, prediction: np.ndarray, spacing: tuple[float, ...]) -> Callable[[], dict]:
    """Return a function that computes MONAI's overlap and surface metrics. Our timing also includes lesion matching."""
    import torch
    from monai import metrics

    torch.set_num_threads(1)  # as ours; torch's spinning threads would add to MONAI's CPU time
    warnings.filterwarnings("ignore", category=FutureWarning)
    masks = [torch.from_numpy(np.ascontiguousarray(mask))[None, None] for mask in (prediction, reference)]
    options = {"include_background": True, "spacing": spacing}

    def compute_metrics() -> dict[str, float]:
        confusion = metrics.get_confusion_matrix(*(mask.byte() for mask in masks))  # it miscounts booleans
        names = {"dice": "f1 score", "iou": "threat score", "precision": "precision", "recall": "recall"}
        values = {key: metrics.compute_confusion_matrix_metric(name, confusion) for key, name in names.items()}
        values["hausdorff_mm"] = metrics.compute_hausdorff_distance(*masks, **options)
        values["hd95_mm"] = metrics.compute_hausdorff_distance(*masks, percentile=95, **options)
        values["assd_mm"] = metrics.compute_average_surface_distance(*masks, symmetric=True, **options)
        values["surface_dice"] = metrics.compute_surface_dice(*masks, [DEFAULT_TOLERANCE_MM], **options)
        if len(set(spacing)) > 1:
            values["hausdorff_px"] = metrics.compute_hausdorff_distance(*masks, include_background=True)
        return {name: value.item() for name, value in values.items()}

    return compute_metrics


def perturb_mask(mask: np.ndarray) -> np.ndarray:
    """Return `mask` shifted by a few voxels, with one false positive voxel, in a NIfTI file's memory order."""
    prediction = np.roll(mask, (2, 1, 1), axis=(0, 1, 2))
    prediction[tuple(length // 3 for length in mask.shape)] = True
    return np.asfortranarray(prediction)


def make_small_lesions(shape: tuple[int, ...], count: int) -> np.ndarray:
    """Return a mask with `count` separate lesions of seven voxels at random positions."""
    mask = np.zeros(shape, bool)
    sites = mask[2:-2:5, 2:-2:5, 2:-2:5]
    sites.flat[np.random.default_rng(0).choice(sites.size, count, replace=False)] = True
    return np.asfortranarray(ndimage.binary_dilation(mask))


if __name__ == "__main__":
    main()

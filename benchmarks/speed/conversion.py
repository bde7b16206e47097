"""Measure the time and memory of `transrender-convert` on synthetic scans in ATLAS R2.0's layout. Linux or macOS."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

ATLAS_SHAPE = (197, 233, 189)
SMALL_SHAPE = (48, 56, 44)
CONVERTER_SCRIPT = Path(sysconfig.get_path("scripts"), "transrender-convert")


class ConversionCost(NamedTuple):
    """The resources that one run of a command used."""

    seconds: float
    cpu_seconds: float
    peak_mb: float
    written_mb: float


def write_atlas_case(root: Path, number: int, shape: tuple[int, int, int]) -> None:
    """Write a float32 head on a zero background. At ATLAS size it compresses to about R2.0's average of 15 MB."""
    # Imported in the workers only: a child's peak memory starts from its parent's.
    import nibabel as nib
    import numpy as np

    rng = np.random.default_rng(number)
    x, y, z = np.meshgrid(*(np.linspace(-1, 1, length) for length in shape), indexing="ij", sparse=True)
    radius = np.sqrt(x**2 + y**2 + z**2)
    image = (radius < 1) * (60 + 25 * np.cos(12 * radius) + rng.normal(0, 4, shape))
    mask = (x + 0.4) ** 2 + y**2 + z**2 < rng.uniform(0.05, 0.3) ** 2

    site = f"r{number % 30:03d}"
    subject = f"sub-{site}s{number:04d}"
    directory = root / "Training" / site.upper() / subject / "ses-1" / "anat"
    directory.mkdir(parents=True)
    for suffix, voxels in (("T1w", image), ("label-L_desc-T1lesion_mask", mask)):
        path = directory / f"{subject}_ses-1_space-MNI152NLin2009aSym_{suffix}.nii.gz"
        nib.save(nib.Nifti1Image(voxels.astype(np.float32), np.eye(4)), path)


def write_atlas_cases(root: Path, case_count: int, shape: tuple[int, int, int]) -> Path:
    """Write `case_count` cases in parallel, and return `root`."""
    with ProcessPoolExecutor() as pool:
        list(pool.map(write_atlas_case, repeat(root), range(case_count), repeat(shape)))
    return root


def rewrite_file(path: Path, output: Path) -> None:
    """Read `path` with SimpleITK and write it into `output`."""
    import SimpleITK as sitk

    sitk.WriteImage(sitk.ReadImage(path), output / path.name)


def rewrite_all_files(source: Path, output: Path, workers: int) -> None:
    """Rewrite every file in parallel without validation, as the baseline."""
    with ProcessPoolExecutor(workers) as pool:
        list(pool.map(rewrite_file, source.rglob("*.nii.gz"), repeat(output)))


def measure_conversion(command: list[object], output: Path) -> ConversionCost:
    """Run `command` with `output` as nnUNet_raw, and delete that directory afterwards."""
    output.mkdir()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("nnUNet_")}
    environment |= {"nnUNet_raw": str(output), "TQDM_DISABLE": "1"}
    started = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    if status:
        sys.exit(f"{command} failed")
    written = sum(path.stat().st_size for path in output.rglob("*.nii.gz"))
    shutil.rmtree(output)
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return ConversionCost(seconds, usage.ru_utime + usage.ru_stime, peak_bytes / 1e6, written / 1e6)


def build_convert_command(source: Path, workers: int) -> list[object]:
    """Return the command line that converts `source`."""
    return [CONVERTER_SCRIPT, "atlas", source, "-d", 1, "-j", workers]


def compare_speed(scratch: Path, case_count: int, workers: int, repeat_count: int) -> None:
    """Print the median cost of the baseline, and of the converter with `workers` and with one worker."""
    source, output = write_atlas_cases(scratch / "large", case_count, ATLAS_SHAPE), scratch / "output"
    commands = {
        f"SimpleITK, {workers} workers": [sys.executable, __file__, "--rewrite", source, output, "--workers", workers],
        f"transrender-convert -j {workers}": build_convert_command(source, workers),
        "transrender-convert -j 1": build_convert_command(source, 1),
    }
    rounds = [[measure_conversion(command, output) for command in commands.values()] for _ in range(repeat_count)]
    medians = [ConversionCost(*map(statistics.median, zip(*costs, strict=True))) for costs in zip(*rounds, strict=True)]
    print(f"{case_count} cases of {ATLAS_SHAPE}, median of {repeat_count} runs")
    for name, cost in zip(commands, medians, strict=True):
        speed = medians[0].seconds / cost.seconds
        print(f"  {name:26}{cost.seconds:6.1f} s {speed:4.1f}x {cost.cpu_seconds:6.1f} CPU s {cost.written_mb:6.0f} MB")
    print(f"  peak memory with -j {workers}: {medians[1].peak_mb:.0f} MB")


def compare_memory(scratch: Path, counts: list[int], workers: int) -> None:
    """Print the converter's time and peak memory for each number of small cases in `counts`."""
    print(f"Cases of {SMALL_SHAPE}, -j {workers}")
    for case_count in counts:
        source = write_atlas_cases(scratch / f"small{case_count}", case_count, SMALL_SHAPE)
        cost = measure_conversion(build_convert_command(source, workers), scratch / "output")
        times = f"{cost.seconds:6.1f} s {cost.cpu_seconds:6.1f} CPU s"
        print(f"  {case_count:5} cases {times}   peak memory {cost.peak_mb:.0f} MB")


def main() -> None:
    """Run both comparisons, or the baseline if started with --rewrite."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=48, help="ATLAS-sized cases to time")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--memory-cases", type=int, nargs="*", default=[250, 2500])
    parser.add_argument("--workers", type=int, default=min(os.cpu_count() or 1, 8))
    parser.add_argument("--rewrite", type=Path, nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.rewrite:
        source, output = arguments.rewrite
        rewrite_all_files(source, output, arguments.workers)
        return
    with tempfile.TemporaryDirectory() as scratch:
        compare_speed(Path(scratch), arguments.cases, arguments.workers, arguments.repeats)
        compare_memory(Path(scratch), arguments.memory_cases, arguments.workers)


if __name__ == "__main__":
    main()

"""Check and time the GPU path, and write one Markdown file. Linux only.

It times training and prediction against stock nnU-Net 2d, runs the CUDA tests, and trains on hippocampus.
Each stage has its own timeout. A failed stage is reported, and the others still run.
"""

import argparse
import os
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np

from benchmarks.runner import CommandError, CommandRunner
from benchmarks.speed.comparison import SPEED_HEADER, STOCK_TRAINER, SpeedComparison
from nnunetv2_transrender.folders import DEFAULT_TRAINER
from nnunetv2_transrender.utils.files import write_json, write_text
from nnunetv2_transrender.utils.parallel import count_usable_cores
from tests.support.phantoms import write_phantoms

HIPPOCAMPUS_DATASET = "Dataset004_Hippocampus"
GB_PER_JOB = 8
CHECK_SECTIONS = ("Machine", "Speed", "One training step", "CUDA tests", "Hippocampus", "Failures")
# By device: the dataset's name, its scans' shape and spacing in mm, and the number of timed training steps.
WORKLOADS = {"cuda": ("Dataset001_ATLAS", (197, 233, 189), 1.0, 150), "cpu": ("Dataset001_tiny", (40, 48, 8), 4.0, 2)}


class GpuCheck:
    """The stages of the check, each of which yields lines of the report."""

    def __init__(self, root, options):
        self.options, self.device = options, "cpu" if options.dry_run else "cuda"
        dataset, self.shape, self.spacing_mm, self.step_count = WORKLOADS[self.device]
        self.start_time = time.monotonic()
        self.runner = CommandRunner(root)
        self.comparison = SpeedComparison(self.runner, self.device, dataset)
        self.lines = {section: [] for section in CHECK_SECTIONS}
        self.job_count = 1

    def run_stages(self):
        """Run all stages, and return whether all succeeded."""
        comparison, core_count = self.comparison, count_usable_cores()
        self._run_stage("Machine", self._describe_machine)
        self._run_stage("Speed", self._warm_up_caches)
        self.lines["Speed"].append(SPEED_HEADER)
        self._run_stage("Speed", comparison.time_training, self.step_count, min(16, core_count), with_profile=True)
        self._run_stage("One training step", self._format_profile)
        self._run_stage("Speed", comparison.time_network_stage)
        self._run_stage("Speed", comparison.time_training, self.step_count, min(4, core_count))
        self._run_stage("Speed", comparison.time_commands, 4, 5, ["transrender predict"])
        self._run_stage("CUDA tests", self._run_cuda_tests)
        self._run_stage("Hippocampus", self._train_on_hippocampus)
        return not self.lines["Failures"]

    def _run_stage(self, section, stage, *arguments, **keywords):
        """Add the lines of `stage`, or its error, to the report and rewrite the file."""
        self.runner.deadline = time.monotonic() + 60 * self.options.minutes
        try:
            for line in stage(*arguments, **keywords):
                self.lines[section].append(line)
        except Exception as error:  # a stage may also fail because an earlier one produced no output
            reason = str(error) if isinstance(error, CommandError) else repr(error)
            self.lines["Failures"].append(f"{section}, {stage.__name__}:\n\n```\n{reason}\n```\n")
        elapsed = f"{time.monotonic() - self.start_time:.0f} s"
        print(f"{elapsed}: {section}, {stage.__name__}", flush=True)
        sections = [f"## {title}\n\n" + "\n".join(lines) for title, lines in self.lines.items() if lines]
        write_text(self.options.output, "\n\n".join(["# GPU check", f"It took {elapsed}.", *sections]) + "\n")

    def _describe_machine(self):
        device = self.comparison.run_probe("describe_device")
        self.job_count = max(1, int(device["device_gb"] // GB_PER_JOB))
        yield f"{device['name']}, {count_usable_cores()} cores, {device['versions']}."

    def _warm_up_caches(self):
        """Simulate the dataset and compile both networks, so that the timed runs find them in torch's cache."""
        write_timing_dataset(self.runner.root / "raw" / self.comparison.dataset, self.shape, self.spacing_mm)
        self.runner.run("nnUNetv2_plan_and_preprocess", "-d", 1, "-c", "2d", "-npfp", 2, "-np", 2)
        self.runner.run("transrender", "configure", "-d", 1, "--set", "pretrained=none")
        options = {"configuration": "2d", "step_count": 1, "core_count": count_usable_cores(), "clock": "wall"}
        train = partial(self.comparison.run_probe, "time_steps", **options)
        with ThreadPoolExecutor(min(2, self.job_count)) as pool:
            stock, transrender = pool.map(lambda name: train(trainer_name=name), (STOCK_TRAINER, DEFAULT_TRAINER))
        yield "Pairs are stock / TransRender. Training and the network stage give the GPU's memory."
        yield f"A first training started in {stock['start_up']:.0f} / {transrender['start_up']:.0f} s.\n"

    def _run_cuda_tests(self):
        pytest = sys.executable, "-m", "pytest", "-q", "--tb=short", "-n", min(self.job_count, 6)
        yield self.runner.run(*pytest, "tests/e2e/test_cuda.py").output.strip().splitlines()[-1]

    def _train_on_hippocampus(self):
        source = Path(self.options.data, HIPPOCAMPUS_DATASET).resolve()
        if not source.is_dir():
            raise CommandError(f"{source} does not exist. Pass its parent as --data or TRANSRENDER_TEST_DATA.")
        (self.runner.root / "raw" / HIPPOCAMPUS_DATASET).symlink_to(source)
        schedule = ["epochs=20"] if self.device == "cuda" else ["epochs=1", "iterations_per_epoch=5"]
        run = self.runner.run
        run("nnUNetv2_plan_and_preprocess", "-d", 4, "-c", "2d", "-npfp", 2, "-np", 2)
        run("transrender", "configure", "-d", 4, "--set", *schedule, f"pretrained={self.options.pretrained}")
        result = run("nnUNetv2_train", 4, "2d", 0, "-tr", DEFAULT_TRAINER, "-device", self.device)
        dice = float(re.search(r"Mean Validation Dice: +(\S+)", result.output)[1])
        yield re.search(r"Training for .*", result.output)[0]
        yield from re.findall(r"(?:Training|Running) without .*", result.output)
        yield f"Fold 0 scored Dice {dice:.3f}. The command took {result.wall_seconds:.0f} s."

    def _format_profile(self):
        yield "| Operation | Calls | ms |\n|---|---:|---:|"
        for name, call_count, milliseconds in self.comparison.profile:
            yield f"| `{name[:100].replace('|', ' ')}` | {call_count} | {milliseconds:.2f} |"


def write_timing_dataset(directory, shape, spacing_mm, case_count=5):
    """Write one phantom with different noise per case. The noise fills the background, so nnU-Net crops nothing."""
    phantom_directory = directory.parents[1] / "phantom"
    _, dwi_path, _, mask_path = write_phantoms(phantom_directory, 1, shape)[0]
    dwi, mask = (np.asarray(nib.load(phantom_directory / path).dataobj) for path in (dwi_path, mask_path))
    affine, rng = np.diag([spacing_mm] * 3 + [1]), np.random.default_rng(0)
    for kind in ("images", "labels"):
        (directory / f"{kind}Tr").mkdir(parents=True)
        (directory / f"{kind}Ts").symlink_to(f"{kind}Tr")  # they are timed, not scored
    for index in range(case_count):
        noisy = (dwi + 0.05 * dwi.std() * rng.standard_normal(shape, np.float32)).astype(np.float32)
        nib.save(nib.Nifti1Image(noisy, affine), directory / "imagesTr" / f"case{index}_0000.nii.gz")
        nib.save(nib.Nifti1Image(mask, affine), directory / "labelsTr" / f"case{index}.nii.gz")
    description = {
        "channel_names": {0: "dwi"},
        "labels": {"background": 0, "lesion": 1},
        "numTraining": case_count,
        "file_ending": ".nii.gz",
        "overwrite_image_reader_writer": "NibabelIOWithReorient",
    }
    write_json(directory / "dataset.json", description)


def main():
    """Run the check, and exit with an error if a stage failed."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("-o", "--output", type=Path, default=Path("gpu-check.md"), help="default: %(default)s")
    add("--data", default=os.environ.get("TRANSRENDER_TEST_DATA", "."), help=f"the parent of {HIPPOCAMPUS_DATASET}")
    add("--pretrained", default="default", help="Swin-T's weights as a file, on a machine without a network")
    add("--minutes", type=float, default=8, help="the timeout of each stage (default: %(default)s)")
    add("--dry-run", action="store_true", help="run every stage on the CPU instead, on tiny scans")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        has_passed = GpuCheck(Path(root), options).run_stages()
    print(f"Report: {options.output}")
    sys.exit(0 if has_passed else "Some stages failed; see the report.")


if __name__ == "__main__":
    main()

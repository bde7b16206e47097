"""Measure the time and memory of `transrender series` on flat, simulated exports of several sizes. Linux only."""

import argparse
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
from pydicom import dcmread

from benchmarks.runner import CommandRunner
from tests.support.pacs_export import write_study

SERIES_KINDS = ("t1", "t2", "swi", "trace", "adc")
TEMPLATE_PATIENT = "QX000000"
# A child's ru_maxrss starts at its parent's, which is larger here. VmHWM starts anew.
COMMAND_SCRIPT = "from nnunetv2_transrender.cli.main import main; main(); print(open('/proc/self/status').read())"


def measure_listing(study_counts: list[int], files_per_study: int, directory: Path) -> None:
    """Grow one export in `directory` to each of `study_counts`, and print the cost of listing it."""
    voxels = np.ones((4, 4, files_per_study // len(SERIES_KINDS)))
    files = sorted(write_study(directory / "template", TEMPLATE_PATIENT, "20250101", SERIES_KINDS, voxels).iterdir())
    templates, study_uid = [file.read_bytes() for file in files], dcmread(files[0]).StudyInstanceUID.encode()
    (export := directory / "export").mkdir()
    runner, written_count = CommandRunner(directory), 0
    for study_count in sorted(study_counts):
        for study in range(written_count, study_count):  # replacing bytes is much faster than pydicom's writer
            for index, content in enumerate(templates):
                content = content.replace(TEMPLATE_PATIENT.encode(), b"QX%06d" % study)
                content = content.replace(study_uid, study_uid[:-6] + b"%06d" % study)
                (export / f"IM{study:06d}{index:04d}").write_bytes(content)
        written_count, file_count = study_count, study_count * len(templates)
        table = directory / f"{study_count}.csv"
        result = runner.run(sys.executable, "-c", COMMAND_SCRIPT, "series", export, "-o", table)
        peak_mb = int(re.findall(r"VmHWM:\s*(\d+)", result.output)[0]) / 1024
        assert f"With every channel: {study_count}." in result.output
        cost = f"{result.cpu_seconds:.1f} s of CPU time, {peak_mb:.1f} MB"
        print(f"{study_count} studies, {file_count} files: {cost}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, nargs="+", default=[3, 30])
    parser.add_argument("--files", type=int, default=200, help="files per study")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measure_listing(arguments.studies, arguments.files, Path(scratch))

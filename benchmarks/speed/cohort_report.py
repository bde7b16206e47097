"""Measure the size and speed of a simulated cohort's report. Needs Linux, and chromium on PATH."""

import argparse
import os
import re
import resource
import subprocess
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from nnunetv2_transrender.data.labels import Labels
from nnunetv2_transrender.imaging.io import read_mask, read_scan
from nnunetv2_transrender.lesions.report import LesionReport
from nnunetv2_transrender.models.trained_model import ModelIdentity
from nnunetv2_transrender.outputs.mask_directory import MaskProvenance
from tests.support.phantoms import write_phantoms

PHANTOM_SHAPE, PHANTOM_COUNT = (48, 56, 24), 20
CHROMIUM_COMMAND = (
    "chromium --headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --dump-dom"
)
# Reading offsetHeight forces layout.
TIMING_SCRIPT = """<script nonce="c">addEventListener("load", () => {
    const forceLayout = () => document.body.offsetHeight && performance.now(), opened = forceLayout();
    document.querySelectorAll("#cases button")[1].click();
    document.title = `opened ${opened} sorted ${forceLayout() - opened}`;
})</script>"""


def measure_cohort_report(case_count: int, directory: Path) -> None:
    """Print the cost of reporting `case_count` cases into `directory`, and of opening and sorting the page."""
    write_phantoms(directory / "phantoms", PHANTOM_COUNT, PHANTOM_SHAPE)
    files = (sorted(directory.rglob(f"*_{suffix}.nii.gz")) for suffix in ("msk", "dwi", "adc"))
    phantoms = [
        (read_mask(mask), {"DWI": read_scan(dwi), "ADC": read_scan(adc)}) for mask, dwi, adc in zip(*files, strict=True)
    ]
    provenance = MaskProvenance(
        model=ModelIdentity(id="", name="Model", folds=("0",)), flags=("spacing: the voxels are coarse",)
    )
    start = time.process_time()
    with LesionReport.open(directory / "report", Labels()) as report:
        for index in range(case_count):
            mask, scans = phantoms[index % PHANTOM_COUNT]
            mask = replace(mask, voxels=(mask.voxels > 0).view(np.uint8))
            report.add_case(
                f"case-{index}", mask, scans, provenance.model_copy(update={"disagreement": index / case_count})
            )
        page = report.write_files()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{case_count} cases: {time.process_time() - start:.0f} s of CPU time, {peak:.0f} MB of memory")
    total = sum(file.stat().st_size for file in page.parent.rglob("*"))
    print(f"The page takes {page.stat().st_size / 1e6:.1f} MB, and the directory {total / 1e6:.0f} MB")

    page.write_text(page.read_text("utf-8").replace("script-src ", "script-src 'nonce-c' ") + TIMING_SCRIPT, "utf-8")
    sandbox = ["--no-sandbox"] if os.geteuid() == 0 else []
    for attempt in range(3):
        command = [*CHROMIUM_COMMAND.split(), *sandbox, f"--user-data-dir={directory / str(attempt)}", page.as_uri()]
        dom = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout
        open_ms, sort_ms = map(float, re.findall(r"<title>opened ([\d.]+) sorted ([\d.]+)", dom)[0])
        print(f"Chromium opens it in {open_ms / 1000:.2f} s, and sorts it in {sort_ms / 1000:.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=1000)
    with tempfile.TemporaryDirectory() as scratch:
        measure_cohort_report(parser.parse_args().cases, Path(scratch))

"""Score a bundled model on the real scans that it did not train on, through `transrender predict`."""

import argparse
import shutil
import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np

from benchmarks.runner import CommandRunner
from nnunetv2_transrender.imaging.io import read_volume
from recipes.scoring import score_mask
from recipes.workspace import write_table


def list_acute_cases(data, directory):
    """Yield each case's table row and reference mask. The volunteer has no lesion, and so no mask."""
    for name in ("large", "small"):
        dwi, adc, mask = (data / "acute-dwi" / f"{name}_{part}.nii.gz" for part in ("dwi", "adc", "mask"))
        yield {"case": name, "dwi": dwi, "adc": adc}, mask
        yield {"case": f"{name}-without-adc", "dwi": dwi, "adc": ""}, mask
    shutil.unpack_archive(data / "dicom" / "diffusion.tar.xz", series := directory / "series")
    yield {"case": "volunteer", "dwi": series, "adc": series}, None


def list_chronic_cases(data, directory):
    """Yield each native scan's table row and reference mask, and then the last one's, mirrored to the right side."""
    for scan in (*sorted(data.glob("arc/*_T1w.nii.gz")), *data.glob("t1-with-skull/*_T1w.nii.gz")):
        mask = scan.with_name(scan.name.replace("_T1w", "_mask"))
        yield {"case": scan.name.partition("_")[0], "t1": scan}, mask
    for file in (scan, mask):
        volume = read_volume(file)
        nib.save(nib.Nifti1Image(volume.voxels, np.diag([-1, 1, 1, 1]) @ volume.affine), directory / file.name)
    yield {"case": "mirrored", "t1": directory / scan.name}, directory / mask.name


CASE_LISTS = {"acute-dwi": list_acute_cases, "chronic-t1": list_chronic_cases}


def main():
    """Print the command's output, and then each case's volumes and Dice as a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=CASE_LISTS)
    parser.add_argument("data", type=Path, help="the directory of TRANSRENDER_TEST_DATA")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        runner = CommandRunner(root := Path(directory))
        rows, references = zip(*CASE_LISTS[options.name](options.data.resolve(), root), strict=True)
        write_table(table := root / "cases.csv", rows)
        print(runner.run("transrender", "predict", "-m", options.name, "-i", table, "-o", root / "masks").output)
        print("| Case | Reference (mL) | Predicted (mL) | Dice |\n|---|---:|---:|---:|")
        for row, file in zip(rows, references, strict=True):
            dice, reference_ml, predicted_ml = score_mask(root / "masks" / f"{row['case']}.nii.gz", file)
            print(f"| {row['case']} | {reference_ml:.2f} | {predicted_ml:.2f} | {f'{dice:.3f}' if file else ''} |")


if __name__ == "__main__":
    main()

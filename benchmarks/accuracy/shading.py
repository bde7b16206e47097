"""Train with and without shading augmentation, and score fold 0's validation scans unchanged and shaded.

The test's shading is not the augmentation's. It multiplies the raw scan by a ramp in a random direction in 3D.
"""

import argparse
import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np

from benchmarks.runner import CommandRunner
from nnunetv2_transrender.folders import DEFAULT_TRAINER
from nnunetv2_transrender.utils.files import read_json

SHADING_SETTINGS = {"without": "shading=0", "with": "shading=default"}


def write_shaded_scans(dataset, names, directory, ratio):
    """Write the cases `names` as a test set, with a gain that varies by `ratio` between opposite corners."""
    rng = np.random.default_rng(0)
    for subdirectory in ("imagesTs", "labelsTs"):
        (directory / subdirectory).mkdir(parents=True)
    (directory / "dataset.json").symlink_to(dataset / "dataset.json")
    for name in names:
        image = nib.load(dataset / "imagesTr" / f"{name}_0000.nii.gz")
        ramp = np.moveaxis(np.indices(image.shape), 0, -1) @ (rng.normal(size=3) * image.header.get_zooms())
        voxels = image.get_fdata() * ratio ** ((ramp - ramp.mean()) / np.ptp(ramp))
        nib.save(
            nib.Nifti1Image(voxels.astype(np.float32), image.affine), directory / "imagesTs" / f"{name}_0000.nii.gz"
        )
        (directory / "labelsTs" / f"{name}.nii.gz").symlink_to(dataset / "labelsTr" / f"{name}.nii.gz")


def main():
    """Train both models and print their scores."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hippocampus", type=Path, help="the raw Dataset004_Hippocampus")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--ratio", type=float, default=3, help="the ratio of the gains at opposite corners")
    parser.add_argument("-device", default="cpu")
    arguments = parser.parse_args()
    source, device = arguments.hippocampus.resolve(), ("-device", arguments.device)

    with tempfile.TemporaryDirectory() as root:
        runner, shaded = CommandRunner(Path(root)), Path(root, "shaded")
        Path(root, "raw", source.name).symlink_to(source)
        runner.run("nnUNetv2_plan_and_preprocess", "-d", 4, "-c", "2d", "-npfp", 1, "-np", 1)
        schedule = "epochs=1", f"iterations_per_epoch={arguments.steps}", "batch_size=8", "context=2"
        for name, setting in SHADING_SETTINGS.items():
            runner.run("transrender", "configure", "-d", 4, "--name", name, "--set", *schedule, setting)
            runner.run("nnUNetv2_train", 4, name, 0, "-tr", DEFAULT_TRAINER, *device)

        def print_scores(title, references, directories):
            output = "--names", *SHADING_SETTINGS, "-o", Path(root, title)
            print(
                title,
                runner.run("transrender", "evaluate", references, *directories, *output).output,
                sep="\n",
                flush=True,
            )

        models = [
            Path(root, "results", source.name, f"{DEFAULT_TRAINER}__nnUNetPlans__{name}") for name in SHADING_SETTINGS
        ]
        print_scores("Plain", source / "labelsTr", models)
        names = read_json(Path(root, "preprocessed", source.name, "splits_final.json"))[0]["val"]
        write_shaded_scans(source, names, shaded, arguments.ratio)
        for name, model in zip(SHADING_SETTINGS, models, strict=True):
            runner.run("transrender", "predict", "-m", model, "-i", shaded / "imagesTs", "-o", shaded / name, *device)
        print_scores("Shaded", shaded / "labelsTs", [shaded / name for name in SHADING_SETTINGS])


if __name__ == "__main__":
    main()

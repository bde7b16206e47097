"""Skull stripping during conversion."""

import shutil

import nibabel as nib
import numpy as np
import pytest

from nnunetv2_transrender.data.dataset import Dataset
from nnunetv2_transrender.models.training_cases import TrainingCaseIndex, compute_fingerprints
from nnunetv2_transrender.utils.files import read_json
from tests.support.phantoms import write_phantoms
from tests.support.skulls import SKULL_PADDING, add_skull
from tests.support.workspace import compute_mask_dice, load_voxels

pytestmark = pytest.mark.slow

CHANNELS = ["dwi", "adc"]


@pytest.fixture
def cohort_table(source, tmp_path):
    """Write a cohort: a has a skull, b has a skull and a brain mask that excludes its lesion, and c is stripped."""
    write_phantoms(tmp_path / "phantoms", 3, shape=(32, 36, 12))
    files = (sorted((tmp_path / "phantoms").rglob(f"*_{kind}.nii.gz")) for kind in ("dwi", "adc", "msk"))
    rows = ["case,dwi,adc,mask,brain_mask"]
    for name, *paths in zip("abc", *files, strict=True):
        dwi, adc, mask = map(nib.load, paths)
        *scans, brain = (image.get_fdata() for image in add_skull(dwi, adc, ord(name)))
        lesion = np.pad(mask.get_fdata(), SKULL_PADDING)
        arrays = [
            *(make_noise_scan * brain if name == "c" else make_noise_scan for make_noise_scan in scans),
            lesion,
            brain - lesion * (name == "b"),
        ]
        for kind, array in zip(("dwi", "adc", "mask", "brain"), arrays, strict=True):
            nib.save(nib.Nifti1Image(array.astype(np.float32), dwi.affine), source / f"{name}_{kind}.nii.gz")
        brain_mask = "b_brain.nii.gz" if name == "b" else ""
        rows.append(f"{name},{name}_dwi.nii.gz,{name}_adc.nii.gz,{name}_mask.nii.gz,{brain_mask}")
    (source / "cohort.csv").write_text("\n".join(rows))
    return source / "cohort.csv"


def test_stripped_and_unstripped_scans_match_the_training_cases(convert, convert_images, cohort_table, source):
    output = convert("table", cohort_table, "--strip-skull")
    for channel in range(2):
        assert (
            compute_mask_dice(
                load_voxels(source / "a_brain.nii.gz") > 0, load_voxels(output.get_image_path("a", channel)) != 0
            )
            > 0.92
        )
    assert np.array_equal(load_voxels(output.get_image_path("b")) != 0, load_voxels(source / "b_brain.nii.gz"))
    assert np.array_equal(load_voxels(output.get_image_path("c")), load_voxels(source / "c_dwi.nii.gz"))
    repairs = output.load_column("repairs")
    assert "removed the skull" in repairs["a"] and "outside" not in repairs["a"] and not repairs["c"]
    assert "100% of the lesion lies outside the brain mask" in repairs["b"]

    new_scans = convert_images("table", cohort_table, "-d", 1).directory
    assert np.array_equal(load_voxels(new_scans / "a_0001.nii.gz"), load_voxels(output.get_image_path("a", 1)))
    training_cases = TrainingCaseIndex(
        compute_fingerprints(Dataset.from_scans(output.directory / "imagesTr", CHANNELS), "a")
    )
    for scans in (cohort_table, new_scans):
        assert training_cases.match_cases(Dataset.from_scans(scans, CHANNELS), "abc").seen == {"a": "scan"}


def test_dataset_is_stripped_as_for_the_drafts_of_its_masks(convert, workspace, cohort_table, source, tmp_path):
    workspace.train()
    (table := source / "scans.csv").write_text("case,dwi,adc\na,a_dwi.nii.gz,a_adc.nii.gz\n")
    masks = tmp_path / "masks"
    workspace.run("transrender", "predict", "-d", 1, "-i", table, "-o", masks, "--force", "--disable_tta")
    shutil.copy(source / "a_mask.nii.gz", masks / "a.nii.gz")
    output = convert("table", table, "--masks", masks)
    assert read_json(output.directory / "dataset.json")["skull_stripped"] is True
    stripped = load_voxels(output.get_image_path("a")) != 0
    assert np.array_equal(stripped, load_voxels(masks / "brain_masks/a.nii.gz"))


def test_case_that_cannot_be_stripped_is_rejected(convert_expecting_error, cohort_table):
    stdout = convert_expecting_error("table", cohort_table, "--strip-skull", "--channels", "adc")
    assert "bad cases (1)" in stdout and "DWI or T1, not adc" in stdout and "column brain_mask" in stdout

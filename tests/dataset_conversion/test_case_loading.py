"""Errors that cannot be repaired are all reported in one run."""

import shutil

import nibabel as nib
import numpy as np
import pytest

from tests.support.release_layouts import list_atlas_r2_paths, write_atlas_r2
from tests.support.synthetic_scans import (
    AFFINE,
    make_lesion_block,
    make_mirrored_affine,
    make_noise_scan,
    make_shifted_affine,
    save_test_nifti,
    truncate_file,
)


def write_oversized_header(path):
    header = nib.load(path).header
    header.set_data_shape((30000, 30000, 30000))
    with nib.openers.Opener(path, "wb") as file:
        header.write_to(file)


IMAGE, MASK = 0, 1
CORRUPTIONS = [
    (IMAGE, truncate_file, "truncated"),
    (MASK, lambda path: path.write_bytes(b""), "the file is empty"),
    (MASK, lambda path: path.unlink(), "the mask file is missing"),
    (IMAGE, lambda path: path.unlink(), "the T1 file is missing"),
    (IMAGE, lambda path: shutil.copy(path, path.parent.parent), "2 T1 files"),
    (IMAGE, write_oversized_header, "past the limit"),
    (IMAGE, lambda path: save_test_nifti(path, make_noise_scan(1) * np.nan), "blank"),
    (MASK, lambda path: save_test_nifti(path, np.pad(make_lesion_block(), 1, constant_values=1)), "the grids differ"),
    (MASK, lambda path: save_test_nifti(path, make_lesion_block(), make_shifted_affine(0.5)), "0.50 voxels apart"),
    (
        MASK,
        lambda path: save_test_nifti(path, make_lesion_block(), make_mirrored_affine(), qform=AFFINE),
        "would mirror",
    ),
    (MASK, lambda path: save_test_nifti(path, make_noise_scan(1)), "values"),
    (MASK, lambda path: save_test_nifti(path, np.ones_like(make_lesion_block())), "no background"),
]


@pytest.fixture
def expected_errors(source):
    """Write an ATLAS tree with one valid case and one per corruption, and return the expected messages by case."""
    subjects = [f"r001s{number:03d}" for number in range(len(CORRUPTIONS))]
    write_atlas_r2(source, [*subjects, "r002s001"])
    for subject, (role, corrupt, _) in zip(subjects, CORRUPTIONS, strict=True):
        corrupt(source / list_atlas_r2_paths(subject, "ATLAS_2/Training/R001")[role])
    return {f"sub-{subject}": message for subject, (_, _, message) in zip(subjects, CORRUPTIONS, strict=True)}


def test_each_invalid_case_is_reported_with_path_and_error(source, convert_expecting_error, expected_errors):
    lines = convert_expecting_error("atlas", source).splitlines()
    for case, message in expected_errors.items():
        (line,) = (line for line in lines if line.startswith(f"  {case}: "))
        assert message in line
        assert f"{source}/ATLAS_2/Training/R001/{case}/" in line


def test_skip_bad_converts_valid_cases_and_lists_skipped_ones(source, convert, expected_errors):
    dataset = convert("atlas", source, "--skip-bad")

    assert dataset.list_images("labelsTr") == ["sub-r002s001.nii.gz"]
    skipped = dataset.load_rows("skipped.csv")
    assert skipped.keys() == expected_errors.keys()
    assert all(message in skipped[case]["cause"] for case, message in expected_errors.items())


def test_wrong_source_error_shows_expected_file_name(source, convert_expecting_error):
    assert "expected a file like sub-strokecase0001" in convert_expecting_error("isles2022", write_atlas_r2(source))


def test_source_without_masks_suggests_images_only(source, convert_expecting_error):
    for mask in write_atlas_r2(source).rglob("*mask.nii.gz"):
        mask.unlink()
    assert "--images-only" in convert_expecting_error("atlas", source)

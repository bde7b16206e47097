import shlex

import numpy as np
import openpyxl
import pytest

from tests.support.analytic_head import make_analytic_head, make_rigid_affine
from tests.support.commands import run
from tests.support.release_layouts import list_isles_paths
from tests.support.synthetic_scans import (
    load_stored_voxels,
    make_lesion_block,
    make_noise_scan,
    save_named_scans,
    save_test_nifti,
)


@pytest.mark.parametrize("layout", ["zenodo", "rawdata", "kaggle"])
def test_each_layout_gives_dwi_then_adc(source, convert, layout):
    save_named_scans(source / "ISLES-2022" / "ISLES-2022", list_isles_paths(1, layout) + list_isles_paths(115, layout))

    dataset = convert("isles2022", source)

    assert dataset.directory.name == "Dataset001_ISLES2022"
    description = dataset.load_json("dataset.json")
    assert description["channel_names"] == {"0": "DWI", "1": "ADC"}
    assert description["overwrite_image_reader_writer"] == "NibabelIOWithReorient"
    for channel, name in enumerate(list_isles_paths(115, layout)[:2]):
        assert np.array_equal(
            load_stored_voxels(dataset.get_image_path("sub-strokecase0115", channel)), make_noise_scan(name)
        )
    assert np.array_equal(load_stored_voxels(dataset.get_mask_path("sub-strokecase0115")), make_lesion_block())


@pytest.mark.parametrize("share_flair", [True, False])
def test_suspected_duplicates_share_a_fold_only_if_flair_matches(source, convert, share_flair):
    save_named_scans(source, [name for number in (1, 90, 169) for name in list_isles_paths(number)])
    if share_flair:
        save_test_nifti(source / list_isles_paths(169)[2], make_noise_scan(list_isles_paths(90)[2]))
    folds = convert("isles2022", source).load_column("fold")
    assert (folds["sub-strokecase0090"] == folds["sub-strokecase0169"]) == share_flair


def test_center_table_gives_sites(source, tmp_path, convert):
    save_named_scans(source, [name for number in (1, 2, 3) for name in list_isles_paths(number)])
    workbook = openpyxl.Workbook()
    for row in [
        ("case", "center"),
        ("sub-strokecase0001", 1.0),
        ("sub-strokecase0002", 2.0),
        ("sub-strokecase0003", 1.0),
    ]:
        workbook.active.append(row)
    workbook.active["B150"].number_format = "0.0"
    workbook.save(source / "center_ids.xlsx")

    discovered = convert("isles2022", source, "--folds-by-site")
    explicit = convert(
        "isles2022", source, "--centers", (source / "center_ids.xlsx").rename(tmp_path / "c.xlsx"), dataset_id=2
    )

    assert (
        list(discovered.load_column("site").values()) == list(explicit.load_column("site").values()) == ["1", "2", "1"]
    )


@pytest.mark.slow
def test_flair_registration_is_identical_for_training_and_prediction(source, convert, convert_images):
    dwi, flair = (
        make_analytic_head("dwi", (3, 3, 3)),
        make_analytic_head("flair", (2, 2, 5), make_rigid_affine((5, -4, 7), (6, -5, 4))),
    )
    for number, layout, flair_voxels in (
        (1, "rawdata", flair.voxels),
        (2, "zenodo", make_noise_scan(2, flair.voxels.shape)),
    ):
        names = [source / name for name in list_isles_paths(number, layout)]
        save_test_nifti(names[0], dwi.voxels, dwi.affine)
        save_test_nifti(names[1], dwi.voxels / 1000, dwi.affine)
        save_test_nifti(names[2], flair_voxels, flair.affine)
        save_test_nifti(names[3], (dwi.voxels > 700).astype(np.uint16), dwi.affine)

    dataset = convert("isles2022", source, "--flair", "--skip-bad")
    names[2].unlink()
    new_scans = convert_images("isles2022", source, "-d", 1, "--skip-bad")

    registered = dataset.get_image_path("sub-strokecase0001", 2)
    assert (
        np.corrcoef(load_stored_voxels(registered).ravel(), make_analytic_head("flair", (3, 3, 3)).voxels.ravel())[0, 1]
        > 0.99
    )
    assert "FLAIR: registered" in dataset.load_rows()["sub-strokecase0001"]["repairs"]
    assert "FLAIR.nii.gz: registration failed" in dataset.load_rows("skipped.csv")["sub-strokecase0002"]["cause"]
    assert (new_scans.directory / registered.name).read_bytes() == registered.read_bytes()
    assert "the FLAIR file is missing" in new_scans.load_rows("skipped.csv")["sub-strokecase0002"]["cause"]


@pytest.mark.slow
def test_suggested_predict_command_succeeds(trained, preprocessed, convert_images):
    new_scans = convert_images(
        "isles2022", preprocessed / "phantoms" / "sub-strokecase0001", "-m", trained.get_model_directory()
    )

    stdout = run(*shlex.split(new_scans.stdout.splitlines()[-1]))

    assert load_stored_voxels(new_scans.directory.with_name("new scans_predicted") / "sub-strokecase0001.nii.gz").any()
    assert "cases.csv" not in stdout

"""Defects with an unambiguous fix are repaired, and the repair is recorded."""

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

from dataset_conversion.contact_sheet import TILE_PIXELS, TILES_PER_ROW
from tests.support.release_layouts import write_source_table
from tests.support.synthetic_scans import (
    AFFINE,
    VOXEL_ML,
    VOXEL_ORDERS,
    load_stored_voxels,
    load_world_points,
    make_lesion_block,
    make_mirrored_affine,
    make_noise_scan,
    make_shifted_affine,
    save_test_nifti,
)


def test_single_foreground_value_is_mapped_to_1(source, convert):
    masks = {str(value): make_lesion_block() * np.float64(value) for value in (0.01, 0.99999998, 1.00000006, 255)}
    masks["nan"] = np.where(make_lesion_block(), 1, np.nan)
    scaled = nib.Nifti1Image(make_lesion_block() * np.uint16(65535), AFFINE)
    scaled.header.set_slope_inter(1 / 65535, 0)
    masks["scaled"] = source / "scaled.nii.gz"
    nib.save(scaled, masks["scaled"])
    cases = {name: {"mask": mask} for name, mask in masks.items()}

    dataset = convert("table", write_source_table(source, cases | {"empty": {"mask": make_lesion_block(0)}}))

    rows = dataset.load_rows()
    for name in masks:
        assert np.array_equal(load_stored_voxels(dataset.get_mask_path(name)), make_lesion_block())
        assert float(rows[name]["lesion_ml"]) == pytest.approx(12 * VOXEL_ML)
    assert rows["0.01"]["repairs"] == "mask: set the foreground of 0.01 to 1"
    assert (rows["empty"]["set"], rows["empty"]["lesion_count"]) == ("train", "0")
    assert "Empty masks, kept: empty\n" in dataset.stdout


@pytest.mark.slow
def test_lesion_position_is_invariant_to_voxel_order(source, convert):
    bright = make_noise_scan("one head") + 5000 * make_lesion_block().astype(np.float32)
    expected = load_world_points(save_test_nifti(source / "expected.nii.gz", make_lesion_block()))
    mask_orders = np.random.default_rng(0).permutation(VOXEL_ORDERS)
    cases = {
        f"order{index:02d}": {
            "image": save_test_nifti(source / f"image{index}.nii.gz", bright, order=image_order),
            "mask": save_test_nifti(source / f"mask{index}.nii.gz", make_lesion_block(), order=mask_order),
        }
        for index, (image_order, mask_order) in enumerate(zip(VOXEL_ORDERS, mask_orders, strict=True))
    }

    dataset = convert("table", write_source_table(source, cases))

    assert len(dataset.load_rows()) == 48
    for name, files in cases.items():
        assert np.allclose(load_world_points(dataset.get_mask_path(name)), expected, atol=1e-3)
        assert np.array_equal(
            load_stored_voxels(dataset.get_mask_path(name)), load_stored_voxels(dataset.get_image_path(name)) > 5000
        )
        assert np.allclose(nib.load(dataset.get_image_path(name)).affine, nib.load(files["image"]).affine, atol=1e-5)
    assert set(dataset.load_column("group").values()) == {"order00"}

    with Image.open(dataset.directory / "contact_sheets" / "sheet_001.png") as sheet:
        red, green, _ = np.asarray(sheet, dtype=int).transpose(2, 0, 1)
    columns = np.nonzero(red > green + 40)[1] % ((red.shape[1] + 4) // TILES_PER_ROW)
    assert len(columns) > 48 and (columns > TILE_PIXELS / 2).all(), "the left hemisphere is drawn on the right"


def test_header_and_voxel_defects_are_repaired(source, convert):
    sheared = AFFINE.copy()
    sheared[0, 2] += 0.1
    unsheared = nib.Nifti1Image(make_lesion_block(), sheared).get_qform()
    holes = make_noise_scan("holes").astype(np.float64)
    holes[0, 0, :4] = (np.nan, np.inf, -np.inf, np.nan)
    cases = {
        "rounded": {"mask": save_test_nifti(source / "a.nii", make_lesion_block(), AFFINE.round(3))},
        "stale_qform": {"mask": save_test_nifti(source / "b.nii", make_lesion_block(), qform=make_mirrored_affine())},
        "stale_sform": {
            "mask": save_test_nifti(source / "c.nii", make_lesion_block(), make_shifted_affine(30), qform=AFFINE)
        },
        "sheared": {
            "image": save_test_nifti(source / "d.nii", make_noise_scan("d"), sheared),
            "mask": save_test_nifti(source / "e.nii", make_lesion_block(), unsheared),
        },
        "four_axes": {"image": make_noise_scan("e")[..., None], "mask": make_lesion_block()[..., None]},
        "holes": {"image": holes},
    }

    dataset = convert("table", write_source_table(source, cases))

    for name in cases:
        assert np.array_equal(load_stored_voxels(dataset.get_mask_path(name)), make_lesion_block())
        assert np.array_equal(
            nib.load(dataset.get_mask_path(name)).affine, nib.load(dataset.get_image_path(name)).affine
        )
        assert (
            sitk.ReadImage(dataset.get_image_path(name)).GetOrigin()
            == sitk.ReadImage(dataset.get_mask_path(name)).GetOrigin()
        )
    assert load_stored_voxels(dataset.get_image_path("holes"))[0, 0, :5].tolist() == [0, 0, 0, 0, holes[0, 0, 4]]
    repairs = dataset.load_column("repairs")
    assert repairs["rounded"].endswith("mask: took the reference image's affine for the same grid")
    assert repairs["stale_qform"] == "mask: qform and sform disagree"
    assert repairs["stale_sform"].startswith("mask: qform and sform disagree; mask: took")
    assert "T1: kept a sheared sform" in repairs["sheared"]
    assert "T1: dropped a fourth axis" in repairs["four_axes"]
    assert repairs["holes"] == "T1: set 4 non-finite voxels to 0"

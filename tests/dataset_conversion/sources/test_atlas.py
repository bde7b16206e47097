import shutil

import nibabel as nib
import numpy as np
import pytest

from tests.support.release_layouts import list_atlas_r2_paths, write_atlas_r2
from tests.support.synthetic_scans import (
    load_stored_voxels,
    make_lesion_block,
    make_noise_scan,
    save_named_scans,
    save_test_nifti,
)


def test_r1_1_merges_lesion_files_and_groups_time_points(source, convert):
    visits = ["Site1/031806/t01/031806", "Site8/031948/t01/031948", "Site8/031948/t02/031948"]
    kinds = ("t1w_deface_stx", "LesionSmooth_stx")
    root = save_named_scans(source / "ATLAS_R1.1", [f"{visit}_{kind}.nii.gz" for visit in visits for kind in kinds])
    second = np.zeros_like(make_lesion_block())
    second[9, 9:11, 1] = (120, 255)
    save_test_nifti(root / f"{visits[0]}_LesionSmooth_1_stx.nii.gz", second)
    save_test_nifti(root / "mni_icbm152_t1_tal_nlin_sym_09c.nii.gz", make_noise_scan("template"))

    dataset = convert("atlas", source)

    assert dataset.load_json("dataset.json")["release"] == "ATLAS R1.1"
    assert dataset.load_column("site") == {"031806_t01": "Site1", "031948_t01": "Site8", "031948_t02": "Site8"}
    assert np.array_equal(load_stored_voxels(dataset.get_mask_path("031806_t01")), make_lesion_block() | (second > 0))
    assert dataset.load_rows()["031806_t01"]["lesion_count"] == "2"
    folds = sorted(fold["val"] for fold in dataset.load_json("splits_final.json"))
    assert folds == [["031806_t01"], ["031948_t01", "031948_t02"]]


def test_r1_2_is_found_in_nested_zips(source, tmp_path, convert):
    for part, cases in ((1, ["c0003s0008t01"]), (2, ["c0011s0002t01", "c0011s0002t02"])):
        kinds = ("t1w_stx", "LesionSmooth_stx", "LesionSmooth_1_stx")
        names = [f"{case[:5]}/{case}/{case}_{kind}.nii.gz" for case in cases for kind in kinds]
        shutil.make_archive(
            tmp_path / f"parts/standard_part{part}", "zip", save_named_scans(tmp_path / str(part), names)
        )
    shutil.make_archive(tmp_path / "outer/standard_MNI", "zip", tmp_path / "parts")
    archive = shutil.make_archive(source / "ATLAS R 1.2", "zip", tmp_path / "outer")

    dataset = convert("atlas", archive)

    assert dataset.load_json("dataset.json")["release"] == "ATLAS R1.2"
    assert list(dataset.load_column("subject").values()) == ["c0003s0008", "c0011s0002", "c0011s0002"]
    assert list(dataset.load_column("site").values()) == ["c0003", "c0011", "c0011"]
    inside = "standard_MNI.zip/standard_part1.zip/c0003/c0003s0008t01/c0003s0008t01_t1w_stx.nii.gz"
    assert dataset.load_rows()["c0003s0008t01"]["source_T1"] == f"{archive}/{inside}"


@pytest.mark.parametrize(
    ("training", "testing"),
    [
        ("ATLAS_2/Training/R001", "ATLAS_2/Testing/R005"),
        ("data/train/derivatives/ATLAS", "data/test/derivatives/ATLAS"),
    ],
)
def test_r2_0_unlabelled_cases_go_to_images_ts(source, convert, training, testing):
    names = list_atlas_r2_paths("r001s001", training) + list_atlas_r2_paths("r005s016", testing, mask=False)
    save_named_scans(source / "a" / "b", [*names, "MNI152NLin2009aSym.nii.gz"])
    save_named_scans(source / "__MACOSX", names)
    image = source / "a" / "b" / names[0]
    image.with_name(f"._{image.name}").write_bytes(b"\0\5\26\7")

    dataset = convert("atlas", source)

    assert dataset.load_json("dataset.json")["release"] == "ATLAS R2.0"
    assert dataset.list_images("imagesTr") == ["sub-r001s001_0000.nii.gz"]
    assert dataset.list_images("imagesTs") == ["sub-r005s016_0000.nii.gz"]
    assert dataset.load_column("site") == {"sub-r001s001": "R001", "sub-r005s016": "R005"}
    assert "Liew" in (dataset.directory / "CITATION.txt").read_text()
    assert "nnUNetv2_train 1 2d all" in dataset.stdout


@pytest.mark.parametrize(
    ("release", "directory", "subject", "space", "image"),
    [
        ("R2.1 raw", "Training_Raw/R052", "r052s034", "orig", "desc-brain_T1w"),
        ("R2.1 preprocessed", "Training_Preprocessed/R001", "r001s001", "MNI152NLin2009aSym", "desc-brainnorm_T1w"),
        ("R3.0 raw", "renamed/SOOP", "soop1737", "orig", "desc-brain_T1w"),
        ("R3.0 preprocessed", "ATLAS3_Preprocessed/R001", "r001s001", "MNI152NLin2009aSym", "desc-brainnorm_T1w"),
    ],
)
def test_r2_1_and_r3_0_layouts_are_identified(source, convert, release, directory, subject, space, image):
    save_named_scans(source, list_atlas_r2_paths(subject, directory, space=space, image=image, label="lesion"))

    dataset = convert("atlas", source)

    assert dataset.load_json("dataset.json")["release"] == f"ATLAS {release}"
    assert dataset.load_column("site") == {f"sub-{subject}": directory.split("/")[1]}


def test_mixed_releases_are_rejected(source, convert_expecting_error):
    save_named_scans(write_atlas_r2(source), ["Site1/031806/t01/031806_t1w_deface_stx.nii.gz"])
    assert "several ATLAS releases" in convert_expecting_error("atlas", source)


@pytest.mark.slow
def test_real_scans_are_converted_losslessly(source, convert, real_data):
    originals = {}
    for number, image in enumerate(sorted((real_data / "arc").glob("*_T1w.nii.gz"))):
        files = originals[f"sub-r001s00{number}"] = (image, image.with_name(image.name.replace("T1w", "mask")))
        for name, file in zip(list_atlas_r2_paths(f"r001s00{number}", "Training/R001"), files, strict=True):
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            (source / name).symlink_to(file)

    dataset = convert("atlas", source)

    assert len(dataset.load_rows()) == 3
    for case, files in originals.items():
        for written, original in zip((dataset.get_image_path(case), dataset.get_mask_path(case)), files, strict=True):
            assert np.array_equal(load_stored_voxels(written), load_stored_voxels(original))
            assert np.allclose(nib.load(written).affine, nib.load(original).affine, atol=1e-4)

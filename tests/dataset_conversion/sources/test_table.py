import shutil
from pathlib import Path

import numpy as np

from tests.support.release_layouts import write_source_table
from tests.support.synthetic_scans import (
    load_stored_voxels,
    make_lesion_block,
    make_noise_scan,
    make_shifted_affine,
    save_named_scans,
    save_test_nifti,
)

FILES = [f"scans/{case}_{kind}.nii.gz" for case in ("007", "010") for kind in ("dwi", "adc", "mask")]


def write_table_lines(source, *lines):
    save_named_scans(source, FILES)
    (source / "table.csv").write_text("\n".join(lines))
    return source / "table.csv"


def test_excel_csv_dialect_is_read(source, tmp_path, convert):
    lines = [
        "Stroke cohort, 2024;;;;;;",
        ";;;;;;",
        "Case;DWI;ADC; Mask ;SUBJECT;Site;Remarks;",
        r'007;scans\007_dwi.nii.gz;scans\007_adc.nii.gz;scans\007_mask.nii.gz;001;"Zürich; USZ";',
        "",
        "010;scans/010_dwi.nii.gz;scans/010_adc.nii.gz;;002;=1+1;moved, twice;",
    ]
    (save_named_scans(source, FILES) / "table.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")

    dataset = convert("table", shutil.make_archive(tmp_path / "cohort", "zip", source), "--name", "Cohort")

    assert dataset.directory.name == "Dataset001_Cohort"
    assert dataset.load_json("dataset.json")["channel_names"] == {"0": "DWI", "1": "ADC"}
    assert "Columns copied to cases.csv: Remarks" in dataset.stdout
    assert dataset.load_column("subject") == {"007": "001", "010": "002"}
    assert dataset.load_column("site") == {"007": "Zürich; USZ", "010": "'=1+1"}
    assert dataset.load_column("set") == {"007": "train", "010": "unlabelled"}


def test_every_invalid_row_is_reported(source, convert_expecting_error):
    files = "scans/007_dwi.nii.gz,scans/007_mask.nii.gz"
    rows = [f"../up,{files},p", f"a,{files},p", f"A,{files},p", f"b,{files},", "c,gone.nii,,p", f"good,{files},p"]

    stdout = convert_expecting_error("table", write_table_lines(source, "case,dwi,mask,subject", *rows))

    assert "line 2: the case '../up' must be" in stdout
    assert "line 4: the case 'A' is listed more than once" in stdout
    assert "line 5: the subject is blank" in stdout
    assert f"c: {source / 'gone.nii'}: no such file" in stdout
    assert "bad cases (5)" in stdout


def test_ambiguous_columns_require_channels_option(source, convert, convert_expecting_error):
    rows = [f"{case},{','.join(FILES[:3])},p1,{FILES[2]},t2.mnc" for case in ("007", "008")]
    path = write_table_lines(source, "case,dwi,adc,mask,patient,seg2,t2", *rows)

    stdout = convert_expecting_error("table", path, "--subject", "patient")
    dataset = convert("table", path, "--channels", "ADC", "dwi", "--subject", "patient")

    for warning in ("'seg2' seems to hold masks", "'t2' names images that"):
        assert warning in stdout
    assert dataset.load_json("dataset.json")["channel_names"] == {"0": "adc", "1": "dwi"}
    assert np.array_equal(load_stored_voxels(dataset.get_image_path("007")), make_noise_scan(FILES[1]))


def test_multi_value_mask_requires_label_mapping(source, convert, convert_expecting_error):
    mask = make_lesion_block(4).astype(np.float32)
    mask[:, 2:6] *= np.array([1, 1.9999999, 4, 5], np.float32)[:, None]
    path = write_source_table(source, {"a": {"mask": mask}})

    assert "the mask has 4 values (1, 2, 4, 5)" in convert_expecting_error("table", path)
    assert "values 4, 5 to a class" in convert_expecting_error("table", path, "--label", "acute=1,2")
    dataset = convert("table", path, "--label", "acute=1,2", "--label", "background=4", "--label", "old=5")

    assert dataset.load_json("dataset.json")["labels"] == {"background": 0, "acute": 1, "old": 2}
    assert load_stored_voxels(dataset.get_mask_path("a"))[1, 2:6, 6].tolist() == [1, 1, 0, 2]


def test_inconsistent_mask_values_require_label_mapping(source, convert_expecting_error):
    assert "1 in a, 2 in b" in convert_expecting_error(
        "table", write_source_table(source, {"a": {}, "b": {"mask": 2 * make_lesion_block()}})
    )


def test_new_scans_get_training_channel_order(
    source, nnunet_env, convert, convert_images, convert_expecting_error, tmp_path
):
    unrelated = Path(nnunet_env["nnUNet_raw"], "Dataset009_Unrelated")
    unrelated.mkdir()
    (unrelated / "dataset.json").write_text("{")
    training = write_table_lines(source, "case,dwi,adc,mask", f"007,{','.join(FILES[:3])}")
    convert("table", training)
    save_test_nifti(source / FILES[4], make_noise_scan(FILES[4]), order=[[1, -1], [0, 1], [2, -1]])
    swapped = source / "new.csv"
    swapped.write_text(f"case,ADC,DWI,mask\n010,{FILES[4]},{FILES[3]},not drawn yet")

    new_scans = convert_images("table", swapped)

    assert new_scans.list_images(".") == ["010_0000.nii.gz", "010_0001.nii.gz"]
    assert np.array_equal(load_stored_voxels(new_scans.directory / "010_0000.nii.gz"), make_noise_scan(FILES[3]))
    assert np.array_equal(load_stored_voxels(new_scans.directory / "010_0001.nii.gz"), make_noise_scan(FILES[4]))
    assert f"transrender predict -d 1 -i '{new_scans.directory}'" in new_scans.stdout

    convert("table", training, "--channels", "adc", "dwi", dataset_id=2)
    stdout = convert_expecting_error("table", swapped, "--images-only", "-o", tmp_path / "out", dataset_id=None)
    assert "name one with -d" in stdout


def test_new_scans_are_matched_to_model_channels_by_name(source, tmp_path, convert_images, convert_expecting_error):
    model = tmp_path / "sent" / "Dataset007_Stroke" / "nnUNetTrainerTransRender__nnUNetPlans__2d"
    (model / "fold_0").mkdir(parents=True)
    (model / "fold_0" / "checkpoint_final.pth").touch()
    (model / "dataset.json").write_text('{"channel_names": {"0": "DWI", "1": "ADC"}}')
    archive = shutil.make_archive(tmp_path / "my model", "zip", tmp_path / "sent")
    output = ("--images-only", "-o", tmp_path / "out")
    path = write_table_lines(source, "case,zadc,adc", f"007,{FILES[4]},{FILES[1]}")

    assert "their order is unknown" in convert_expecting_error("table", path, *output, dataset_id=None)
    assert "'DWI' is not among zadc, adc" in convert_expecting_error(
        "table", path, *output, "-m", model, dataset_id=None
    )

    new_scans = convert_images(
        "table", write_table_lines(source, "case,zadc,adc,dwi", f"007,{FILES[4]},{FILES[1]},{FILES[0]}"), "-m", archive
    )

    assert new_scans.list_images(".") == ["007_0000.nii.gz", "007_0001.nii.gz"]
    assert np.array_equal(load_stored_voxels(new_scans.directory / "007_0000.nii.gz"), make_noise_scan(FILES[0]))
    assert np.array_equal(load_stored_voxels(new_scans.directory / "007_0001.nii.gz"), make_noise_scan(FILES[1]))
    assert f"transrender predict -m '{archive}' -i" in new_scans.stdout


def test_channel_on_another_grid_requires_resample_option(source, convert, convert_expecting_error):
    path = write_table_lines(source, "case,dwi,adc,mask", f"007,{','.join(FILES[:3])}")
    save_test_nifti(source / FILES[1], make_noise_scan(1), make_shifted_affine(1))

    assert "007_adc.nii.gz: the grids differ" in convert_expecting_error("table", path)
    dataset = convert("table", path, "--resample", "adc")

    assert np.allclose(load_stored_voxels(dataset.get_image_path("007", 1))[1:], make_noise_scan(1)[:-1], atol=0.01)

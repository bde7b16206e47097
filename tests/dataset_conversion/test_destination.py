import json
import time
from pathlib import Path

import pytest

from tests.support.commands import run, start
from tests.support.release_layouts import write_atlas_r2, write_source_table


@pytest.mark.slow
def test_nnunet_plans_with_converted_splits_and_overwrite_deletes_them(
    source, nnunet_env, convert, convert_expecting_error
):
    write_atlas_r2(source, [f"r001s00{number}" for number in range(6)])
    first = convert("atlas", source)
    run("nnUNetv2_plan_and_preprocess", "-d", 1, "--verify_dataset_integrity", "--no_pp", "-npfp", 1, env=nnunet_env)
    preprocessed = Path(nnunet_env["nnUNet_preprocessed"]) / first.directory.name
    assert json.loads((preprocessed / "splits_final.json").read_text()) == first.load_json("splits_final.json")

    assert "ID 1 is in use" in convert_expecting_error("atlas", source)
    second = convert("atlas", source, "--overwrite", "--test-share", 0.2)

    assert len(second.list_images("labelsTr")) == 5
    assert list(preprocessed.parent.iterdir()) == []
    assert list(second.directory.parent.iterdir()) == [second.directory]


@pytest.mark.parametrize(
    ("variable", "file", "flags", "message"),
    [
        ("nnUNet_preprocessed", "Dataset001_ATLAS/splits_final.json", [], "ID 1 is in use"),
        ("nnUNet_raw", "Dataset001_Other/dataset.json", ["--overwrite"], "replaces only Dataset001_ATLAS"),
        ("nnUNet_results", "Dataset001_ATLAS/model/checkpoint_final.pth", ["--overwrite"], "trained models"),
    ],
)
def test_dataset_id_in_use_is_not_overwritten(
    source, nnunet_env, convert_expecting_error, variable, file, flags, message
):
    path = Path(nnunet_env[variable]) / file
    path.parent.mkdir(parents=True)
    path.write_text("[]")
    assert message in convert_expecting_error("atlas", write_atlas_r2(source), *flags)


def test_failed_overwrite_preserves_previous_dataset(source, convert, convert_expecting_error):
    convert("atlas", write_atlas_r2(source))
    next(source.rglob("*T1w.nii.gz")).write_bytes(b"not an image")
    assert "Nothing was written" in convert_expecting_error("atlas", source, "--overwrite")


def test_overwrite_never_deletes_source_files(nnunet_env, convert_expecting_error):
    path = write_source_table(Path(nnunet_env["nnUNet_raw"]) / "Dataset001_Table", {"a": {}})
    assert "would delete the source file" in convert_expecting_error("table", path, "--overwrite")


def test_images_only_requires_new_or_empty_directory(source, tmp_path, convert_images, convert_expecting_error):
    (tmp_path / "empty").mkdir()
    output = convert_images("atlas", write_atlas_r2(source), directory="empty")

    assert sorted(path.name for path in output.directory.iterdir() if path.is_dir()) == ["contact_sheets"]
    assert output.list_images(".") == ["sub-r001s001_0000.nii.gz", "sub-r001s002_0000.nii.gz"]
    assert "not an empty directory" in convert_expecting_error(
        "atlas", source, "--images-only", "-o", output.directory, dataset_id=None
    )


@pytest.mark.slow
def test_sigterm_leaves_no_files(source, nnunet_env):
    path = write_source_table(source, {"a": {}})
    path.write_text("case,T1,mask\n" + "".join(f"{case},a_t1.nii.gz,a_mask.nii.gz\n" for case in range(5000)))
    raw = Path(nnunet_env["nnUNet_raw"])

    process = start("transrender-convert", "table", path, "-d", 1, env=nnunet_env)
    while process.poll() is None and not any(raw.glob(".*/cases/*")):
        time.sleep(0.01)
    process.terminate()

    assert process.communicate()[0].endswith("interrupted\n")
    assert list(raw.iterdir()) == []


@pytest.mark.slow
def test_unset_nnunet_raw_is_reported_without_importing_torch(source):
    process = start("transrender-convert", "atlas", source, "-d", 1, env={"PYTHONPROFILEIMPORTTIME": "1"})
    stdout, _ = process.communicate()
    assert process.returncode != 0
    assert "set the variable nnUNet_raw" in stdout
    assert "| dataset_conversion.cli" in stdout and " torch\n" not in stdout

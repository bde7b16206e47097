import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from dataset_conversion.collection import ConversionError, SourceCase
from dataset_conversion.splits import TRAINING_ONLY, SplitOptions, group_converted_cases, make_split
from nnunetv2_transrender.models.trained_model import ModelIdentity
from nnunetv2_transrender.outputs.mask_directory import MaskDirectory, MaskProvenance
from tests.support.converter import make_converted_case
from tests.support.release_layouts import write_source_table
from tests.support.synthetic_scans import (
    load_stored_voxels,
    make_lesion_block,
    make_noise_scan,
    save_test_nifti,
)


def make_case_specs(indices):
    return {f"c{index:02d}": {"mask": make_lesion_block(1 + index % 9)} for index in indices}


def load_partitions(output):
    """Return the set and the fold of each case in cases.csv."""
    return {name: (row["set"], row["fold"]) for name, row in output.load_rows().items()}


def write_unreviewed_prediction(directory, name):
    """Write a mask with a model's provenance to `directory`, and return its path."""
    masks = MaskDirectory(directory)
    with masks.stage_files() as staged:
        save_test_nifti(staged / f"{name}.nii.gz", make_lesion_block())
        masks.commit_files(
            name, staged, [f"{name}.nii.gz"], MaskProvenance(model=ModelIdentity(id="1", name="m", folds=("0",))), False
        )
    return directory / f"{name}.nii.gz"


@pytest.mark.parametrize("indices", [range(14), range(10, 14)], ids=["all", "new only"])
def test_extend_preserves_base_partitions(convert_in_process, source, verify_integrity, indices):
    base = convert_in_process(
        1, "table", write_source_table(source, make_case_specs(range(10))), "--test-share", 0.2, "--name", "Mine"
    )
    extended = convert_in_process(2, "table", write_source_table(source, make_case_specs(indices)), "--extend", 1)

    verify_integrity(str(extended.directory), 1)
    assert extended.directory.name == "Dataset002_Mine" and "New: 4." in extended.stdout
    assert load_partitions(base).items() < load_partitions(extended).items()
    assert extended.list_images("labelsTs") == base.list_images("labelsTs")
    assert sorted(len(fold["val"]) for fold in extended.load_json("splits_final.json")) == [2, 2, 2, 3, 3]
    for file in base.directory.glob("*T[rs]/*"):
        assert np.array_equal(
            load_stored_voxels(file), load_stored_voxels(extended.directory / file.relative_to(base.directory))
        )


def test_reconversion_without_extend_suggests_extend(convert_in_process, source):
    convert_in_process(1, "table", write_source_table(source, make_case_specs(range(10))))
    output = convert_in_process(2, "table", write_source_table(source, make_case_specs(range(14))))
    assert "convert again with --extend 1" in output.stdout


@pytest.mark.parametrize("seed", range(30))
def test_repeated_extension_preserves_partitions_and_groups(seed):
    rng, by_site = np.random.default_rng(seed), seed % 3 == 0
    subjects = [0, 1, 2, 3, *rng.integers(15, size=26)]
    cohort = [
        make_converted_case(SourceCase(f"c{n}", f"s{s}", f"h{s % 7}"), rng.lognormal(), [])
        for n, s in enumerate(subjects)
    ]
    base_partitions = {}
    for size in (rng.integers(4, 8), 12, 13, 30):
        options = SplitOptions(0.2 * (not base_partitions), by_site, seed, base_partitions)
        split = make_split(group_converted_cases(cohort[:size]), options)

        assert base_partitions.items() <= split.partitions.items() and len(split.partitions) == size
        subject_partitions = {(item.case.subject, split.partitions[item.case.name]) for item in cohort[:size]}
        assert len(subject_partitions) == len(set(subjects[:size]))
        validated = [item.case for item in cohort[:size] if item.case.name not in split.test]
        site_partitions = {(case.site, split.partitions[case.name]) for case in validated}
        assert not by_site or len(site_partitions) == len({case.site for case in validated})
        base_partitions = split.partitions


def test_training_only_patient_is_never_validated():
    cohort = group_converted_cases(
        [make_converted_case(SourceCase(name, name[0]), 1.0, []) for name in ("a1", "a2", "b", "c")]
    )
    assert make_split(cohort, SplitOptions(base_partitions={"a1": TRAINING_ONLY})).folds == [["b"], ["c"]]
    with pytest.raises(ConversionError, match=r"one patient, but .* a1 in fold 0 and a2 in fold 1"):
        make_split(cohort, SplitOptions(base_partitions={"a1": 0, "a2": 1}))


def test_preprocessed_splits_take_precedence(convert_in_process, source, nnunet_env):
    base = convert_in_process(1, "table", write_source_table(source, make_case_specs(range(3))))
    (preprocessed := Path(nnunet_env["nnUNet_preprocessed"], base.directory.name)).mkdir()
    (preprocessed / "splits_final.json").write_text(json.dumps(edited := base.load_json("splits_final.json")[::-1]))

    extended = convert_in_process(2, "table", write_source_table(source, make_case_specs([3])), "--extend", 1)

    assert [fold["val"] for fold in extended.load_json("splits_final.json")] == [
        *(fold["val"] for fold in edited),
        ["c03"],
    ]


def test_only_reviewed_masks_are_converted(convert_in_process, source, tmp_path):
    masks = {name: write_unreviewed_prediction(tmp_path / "masks", name) for name in "abcd"}
    table_path = write_source_table(source, {name: {} for name in "abcd"})
    table_path.write_text("case,T1\n" + "".join(f"{name},{name}_t1.nii.gz\n" for name in "abcd"))
    with pytest.raises(SystemExit, match=r"unreviewed prediction.*transrender accept"):
        convert_in_process(1, "table", table_path, "--masks", tmp_path / "masks")

    save_test_nifti(masks["a"], make_lesion_block(5))
    MaskDirectory(tmp_path / "masks").accept_masks(["b"])
    base = convert_in_process(1, "table", table_path, "--masks", tmp_path / "masks")
    assert list(base.load_rows()) == ["a", "b"] and "unreviewed predictions: 2 cases: c, d" in base.stdout
    assert all(base.load_column("fold").values())

    save_test_nifti(masks["a"], make_lesion_block(7))
    table_path.write_text("case,T1,mask\n" + "".join(f"{name},{name}_t1.nii.gz,{masks[name]}\n" for name in "ac"))
    extended = convert_in_process(2, "table", table_path, "--extend", 1)
    assert extended.list_images("labelsTr") == ["a.nii.gz", "b.nii.gz"]
    assert np.array_equal(load_stored_voxels(extended.get_mask_path("a")), make_lesion_block(7))


def test_unreviewed_table_mask_is_training_only(convert_in_process, source, tmp_path):
    table_path = write_source_table(source, make_case_specs(range(3)))
    shutil.move(source / "c00_mask.nii.gz", tmp_path)
    mask = write_unreviewed_prediction(tmp_path / "masks", "c00")
    table_path.write_text(table_path.read_text().replace("c00_mask.nii.gz", str(mask)))
    base = convert_in_process(1, "table", table_path)
    assert base.load_column("unreviewed")["c00"] == "yes" and "uncorrected predictions" in base.stdout

    save_test_nifti(mask, make_lesion_block(6))
    extended = convert_in_process(2, "table", table_path, "--extend", 1)
    assert load_partitions(extended)["c00"] == load_partitions(base)["c00"] == ("train", "")
    assert not extended.load_column("unreviewed")["c00"]


def test_extend_preserves_label_numbers(convert_in_process, source):
    def write_masks(**values):
        return write_source_table(
            source, {name: {"mask": value * make_lesion_block()} for name, value in values.items()}
        )

    labels = "--label", "core=7", "--label", "oedema=3"
    convert_in_process(1, "table", write_masks(a=7, b=3), *labels)
    numbered = convert_in_process(2, "table", write_masks(c=2), "--extend", 1)
    mapped = convert_in_process(3, "table", write_masks(d=7), "--extend", 2, *labels)

    assert numbered.load_json("dataset.json")["labels"] == {"background": 0, "core": 1, "oedema": 2}
    assert [load_stored_voxels(mapped.get_mask_path(name)).max() for name in "abcd"] == [1, 2, 2, 1]
    with pytest.raises(SystemExit, match="must give the classes of Dataset001_Table: core, oedema"):
        convert_in_process(4, "table", source / "table.csv", "--extend", 1, "--label", "lesion=7")


def test_base_case_cannot_be_skipped_or_replaced(convert_in_process, source):
    convert_in_process(1, "table", write_source_table(source, make_case_specs(range(2))))
    other_scan = write_source_table(source, {"c00": {"image": make_noise_scan("someone else")}})
    with pytest.raises(SystemExit, match="another scan under the name of case c00"):
        convert_in_process(2, "table", other_scan, "--extend", 1)
    blank_scan = write_source_table(source, {"c00": {"image": 0 * make_noise_scan(0)}})
    with pytest.raises(SystemExit, match="cannot be skipped; c00"):
        convert_in_process(2, "table", blank_scan, "--extend", 1, "--skip-bad")
    with pytest.raises(SystemExit, match="one dataset 9 in nnUNet_raw, and found 0"):
        convert_in_process(2, "table", source / "table.csv", "--extend", 9)

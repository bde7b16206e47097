import shutil

import numpy as np
import pytest

from tests.support.synthetic_scans import load_stored_voxels, make_noise_scan, save_named_scans


def test_bids_tree_converts_with_participant_columns_and_preferred_masks(convert_in_process, source, verify_integrity):
    scans = [f"sub-{n}/{part}" for n in "123" for part in (f"anat/sub-{n}_T1w", f"dwi/sub-{n}_run-1_trace")]
    scans += [f"sub-1/dwi/sub-1_run-{suffix}" for suffix in ("1_ADC", "2_trace", "2_ADC")] + [
        "sub-2/dwi/sub-2_run-1_ADC"
    ]
    masks = ["a/sub-1/dwi/sub-1_run-2_label-lesion", "a/sub-2/dwi/sub-2_desc-brain", "a/sub-2/dwi/sub-2_desc-ann"]
    masks += ["a/sub-2/dwi/sub-2_desc-bob"]
    save_named_scans(
        source, [f"{name}.nii.gz" for name in scans] + [f"derivatives/{name}_mask.nii.gz" for name in masks]
    )
    (source / "participants.tsv").write_text("participant_id\tsite\tage\nsub-1\tBern\t60\n")
    archive = shutil.make_archive(source.with_name("tree"), "zip", source)

    with pytest.raises(SystemExit, match="found the channels DWI ADC T1; choose with"):
        convert_in_process(1, "bids", source)
    with pytest.raises(SystemExit, match=r"sub-2: 2 mask files .*--prefer desc-ann"):
        convert_in_process(1, "bids", source, "--channels", "dwi", "adc")
    output = convert_in_process(1, "bids", archive, "--channels", "dwi", "adc", "--prefer", "sub-2_desc-bob")

    verify_integrity(str(output.directory), 1)
    assert [(name, row["site"], row["age"]) for name, row in output.load_rows().items()] == [
        ("sub-1", "Bern", "60"),
        ("sub-2", "", ""),
    ]
    assert np.array_equal(
        load_stored_voxels(output.get_image_path("sub-1", 1)), make_noise_scan("sub-1/dwi/sub-1_run-2_ADC.nii.gz")
    )

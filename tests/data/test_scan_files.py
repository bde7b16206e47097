import pytest

from nnunetv2_transrender.data.scan_files import discover_cases


def create_and_discover_cases(directory, names, channels):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
    cases, unused = discover_cases(directory, channels)
    listing = {case.name: [str(path.relative_to(directory)) for path in case.files] for case in cases}
    return listing, [path.name for path in unused]


def test_channel_naming_schemes_can_be_mixed_in_one_directory(tmp_path):
    cases = {
        "a": ["a_0000.NII", "a_0001.mha"],
        "b": ["b_dwi.nii.gz", "b-ADC.nrrd"],
        "c_0001": ["c_0001/c_DWI.nii", "c_0001/adc"],
        tmp_path.name: ["dwi.mhd", "adc.mhd"],
    }
    names = [name.replace("/adc", "/adc/1.dcm") for paths in cases.values() for name in paths]
    extra = ["b_dwi.bval", "dwi.zraw", "._a_0000.nii", "b_flair.nii", "notes.txt", "old/notes.txt"]
    assert create_and_discover_cases(tmp_path, names + extra, ["DWI", "ADC"]) == (
        cases,
        ["b_flair.nii", "notes.txt", "old"],
    )


@pytest.mark.parametrize("channels", [["T1"], []])
def test_single_channel_needs_no_suffix(tmp_path, channels):
    assert create_and_discover_cases(tmp_path, ["a.nii", "b/1.dcm"], channels) == ({"a": ["a.nii"], "b": ["b"]}, [])
    assert create_and_discover_cases(tmp_path, ["c_0000.nii"], channels) == ({"c": ["c_0000.nii"]}, ["a.nii", "b"])

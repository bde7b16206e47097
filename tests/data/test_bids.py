import json
import random
from pathlib import Path

import numpy as np
import pytest

from dataset_conversion.sources import bids
from nnunetv2_transrender.data.bids_file import BidsFile, MaskKind
from nnunetv2_transrender.data.bids_names import find_masks, find_scans, group_by_session
from nnunetv2_transrender.data.bids_tree import BidsTree
from nnunetv2_transrender.data.dataset import Dataset
from nnunetv2_transrender.data.labels import Labels
from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.imaging.io import read_scan
from nnunetv2_transrender.outputs.bids_derivatives import BidsDerivative
from nnunetv2_transrender.outputs.mask_directory import MaskDirectory
from nnunetv2_transrender.tuning.postprocessing import filter_masks
from tests.support.bids_trees import create_files
from tests.support.release_layouts import list_isles_paths
from tests.support.synthetic_scans import make_noise_scan, save_test_nifti


def build_session(*suffixes):
    return [BidsFile.from_path(Path(f"sub-1_{suffix}.nii.gz")) for suffix in suffixes]


def read_listing(real_data, name):
    return [Path(line) for line in (real_data / "listings" / f"{name}.txt").read_text().splitlines()]


@pytest.mark.parametrize(
    ("suffixes", "prefer", "dwi", "adc"),
    [
        ("dwi sbref T1w", "", "dwi", "dwi"),
        ("dwi adc msk", "", "dwi", "adc"),
        ("rec-TRACE_dwi rec-ADC_dwi", "", "rec-TRACE_dwi", "rec-ADC_dwi"),
        ("dwi trace ADC expADC FA", "", "trace", "ADC"),
        ("acq-tracew_dwi acq-adc_dwi", "", "acq-tracew_dwi", "acq-adc_dwi"),
        ("dwi trace", "", "trace", "dwi"),
        ("trace", "", "trace", ""),
        ("part-mag_dwi part-phase_dwi", "", "part-mag_dwi", "part-mag_dwi"),
        ("run-1_dwi run-2_dwi", "", "run-1_dwi run-2_dwi", "run-1_dwi run-2_dwi"),
        ("run-1_trace run-2_dwi", "", "run-1_trace run-2_dwi", "run-2_dwi"),
        ("run-1_dwi run-2_dwi run-1_ADC run-2_ADC", "run-2", "run-2_dwi", "run-2_ADC"),
        ("run-1_dwi run-2_dwi run-1_ADC", "run-2", "run-2_dwi", "run-2_dwi"),
        ("run-1_dwi run-2_dwi", "sub-2_run-1 sub-1_run-2 run-1", "run-2_dwi", "run-2_dwi"),
        ("run-1_dwi", "run-2", "run-1_dwi", "run-1_dwi"),
        ("acq-headcoil_dwi acq-headcoil_ADC", "", "acq-headcoil_dwi", "acq-headcoil_ADC"),
        ("acq-epiTRACE_dwi acq-epiADC_dwi acq-eADC_dwi", "", "acq-epiTRACE_dwi", "acq-epiADC_dwi"),
        ("run-1_dwi run-2_ADC", "", "run-1_dwi", "run-1_dwi"),
        ("run-1_trace run-2_ADC", "", "run-1_trace", ""),
        ("run-1_trace run-01_ADC", "", "run-1_trace", "run-01_ADC"),
        ("acq-spine_trace acq-brain_dwi", "", "acq-spine_trace acq-brain_dwi", "acq-brain_dwi"),
        ("acq-spine_trace acq-brain_dwi", "acq-spine", "acq-spine_trace", ""),
        ("trace dir-AP_dwi", "", "trace", "dir-AP_dwi"),
        ("dwi dir-PA_dwi dir-PA_ADC", "dwi", "dwi", "dwi"),
        ("dwi dir-PA_dwi", "dir-PA", "dir-PA_dwi", "dir-PA_dwi"),
    ],
)
def test_diffusion_scans_match_every_naming_scheme_without_mixing_runs(suffixes, prefer, dwi, adc):
    files = build_session(*suffixes.split())
    assert find_scans(files, "dwi", prefer.split()) == build_session(*dwi.split())
    assert find_scans(files, "ADC", prefer.split()) == build_session(*adc.split())


def test_only_lesion_masks_are_classified_as_lesion_masks():
    lesions = build_session(
        "msk", "label-L_mask", "desc-manual_mask", "T1w_label-lesion_roi", "desc-lesion_dseg", "lesion-msk"
    )
    others = build_session(
        "desc-brain_mask", "label-WM_mask", "dseg", "lvo-msk", "label-lesion_probseg", "desc-brain_T1w"
    )
    assert {file for file in lesions + others if file.is_mask and file.mask_kind is MaskKind.LESION} == set(lesions)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "channels", "labelled_count", "single_mask_count"),
    [
        ("soop-ds004889", ("dwi", "adc", "flair"), 1456, 1455),  # sub-235 has only the acute and the chronic part
        ("arc-ds004884", ("T2",), 228, 228),
        ("atlas-r2.1-raw", ("T1",), 955, 955),
        ("atlas-r3.0-raw", ("t1w",), 1453, 1453),
    ],
)
def test_public_dataset_listings_yield_expected_cases(real_data, name, channels, labelled_count, single_mask_count):
    cases = [case for case in bids.find_cases(read_listing(real_data, name), channels).cases if case.masks]

    assert len(cases) == labelled_count
    assert sum(len(case.masks) == 1 for case in cases) == single_mask_count
    for case in cases:
        assert len({path for channel in channels for path in case.images[channel]}) == len(channels)
        if "arc" in name:
            assert case.masks[0].name == case.images["T2"][0].name.replace(".nii", "_desc-lesion_mask.nii")


def test_preferred_mask_type_has_no_fallback(real_data):
    masks = find_masks(
        filter(None, map(BidsFile.from_path, read_listing(real_data, "soop-ds004889"))), ["desc-lesionAcute"]
    )
    assert len(masks) == 1451 and all(mask.matches_filter("desc-lesionAcute") for (mask,) in masks.values())


@pytest.mark.slow
def test_prefer_hint_resolves_ambiguous_runs(real_data):
    files = [
        file for file in map(BidsFile.from_path, read_listing(real_data, "arc-ds004884")) if file and file.modality
    ]
    tree, channels = BidsTree(Path(), files), ["DWI", "ADC"]
    ambiguous = [case for case in tree.build_cases(channels)[0] if case.error]
    assert len(ambiguous) > 500

    sessions = group_by_session(files)
    for case in random.Random(0).sample(ambiguous, 50):
        assert all(file.path.name in case.error for file in sessions[case.name] if file.modality == "DWI")
        (resolved,), _ = BidsTree(Path(), sessions[case.name]).build_cases(channels, [case.error.split()[-1]])
        assert not resolved.error and resolved.scans["DWI"] == resolved.scans["ADC"]


@pytest.mark.parametrize("layout", ["zenodo", "rawdata"])
def test_isles_layout_loads_as_scans_and_as_masks(tmp_path, layout):
    create_files(tmp_path, list_isles_paths(1, layout) + list_isles_paths(2, layout))

    cases = Dataset.from_scans(tmp_path, ["DWI", "ADC", "FLAIR"]).cases
    masked = Dataset.from_masks(MaskDirectory(tmp_path / "derivatives").list_masks(), None).cases

    assert [case.name for case in cases] == ["sub-strokecase0001_ses-0001", "sub-strokecase0002_ses-0001"]
    assert [file.name.split("_")[-1].lower() for file in cases[0].files] == ["dwi.nii.gz", "adc.nii.gz", "flair.nii.gz"]
    assert [case.files for case in masked] == [case.files[:2] for case in cases]


def test_mask_is_paired_with_scan_from_its_name_or_sidecar(tmp_path):
    scans = [f"sub-{n}/anat/sub-{n}_{suffix}.nii.gz" for n in "abcd" for suffix in ("T1w", "run-1_T2w", "run-2_T2w")]
    suffixes = {"a": "run-2_T2w_desc-lesion", "b": "label-lesion", "c": "label-lesion", "d": "space-MNI152_T1w_label-L"}
    create_files(
        tmp_path, [*scans, *(f"derivatives/ours/sub-{n}/anat/sub-{n}_{e}_mask.nii.gz" for n, e in suffixes.items())]
    )
    sidecar = tmp_path / "derivatives/ours/sub-b/anat/sub-b_label-lesion_mask.json"
    sidecar.write_text(json.dumps({"Sources": ["bids:raw:sub-b/anat/sub-b_run-1_T2w.nii.gz"]}))
    masks = MaskDirectory(tmp_path).list_masks()

    scan_names = [[file.name for file in case.files] for case in Dataset.from_masks(masks, None).cases]

    assert scan_names == [["sub-a_run-2_T2w.nii.gz"], ["sub-b_run-1_T2w.nii.gz"], [], []]
    with pytest.raises(TransRenderError, match=r"3 files match the mask of sub-c: .* --prefer T1w"):
        Dataset.from_masks(masks, tmp_path)


def test_masks_are_not_paired_with_scans_of_sibling_dataset(tmp_path):
    mask, scan = "sub-{0}/anat/sub-{0}_label-L_mask.nii", "sub-{0}/anat/sub-{0}_T1w.nii"
    create_files(tmp_path, [f"labels/{mask.format(1)}", f"other/{scan.format(1)}"])
    create_files(tmp_path, [f"atlas/R00{site}/{name.format(site)}" for site in (2, 3) for name in (mask, scan)])

    for directory, scan_counts in (("labels", [0]), ("atlas", [1, 1])):
        cases = Dataset.from_masks(MaskDirectory(tmp_path / directory).list_masks(), None).cases
        assert [len(case.scans) for case in cases] == scan_counts


def test_tsv_metadata_becomes_case_columns(tmp_path):
    create_files(tmp_path, [f"sub-{n}/ses-{s}/anat/sub-{n}_ses-{s}_T1w.nii" for n, s in ("1a", "1b", "2a", "3a")])
    create_files(
        tmp_path, ["sub-4/ses-a/func/sub-4_ses-a_bold.nii", "derivatives/x/sub-1/ses-a/anat/sub-1_ses-a_T1w.nii"]
    )
    rows = ["participant_id\tAge\tgroup", "sub-1\t70\tcontrol", "sub-2\tn/a\tcontrol", "sub-3\t50\tx", "sub-3\t51\tx"]
    (tmp_path / "participants.tsv").write_text("\n".join(rows))
    (tmp_path / "sub-1/sub-1_sessions.tsv").write_text("session_id\tnihss\nses-a\t9\nses-b\t2\n")
    (tmp_path / "sub-1/ses-b/sub-1_ses-b_scans.tsv").write_text("filename\tacq_time\nanat/x.nii\t2025-01-02T10:00\n")

    dataset = Dataset.from_scans(tmp_path, ["T1"])

    assert [(case.error, case.columns) for case in dataset.cases] == [
        (None, {"age": "70", "table_group": "control", "nihss": "9"}),
        (None, {"age": "70", "table_group": "control", "nihss": "2", "acq_time": "2025-01-02T10:00"}),
        (None, {"age": "", "table_group": "control"}),
        (None, {"age": "", "table_group": "x"}),
    ]
    assert dataset.notes == ["Not predicted, as they have no T1: case sub-4_ses-a"]
    assert Dataset.from_scans(tmp_path, ["T1"], prefer=["ses-b", "rum-2"]).notes[1].endswith("matches --prefer rum-2")
    assert Dataset.from_scans(tmp_path / "sub-1", ["T1"]).cases == dataset.cases[:2]
    with pytest.raises(TransRenderError, match=r"No session .* has CT\. Its scans are: BOLD, T1"):
        Dataset.from_scans(tmp_path, ["CT"])


def test_case_directories_with_sub_prefix_are_not_bids(tmp_path):
    create_files(tmp_path, ["sub-1/sub-1_dwi.nii.gz", "sub-1/sub-1_adc.nii.gz", "sub-2/dwi.nii.gz", "sub-2/adc.nii.gz"])
    dataset = Dataset.from_scans(tmp_path, ["DWI", "ADC"])
    assert not dataset.tree and [(case.name, case.error) for case in dataset.cases] == [
        ("sub-1", None),
        ("sub-2", None),
    ]


@pytest.mark.parametrize(("plain", "other"), [("T1w", "ce-gad_T1w"), ("run-1_dwi", "dir-PA_run-1_dwi")])
def test_prefer_hint_selects_plain_file(tmp_path, plain, other):
    create_files(tmp_path, [f"sub-1/anat/sub-1_{name}.nii" for name in (plain, other)])
    channels = [plain.split("_")[-1]]
    error = Dataset.from_scans(tmp_path, channels).cases[0].error
    assert f"--prefer {plain}," in error
    for name_filter in (plain, error.split()[-1]):
        (case,) = Dataset.from_scans(tmp_path, channels, prefer=[name_filter]).cases
        assert (case.error, case.files[0].name) == (None, f"sub-1_{plain}.nii")


def test_labels_with_separators_keep_their_patients(tmp_path):
    names = [("sub-P_02", "ses-day_1"), ("sub-P_02", "ses-pre-op"), ("sub-P_03", "ses-1"), ("sub-stroke-03", "ses-1")]
    root = create_files(tmp_path / "sub-acute_2025", [f"{a}/{b}/anat/{a}_{b}_T1w.nii" for a, b in names])

    dataset = Dataset.from_scans(root, ["T1"])

    assert [(case.subject, case.session) for case in dataset.cases] == names and dataset.tree.root == root
    output = BidsDerivative(tmp_path / "masks", root, Labels({"lesion": (1,)}))
    create_files(output.directory, [f"{output.get_mask_stem(case)}.nii.gz" for case in dataset.cases])
    assert list(MaskDirectory(output.directory).list_masks()) == [f"{a}_{b}" for a, b in names]


def test_subjects_without_valid_names_are_reported(tmp_path):
    images = ("1/anat/sub-1_T1w", "1/anat/scan", "2/anat/T1w", "3/anat/sub-1_T1w")
    create_files(tmp_path, [*(f"sub-{name}.nii" for name in images), "sub-4/ses-1/dicom/1.dcm"])

    dataset = Dataset.from_scans(tmp_path, ["T1"])

    assert [(case.name, bool(case.error)) for case in dataset.cases] == [(f"sub-{n}", n > 1) for n in (1, 2, 3)]
    assert "scan.nii" in dataset.notes[0] and "sub-4_ses-1" in dataset.notes[1]
    assert BidsDerivative(tmp_path / "masks", tmp_path, Labels()).get_mask_stem(dataset.cases[1])


@pytest.mark.parametrize(("series_name", "other_name"), [("rec-TRACE_dwi", ""), ("dwi", "dwi_ADC")])
def test_adc_is_computed_from_four_dimensional_file(tmp_path, series_name, other_name):
    series = np.stack([make_noise_scan(0), make_noise_scan(0) / np.e], axis=-1)
    save_test_nifti(tmp_path / f"sub-1/dwi/sub-1_{series_name}.nii.gz", series)
    (tmp_path / f"sub-1/dwi/sub-1_{series_name}.bval").write_text("0 1000")
    if other_name:
        save_test_nifti(tmp_path / f"sub-1/dwi/sub-1_{other_name}.nii.gz", series[..., [0, 1, 1]])

    (case,) = Dataset.from_scans(tmp_path, ["DWI", "ADC"]).cases

    assert not case.error and np.allclose(read_scan(case.scans["ADC"], "ADC").voxels, 1e-3)


@pytest.mark.parametrize(
    ("name", "sidecar", "expected"),
    [
        ("run-2_dwi", {"ImageType": ["DERIVED", "PRIMARY", "DIFFUSION", "ADC"]}, "ADC"),
        ("ADC", {"ImageType": ["DERIVED", "PRIMARY", "DIFFUSION", "TRACEW"]}, "DWI"),
        ("ADC", {"ImageType": ["ORIGINAL", "PRIMARY", "DIFFUSION"], "SeriesDescription": "dwi"}, "ADC"),
        ("ADC", {"RepetitionTime": 4, "EchoTime": 0.09}, "ADC"),
        ("T2w", {"RepetitionTime": 9, "EchoTime": 0.09, "InversionTime": 2.5}, "FLAIR"),
        ("FLAIR", {"RepetitionTime": 9, "EchoTime": 0.09}, "FLAIR"),
        ("T1map", {"SeriesDescription": "t1"}, "T1MAP"),
        ("T1w", [], "T1"),
    ],
)
def test_sidecar_outranks_scan_name(tmp_path, name, sidecar, expected):
    (tmp_path / f"sub-1_{name}.json").write_text(json.dumps(sidecar))
    assert BidsFile.from_path(tmp_path / f"sub-1_{name}.nii").modality == expected


def test_postprocessing_names_bids_as_unsupported(tmp_path):
    create_files(tmp_path, ["masks/sub-1/dwi/sub-1_label-lesion_mask.nii.gz"])
    with pytest.raises(TransRenderError, match=r"is a BIDS dataset.*applies the size filter itself"):
        filter_masks(None, tmp_path / "masks", tmp_path / "filtered")


def test_series_inherits_b_values_but_trace_does_not(tmp_path):
    (tmp_path / "dwi.bval").write_text("0 500")
    (tmp_path / "acq-high_dwi.bval").write_text("0 1000")
    series = np.stack([make_noise_scan(0), make_noise_scan(0) / np.e], axis=-1)

    for entity, adc in (("acq-high", 1e-3), ("acq-low", 2e-3)):
        file = save_test_nifti(tmp_path / f"sub-1/ses-1/dwi/sub-1_ses-1_{entity}_dwi.nii.gz", series)
        assert np.allclose(read_scan(file, "adc").voxels, adc)
    assert read_scan(
        save_test_nifti(tmp_path / "sub-2/dwi/sub-2_rec-TRACE_dwi.nii.gz", make_noise_scan(0)), "dwi"
    ).voxels.any()

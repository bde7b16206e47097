import json

import numpy as np
import pytest

from dataset_conversion.case_loading import load_source_case
from dataset_conversion.collection import ConversionError
from dataset_conversion.label_mapping import LabelMapping
from dataset_conversion.source_files import list_visible_files
from dataset_conversion.sources import bids
from nnunetv2_transrender.data.bids_file import BidsFile, MaskKind
from nnunetv2_transrender.data.bids_names import find_masks
from nnunetv2_transrender.data.bids_tree import BidsTree, match_derivative_masks
from nnunetv2_transrender.data.cases import Case
from nnunetv2_transrender.data.labels import Labels, read_case_mask
from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.evaluation.scoring import evaluate
from nnunetv2_transrender.imaging.io import read_mask, read_scan
from nnunetv2_transrender.imaging.volume import ImageError, Volume
from nnunetv2_transrender.imaging.whole_brain import is_whole_brain
from nnunetv2_transrender.lesions.report import report_masks
from tests.support.bids_trees import (
    BRAIN,
    HEAD_AFFINE,
    LESION,
    create_files,
    make_ellipsoid,
    make_head_scan,
    save_head_image,
)


@pytest.mark.parametrize(
    ("pipeline", "name", "is_brain", "expected"),
    [
        ("x", "label-lesion_roi", False, "LESION"),
        ("x", "mask", False, "LESION"),
        ("x", "acq-headcoil_dwi_mask", False, "LESION"),
        ("x", "desc-corrected_mask", False, "LESION"),
        ("manual", "desc-ann_mask", False, "LESION"),
        ("x", "dwi_mask", True, "OTHER"),
        ("manual", "desc-mytool_mask", True, "OTHER"),
        ("bet", "dwi_mask", False, "OTHER"),
        ("x", "dwi_bet_mask", False, "OTHER"),
        ("x", "desc-synthstrip_mask", False, "OTHER"),
        ("lesions", "acq-stroke_desc-brain_mask", False, "OTHER"),
        ("x", "acq-lesion_dwi_brain_mask", False, "OTHER"),
        ("x", "desc-nonlesion_mask", False, "OTHER"),
        ("x", "acq-stroke_desc-cst_mask", False, "UNKNOWN"),
        ("manual", "label-thalamus_mask", False, "UNKNOWN"),
        ("x", "label-lesion_mask_old", False, "UNKNOWN"),
    ],
)
def test_mask_is_lesion_only_on_evidence(tmp_path, caplog, pipeline, name, is_brain, expected):
    path = tmp_path / f"derivatives/{pipeline}/sub-stroke/dwi/sub-stroke_{name}.nii.gz"
    mask = BidsFile.from_path(save_head_image(path, BRAIN if is_brain else LESION))

    assert mask.mask_kind is MaskKind[expected]
    assert bool(find_masks([mask])) == (expected == "LESION") == (path.name not in caplog.text)
    if expected == "UNKNOWN":
        assert find_masks([mask], caplog.text.split()[-1:]) == {"sub-stroke": [mask]}


def test_sidecar_type_outranks_mask_name(tmp_path):
    for name, declared, expected in (("desc-ann", "Lesion", "LESION"), ("desc-lesion", "Brain", "OTHER")):
        (tmp_path / f"sub-1_{name}_mask.json").write_text(json.dumps({"Type": declared}))
        assert BidsFile.from_path(tmp_path / f"sub-1_{name}_mask.nii").mask_kind is MaskKind[expected]


def test_whole_brain_is_told_from_large_lesions():
    newborn, hemisphere = make_ellipsoid((42, 54, 38)), BRAIN * (np.indices(BRAIN.shape)[0] < 20)

    def classify_mask(mask, brain=None):
        scan = None if brain is None else Volume(make_head_scan(brain=brain), HEAD_AFFINE)
        return is_whole_brain(Volume(mask, HEAD_AFFINE), lambda: scan)

    assert classify_mask(BRAIN) and classify_mask(BRAIN * (1 - make_ellipsoid((18, 30, 20))))
    assert classify_mask(newborn, newborn)
    assert not any(classify_mask(mask, BRAIN) for mask in (newborn, hemisphere, LESION, 0 * LESION))


@pytest.mark.slow
def test_largest_real_lesions_are_not_whole_brains(real_data):
    for directory, suffix in (("soop", "dwi"), ("arc-2mm", "T1w")):
        files = sorted((real_data / directory).glob("*_mask.nii.gz"), key=lambda file: file.stat().st_size)
        for file in files[-4:]:
            read_case_mask(Case("a", {suffix: file.with_name(file.name.replace("mask", suffix))}, file), Labels())
    scan = read_scan(real_data / "arc-2mm" / file.name.replace("mask", "T1w"))
    assert is_whole_brain(Volume(scan.voxels > 0, scan.affine)) and read_mask(file).voxels.any()


@pytest.mark.slow
def test_brain_named_as_lesion_is_rejected_by_every_command(tmp_path):
    save_head_image(tmp_path / "study/sub-1/anat/sub-1_T1w.nii.gz", make_head_scan())
    masks, predictions = tmp_path / "study/derivatives/manual", tmp_path / "predictions"
    save_head_image(masks / "sub-1/anat/sub-1_label-lesion_mask.nii.gz", BRAIN)
    save_head_image(predictions / "sub-1.nii.gz", LESION)
    collection = bids.find_cases(list_visible_files(tmp_path / "study"))

    with pytest.raises(ConversionError, match="fills the brain"):
        load_source_case(collection.cases[0], collection.channels, LabelMapping())
    with pytest.raises(TransRenderError, match="fills the brain"):
        report_masks(masks, tmp_path / "report")
    with pytest.raises(TransRenderError, match="fills the brain"):
        evaluate(masks, {"model": predictions})
    assert load_source_case(collection.cases[0], collection.channels, LabelMapping(("background", "brain"))).mask
    assert evaluate(predictions, {"model": masks}).get_values("model", "1", "dice")[0] < 0.1


def test_only_lesion_labels_are_limited_in_extent(tmp_path):
    case = Case("a", mask=save_head_image(tmp_path / "a.nii", BRAIN + LESION))
    assert read_case_mask(case, Labels({"liver": (1,), "lesion": (2,)})).present_values == {1, 2}
    with pytest.raises(ImageError, match="fills the brain"):
        read_case_mask(case, Labels({"infarct": (1, 2)}))


@pytest.mark.parametrize("entities", [("run-2", "run-1"), ("acq-spine", "acq-brain"), ("space-a", "space-b")])
def test_mask_never_pairs_with_conflicting_scan(tmp_path, caplog, entities):
    mask = tmp_path / f"derivatives/x/sub-1/anat/sub-1_{entities[0]}_label-lesion_mask.nii"
    create_files(tmp_path, [mask, f"sub-1/anat/sub-1_{entities[1]}_T1w.nii"])

    (case,) = BidsTree.open(tmp_path).match_masks({"sub-1": mask})
    assert not case.scans and "conflict" in case.error
    assert not match_derivative_masks({"sub-1": mask})[0].scans and case.error in caplog.text
    collection = bids.find_cases(list_visible_files(tmp_path))
    with pytest.raises(ConversionError, match=rf"T1 file is missing.*conflict.*{entities[1]}_T1w"):
        load_source_case(collection.cases[0], collection.channels, LabelMapping())


def test_each_contrast_has_its_own_runs(tmp_path):
    names = ("run-02_T1w", "run-3_FLAIR", "run-2_label-lesion_mask")
    create_files(tmp_path, [f"sub-1/anat/sub-1_{name}.nii" for name in names])
    (case,) = bids.find_cases(list_visible_files(tmp_path), ["T1", "FLAIR"]).cases
    assert [len(files) for files in case.images.values()] == [1, 1]

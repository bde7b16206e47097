"""A mask's provenance survives copying and resaving, and only its voxels decide whether it was edited."""

import gzip
import json
import shutil
import zlib

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

from dataset_conversion.collection import ConversionError
from dataset_conversion.reviewed_masks import find_reviewed_masks
from nnunetv2_transrender.data.cases import Case
from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.evaluation.scoring import evaluate
from nnunetv2_transrender.imaging.formats import WRITABLE_SUFFIXES
from nnunetv2_transrender.imaging.io import read_mask, write_mask
from nnunetv2_transrender.imaging.volume import Volume
from nnunetv2_transrender.models.trained_model import ModelIdentity
from nnunetv2_transrender.models.training_cases import CaseFingerprint, TrainingCaseIndex
from nnunetv2_transrender.outputs.mask_directory import MaskDirectory, MaskProvenance
from nnunetv2_transrender.outputs.mask_header import read_header_json
from nnunetv2_transrender.outputs.report_directory import ReportDirectory
from nnunetv2_transrender.outputs.stale_reports import remove_stale_reports
from nnunetv2_transrender.utils.files import compute_file_digest, write_json
from tests.support.image_writers import save_segmentation
from tests.support.masks import AFFINE, CUBE, EMPTY, SHIFTED_CUBE, fill_boxes, make_blob_mask, save_array, save_masks

MODEL = ModelIdentity(id="m", name="Stroke/2d", folds=("0",))
RECORD = MaskProvenance(model=MODEL, source=("pathdigest", "statdigest"), flags=('spacing: 1×1 "mm"',))
LESION = CUBE | fill_boxes(np.s_[6, 2, 2])  # asymmetric
BIDS_STEM = "sub-01/dwi/sub-01_acq-stroke"


def commit_prediction(directory, file="P002.nii.gz", name="P002", voxels=LESION, auxiliary=()):
    """Commit a mask, and `auxiliary` images, as `predict` does. Return the mask's path."""
    masks = MaskDirectory(directory)
    with masks.stage_files() as staged:
        for relative_path in (file, *auxiliary):
            (staged / relative_path).parent.mkdir(parents=True, exist_ok=True)
            write_mask(staged / relative_path, voxels, Volume(voxels, AFFINE), {1: "lesion"})
        masks.commit_files(name, staged, [file], RECORD, overwrite=False)
    return directory / file


def copy_visible_files(directory):
    """Do `cp -r DIRECTORY/* drafts`."""
    return shutil.copytree(directory, directory.with_name("drafts"), ignore=shutil.ignore_patterns(".transrender"))


def get_review_state(mask):
    record = MaskDirectory.find_provenance(mask)
    return record and ("edited" if record.edited else "accepted" if record.accepted else "unreviewed")


def recompress_file(file):
    file.write_bytes(gzip.compress(gzip.decompress(file.read_bytes()), mtime=1))


def resave_with_header(file, voxels=None):
    """Save `file` as float32 with a foreground of 255, in another voxel order."""
    image = nib.load(file)
    voxels = 255 * (image.get_fdata() if voxels is None else voxels.astype(float))
    image = nib.Nifti1Image(voxels, image.affine, image.header, dtype="f4")
    nib.save(image.as_reoriented(np.array([[2, -1], [0, 1], [1, -1]])), file)


def resave_with_itk(file):
    sitk.WriteImage(sitk.DICOMOrient(sitk.Cast(sitk.ReadImage(file), sitk.sitkInt16), "PIL"), file)


@pytest.mark.parametrize("suffix", WRITABLE_SUFFIXES)
def test_renamed_copy_keeps_provenance_and_acceptance(tmp_path, suffix):
    mask, copy = commit_prediction(tmp_path / "masks", f"P002{suffix}"), tmp_path / f"renamed{suffix}"
    for accepted, expected in ((True, "accepted"), (False, "unreviewed")):
        assert MaskDirectory(mask.parent).accept_masks(["P002"], accepted) == []
        shutil.copy(mask, copy)
        assert get_review_state(mask) == get_review_state(copy) == expected
    record = MaskDirectory.find_provenance(copy)
    assert (record.model, record.flags) == (MODEL, RECORD.flags)
    assert np.array_equal(sitk.GetArrayFromImage(sitk.ReadImage(copy)).T, LESION)
    assert np.array_equal(read_mask(copy).voxels, LESION)
    header = json.dumps(read_header_json(copy))
    assert not [text for text in ("P002", tmp_path.name, *RECORD.source) if text in header]


def test_first_kibibyte_contains_the_nifti_header(tmp_path):
    """The BIDS validator decompresses only that much, and ignores extensions."""
    content = commit_prediction(tmp_path, voxels=make_blob_mask(np.random.default_rng(0))).read_bytes()
    header = nib.Nifti1Header(zlib.decompressobj(wbits=31).decompress(content[:1024])[:348])
    assert header.get_data_shape() == LESION.shape and header.get_data_offset() % 16 == 0


@pytest.mark.parametrize("suffix", [".nrrd", ".mha"])
def test_itk_preserves_header_keys_across_formats(tmp_path, suffix):
    image = sitk.ReadImage(commit_prediction(tmp_path / "masks", "P002.mha"))
    sitk.WriteImage(image, copy := tmp_path / f"a{suffix}")
    assert get_review_state(copy) == "unreviewed"
    image[0, 0, 0] = 1
    sitk.WriteImage(image, copy)
    assert get_review_state(copy) == "edited"


@pytest.mark.parametrize("resave", [lambda file: None, recompress_file, resave_with_header])
def test_copied_prediction_is_not_ground_truth(tmp_path, resave):
    drafts = copy_visible_files(commit_prediction(tmp_path / "masks").parent)
    resave(drafts / "P002.nii.gz")
    with pytest.raises(ConversionError, match="unreviewed prediction"):
        find_reviewed_masks([drafts])
    with pytest.raises(TransRenderError, match="the reference is an unreviewed prediction"):
        evaluate(drafts, {"a": save_masks(tmp_path / "other", {"P002": LESION})})
    MaskDirectory(drafts).accept_masks(["P002"])
    assert list(find_reviewed_masks([drafts])[0]) == ["P002"]
    assert np.array_equal(np.unique(nib.load(drafts / "P002.nii.gz").dataobj) > 0, [False, True])


@pytest.mark.parametrize("voxels", [LESION, EMPTY])
@pytest.mark.parametrize("resave", [recompress_file, resave_with_header, resave_with_itk])
def test_resaved_mask_is_unreviewed_and_replaceable(tmp_path, resave, voxels):
    resave(mask := commit_prediction(tmp_path, voxels=voxels))
    assert get_review_state(mask) == "unreviewed"
    assert np.array_equal(read_mask(commit_prediction(tmp_path, voxels=CUBE)).voxels, CUBE)


@pytest.mark.parametrize("voxels", [CUBE, EMPTY, np.roll(LESION, 1, 0), LESION[::-1]])
def test_changed_voxels_are_an_edit_despite_an_accepted_header(tmp_path, voxels):
    mask = commit_prediction(tmp_path / "masks")
    MaskDirectory(mask.parent).accept_masks(["P002"])
    resave_with_header(mask, voxels)
    assert get_review_state(mask) == get_review_state(shutil.copy(mask, tmp_path / "a.nii.gz")) == "edited"
    with pytest.raises(TransRenderError, match="Cannot overwrite"):
        commit_prediction(mask.parent)


def test_another_prediction_copied_over_a_mask_is_not_a_correction(tmp_path):
    mask = commit_prediction(tmp_path / "masks")
    shutil.copy(commit_prediction(tmp_path / "other", voxels=SHIFTED_CUBE), mask)
    assert get_review_state(mask) == "unreviewed"


@pytest.mark.parametrize("is_copy", [False, True])
@pytest.mark.parametrize(("name", "stem"), [("P002", "P002"), ("sub-01", f"{BIDS_STEM}_label-lesion_mask")])
def test_slicer_file_named_after_its_source_belongs_to_the_case(tmp_path, name, stem, is_copy):
    commit_prediction(directory := tmp_path / "masks", f"{stem}.nii.gz", name)
    directory = copy_visible_files(directory) if is_copy else directory
    file, affine = directory / f"{stem}.nii.gz.seg.nrrd", AFFINE @ nib.affines.from_matvec(np.eye(3), [1, 1, 1])
    save_segmentation(file, LESION[1:8, 1:8, 1:8, None] * 3, affine, {"Segment_1": (0, 3)})
    assert get_review_state(file) == "unreviewed"
    save_segmentation(file, CUBE[1:8, 1:8, 1:8, None], affine, {"Segment_1": (0, 1)})
    assert MaskDirectory(directory).list_masks() == {name: file} and get_review_state(file) == "edited"


def test_doubled_nifti_suffix_is_a_correction_only_beside_its_source(tmp_path):
    commit_prediction(tmp_path)
    masks = {
        name: save_array(tmp_path / f"{stem}.nii.gz", CUBE)
        for name, stem in (("P002", "P002.nii.gz"), ("b.nii", "b.nii"))
    }
    assert MaskDirectory(tmp_path).list_masks() == masks


def test_auxiliary_files_are_never_masks(tmp_path):
    brain = f"{BIDS_STEM}_desc-brain_mask"
    mask = commit_prediction(
        tmp_path / "bids", f"{BIDS_STEM}_label-lesion_mask.nii.gz", "sub-01", auxiliary=[f"{brain}.nii.gz"]
    )
    save_array(tmp_path / "bids" / f"{brain}.nii", CUBE)
    assert MaskDirectory(tmp_path / "bids").list_masks() == {"sub-01": mask}

    commit_prediction(
        flat := tmp_path / "flat", auxiliary=["brain_masks/P002.nii.gz", "converted_scans/P002_0000.nii.gz"]
    )
    for name in ("brain_masks", "converted_scans"):
        with pytest.raises(TransRenderError, match="The lesion masks are in"):
            MaskDirectory(flat / name).list_masks()
    assert MaskDirectory(copy_visible_files(flat)).describe_ignored_files() == []


def test_copied_training_case_is_excluded_without_its_model(tmp_path):
    for name in "ab":
        commit_prediction(masks := tmp_path / "masks", f"{name}.nii.gz", name)
    index = TrainingCaseIndex([CaseFingerprint.from_case(Case("a"), "Dataset001")])
    MaskDirectory(masks).record_overlap(MODEL, index, [Case("a"), Case("b")], "Dataset001")
    references = save_masks(tmp_path / "references", dict.fromkeys("ab", CUBE))
    assert [case.name for case in evaluate(references, {"m": copy_visible_files(masks)}).cases] == ["b"]


def test_record_with_only_a_file_digest_gains_the_voxel_rule(tmp_path):
    (tmp_path / ".transrender/cases").mkdir(parents=True)
    for name in "abc":
        write_mask(file := tmp_path / f"{name}.nii.gz", LESION, Volume(LESION, AFFINE))
        record = {"model": MODEL.model_dump(), "files": {file.name: compute_file_digest(file)}, "accepted": name == "c"}
        write_json(tmp_path / f".transrender/cases/{name}.json", [record])
        recompress_file(file)
    save_array(tmp_path / "b.nii.gz", CUBE)
    files, expected = sorted(tmp_path.glob("*.gz")), ["unreviewed", "edited", "accepted"]
    assert list(map(get_review_state, files)) == expected
    MaskDirectory(tmp_path).remove_stale_files()
    for file in files:
        resave_with_itk(file)
    assert list(map(get_review_state, files)) == expected


def test_damaged_header_is_an_error(tmp_path):
    content = commit_prediction(tmp_path / "masks", "P002.nii").read_bytes()
    (tmp_path / "a.nii").write_bytes(content.replace(b'"model"', b'"mo"el"'))
    with pytest.raises(TransRenderError, match=r"header of .*a.nii is damaged"):
        MaskDirectory.is_unreviewed(tmp_path / "a.nii")


@pytest.mark.parametrize(
    ("changed", "is_cohort", "expected"),
    [
        ([], True, ["a_report", "report", "report_part_1"]),
        (["new"], False, ["a_report", "report", "report_part_1"]),
        (["new"], True, ["a_report", "report_part_1"]),
        (["a"], False, ["report_part_1"]),
    ],
)
def test_only_reports_of_changed_masks_are_removed(tmp_path, changed, is_cohort, expected):
    for name, case in (("report", "a"), ("a_report", "a"), ("report_part_1", "b")):
        report = ReportDirectory(tmp_path / name, "lesion report", ())
        with report.stage_files() as staged:
            (staged / "volumes.csv").write_text(f"case\n{case}\n")
            report.commit_files(staged)
    (tmp_path / "report/notes.txt").touch()
    remove_stale_reports(tmp_path, changed, is_cohort, None)
    assert sorted(file.parent.name for file in tmp_path.glob("*/volumes.csv")) == expected
    assert (tmp_path / "report/notes.txt").exists()

"""A later report on a prediction's directory reuses what the directory retains, and is never stale."""

import json
import shutil

import numpy as np
import pytest

from nnunetv2_transrender.data.cases import Case
from nnunetv2_transrender.data.labels import Labels
from nnunetv2_transrender.imaging import coregistration
from nnunetv2_transrender.imaging.volume import Volume
from nnunetv2_transrender.lesions.report import LesionReport, report_masks
from nnunetv2_transrender.lesions.territories import Atlas
from nnunetv2_transrender.models.trained_model import ModelIdentity
from nnunetv2_transrender.outputs.mask_directory import MaskDirectory, MaskProvenance
from tests.support.diffusion_head import AFFINE, LEFT_BOX, RIGHT_BOX, make_box_mask, make_diffusion_head
from tests.support.masks import read_csv_rows, save_array

pytestmark = pytest.mark.slow


@pytest.fixture
def masks(tmp_path, monkeypatch):
    """Return a directory as `predict --report --atlas` leaves it, with the DICOM case a and the failed case b."""
    monkeypatch.setattr(LesionReport, "_write_overlap_map", lambda *_: None)
    monkeypatch.setattr(coregistration, "fit_template", lambda *_: np.diag([0.7, 1, 1, 1]))
    scans, mask, staged = make_diffusion_head(), make_box_mask(LEFT_BOX), tmp_path / "staged"
    brain = (scans["dwi"].voxels > 0).view(np.uint8)
    save_array(staged / "a.nii.gz", mask, AFFINE)
    save_array(staged / "brain_masks/a.nii.gz", brain, AFFINE)
    for index, scan in enumerate(scans.values()):
        save_array(staged / f"converted_scans/a_000{index}.nii.gz", scan.voxels, AFFINE)
    record = MaskProvenance(model=ModelIdentity(id="m", name="Stroke", folds=("0",)), scans=("signature",))
    record = MaskDirectory(tmp_path / "masks").commit_files("a", staged, ["a.nii.gz"], record, overwrite=False)

    (tmp_path / "atlas.txt").write_text("1 left half\n2 right half\n")
    regions = save_array(tmp_path / "atlas.nii.gz", brain + brain * make_box_mask(np.s_[18:]), AFFINE)
    with LesionReport.open(tmp_path / "masks/report", Labels(), Atlas(regions, template=regions)) as report:
        report.add_case(
            "a", Volume(mask, AFFINE), scans, record, None, record.files[record.mask], Volume(brain, AFFINE)
        )
        report.write_files({"b": "the study has no diffusion series"}, [Case("a", columns={"age": "70"})])
    monkeypatch.setattr(coregistration, "fit_template", lambda *_: pytest.fail("the registration is cached"))
    return tmp_path / "masks"


def report_again(masks, output, *column_names, **options):
    assert report_masks(masks, output, **options)[1] == []
    row, *others = read_csv_rows(output / "volumes.csv")
    assert row["age"] == "70" and [(other["case"], other["status"]) for other in others] == [("b", "failed")]
    return [row[name] for name in column_names]


@pytest.mark.parametrize(("has_scans", "expected_adc"), [(True, "720.0"), (False, "")])
def test_measures_follow_a_correction_or_are_empty(masks, tmp_path, has_scans, expected_adc):
    if not has_scans:
        shutil.rmtree(masks / "converted_scans")
    column_names = ("status", "side", "main_territory", "adc_mean")
    assert report_again(masks, tmp_path / "out", *column_names) == ["predicted", "left", "left half", "400.0"]
    assert (tmp_path / "out/a_brain.png").exists()

    save_array(masks / "a.nii.gz", make_box_mask(RIGHT_BOX), AFFINE)
    for _ in range(2):
        assert report_again(masks, masks / "report", *column_names) == ["reviewed", "right", "right half", expected_adc]
    assert [(masks / f"report/a_{kind}.png").exists() for kind in ("brain", "atlas", "zoom")] == [has_scans] * 3
    assert ("--images" in (masks / "report/cases/a.html").read_text("utf-8")) != has_scans
    assert not (masks / "report/replaced").exists()


@pytest.mark.parametrize(("has_scans", "expected_adc"), [(True, "400.0"), (False, "")])
def test_view_cached_by_0_4_1_is_reused_or_rebuilt(masks, tmp_path, has_scans, expected_adc):
    if not has_scans:
        shutil.rmtree(masks / "converted_scans")
    view = json.loads((file := masks / "report/cases/a.json").read_text("utf-8"))
    released_keys = ("stack", "thumbnail", "pictures", "side", "atlas", "fit", "failure")
    version = next(iter(MaskDirectory(masks).read_provenance("a")[0].files.values()))
    file.write_text(json.dumps({key: view[key] for key in released_keys} | {"version": version}))
    assert report_again(masks, tmp_path / "out", "main_territory", "adc_mean") == ["left half", expected_adc]
    assert ">dwi<" in (tmp_path / "out/cases/a.html").read_text("utf-8") and (tmp_path / "out/a_brain.png").exists()


def test_view_of_another_scan_is_not_reused(masks, tmp_path):
    shutil.rmtree(masks / "converted_scans")
    directory, file = MaskDirectory(masks), save_array(tmp_path / "new/a.nii.gz", make_box_mask(LEFT_BOX), AFFINE)
    record = directory.read_provenance("a")[0].model_copy(update={"scans": ("another",)})
    directory.commit_files("a", file.parent, [file.name], record, overwrite=True)
    report_masks(masks, tmp_path / "out")
    assert read_csv_rows(tmp_path / "out/volumes.csv")[0]["adc_mean"] == ""

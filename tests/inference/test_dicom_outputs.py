"""Prediction from DICOM series, the output formats for viewers, and corrected masks."""

import shutil
import subprocess
import sys

import nibabel as nib
import numpy as np
import pydicom
import pytest
from nibabel.affines import apply_affine

from nnunetv2_transrender.errors import FailedCasesError, TransRenderError
from nnunetv2_transrender.imaging.grid import match_grid
from nnunetv2_transrender.imaging.io import read_mask, read_scan
from nnunetv2_transrender.imaging.volume import Volume
from nnunetv2_transrender.inference.folder import predict_folder
from nnunetv2_transrender.outputs.mask_directory import MaskDirectory
from tests.support.commands import run
from tests.support.image_writers import PATIENT_NAME, get_segment_points, save_dicom, save_segmentation
from tests.support.masks import read_csv_rows
from tests.support.workspace import compute_mask_dice, load_voxels

pytestmark = pytest.mark.slow


@pytest.fixture
def scans(patient, tmp_path):
    """Write a DICOM export of one patient, and return each channel's directory."""
    directories = {channel: tmp_path / "disc" / "anna" / channel for channel in ("dwi", "adc")}
    for number, (directory, image) in enumerate(zip(directories.values(), patient, strict=True), 1):
        save_dicom(directory, (image.get_fdata() * 30000 / image.get_fdata().max()).round(), image.affine, number)
    (tmp_path / "disc" / "DICOMDIR").write_bytes(bytes(128) + b"DICM")
    return directories


def test_predict_writes_dicom_segmentation(trained, scans, patient, expected_mask, tmp_path):
    (scans["dwi"] / "report.dcm").write_bytes(bytes(200))
    inputs = [f"{channel}={directory}" for channel, directory in scans.items()]
    output = tmp_path / "out"
    log = run(
        "transrender", "predict", "-m", trained.get_model_directory(), "-i", *inputs, "-o", output / "m.dcm", "--report"
    )
    assert "DWI: passed over DICOM files without a readable scan: report.dcm" in log and "Doe" not in log

    segmentation, decoded = pydicom.dcmread(output / "m.dcm"), np.zeros_like(expected_mask)
    indices = apply_affine(np.linalg.inv(patient[0].affine), get_segment_points(segmentation, 1))
    decoded[tuple(np.rint(indices).astype(int).T)] = 1
    assert compute_mask_dice(expected_mask, decoded) > 0.98 and segmentation.SegmentSequence[0].SegmentLabel == "lesion"
    assert [
        file.name for file in output.rglob("*") if file.is_file() and PATIENT_NAME.encode() in file.read_bytes()
    ] == ["m.dcm"]
    assert sorted(path.name for path in output.iterdir()) == [".transrender", "m.dcm", "m_report"]
    page = (output / "m_report/report.html").read_text("utf-8")
    assert "<h1>anna</h1>" in page and "not reviewed" in page


def test_dicom_segmentation_is_overwritten_only_if_managed(predictor, scans, patient, tmp_path):
    for _ in range(2):
        predict_folder(predictor, scans, tmp_path / "mask.dcm")
    assert not (tmp_path / "replaced").exists()
    shutil.copy(tmp_path / "mask.dcm", tmp_path / "theirs.dcm")
    for inputs, destination, message in [
        (scans, tmp_path / "theirs.dcm", "edited, accepted or written by another program"),
        (scans, scans["adc"] / "mask.dcm", "among the files of the scan"),
        (scans | {"dwi": patient[0]}, tmp_path / "new.dcm", "the first channel must be DICOM"),
        (scans | {"dwi": tmp_path / "moved"}, tmp_path / "new.dcm", "no such file"),
    ]:
        with pytest.raises(TransRenderError, match=message):
            predict_folder(predictor, inputs, destination)


def test_missing_highdicom_error_names_the_extra():
    script = "import sys; sys.modules['highdicom'] = None; import nnunetv2_transrender.imaging.dicom.segmentation"
    log = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert 'TransRenderError: a .dcm mask needs highdicom: pip install "nnunetv2-transrender[dicom]"' in log


def test_dicom_directory_yields_converted_scans_and_accepts_corrections(predictor, scans, tmp_path, capsys):
    output = tmp_path / "out"
    for _ in range(2):
        predict_folder(predictor, tmp_path / "disc", output)
    assert "Not predicted: DICOMDIR" in capsys.readouterr().out and not (output / "replaced").exists()
    mask = nib.load(output / "anna.nii.gz")
    for number, directory in enumerate(scans.values()):
        copy = nib.load(output / "converted_scans" / f"anna_000{number}.nii.gz")
        assert np.array_equal(copy.affine, mask.affine) and np.array_equal(copy.dataobj, read_scan(directory).voxels)

    grown = np.pad(1 - load_voxels(output / "anna.nii.gz"), [(0, 2), (0, 0), (0, 0)], constant_values=1)
    save_segmentation(output / "anna.seg.nrrd", grown[..., None], mask.affine, {"Segment_1": (0, 1)})
    (output / "bob.mnc").touch()
    log = run("transrender", "report", output, "--images", output / "converted_scans", "-o", tmp_path / "report")
    assert log.splitlines()[:-1] == [f"Note: ignored in {output}, as not in a supported mask format: bob.mnc"]
    (row,) = read_csv_rows(tmp_path / "report" / "volumes.csv")
    assert float(row["volume_ml"]) == pytest.approx(grown[:-2].sum() * read_mask(mask).voxel_ml, rel=1e-3)


def test_seg_nrrd_names_its_segment_and_read_only_formats_yield_nifti(predictor, patient, expected_mask, tmp_path):
    (tmp_path / "scans").mkdir()
    for channel, image in zip(("dwi", "adc"), patient, strict=True):
        for name, kind in ((f"a_{channel}.hdr", nib.Nifti1Pair), (f"b_{channel}.mgz", nib.MGHImage)):
            kind(image.get_fdata(dtype="f4"), image.affine).to_filename(tmp_path / "scans" / name)
    predict_folder(predictor, tmp_path / "scans", tmp_path / "out")
    pair = {channel: tmp_path / "scans" / f"a_{channel}.img" for channel in ("dwi", "adc")}
    predict_folder(predictor, pair, tmp_path / "out" / "c.seg.nrrd")

    masks = MaskDirectory(tmp_path / "out").list_masks()
    assert [file.name for file in masks.values()] == ["a.nii.gz", "b.nii.gz", "c.seg.nrrd"]
    for source in (masks["a"], masks["b"], f"{masks['c']}#lesion"):
        assert np.array_equal(
            match_grid(read_mask(source), Volume(expected_mask, patient[0].affine)).voxels, expected_mask
        )


def test_duplicate_trace_or_single_b0_is_rejected(predictor, scans, patient, tmp_path):
    b0 = save_dicom(tmp_path / "b0", patient[0].get_fdata(), patient[0].affine, DiffusionBValue=0)
    for inputs, message in (({"adc": scans["dwi"]}, "are the same image"), ({"dwi": b0}, "one volume at b=0")):
        with pytest.raises(FailedCasesError, match=message):
            predict_folder(predictor, scans | inputs, tmp_path / "out")

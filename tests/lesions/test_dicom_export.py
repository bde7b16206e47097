"""`transrender export-mask`."""

import numpy as np
import pydicom
import pytest
from nibabel.affines import apply_affine

from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.imaging.io import read_scan
from nnunetv2_transrender.imaging.signatures import compute_scan_signature
from nnunetv2_transrender.lesions.dicom_export import export_mask
from nnunetv2_transrender.models.trained_model import ModelIdentity
from nnunetv2_transrender.outputs.mask_directory import MaskDirectory, MaskProvenance
from tests.support.commands import run
from tests.support.image_writers import get_segment_points, save_dicom, save_segmentation
from tests.support.masks import save_array
from tests.support.synthetic_scans import AFFINE, make_lesion_block, make_noise_scan

pytestmark = pytest.mark.slow


@pytest.fixture
def series(tmp_path):
    """Return a DICOM series, whose predicted mask is masks/a.nii.gz."""
    series = save_dicom(tmp_path / "series", make_noise_scan(1), AFFINE)
    file = save_array(tmp_path / "staged/a.nii.gz", make_lesion_block().astype(np.uint8), AFFINE)
    signature = compute_scan_signature(read_scan(series).voxels)
    record = MaskProvenance(model=ModelIdentity(id="m", name="Stroke", folds=("0",)), scans=(signature,))
    MaskDirectory(tmp_path / "masks").commit_files("a", file.parent, [file.name], record, overwrite=False)
    return series


def test_correction_is_exported_as_reviewed_and_draft_is_not(series, tmp_path):
    assert not export_mask(tmp_path / "masks/a.nii.gz", series, tmp_path / "draft.dcm")
    corrected = np.roll(make_lesion_block(), 1, axis=0).astype(np.uint8)
    save_segmentation(tmp_path / "masks/a.seg.nrrd", corrected[..., None], AFFINE, {"Segment_1": (0, 1)})
    log = run("transrender", "export-mask", "masks/a.seg.nrrd", "--series", series, "-o", "out/a.dcm", cwd=tmp_path)
    assert "marked as reviewed" in log

    draft, final = (pydicom.dcmread(tmp_path / name) for name in ("draft.dcm", "out/a.dcm"))
    indices = np.rint(apply_affine(np.linalg.inv(AFFINE), get_segment_points(final, 1)))
    assert sorted(indices.tolist()) == np.argwhere(corrected).tolist()
    assert draft.SegmentSequence[0].SegmentAlgorithmType == "AUTOMATIC" != final.SegmentSequence[0].SegmentAlgorithmType


def test_invalid_arguments_write_nothing(series, tmp_path):
    mask, other_patient = tmp_path / "masks/a.nii.gz", save_dicom(tmp_path / "other", make_noise_scan(2), AFFINE)
    (tmp_path / "existing.dcm").write_text("user")
    for scan, output, message in [
        (series, "existing.dcm", "pass --overwrite"),
        (series, "series/new.dcm", "among the files of the scan"),
        (series, "new.nii.gz", r"ends in \.dcm"),
        (mask, "new.dcm", "must be a DICOM"),
        (other_patient, "new.dcm", "predicted from another scan"),
        (save_dicom(tmp_path / "coarse", make_noise_scan(1), AFFINE * [2, 1, 1, 1]), "new.dcm", "grids differ"),
    ]:
        with pytest.raises(TransRenderError, match=message):
            export_mask(mask, scan, tmp_path / output)
    assert not list(tmp_path.rglob("new.*")) and (tmp_path / "existing.dcm").read_text() == "user"

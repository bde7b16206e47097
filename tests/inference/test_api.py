import nibabel as nib
import numpy as np

from nnunetv2_transrender import segment
from nnunetv2_transrender.outputs.mask_directory import MaskDirectory


def test_saved_mask_is_an_unreviewed_prediction_until_its_voxels_change(predictor, patient, tmp_path):
    mask = segment(predictor, dict(zip(("dwi", "adc"), patient, strict=True)))
    mask.to_filename(tmp_path / "draft.nii.gz")
    assert MaskDirectory.is_unreviewed(tmp_path / "draft.nii.gz")
    assert MaskDirectory.find_provenance(tmp_path / "draft.nii.gz").model == predictor.identity

    voxels = np.array(mask.dataobj)
    voxels[0, 0, 0] = 1
    nib.Nifti1Image(voxels, mask.affine, mask.header).to_filename(tmp_path / "corrected.nii.gz")
    assert MaskDirectory.find_provenance(tmp_path / "corrected.nii.gz").edited

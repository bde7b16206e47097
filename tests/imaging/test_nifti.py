import nibabel as nib
import numpy as np
import pytest

from nnunetv2_transrender.imaging.io import read_volume, write_volume
from nnunetv2_transrender.imaging.volume import ImageError, Volume
from tests.support.synthetic_scans import AFFINE, VOXEL_ML, make_noise_scan, save_test_nifti


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
@pytest.mark.parametrize("dtype", [bool, np.int16, np.int64, np.float64])
def test_written_nifti_round_trips_and_is_readable_by_nibabel(tmp_path, name, dtype):
    voxels = (make_noise_scan(1) % 3).astype(dtype)
    write_volume(tmp_path / name, Volume(voxels, AFFINE))

    volume = read_volume(tmp_path / name)

    assert np.array_equal(volume.voxels, voxels) and np.array_equal(nib.load(tmp_path / name).dataobj, voxels)
    assert np.allclose(volume.affine, AFFINE)
    assert volume.spacing == pytest.approx((1, 1.5, 3)) and volume.voxel_ml == pytest.approx(VOXEL_ML)
    assert volume.repairs == ()


def test_nifti_2_big_endian_and_metres_are_read(tmp_path):
    header = nib.Nifti2Header(endianness=">")
    header.set_xyzt_units("meter")
    nib.save(
        nib.Nifti2Image(make_noise_scan(1), np.diag([1e-3, 1e-3, 1e-3, 1]) @ AFFINE, header), tmp_path / "a.nii.gz"
    )

    volume = read_volume(tmp_path / "a.nii.gz")

    assert np.array_equal(volume.voxels, make_noise_scan(1)) and volume.voxels.dtype.isnative
    assert np.allclose(volume.affine, AFFINE)


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
def test_truncated_nifti_is_rejected(tmp_path, name):
    content = save_test_nifti(tmp_path / name, make_noise_scan(1)).read_bytes()
    for length in (*range(0, len(content), 97), *range(len(content) - 9, len(content))):
        (tmp_path / name).write_bytes(content[:length])
        with pytest.raises(ImageError, match=name):
            read_volume(tmp_path / name)


def test_corrupt_byte_in_compressed_nifti_is_detected(tmp_path):
    path = save_test_nifti(tmp_path / "a.nii.gz", make_noise_scan(1))
    content = path.read_bytes()
    for position in range(20, len(content), 53):
        path.write_bytes(content[:position] + bytes([content[position] ^ 0x10]) + content[position + 1 :])
        with pytest.raises(ImageError):
            read_volume(path)


@pytest.mark.parametrize(
    ("voxels", "affine", "message"),
    [
        (np.ones((4, 4)), AFFINE, "found 4×4"),
        (np.ones((4, 4, 4, 2)), AFFINE, "found 4×4×4×2"),
        (np.ones((4, 4, 4), np.complex64), AFFINE, "real numbers"),
        (np.ones((4, 4, 4)), None, "left and right are unknown"),
    ],
)
def test_invalid_shape_dtype_or_affine_is_rejected(tmp_path, voxels, affine, message):
    with pytest.raises(ImageError, match=message):
        read_volume(save_test_nifti(tmp_path / "a.nii.gz", voxels, affine))

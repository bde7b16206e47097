import numpy as np
import pytest
import SimpleITK as sitk
from nibabel.affines import apply_affine
from scipy.ndimage import uniform_filter

from nnunetv2_transrender.imaging.coregistration import (
    find_rigid_transform,
    register_to_reference,
    resample_to_reference,
)
from nnunetv2_transrender.imaging.io import read_volume
from nnunetv2_transrender.imaging.volume import ImageError, Volume
from tests.support.analytic_head import make_analytic_head, make_rigid_affine
from tests.support.synthetic_scans import AFFINE, make_noise_scan, make_shifted_affine


def compute_max_error_mm(moving, fixed, true_affine):
    transform = find_rigid_transform(moving, fixed)
    points = apply_affine(fixed.affine, np.argwhere(fixed.voxels > fixed.voxels.mean())[::50])
    mapped = [transform.TransformPoint(point) for point in points.tolist()]
    return np.linalg.norm(mapped - apply_affine(true_affine, points), axis=1).max()


@pytest.mark.slow
def test_known_rigid_transform_is_recovered_within_1_mm():
    true_affine = make_rigid_affine((6, -5, 9), (7, -6, 5))
    assert (
        compute_max_error_mm(
            make_analytic_head("flair", (1.5, 1.5, 5), true_affine), make_analytic_head("dwi", (2, 2, 2)), true_affine
        )
        < 1
    )


@pytest.mark.slow
def test_large_displacement_of_real_head_is_recovered_within_1_mm(real_data):
    t1 = read_volume(real_data / "arc" / "sub-M2058_T1w.nii.gz")
    other_contrast = np.interp(t1.voxels, t1.voxels.max() * np.array([0, 0.15, 0.3, 1]), (0, 100, 900, 200))
    true_affine = make_rigid_affine((-12, 8, 15), (60, -40, 80))
    fixed = Volume(uniform_filter(t1.voxels, 3)[::2, ::2, ::2], t1.affine @ np.diag([2, 2, 2, 1]))
    moving = Volume(
        uniform_filter(other_contrast, (1, 1, 5))[..., ::5], true_affine @ t1.affine @ np.diag([1, 1, 5, 1])
    )
    assert compute_max_error_mm(moving, fixed, true_affine) < 1


@pytest.mark.slow
def test_registration_is_deterministic_and_preserves_simpleitk_settings():
    moving, fixed = (
        make_analytic_head("flair", (4, 4, 5), make_rigid_affine((6, -5, 9), (7, -6, 5))),
        make_analytic_head("dwi", (4, 4, 4)),
    )
    process, results = sitk.ProcessObject, set()
    default_thread_count = process.GetGlobalDefaultNumberOfThreads()
    try:
        for thread_count in (1, 7):
            process.SetGlobalDefaultNumberOfThreads(thread_count)
            results.add(find_rigid_transform(moving, fixed).GetParameters())
            assert process.GetGlobalDefaultNumberOfThreads() == thread_count and process.GetGlobalWarningDisplay()
    finally:
        process.SetGlobalDefaultNumberOfThreads(default_thread_count)
    assert len(results) == 1


@pytest.mark.slow
def test_mirrored_header_fails_registration():
    with pytest.raises(ImageError, match="registration failed"):
        register_to_reference(
            make_analytic_head("flair", (3, 3, 3), np.diag([-1, 1, 1, 1])), make_analytic_head("dwi", (3, 3, 3))
        )


def test_resampling_rejects_insufficient_coverage():
    with pytest.raises(ImageError, match="covers only"):
        resample_to_reference(Volume(make_noise_scan(1), make_shifted_affine(9)), Volume(make_noise_scan(2), AFFINE))

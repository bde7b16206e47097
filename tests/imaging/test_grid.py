import nibabel as nib
import numpy as np
import pytest
from nnunetv2.imageio.nibabel_reader_writer import NibabelIOWithReorient

from nnunetv2_transrender.imaging.grid import (
    AXIAL,
    PLANES,
    find_cohort_slice_axis,
    is_tilted,
    match_grid,
    remove_tilt,
    reorient_to_ras,
)
from nnunetv2_transrender.imaging.io import read_scan, write_volume
from nnunetv2_transrender.imaging.volume import ImageError, Volume
from tests.support.image_writers import rotate_about_x
from tests.support.synthetic_scans import (
    AFFINE,
    VOXEL_ORDERS,
    make_mirrored_affine,
    make_noise_scan,
    make_shifted_affine,
)

THICK_SLICE_AFFINE = np.diag([1, 1, 6, 1])


def make_all_orientations(shape):
    images = [nib.Nifti1Image(make_noise_scan(1, shape), AFFINE).as_reoriented(order) for order in VOXEL_ORDERS]
    return [Volume(np.asarray(image.dataobj), image.affine) for image in images]


@pytest.mark.parametrize("shape", [(4, 4, 4), (3, 5, 1)])
def test_every_orientation_is_matched(shape):
    volumes = make_all_orientations(shape)
    for reference in volumes[::7]:
        assert np.array_equal(reorient_to_ras(reference).voxels, make_noise_scan(1, shape))
        assert np.allclose(reorient_to_ras(reference).affine, AFFINE)
        for volume in volumes:
            assert np.array_equal(match_grid(volume, reference).voxels, reference.voxels)


@pytest.mark.parametrize(
    "affine",
    [
        make_shifted_affine(0.5),
        AFFINE @ np.diag([1.05, 1, 1, 1]),
        AFFINE @ np.diag([-1, 1, 1, 1]),
        np.diag([1, 1.5, 3, 1]),
    ],
)
def test_grid_mismatch_above_tolerance_is_rejected(affine):
    with pytest.raises(ImageError, match="the grids differ"):
        match_grid(Volume(make_noise_scan(1), affine), Volume(make_noise_scan(2), AFFINE))


def test_shared_qform_sform_conflict_does_not_flip_voxels():
    volume = Volume(make_noise_scan(1), AFFINE, qform=make_mirrored_affine())
    assert np.array_equal(match_grid(volume, volume).voxels, make_noise_scan(1))


@pytest.mark.parametrize("degrees", [46, -48, 60])
def test_untilted_scan_is_sliced_as_acquired_and_matches_its_source(tmp_path, degrees):
    for order in VOXEL_ORDERS[::5]:
        source = read_scan(
            nib.Nifti1Image(make_noise_scan(1), rotate_about_x(THICK_SLICE_AFFINE, degrees)).as_reoriented(order)
        )
        assert is_tilted(source.affine, AXIAL)
        write_volume(tmp_path / "a.nii.gz", remove_tilt(source, AXIAL))

        voxels, properties = NibabelIOWithReorient().read_images([str(tmp_path / "a.nii.gz")])
        assert np.array_equal(voxels[0].T, make_noise_scan(1)) and properties["spacing"] == pytest.approx([6, 1, 1])
        assert np.array_equal(match_grid(read_scan(tmp_path / "a.nii.gz"), source).voxels, source.voxels)


def test_small_tilts_and_other_planes_do_not_count_as_tilted():
    assert not any(is_tilted(rotate_about_x(THICK_SLICE_AFFINE, degrees), AXIAL) for degrees in (0, 44, 70, 90))


@pytest.mark.parametrize(
    ("affines", "plane"),
    [
        ([np.eye(4)], "axial"),
        ([np.diag([1.2, 1, 1, 1])], "sagittal"),
        ([rotate_about_x(THICK_SLICE_AFFINE, 48)], "axial"),
        ([rotate_about_x(THICK_SLICE_AFFINE, degrees) for degrees in (50, 65, 70)], "coronal"),
    ],
)
def test_cohort_slice_axis_is_the_coarsest(affines, plane):
    assert PLANES[find_cohort_slice_axis(affines)] == plane

"""Reading and writing of all file formats through `imaging.io`."""

import gzip

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from nibabel.affines import from_matvec

from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.imaging.formats import is_image, list_images
from nnunetv2_transrender.imaging.grid import match_grid
from nnunetv2_transrender.imaging.io import estimate_voxel_count, read_mask, read_scan, read_volume, write_mask
from nnunetv2_transrender.imaging.volume import ImageError, Volume
from nnunetv2_transrender.quality.duplicates import CaseReader
from tests.support.image_writers import (
    MM_PER_UNIT,
    apply_gantry_tilt,
    make_itk_image,
    save_in_format,
    save_segmentation,
)
from tests.support.synthetic_scans import (
    AFFINE,
    SHAPE,
    VOXEL_ORDERS,
    make_lesion_block,
    make_noise_scan,
    make_shifted_affine,
    save_test_nifti,
    truncate_file,
)

SUFFIXES = [".nii.gz", ".nii", ".mha", ".mhd", ".nrrd", ".NII.GZ", ".Nii.gz", ".MHA", ".MHD", ".Nrrd"]
GRID = Volume(make_noise_scan(1), AFFINE)


@pytest.mark.slow
def test_scan_and_mask_round_trip_in_any_format_orientation_unit_and_scale(tmp_path):
    rng = np.random.default_rng(0)
    for trial in range(120):
        suffix, order, unit = rng.choice(SUFFIXES), rng.choice(VOXEL_ORDERS), rng.choice(list(MM_PER_UNIT))
        scale = 10 ** rng.uniform(-60, 60)
        path = save_in_format(
            tmp_path / f"{trial}{suffix}", make_noise_scan(1).astype(float) * scale, AFFINE, order, unit
        )

        stored = read_scan(path)
        voxels = match_grid(stored, GRID).voxels
        assert voxels.dtype == np.float32 and 1e-5 < voxels.std() < 1e9
        assert np.allclose(voxels / voxels.max(), make_noise_scan(1) / make_noise_scan(1).max(), rtol=1e-5)

        mask = tmp_path / f"mask{trial}{rng.choice(SUFFIXES)}"
        write_mask(mask, match_grid(Volume(make_lesion_block(), AFFINE), stored).voxels, stored)
        assert np.array_equal(read_mask(mask, GRID).voxels, make_lesion_block())
        assert np.allclose(read_mask(mask).affine, stored.affine, atol=1e-4)
    assert not list(tmp_path.glob(".*"))


def test_voi_hdr_and_mgh_files_are_read_and_listed(tmp_path):
    (tmp_path / "a.voi").write_bytes(gzip.compress(nib.Nifti1Image(make_lesion_block(), AFFINE).to_bytes()))
    for name, image_class in [
        ("b.hdr", nib.Nifti1Pair),
        ("c.HDR", nib.Nifti1Pair),
        ("d.hdr", nib.Spm2AnalyzeImage),
        ("e.mgz", nib.MGHImage),
        ("f.mgh", nib.MGHImage),
    ]:
        image_class(make_lesion_block().astype(np.int16), AFFINE).to_filename(tmp_path / name)
    images = list_images(tmp_path)
    assert list(images) == list("abcdef")
    for path in [*images.values(), tmp_path / "b.img", tmp_path / "c.IMG"]:
        voxels = read_mask(path, GRID).voxels
        assert np.array_equal(voxels, make_lesion_block()) and voxels.dtype.isnative
        assert is_image(path) and estimate_voxel_count(path) == voxels.size

    for name in ("a.voi", "b.img", "e.mgz", "f.mgh", "c.HDR"):
        truncate_file(tmp_path / name)
        with pytest.raises(ImageError, match="truncated"):
            read_mask(tmp_path / name)


def test_hdr_pair_without_orientation_is_rejected(tmp_path):
    nib.AnalyzeImage(make_lesion_block(), AFFINE).to_filename(tmp_path / "analyze.hdr")
    nib.Nifti1Pair(make_lesion_block(), None).to_filename(tmp_path / "formless.hdr")
    for source in (tmp_path / "analyze.hdr", nib.load(tmp_path / "analyze.img"), tmp_path / "formless.hdr"):
        with pytest.raises(ImageError, match=r"left-right orientation|left and right are unknown"):
            read_mask(source)


def test_in_memory_images_are_read_without_mutation():
    voxels = make_noise_scan(1)
    voxels[0, 0, 0] = np.nan
    for image in (nib.Nifti1Image(voxels, AFFINE), nib.MGHImage(voxels, AFFINE), make_itk_image(voxels, AFFINE)):
        volume = read_scan(image)
        assert np.array_equal(volume.voxels, np.nan_to_num(voxels)) and np.allclose(volume.affine, AFFINE, atol=1e-5)
    assert np.isnan(voxels[0, 0, 0])


@pytest.mark.parametrize(
    "header_defect", ["stale pixdim", "gantry tilt", "metres", "only a qform", "disagreeing forms"]
)
def test_mask_geometry_equals_scan_geometry_in_nibabel_and_itk(tmp_path, header_defect):
    affine = {"gantry tilt": apply_gantry_tilt(AFFINE, 15), "metres": np.diag([1e-3, 1e-3, 1e-3, 1]) @ AFFINE}.get(
        header_defect, AFFINE
    )
    image = nib.Nifti1Image(make_noise_scan(1), affine)
    image.header.set_qform(make_shifted_affine(3) if header_defect == "disagreeing forms" else affine, "scanner")
    image.header.set_sform(affine, "unknown" if header_defect == "only a qform" else "mni")
    image.header.set_xyzt_units("meter" if header_defect == "metres" else "mm")
    image.header["descrip"] = b"Jane Doe"
    if header_defect == "stale pixdim":
        image.header["pixdim"][1:4] = 1
    nib.save(nib.Nifti1Image(make_noise_scan(1), None, image.header), tmp_path / "scan.nii")

    volume = read_scan(tmp_path / "scan.nii")
    write_mask(tmp_path / "mask.nii", make_lesion_block(), volume)

    assert volume.voxel_ml == pytest.approx(0.0045, rel=0.04)
    files = tmp_path / "scan.nii", tmp_path / "mask.nii"
    for form in ("get_sform", "get_qform"):
        np.testing.assert_equal(*(getattr(nib.load(file), form)(coded=True) for file in files))
    first, second = ((i.GetOrigin(), i.GetSpacing(), i.GetDirection()) for i in map(sitk.ReadImage, files))
    assert first == second
    assert b"Doe" not in files[1].read_bytes()


def test_implausible_physical_size_is_corrected_or_rejected(tmp_path):
    image = nib.Nifti1Image(make_noise_scan(1), AFFINE)
    image.header.set_xyzt_units("meter")
    assert read_scan(image).spacing == pytest.approx((1, 1.5, 3))
    for factor, message in ((1000, "21 m wide"), (0.001, "perhaps meant as metres")):
        with pytest.raises(ImageError, match=message):
            read_scan(
                save_in_format(tmp_path / "a.mha", make_noise_scan(1), np.diag([factor, factor, factor, 1]) @ AFFINE)
            )


@pytest.mark.parametrize("scale", [1, 1e-12])
@pytest.mark.parametrize("fill_value", [np.nan, -np.inf, 3e38, 1e300])
def test_fill_values_are_zeroed_and_other_voxels_preserved(fill_value, scale):
    voxels, expected = make_noise_scan(1).astype(float) * scale, make_noise_scan(1)
    voxels[:8], expected[:8] = fill_value, 0
    actual = read_scan(nib.Nifti1Image(voxels, AFFINE)).voxels
    assert np.allclose(actual / actual.max(), expected / expected.max()) and actual.max() > 0.1


def test_ct_intensities_are_not_rescaled():
    assert read_scan(nib.Nifti1Image(make_noise_scan(1) * 1e-9, AFFINE), "CT").voxels.max() < 1e-6


@pytest.mark.parametrize("suffix", [".nii.gz", ".mha", ".nrrd"])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_rgb_and_vector_images_are_rejected(tmp_path, suffix, dtype):
    sitk.WriteImage(make_itk_image(np.ones((*SHAPE, 3), dtype), AFFINE, vector=True), tmp_path / f"a{suffix}")
    with pytest.raises(ImageError, match="RGB"):
        read_scan(tmp_path / f"a{suffix}")


@pytest.mark.parametrize("suffix", [".mha", ".nrrd"])
def test_corrupt_and_oversized_files_are_rejected(tmp_path, suffix):
    path = save_in_format(tmp_path / f"a{suffix}", make_noise_scan(1), AFFINE)
    content = path.read_bytes()
    for corrupted, message in [
        (content[:-500], "truncated"),
        (content[:-500] + bytes([content[-500] ^ 16]) + content[-499:], "damaged"),
        (content.replace(b"12 14 10", b"9000 9000 9000"), "past the limit"),
    ]:
        path.write_bytes(corrupted)
        with pytest.raises(ImageError, match=message):
            read_scan(path)


def test_trace_and_adc_use_shell_nearest_b1000(tmp_path):
    b_values = np.array([0, 500, 990, 1000, 1010, 2000, 5])
    adc = make_noise_scan(2) * 2e-6
    directional_adc = adc[..., None] * [
        1,
        2,
        0.5,
        1,
        1.5,
        0.3,
        0,
    ]  # the three directions of the shell average to the ADC
    path = save_test_nifti(
        tmp_path / "dwi.nii.gz", make_noise_scan(1)[..., None] * np.exp(-b_values.round(-2) * directional_adc)
    )
    with pytest.raises(ImageError, match="needs its b-values"):
        read_scan(path, "dwi")

    np.savetxt(tmp_path / "dwi.bval", b_values[None])
    with pytest.raises(ImageError, match="not FLAIR"):
        read_scan(path, "FLAIR")
    reader = CaseReader()
    assert np.allclose(reader.read(path, "DWI").voxels, make_noise_scan(1) * np.exp(-1000 * adc), rtol=1e-4)
    np.savetxt(tmp_path / "dwi.bval", b_values[1:])
    assert np.allclose(reader.read(path, "ADC").voxels, adc, rtol=5e-3)  # cached by the first read
    with pytest.raises(ImageError, match="each of 7 volumes, found 6"):
        read_scan(path, "dwi")


def test_zero_signal_is_excluded_from_trace_and_adc(tmp_path):
    series = make_noise_scan(1)[..., None] * np.float32([3, 3, 1, 1, 1])
    series[:, :, 4, 2] = series[5, 5, 7, 4] = series[:, :, 2, 0] = 0
    series[0, 0, 0, 2:] = 0  # air
    path = save_test_nifti(tmp_path / "dwi.nii", series)
    (tmp_path / "dwi.bval").write_text("0 0 1000 1000 1000")
    dwi, adc = (read_scan(path, channel).voxels.ravel() for channel in ("dwi", "adc"))
    assert np.allclose(dwi[1:], make_noise_scan(1).ravel()[1:]) and np.allclose(adc[1:], np.log(3) / 1000)
    assert dwi[0] == adc[0] == 0


def test_identical_trace_and_adc_and_b0_as_trace_are_rejected(tmp_path):
    path, copy, reader = (
        save_test_nifti(tmp_path / "a.nii", make_noise_scan(1)),
        save_test_nifti(tmp_path / "b.nii", make_noise_scan(1)),
        CaseReader(),
    )
    reader.read(path, "DWI")
    with pytest.raises(ImageError, match="DWI and ADC are the same image"):
        reader.read(copy, "ADC")

    (tmp_path / "a.bval").write_text("0 1000")  # copied from the source series
    read_scan(path, "dwi")
    (tmp_path / "a.bval").write_text("0")
    read_scan(path, "adc")
    with pytest.raises(ImageError, match="one volume at b=0"):
        read_scan(path, "dwi")


def test_written_segments_preserve_names_and_labels(tmp_path):
    path, labels = tmp_path / "a.seg.nrrd", make_lesion_block(5) + 3 * make_lesion_block(2)
    write_mask(path, labels, GRID, {1: "Ödem", 4: "core", 5: "blood"})
    assert "Segment0_Name:=Ödem".encode() in path.read_bytes()
    assert np.array_equal(read_mask(f"{path}#core").voxels, make_lesion_block(2))
    for segments in (None, {"Infarct": 1}):
        assert np.array_equal(read_mask(path, GRID, segments).voxels, labels)


def test_segmentation_larger_than_scan_is_cropped(tmp_path):
    rng = np.random.default_rng(0)
    for order in VOXEL_ORDERS[::5]:
        before, after = rng.integers(1, 4, (2, 3))
        voxels = np.pad(make_lesion_block(), np.column_stack([before, after]))[:, :, : rng.integers(11, 15)]
        voxels[0, 0, 0] = 1
        padded = nib.Nifti1Image(voxels, AFFINE @ from_matvec(np.eye(3), -before)).as_reoriented(order)
        layers = np.asarray(padded.dataobj)[..., None]
        mask = read_mask(save_segmentation(tmp_path / "a.seg.nrrd", layers, padded.affine, {"a": (0, 1)}), GRID)
        assert np.array_equal(mask.voxels, make_lesion_block()) and "left out 1 marked" in mask.repairs[-1]
    for shift in (11, 40, -40):
        save_segmentation(
            tmp_path / "a.seg.nrrd", make_lesion_block()[..., None], make_shifted_affine(shift), {"a": (0, 1)}
        )
        with pytest.raises(ImageError, match="lies outside the scan"):
            read_mask(tmp_path / "a.seg.nrrd", GRID)


def test_segments_are_selected_by_name_across_layers(tmp_path):
    layers = np.stack([make_lesion_block(2) * 7, make_lesion_block(5) * 7], axis=-1)
    layers[-1, 0, 0, 0] = 3
    segments = {"Skull": (0, 3), "Kern": (0, 7), "Ödem": (1, 7)}
    path = save_segmentation(tmp_path / "a.seg.nrrd", layers, AFFINE, segments)

    assert np.array_equal(read_mask(f"{path}#kern").voxels, make_lesion_block(2))
    assert np.array_equal(read_mask(f"{path}#Kern,O\u0308dem").voxels, make_lesion_block(5))
    assert np.array_equal(
        read_mask(path, GRID, {"ödem": 1, "Kern": 2, "Blut": 3}).voxels, make_lesion_block(5) + make_lesion_block(2)
    )
    for source, requested in ((path, None), (path, {"Blut": 1}), (f"{path}#Kern,Blut", None)):
        with pytest.raises(ImageError, match="'Skull', 'Kern', 'Ödem'"):
            read_mask(source, segments=requested)


def test_single_segment_needs_no_selector_and_empty_segmentation_matches_any_grid(tmp_path):
    path = save_segmentation(tmp_path / "a.seg.nrrd", make_lesion_block()[..., None] * 4, AFFINE, {"Segment_1": (0, 4)})
    assert np.array_equal(read_mask(path, GRID).voxels, make_lesion_block())
    save_segmentation(path, np.zeros((1, 1, 1, 1), np.uint8), np.eye(4), {"Segment_1": (0, 1)})
    assert np.array_equal(read_mask(path, GRID).voxels, np.zeros(SHAPE))


def test_cropped_mask_is_padded_only_if_aligned_with_grid(tmp_path):
    cropped = nib.Nifti1Image(make_lesion_block(), AFFINE).slicer[1:3, 1:6, 6:9]
    for order in VOXEL_ORDERS:
        assert np.array_equal(read_mask(cropped.as_reoriented(order), GRID).voxels, make_lesion_block())
    for affine in (
        make_shifted_affine(0.5),
        make_shifted_affine(-1),
        make_shifted_affine(11),
        AFFINE @ np.diag([2, 1, 1, 1]),
    ):
        with pytest.raises(ImageError, match="the grids differ"):
            read_mask(nib.Nifti1Image(np.asarray(cropped.dataobj), affine), GRID)


def test_list_images_finds_every_format(tmp_path):
    for name in ("a.NII.GZ", "b.seg.nrrd", "c.mhd", "c.zraw", "._a.nii", "d/IM1.dcm", "notes/e.txt", "f#1.nii"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert list(list_images(tmp_path)) == ["a", "b", "c", "f#1"]
    assert list(list_images(tmp_path, dicom=True)) == ["a", "b", "c", "d", "f#1"]
    assert is_image(tmp_path / "d#7") and not is_image(tmp_path / "notes") and not is_image(tmp_path / ("#x" * 999))
    with pytest.raises(ImageError, match="0 bytes"):
        read_volume(tmp_path / "f#1.nii")
    (tmp_path / "a.mha").touch()
    with pytest.raises(TransRenderError, match="contains case a twice"):
        list_images(tmp_path)

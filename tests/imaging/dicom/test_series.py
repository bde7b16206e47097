import shutil
from pathlib import Path

import dcm2niix
import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from nibabel.affines import apply_affine, from_matvec
from scipy.ndimage import binary_erosion, binary_fill_holes, map_coordinates

from nnunetv2_transrender.imaging import volume
from nnunetv2_transrender.imaging.grid import match_grid
from nnunetv2_transrender.imaging.io import read_mask, read_scan, write_mask
from nnunetv2_transrender.imaging.volume import ImageError, Volume
from nnunetv2_transrender.quality.duplicates import CaseReader
from tests.support.image_writers import (
    PATIENT_NAME,
    RAS_TO_LPS,
    apply_gantry_tilt,
    edit_dicom,
    rotate_about_x,
    save_dicom,
    save_multiframe_dicom,
)
from tests.support.synthetic_scans import AFFINE, SHAPE, make_lesion_block, make_noise_scan

AXIAL_AFFINE = np.diag([1, 1.5, 3, 1])
GANTRY_TILT_AFFINE = rotate_about_x(apply_gantry_tilt(AXIAL_AFFINE, 18), 18)
HEAD_FIRST = from_matvec(np.diag([1, 1, -1]), (0, 0, SHAPE[2] - 1))


def read_on_grid(source, affine=AFFINE, channel=""):
    return match_grid(read_scan(source, channel), Volume(make_noise_scan(1), affine)).voxels


def test_series_geometry_is_preserved_and_mask_has_no_patient_tags(tmp_path, monkeypatch):
    monkeypatch.delattr(Path, "symlink_to")  # most Windows users cannot create symlinks
    directory = save_dicom(tmp_path / "export" / "ST1" / "SE1", make_noise_scan(1), AFFINE).parents[1]
    (directory / "README.TXT").write_text("Burnt by the PACS")
    (directory / "DICOMDIR").write_bytes(bytes(128) + b"DICM")
    assert np.array_equal(read_on_grid(directory), make_noise_scan(1))

    image = read_scan(directory)
    write_mask(tmp_path / "mask.nii", image.voxels > 500, image)
    assert PATIENT_NAME.encode() not in (tmp_path / "mask.nii").read_bytes() and not image.repairs


@pytest.mark.parametrize("order", [np.eye(4), HEAD_FIRST])
def test_gantry_tilted_series_matches_masks_from_itk_and_dcm2niix(tmp_path, order):
    step = int(order[2, 2])
    image = read_scan(
        save_dicom(tmp_path / "scan", make_noise_scan(1)[..., ::step], GANTRY_TILT_AFFINE @ order, gantry_tilt=18)
    )
    indices = np.rint(
        apply_affine(np.linalg.solve(GANTRY_TILT_AFFINE, image.affine), np.argwhere(image.voxels))
    ).astype(int)
    assert np.array_equal(make_noise_scan(1)[tuple(indices.T)], image.voxels.ravel())

    mask_directory = save_dicom(
        tmp_path / "drawn", make_lesion_block()[..., ::step], GANTRY_TILT_AFFINE @ order, gantry_tilt=18
    )
    sitk.WriteImage(sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(mask_directory)), tmp_path / "itk.nii")
    dcm2niix.main(["-g", "i", "-z", "n", "-f", "both", "-o", tmp_path, mask_directory], capture_output=True)
    both = nib.load(tmp_path / "both.nii")
    for name, form in (("sform", both.get_sform()), ("qform", both.get_qform())):
        nib.save(nib.Nifti1Image(both.get_fdata(), form), tmp_path / f"{name}.nii")
    for name in ("itk", "both", "sform", "qform"):
        mask = read_mask(tmp_path / f"{name}.nii", image)
        assert np.array_equal(mask.voxels.ravel(), make_lesion_block()[tuple(indices.T)])


def test_multiple_series_require_a_selector(tmp_path):
    save_dicom(tmp_path, make_noise_scan(1), AFFINE, 3, "Schädel", SpecificCharacterSet="ISO_IR 100")
    save_dicom(tmp_path, make_noise_scan(2), AFFINE, 12, "t2_flair")
    for source in (tmp_path, f"{tmp_path}#4"):
        with pytest.raises(ImageError, match=r"3 \(Schädel, 10 files\), 12 \(t2_flair, 10 files\); choose .*#3"):
            read_scan(source)
    for selector, key in (("3", 1), ("schädel", 1), ("T2_FLAIR", 2)):
        assert np.array_equal(read_on_grid(f"{tmp_path}#{selector}"), make_noise_scan(key))


def test_multiple_echoes_require_a_selector(tmp_path):
    for echo in (1, 2):
        save_dicom(
            tmp_path, make_noise_scan(echo), AFFINE, first_instance=10 * echo, EchoNumbers=echo, EchoTime=10 * echo
        )
    with pytest.raises(ImageError, match=r"2 images, such as echoes; choose .*#3_e1 or .*#3_e2"):
        read_scan(tmp_path)
    assert np.array_equal(read_on_grid(f"{tmp_path}#3_e2"), make_noise_scan(2))


def test_corrupt_files_of_another_series_are_skipped_and_reported(tmp_path):
    for file, length in zip(
        sorted(save_dicom(tmp_path, make_noise_scan(2), AFFINE, 4).iterdir()), (200, -100), strict=False
    ):
        file.write_bytes(file.read_bytes()[:length])
    save_dicom(tmp_path, make_noise_scan(1), AFFINE)
    assert np.array_equal(read_on_grid(f"{tmp_path}#3"), make_noise_scan(1))
    assert read_scan(f"{tmp_path}#3").repairs == ("passed over DICOM files without a readable scan: IM4_001",)


def test_localiser_within_series_is_excluded(tmp_path):
    sagittal = from_matvec(np.array([[0, 0, 3], [1, 0, 0], [0, -1.5, 0]]), (0, 5, 60))
    save_dicom(
        tmp_path,
        make_noise_scan(2, (20, 20, 1)),
        sagittal,
        first_instance=0,
        ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"],
    )
    image = read_scan(save_dicom(tmp_path, make_noise_scan(1), AFFINE))
    assert np.array_equal(read_on_grid(tmp_path), make_noise_scan(1)) and image.spacing == pytest.approx(
        (1, 1.5, 3), rel=1e-4
    )
    assert "localiser" in image.repairs[0]


def add_overlay(image):
    for element, value_representation, value in [
        (0x10, "US", image.Rows),
        (0x11, "US", image.Columns),
        (0x40, "CS", "G"),
        (0x50, "SS", [1, 1]),
        (0x100, "US", 1),
        (0x102, "US", 0),
        (0x3000, "OW", b"\xff" * 22),
    ]:
        image.add_new((0x6000, element), value_representation, value)


def set_deflated_syntax(image):
    image.file_meta.TransferSyntaxUID = pydicom.uid.DeflatedExplicitVRLittleEndian


@pytest.mark.parametrize("edit", [add_overlay, set_deflated_syntax])
def test_overlays_and_deflation_do_not_change_voxels(tmp_path, edit):
    edit_dicom(save_dicom(tmp_path, make_noise_scan(1), AFFINE).iterdir(), edit)
    assert np.array_equal(read_on_grid(tmp_path), make_noise_scan(1))


def test_incomplete_corrupt_and_oversized_series_are_rejected(tmp_path, monkeypatch):
    files = sorted(save_dicom(tmp_path, make_noise_scan(1), AFFINE).iterdir())
    with pytest.raises(ImageError, match="single slice"):
        read_scan(files[0])
    last = files.pop()
    last.write_bytes(last.read_bytes()[:-100])
    with pytest.raises(ImageError, match=f"not large enough to store image data: {last}"):
        read_scan(tmp_path)
    last.unlink()
    files.pop(4).unlink()
    with pytest.raises(ImageError, match=r'dcm2niix says "Missing images\? Expected 8'):
        read_scan(tmp_path)
    edit_dicom(files[4:], lambda image: setattr(image, "InstanceNumber", image.InstanceNumber - 1))
    with pytest.raises(ImageError, match=r"slices are missing: they lie 3 to 6 mm"):
        read_scan(tmp_path)
    monkeypatch.setattr(volume, "MAX_VOXELS", 1000)
    with pytest.raises(ImageError, match="past the limit"):
        read_scan(tmp_path)


@pytest.mark.filterwarnings("ignore::UserWarning")  # pydicom warns about the invalid values
def test_corrupt_header_is_read_or_raises_image_error(tmp_path):
    file = save_dicom(tmp_path, make_noise_scan(1, (6, 6, 4)), AFFINE) / "IM3_002"
    content, rng, rejected_count = file.read_bytes(), np.random.default_rng(0), 0
    for offset in rng.integers(132, len(content) - 72, 40):
        file.write_bytes(content[:offset] + rng.bytes(2) + content[offset + 2 :])
        try:
            assert read_scan(tmp_path).voxels.shape == (6, 6, 4)
        except ImageError:
            rejected_count += 1
    assert 0 < rejected_count < 40


def test_series_without_orientation_is_rejected(tmp_path):
    edit_dicom(
        save_dicom(tmp_path, make_noise_scan(1), AFFINE).iterdir(), lambda image: image.pop("ImageOrientationPatient")
    )
    with pytest.raises(ImageError, match="Unable to determine spatial orientation"):
        read_scan(tmp_path)


def test_multiframe_file_with_missing_slice_is_rejected(tmp_path):
    directory = save_dicom(tmp_path / "slices", make_noise_scan(1), AFFINE)
    assert np.array_equal(read_on_grid(save_multiframe_dicom(directory, tmp_path / "whole.dcm")), make_noise_scan(1))
    (directory / "IM3_005").unlink()
    with pytest.raises(ImageError, match="slices are missing"):
        read_scan(save_multiframe_dicom(directory, tmp_path / "gap.dcm"))


def test_real_multiframe_file_is_read_and_validated(real_data, tmp_path):
    directory = real_data / "dicom" / "enhanced"
    assert read_scan(directory, "dwi").voxels.shape == (72, 72, 39)
    with pytest.raises(ImageError, match="one volume at b=2500, not an ADC"):
        read_scan(directory, "adc")

    image = pydicom.dcmread(directory / "b0.dcm")
    image.PixelData, image.NumberOfFrames = np.delete(image.pixel_array, [18, 19, 20], axis=0).tobytes(), 36
    del image.PerFrameFunctionalGroupsSequence[18:21]
    image.save_as(tmp_path / "gap.dcm")
    with pytest.raises(ImageError, match=r"dcm2niix says .*36 slices acquired but .* 39"):
        read_scan(tmp_path)


@pytest.mark.slow
def test_real_ct_with_uneven_spacing_is_resampled(real_data, tmp_path):
    shutil.unpack_archive(real_data / "dicom" / "uneven-ct.tar.xz", tmp_path)
    files = sorted(tmp_path.rglob("*.dcm"))
    ct = read_scan(tmp_path, "CT")
    assert ct.repairs == ("resampled slices that lie 1.08 to 7 mm apart to an even spacing",)
    for image in map(pydicom.dcmread, files[2::6]):
        steps = np.reshape(image.ImageOrientationPatient, (2, 3))[::-1] * image.PixelSpacing[0]
        points = image.ImagePositionPatient + np.argwhere(np.ones((128, 128))) * 4 @ steps
        sampled = map_coordinates(ct.voxels, apply_affine(np.linalg.solve(ct.affine, RAS_TO_LPS), points).T, order=1)
        assert np.corrcoef(sampled, image.pixel_array[::4, ::4].ravel())[0, 1] > 0.98

    files[20].unlink()
    with pytest.raises(ImageError, match="Missing images"):
        read_scan(tmp_path, "CT")


@pytest.mark.parametrize(
    "tags",
    [
        lambda b: {"DiffusionBValue": b},
        lambda b: {"Manufacturer": "SIEMENS", "SequenceName": f"*ep_b{b}t", "ImageType": ["DERIVED", "TRACEW"]},
        lambda b: {},
    ],
    ids=["standard tag", "sequence name", "none"],
)
def test_trace_series_without_vendor_tags_provides_dwi_and_adc(tmp_path, tags):
    directory = save_dicom(tmp_path / "trace.1", 3 * make_noise_scan(1), AFFINE, **tags(0))
    save_dicom(directory, make_noise_scan(1), AFFINE, first_instance=11, **tags(1000))
    if not tags(0):
        with pytest.raises(ImageError, match=rf"needs its b-values, .* in {directory}\.bval"):
            read_scan(directory, "dwi")
        (tmp_path / "trace.1.bval").write_text("0 1000")
    assert np.allclose(read_on_grid(directory, channel="dwi"), make_noise_scan(1))
    assert np.allclose(read_on_grid(directory, channel="adc"), np.log(3) / 1000)


def test_single_volume_b_value_must_match_channel(tmp_path):
    b0, trace = (save_dicom(tmp_path / str(b), make_noise_scan(b), AFFINE, DiffusionBValue=b) for b in (0, 1000))
    adc = save_dicom(
        tmp_path / "adc", make_noise_scan(1), AFFINE, DiffusionBValue=1000, ImageType=["DERIVED", "PRIMARY", "ADC"]
    )
    for directory, channel, key in ((b0, "dwi_b0", 0), (b0, "T2", 0), (trace, "dwi", 1000), (adc, "adc", 1)):
        assert np.array_equal(read_on_grid(directory, channel=channel), make_noise_scan(key))
    for directory, channel in ((b0, "dwi"), (b0, "adc"), (trace, "adc")):
        with pytest.raises(ImageError, match=f"one volume at b={directory.name}, not a"):
            read_scan(directory, channel)


@pytest.mark.slow
def test_real_diffusion_series_provides_dwi_and_adc_unless_incomplete(real_data, tmp_path):
    shutil.unpack_archive(real_data / "dicom" / "diffusion.tar.xz", tmp_path)
    reader = CaseReader()
    dwi, adc = (reader.read(tmp_path, channel) for channel in ("dwi", "adc"))
    assert dwi.voxels.shape == (64, 64, 40) and dwi.repairs == ("took the trace of 12 volumes at b=1500",)
    assert np.median(adc.voxels[dwi.voxels > 2 * dwi.voxels.mean()]) == pytest.approx(0.75e-3, rel=0.1)
    assert dwi.voxels[binary_erosion(binary_fill_holes(dwi.voxels > dwi.voxels.mean()))].min() > 0

    files = sorted(tmp_path.rglob("*.dcm"))
    (tmp_path / "b0").mkdir()
    for file in files[:40]:
        file.rename(tmp_path / "b0" / file.name)
    with pytest.raises(ImageError, match="one volume at b=0"):
        read_scan(tmp_path / "b0", "dwi")
    # Delete a slice of one volume, then the same slice of all volumes, which dcm2niix stacks without a warning.
    for deleted_files, message in (
        ([tmp_path / "b0" / files[19].name], "missing images"),
        (files[59::40], "3 to 6 mm apart"),
    ):
        for file in deleted_files:
            file.unlink()
        with pytest.raises(ImageError, match=message):
            read_scan(tmp_path, "dwi")

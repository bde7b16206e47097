"""Each Segmentation is read back without highdicom: by its tags alone, and by dcmqi, which 3D Slicer uses."""

import csv
import gzip
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
import pytest
from nibabel.affines import apply_affine, from_matvec

from nnunetv2_transrender.imaging.dicom.segmentation import write_segmentation
from nnunetv2_transrender.imaging.io import read_mask, read_scan
from nnunetv2_transrender.imaging.volume import ImageError, Volume
from nnunetv2_transrender.lesions.report import report_masks
from nnunetv2_transrender.outputs.mask_directory import MaskDirectory
from tests.support.commands import run
from tests.support.image_writers import (
    PATIENT_NAME,
    apply_gantry_tilt,
    edit_dicom,
    get_frame_tags,
    get_segment_points,
    rotate_about_x,
    save_dicom,
    save_in_format,
    save_multiframe_dicom,
)
from tests.support.synthetic_scans import AFFINE, VOXEL_ORDERS, make_lesion_block, make_noise_scan

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # they would quote the patient's tags

LABEL_NAMES = {1: "Ödem", 4: "core"}


def write_and_verify_segmentation(directory, tmp_path, channel="", dcmqi=True):
    """Write a mask of scattered voxels, assert that their positions round-trip, and return (segmentation, mask)."""
    image = read_scan(directory, channel)
    low, high = np.percentile(image.voxels, (80, 90))
    mask = Volume(np.select([image.voxels > high, image.voxels > low], [4, 1]).astype(np.uint8), image.affine)
    write_segmentation(tmp_path / "mask.dcm", mask, directory, LABEL_NAMES)

    segmentation = pydicom.dcmread(tmp_path / "mask.dcm")
    for segment, label in enumerate(LABEL_NAMES, 1):
        indices = apply_affine(np.linalg.inv(mask.affine), get_segment_points(segmentation, segment))
        assert np.abs(indices - np.rint(indices)).max() < 0.01
        assert sorted(np.rint(indices).tolist()) == np.argwhere(mask.voxels == label).tolist()
    assert np.array_equal(read_mask(tmp_path / "mask.dcm", mask, {"Ödem": 1, "core": 4}).voxels, mask.voxels)
    if dcmqi:
        run(
            "segimage2itkimage", "--inputDICOM", tmp_path / "mask.dcm", "--outputDirectory", tmp_path, "--mergeSegments"
        )
        assert np.array_equal(read_mask(tmp_path / "1.nrrd", mask).voxels, np.minimum(mask.voxels, 2))
    return segmentation, mask


def list_source_images(segmentation):
    frames = range(segmentation.NumberOfFrames)
    return [get_frame_tags(segmentation, frame, "DerivationImageSequence").SourceImageSequence[0] for frame in frames]


@pytest.mark.parametrize("order", VOXEL_ORDERS[::7], ids=lambda order: "".join(map(str, order.ravel())))
def test_voxel_positions_round_trip_in_flipped_and_oblique_series(tmp_path, order):
    affine = AFFINE @ from_matvec(np.eye(3)[order[:, 0]] * order[:, 1])
    acquisition_type = "3D" if order[0, 0] else "2D"  # dcm2niix reorients a 3D series, which moves the slice axis
    directory = save_dicom(tmp_path / "scan", make_noise_scan(1), affine, MRAcquisitionType=acquisition_type)
    segmentation, _ = write_and_verify_segmentation(directory, tmp_path)

    slices = {image.SOPInstanceUID: image.pixel_array for image in map(pydicom.dcmread, directory.iterdir())}
    for pixels, source in zip(segmentation.pixel_array, list_source_images(segmentation), strict=True):
        assert (slices[source.ReferencedSOPInstanceUID][pixels > 0] > np.percentile(make_noise_scan(1), 80)).all()


def test_segmentation_has_patient_algorithm_and_research_tags(tmp_path):
    tags = {"PatientName": "Müller^Jörg", "SpecificCharacterSet": "ISO_IR 100", "FrameOfReferenceUID": "1.2.9"}
    segmentation, _ = write_and_verify_segmentation(
        save_dicom(tmp_path / "scan", make_noise_scan(1), AFFINE, **tags), tmp_path, dcmqi=False
    )
    assert (segmentation.PatientName, segmentation.StudyInstanceUID) == ("Müller^Jörg", "1.2.3")
    assert segmentation.FrameOfReferenceUID == "1.2.9"
    assert segmentation.ReferencedSeriesSequence[0].SeriesInstanceUID == "1.2.3.3" != segmentation.SeriesInstanceUID
    assert segmentation.ContentQualification == "RESEARCH" and "research use only" in segmentation.SeriesDescription
    segments = [(segment.SegmentLabel, segment.SegmentAlgorithmType) for segment in segmentation.SegmentSequence]
    assert segments == [("Ödem", "AUTOMATIC"), ("core", "AUTOMATIC")]


def test_empty_segmentation_is_written_and_not_read_as_a_series(tmp_path):
    image = read_scan(save_dicom(tmp_path, make_noise_scan(1), AFFINE))
    write_segmentation(
        tmp_path / "mask.dcm", Volume(np.zeros_like(image.voxels, "u1"), image.affine), tmp_path, LABEL_NAMES
    )
    segmentation = pydicom.dcmread(tmp_path / "mask.dcm")
    assert segmentation.PatientName == PATIENT_NAME and not segmentation.pixel_array.any()
    assert np.array_equal(read_scan(tmp_path).voxels, image.voxels)


@pytest.mark.parametrize(
    ("keyword", "value"),
    [
        *(("PatientBirthDate", value) for value in ("***", "1951", "19510231")),
        ("PatientSex", "U"),
        ("PatientAge", "elderly"),
        ("StudyTime", "10:15:00"),
        ("StudyDate", "XXXXXXXX"),
        ("SliceThickness", None),
    ],
)
def test_invalid_tags_of_anonymised_series_are_left_empty(tmp_path, keyword, value):
    with pydicom.config.disable_value_validation():
        directory = save_dicom(tmp_path / "scan", make_noise_scan(1), AFFINE, **{keyword: value})
    segmentation, _ = write_and_verify_segmentation(directory, tmp_path, dcmqi=False)
    assert not segmentation.get(keyword)


def test_segmentation_is_written_for_series_with_uid_per_slice(tmp_path):
    directory = save_dicom(tmp_path / "scan", make_noise_scan(1), AFFINE)
    edit_dicom(directory.iterdir(), lambda image: setattr(image, "SeriesInstanceUID", image.SOPInstanceUID))
    write_and_verify_segmentation(directory, tmp_path, dcmqi=False)


@pytest.mark.parametrize(("name", "foreground"), [("a.nii.gz", 255), ("a.nii", 1.0), ("a.nrrd", 1)])
def test_corrected_mask_in_another_voxel_order_is_written_as_semiautomatic(tmp_path, name, foreground):
    directory = save_dicom(tmp_path / "scan", make_noise_scan(1), AFFINE)
    mask = read_mask(save_in_format(tmp_path / name, make_lesion_block() * foreground, AFFINE, VOXEL_ORDERS[29]))
    write_segmentation(tmp_path / "mask.dcm", mask, directory, {1: "lesion"}, reviewed=True)
    assert pydicom.dcmread(tmp_path / "mask.dcm").SegmentSequence[0].SegmentAlgorithmType == "SEMIAUTOMATIC"
    grid = Volume(make_lesion_block(), AFFINE)
    assert np.array_equal(read_mask(tmp_path / "mask.dcm", grid).voxels, grid.voxels)


def test_mask_on_another_grid_or_with_unnamed_label_is_rejected(tmp_path):
    directory = save_dicom(tmp_path / "scan", make_noise_scan(1), AFFINE)
    for mask, message in (
        (Volume(make_lesion_block(), AFFINE @ from_matvec(np.eye(3), (5, 0, 0))), "the grids differ"),
        (Volume(make_lesion_block() * 2, AFFINE), "has the value 2"),
    ):
        with pytest.raises(ImageError, match=message):
            write_segmentation(tmp_path / "mask.dcm", mask, directory, {1: "lesion"})
    assert not (tmp_path / "mask.dcm").exists()


@pytest.mark.slow
def test_report_reads_segmentation_as_mask(tmp_path):
    directory, mask = save_dicom(tmp_path / "scan", make_noise_scan(1), AFFINE), Volume(make_lesion_block(), AFFINE)
    write_segmentation(tmp_path / "P1.dcm", mask, directory, {1: "lesion"})
    report_masks(tmp_path / "P1.dcm", tmp_path / "report", workers=1)
    (row,) = csv.DictReader((tmp_path / "report" / "volumes.csv").read_text("utf-8-sig").splitlines())
    assert float(row["volume_ml"]) == pytest.approx(mask.voxels.sum() * mask.voxel_ml, abs=0.01)


@pytest.mark.parametrize("reviewed", [False, True])
def test_copied_segmentation_is_ground_truth_only_if_reviewed(tmp_path, reviewed):
    directory, mask = save_dicom(tmp_path / "scan", make_noise_scan(1), AFFINE), Volume(make_lesion_block(), AFFINE)
    write_segmentation(tmp_path / "copy.dcm", mask, directory, {1: "lesion"}, reviewed=reviewed)
    assert MaskDirectory.is_unreviewed(tmp_path / "copy.dcm") != reviewed


def test_voxel_positions_round_trip_with_gantry_tilt(tmp_path):
    directory = save_dicom(
        tmp_path / "scan",
        make_noise_scan(1),
        rotate_about_x(apply_gantry_tilt(np.diag([1, 1.5, 3, 1]), 18), 18),
        gantry_tilt=18,
    )
    write_and_verify_segmentation(directory, tmp_path, dcmqi=False)  # dcmqi does not support shear


def test_segmentation_references_each_frame_of_multiframe_file(tmp_path):
    file = save_multiframe_dicom(save_dicom(tmp_path / "scan", make_noise_scan(1), AFFINE), tmp_path / "scan.dcm")
    segmentation, _ = write_and_verify_segmentation(file, tmp_path)
    assert {source.ReferencedFrameNumber for source in list_source_images(segmentation)} == set(range(1, 11))


def test_voxel_position_round_trips_in_siemens_mosaic(tmp_path):
    for b in (0, 1000):
        sample = Path(nib.__file__).parent / "nicom" / "tests" / "data" / f"siemens_dwi_{b}.dcm.gz"
        (tmp_path / sample.stem).write_bytes(gzip.decompress(sample.read_bytes()))
    image = read_scan(tmp_path)
    voxels = np.zeros_like(image.voxels, np.uint8)
    voxels[10, 30, 4] = 1
    write_segmentation(tmp_path / "mask.dcm", Volume(voxels, image.affine), tmp_path, {1: "lesion"})
    points = get_segment_points(pydicom.dcmread(tmp_path / "mask.dcm"), 1)
    assert np.allclose(points, [apply_affine(image.affine, (10, 30, 4))], atol=0.01) and len(points) == 1


@pytest.mark.slow
def test_segmentation_references_each_frame_of_real_multiframe_file(real_data, tmp_path):
    segmentation, _ = write_and_verify_segmentation(real_data / "dicom" / "enhanced", tmp_path)
    assert {source.ReferencedFrameNumber for source in list_source_images(segmentation)} == set(range(1, 40))


@pytest.mark.slow
def test_segmentation_of_real_diffusion_series_references_weighted_volume(real_data, tmp_path):
    shutil.unpack_archive(real_data / "dicom" / "diffusion.tar.xz", tmp_path / "scan")
    segmentation, _ = write_and_verify_segmentation(tmp_path / "scan", tmp_path, "dwi")
    first_weighted = map(pydicom.dcmread, sorted(tmp_path.glob("scan/*/*.dcm"))[40:80])
    referenced_uids = {source.ReferencedSOPInstanceUID for source in list_source_images(segmentation)}
    assert referenced_uids == {image.SOPInstanceUID for image in first_weighted}


@pytest.mark.slow
def test_segmentation_of_resampled_series_uses_original_slices(real_data, tmp_path):
    shutil.unpack_archive(real_data / "dicom" / "uneven-ct.tar.xz", tmp_path / "scan")
    ct = read_scan(tmp_path / "scan", "CT")
    write_segmentation(
        tmp_path / "mask.dcm", Volume((ct.voxels > 300).view("u1"), ct.affine), tmp_path / "scan", {1: "bone"}
    )

    segmentation = pydicom.dcmread(tmp_path / "mask.dcm")
    slices = {image.SOPInstanceUID: image for image in map(pydicom.dcmread, tmp_path.glob("scan/*/*.dcm"))}
    images = [slices[source.ReferencedSOPInstanceUID] for source in list_source_images(segmentation)]
    bone = np.stack([pydicom.pixels.apply_modality_lut(image.pixel_array, image) > 300 for image in images])
    foreground = segmentation.pixel_array > 0
    assert len(images) == 28 and 2 * (bone & foreground).sum() / (bone.sum() + foreground.sum()) > 0.9

"""Reading of simulated series with the conventions and defects of vendors, archives and anonymisers."""

import shutil

import dcm2niix
import numpy as np
import pytest

from nnunetv2_transrender.imaging.dicom import conversion
from nnunetv2_transrender.imaging.grid import match_grid
from nnunetv2_transrender.imaging.io import ScanReader, read_scan
from nnunetv2_transrender.imaging.volume import ImageError, Volume
from tests.support.image_writers import edit_dicom, make_ge_encoding, make_vendor_header, save_dicom_volumes
from tests.support.synthetic_scans import AFFINE, make_noise_scan

SLICE_COUNT = 4
TRACE = 2 * make_noise_scan(1, (6, 8, SLICE_COUNT))
B0 = 3 * TRACE
ORIGINAL, DERIVED = "ORIGINAL\\PRIMARY\\OTHER", "DERIVED\\PRIMARY\\DIFFUSION\\"
ZERO, AXES = (0, 0, 0), np.eye(3).tolist()


def make_ge(b_value, gradient=ZERO, private_tags=None, **tags):
    private_tags = make_ge_encoding(b_value, gradient) | (private_tags or {})
    return make_vendor_header("GE MEDICAL SYSTEMS", ORIGINAL, private_tags, ScanningSequence="EP", **tags)


def make_siemens(name, image_type=f"{DERIVED}TRACEW", **tags):
    return make_vendor_header("SIEMENS", image_type, SequenceName=name, ScanningSequence="EP", **tags)


def save_siemens_trace(directory):
    headers = [make_siemens("*ep_b0"), make_siemens("*ep_b1000t")]
    return save_dicom_volumes(directory, [B0, TRACE], headers, AFFINE, 5, "ep2d_diff_3scan_trace_p2_TRACEW")


def assert_reads_trace_and_adc(source, b_value=1000):
    reader = ScanReader()
    for channel, expected in (("dwi", TRACE), ("adc", np.log(3) / b_value)):
        assert np.allclose(match_grid(reader.read(source, channel), Volume(TRACE, AFFINE)).voxels, expected)


@pytest.fixture
def study(tmp_path):
    """Write a localiser, a T2, a trace series, its ADC and its exponential ADC into one directory."""
    anatomical = {"RepetitionTime": 4000, "EchoTime": 90}
    for number, description, header in (
        (1, "localizer", make_vendor_header("SIEMENS", ORIGINAL, ScanningSequence="GR", **anatomical)),
        (3, "t2_tse_tra", make_vendor_header("SIEMENS", ORIGINAL, ScanningSequence="SE", **anatomical)),
        (6, "ep2d_diff_3scan_trace_p2_ADC", make_siemens("*ep_b0_1000", f"{DERIVED}ADC")),
        (7, "ep2d_diff_3scan_trace_p2_eADC", make_siemens("*ep_b0_1000", f"{DERIVED}EXP")),
    ):
        save_dicom_volumes(tmp_path, [TRACE + number], [header], AFFINE, number, description)
    return save_siemens_trace(tmp_path)


def test_selector_matches_part_of_description_and_siemens_adc_is_read(study):
    for selector, channel, offset in (("6", "adc", 6), ("ADC", "adc", 6), ("1.2.3.6", "adc", 6), ("tse", "T2", 3)):
        scan = read_scan(f"{study}#{selector}", channel)
        assert scan.voxels.max() == TRACE.max() + offset and not scan.repairs
    assert_reads_trace_and_adc(f"{study}#tracew")


def test_selector_error_suggests_a_series_that_fits_the_channel(study):
    for selector, channel, example in (("", "", 5), ("#swi", "dwi", 5), ("#ep2d", "adc", 6), ("", "T2", 3)):
        with pytest.raises(ImageError, match=f"as in .*#{example}$"):
            read_scan(f"{study}{selector}", channel)
    with pytest.raises(ImageError, match=r"but no FLAIR$"):
        read_scan(study, "FLAIR")


def test_series_that_contradicts_its_channel_is_rejected(study):
    for number, channel, modality in ((1, "T1", "localiser"), (3, "dwi", "T2"), (6, "dwi", "ADC"), (7, "adc", "expo")):
        with pytest.raises(ImageError, match=f"modality {modality}.*cannot be the channel {channel}"):
            read_scan(f"{study}#{number}", channel)


def test_series_of_unknown_modality_is_used_and_reported(tmp_path):
    save_dicom_volumes(tmp_path, [TRACE], [{}], AFFINE, description="series 3")
    assert read_scan(tmp_path, "dwi").repairs == ("used a series of unknown modality as dwi",)


@pytest.mark.parametrize(
    "encodings",
    [
        [(1000, ZERO), (0, ZERO)],
        [(0, ZERO), *((1000, axis) for axis in AXES), (1000, ZERO)],
    ],
    ids=["trace", "appended trace"],
)
def test_ge_trace_keeps_the_b_value_in_its_header(tmp_path, encodings):
    volumes = [TRACE if b_value else B0 for b_value, _ in encodings]
    assert_reads_trace_and_adc(save_dicom_volumes(tmp_path, volumes, [make_ge(*item) for item in encodings], AFFINE))


def test_zero_gradient_in_ge_tensor_series_is_unweighted(tmp_path):
    headers = [make_ge(1000, gradient, {0x00431030: ("SS", 16)}) for gradient in (ZERO, *AXES)]
    assert_reads_trace_and_adc(save_dicom_volumes(tmp_path, [B0, TRACE, TRACE, TRACE], headers, AFFINE))


def test_b_value_file_overrides_headers(tmp_path):
    directory = save_dicom_volumes(tmp_path / "scan", [TRACE, B0], [make_ge(1000), make_ge(0)], AFFINE)
    (tmp_path / "scan.bval").write_text("800 0")
    assert_reads_trace_and_adc(directory, 800)


def test_adc_appended_to_series_is_excluded(tmp_path):
    image_types = (ORIGINAL, ORIGINAL, "ORIGINAL\\PRIMARY\\ADC_UNSPECIFIED\\ADC")
    headers = [
        make_vendor_header("Philips", image_type, DiffusionBValue=b_value)
        for image_type, b_value in zip(image_types, (0, 1000, 1000), strict=True)
    ]
    assert_reads_trace_and_adc(save_dicom_volumes(tmp_path, [B0, TRACE, 0 * TRACE + 7], headers, AFFINE))


def restart_instance_numbers(image):
    image.InstanceNumber = (image.InstanceNumber - 1) % SLICE_COUNT + 1


@pytest.mark.parametrize("has_acquisition_numbers", [True, False])
def test_instance_numbers_may_restart_in_each_volume(tmp_path, has_acquisition_numbers):
    headers = [
        make_siemens(name, ORIGINAL, AcquisitionNumber=1 + index * has_acquisition_numbers)
        for index, name in enumerate(("*ep_b0", "*ep_b1000#1", "*ep_b1000#2", "*ep_b1000#3"))
    ]
    save_dicom_volumes(tmp_path, [B0, TRACE * 2, TRACE / 2, TRACE], headers, AFFINE)
    edit_dicom(tmp_path.iterdir(), restart_instance_numbers)
    assert_reads_trace_and_adc(tmp_path)

    for instance in (1, 6, 7, 8):  # every position still has three images
        (tmp_path / f"IM3_{instance:03d}").unlink()
    with pytest.raises(ImageError, match="missing"):
        read_scan(tmp_path, "adc")


def test_volumes_that_no_tag_orders_are_rejected(tmp_path):
    edit_dicom(save_dicom_volumes(tmp_path, [B0, TRACE], [{}, {}], AFFINE).iterdir(), restart_instance_numbers)
    with pytest.raises(ImageError, match="volumes cannot be sorted"):
        read_scan(tmp_path, "dwi")


@pytest.mark.parametrize(
    ("keyword", "get_value"),
    [
        ("SeriesInstanceUID", lambda index: f"1.2.9.{index % SLICE_COUNT}"),
        ("SeriesInstanceUID", lambda index: f"1.2.9.{index // SLICE_COUNT}"),
        ("SeriesInstanceUID", lambda index: f"1.2.9.{index}"),
        ("StudyTime", lambda index: f"101500.{index}"),
        ("StudyDate", lambda index: f"2020010{index + 1}"),
    ],
    ids=["UID per slice", "UID per volume", "UID per file", "time", "date"],
)
def test_series_with_varying_identifiers_is_read_whole(tmp_path, keyword, get_value):
    files = save_siemens_trace(tmp_path).iterdir()
    edit_dicom(files, lambda image: setattr(image, keyword, get_value(image.InstanceNumber - 1)))
    assert_reads_trace_and_adc(tmp_path)


def test_files_exported_twice_are_read_once(tmp_path):
    shutil.copytree(save_siemens_trace(tmp_path / "first"), tmp_path / "second")
    assert_reads_trace_and_adc(tmp_path)


def test_series_of_two_studies_with_one_number_are_not_merged(tmp_path):
    save_siemens_trace(tmp_path / "first")
    second_study = {"StudyInstanceUID": "1.2.4", "SeriesInstanceUID": "1.2.4.5"}
    edit_dicom(save_siemens_trace(tmp_path / "second").iterdir(), lambda image: image.update(second_study))
    with pytest.raises(ImageError, match=r"SeriesInstanceUID, as in .*#1\.2\.3\.5"):
        read_scan(f"{tmp_path}#5", "dwi")
    assert_reads_trace_and_adc(f"{tmp_path}#1.2.4.5")


def test_ge_series_without_its_last_slices_is_rejected(tmp_path):
    save_dicom_volumes(tmp_path, [TRACE], [make_ge(1000, ImagesInAcquisition=SLICE_COUNT)], AFFINE)
    read_scan(tmp_path, "dwi")
    max(tmp_path.iterdir()).unlink()
    with pytest.raises(ImageError, match="missing DICOM images"):
        read_scan(tmp_path, "dwi")


def test_installed_dcm2niix_contains_every_matched_message():
    binary = max(dcm2niix.bin_path.parent.glob("dcm2niix*"), key=lambda file: file.stat().st_size).read_bytes()
    messages = (*conversion.INVALID_OUTPUT_MESSAGES, *conversion.WARNING_MESSAGES, *conversion.FAILURE_MESSAGES)
    assert [message for message in messages if message.lower().encode() not in binary.lower()] == []


@pytest.mark.parametrize(
    ("manufacturer", "private_tags"),
    [
        ("SIEMENS", {0x0019100C: ("IS", 0)}),
        ("GE MEDICAL SYSTEMS", make_ge_encoding(0)),
        ("Philips", {0x20011003: ("FL", 0)}),
        ("UIH", {0x00651009: ("FD", 0)}),
    ],
)
def test_single_b0_volume_known_by_private_tag_is_rejected(tmp_path, manufacturer, private_tags):
    header = make_vendor_header(manufacturer, ORIGINAL, private_tags, ScanningSequence="EP")
    with pytest.raises(ImageError, match="one volume at b=0, not a dwi"):
        read_scan(save_dicom_volumes(tmp_path, [B0], [header], AFFINE), "dwi")

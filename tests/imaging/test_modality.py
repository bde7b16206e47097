"""The headers are simulated. Their private b-value and gradient tags follow dcm2niix's vendor documentation."""

import json
import shutil
import struct
from io import BytesIO

import pydicom
import pytest

from nnunetv2_transrender.imaging.channels import is_adc_channel, is_trace_channel
from nnunetv2_transrender.imaging.io import read_scan
from nnunetv2_transrender.imaging.modality import METADATA_TAGS, Modality, SeriesMetadata, classify_series
from nnunetv2_transrender.imaging.volume import ImageError
from tests.support.image_writers import make_ge_encoding, make_vendor_header, save_in_format
from tests.support.synthetic_scans import AFFINE, make_noise_scan

ORIGINAL, SECONDARY, DERIVED = "ORIGINAL\\PRIMARY\\OTHER", "DERIVED\\SECONDARY", "DERIVED\\PRIMARY\\DIFFUSION\\"
PHILIPS_MAGNITUDE = "ORIGINAL\\PRIMARY\\M_SE\\M\\SE"
CSA_B0 = b"SV10" + struct.pack("<64si4s3i4i4s", b"B_value", 1, b"IS", 6, 6, 77, 2, 2, 77, 2, b"0")


def make_timing(sequence, repetition, echo, inversion=None):
    return {"ScanningSequence": sequence, "RepetitionTime": repetition, "EchoTime": echo, "InversionTime": inversion}


ECHO_PLANAR = make_timing("EP\\SE", 4000, 90)


def make_siemens(image_type, name, private_tags=None, timing=ECHO_PLANAR):
    return make_vendor_header("SIEMENS", image_type, private_tags, SequenceName=name, **timing)


def make_ge(b_value, gradient=(0, 0, 0), image_type=ORIGINAL, timing=ECHO_PLANAR):
    return make_vendor_header("GE MEDICAL SYSTEMS", image_type, make_ge_encoding(b_value, gradient), **timing)


def make_philips(b_value, direction="I", image_type=PHILIPS_MAGNITUDE, technique="DwiSE", timing=None):
    private_tags = {0x20011003: ("FL", b_value), 0x20011004: ("CS", direction), 0x20011020: ("LO", technique)}
    return make_vendor_header("Philips Healthcare", image_type, private_tags, **timing or make_timing("SE", 4000, 90))


def make_canon(comment, image_type=ORIGINAL):
    return make_vendor_header("CANON_MEC", image_type, ImageComments=comment, **ECHO_PLANAR)


def make_uih(b_value, gradient=(0, 0, 0), image_type=ORIGINAL):
    private_tags = {0x00651009: ("FD", b_value), 0x00651037: ("FD", list(gradient))}
    return make_vendor_header("UIH", image_type, private_tags, **ECHO_PLANAR)


SERIES = [
    ("TRACE", "diff_ADC", [make_siemens(f"{DERIVED}TRACEW", name) for name in ("*ep_b0", "*ep_b1000t")]),
    ("TRACE", "resolve", [make_siemens(ORIGINAL, "*re_b1000t")]),
    ("RAW_DIFFUSION", "diff_trace", [make_siemens(ORIGINAL, name) for name in ("*ep_b0", "*ep_b1000#1")]),
    ("ADC", "ep2d_diff_3scan_trace_p2_ADC", [make_siemens(f"{DERIVED}ADC", "*ep_b0_1000")]),
    ("ADC", "trace", [make_siemens(f"{DERIVED}ADC", "*ep_b1000t")]),
    ("EXPONENTIAL_ADC", "diff_EXP", [make_siemens(f"{DERIVED}EXP", "*ep_b0_1000")]),
    ("FA", "diff_FA", [make_siemens(f"{DERIVED}FA", "*ep_b0_1000")]),
    ("B0", "dwi", [make_siemens(ORIGINAL, "", {0x0019100C: ("IS", 0)})]),
    ("B0", "dwi", [make_siemens(ORIGINAL, "", {0x00291010: ("OB", CSA_B0)})]),
    ("T1", "", [make_siemens(ORIGINAL, "*tfl3d1", timing=make_timing("GR\\IR", 2300, 3, 900))]),
    ("T2", "t1", [make_siemens(ORIGINAL, "*tse2d1", timing=make_timing("SE", 5000, 100))]),
    ("FLAIR", "t2_tirm", [make_siemens(ORIGINAL, "*tir2d1", timing=make_timing("SE\\IR", 9000, 90, 2500))]),
    ("UNKNOWN", "t2_stir", [make_siemens(ORIGINAL, "*tir2d1", timing=make_timing("SE\\IR", 4000, 70, 200))]),
    ("UNKNOWN", "tof_fl3d", [make_siemens(ORIGINAL, "*fl3d1", timing=make_timing("GR", 21, 3.4))]),
    ("UNKNOWN", "t1_MIP", [make_siemens("DERIVED\\PRIMARY\\MIP", "*fl3d1", timing=make_timing("GR", 21, 3.4))]),
    ("LOCALIZER", "AAHead_Scout", [make_siemens(ORIGINAL, "*fl3d1", timing=make_timing("GR", 3.2, 1.4))]),
    ("TRACE", "Ax DWI", [make_ge(1000), make_ge(0)]),
    ("TRACE", "", [make_ge(10**9 + 1000)]),
    ("RAW_DIFFUSION", "Ax DWI", [make_ge(0), make_ge(1000, (1, 0, 0)), make_ge(1000)]),
    ("B0", "Ax DWI", [make_ge(0)]),
    ("ADC", "Apparent Diffusion Coefficient (mm2/s)", [make_ge(1000, image_type=SECONDARY)]),
    ("EXPONENTIAL_ADC", "Exponential Apparent Diffusion Coefficient", [make_ge(1000, image_type=SECONDARY)]),
    ("UNKNOWN", "", [make_ge(1000, image_type=SECONDARY)]),
    ("T1", "Ax T1 FLAIR", [make_ge(0, timing=make_timing("SE\\IR", 2000, 24, 800))]),
    ("FLAIR", "", [make_ge(0, timing=make_timing("SE\\IR", 9000, 120, 2250))]),
    ("UNKNOWN", "Perfusion", [make_ge(0, timing=make_timing("EP\\GR", 1500, 40))]),
    ("LOCALIZER", "3-Plane Loc", [make_ge(0, timing=make_timing("SE", 1200, 80))]),
    ("TRACE", "", [make_philips(0), make_philips(1000)]),
    ("TRACE", "", [make_philips(1000), make_philips(1000, image_type="ORIGINAL\\PRIMARY\\ADC_UNSPECIFIED\\ADC")]),
    ("RAW_DIFFUSION", "DTI", [make_philips(0), make_philips(1000, "O")]),
    ("B0", "", [make_philips(0)]),
    ("ADC", "dDWI", [make_philips(1000, image_type="ORIGINAL\\PRIMARY\\ADC_UNSPECIFIED\\ADC")]),
    ("EXPONENTIAL_ADC", "", [make_philips(1000, image_type="ORIGINAL\\PRIMARY\\EADC_UNSPECIFIED\\EADC")]),
    ("T2", "", [make_philips(0, technique="TSE")]),
    ("T1", "", [make_philips(0, technique="SE", timing=make_timing("SE", 600, 12))]),
    ("RAW_DIFFUSION", "", [make_canon(""), make_canon("b=1500(0.445,0.000,0.895)")]),
    ("TRACE", "isoDWI", [make_canon("b=1000", SECONDARY)]),
    ("ADC", "ADC", [make_canon("", SECONDARY)]),
    ("B0", "DWI", [make_canon("")]),
    ("RAW_DIFFUSION", "", [make_uih(0), make_uih(1000, (0, 1, 0))]),
    ("TRACE", "", [make_uih(0), make_uih(1000)]),
    ("B0", "epi_dwi", [make_uih(0)]),
    ("ADC", "epi_dwi_tra_ADC", [make_uih(1000, image_type=SECONDARY)]),
    ("UNKNOWN", "", [make_vendor_header("Other", ORIGINAL, {0x00431039: ("IS", 1000)})]),
    ("CT", "", [make_vendor_header("", "ORIGINAL\\PRIMARY\\AXIAL", Modality="CT")]),
    ("LOCALIZER", "", [make_vendor_header("", "ORIGINAL\\PRIMARY\\LOCALIZER", Modality="CT")]),
    ("UNKNOWN", "T1", [make_vendor_header("", ORIGINAL, Modality="PT")]),
]


@pytest.mark.parametrize("implicit_vr", [False, True])
@pytest.mark.parametrize(("expected", "description", "headers"), SERIES)
def test_vendor_series_is_classified_from_metadata_tags(expected, description, headers, implicit_vr):
    samples = []
    for header in headers:
        header.SeriesDescription = description
        header.save_as(stream := BytesIO(), implicit_vr=implicit_vr)
        samples.append(pydicom.dcmread(BytesIO(stream.getvalue()), force=True, specific_tags=list(METADATA_TAGS)))
    assert classify_series(SeriesMetadata.from_dicom(samples)) is Modality[expected]


@pytest.mark.parametrize(
    ("sidecar", "b_values", "expected"),
    [
        ({"ImageType": ["DERIVED", "PRIMARY", "DIFFUSION", "ADC"], "SeriesDescription": "trace"}, [1000], "ADC"),
        ({}, [0, 1000, 995, 1000], "RAW_DIFFUSION"),
        ({}, [0, 1000], "TRACE"),
        ({"ScanningSequence": "SE_IR", "RepetitionTime": 9, "EchoTime": 0.1, "InversionTime": 2.5}, None, "FLAIR"),
        ({"EchoTime": "n/a", "RepetitionTime": [1], "ImageType": 3}, None, "UNKNOWN"),
    ],
)
def test_sidecar_is_classified(sidecar, b_values, expected):
    assert classify_series(SeriesMetadata.from_sidecar(sidecar, b_values)) is Modality[expected]


def test_image_whose_sidecar_contradicts_channel_is_rejected(tmp_path):
    path = save_in_format(tmp_path / "a.nii.gz", make_noise_scan(1), AFFINE)
    (tmp_path / "a.json").write_text(json.dumps({"ImageType": ["DERIVED", "PRIMARY", "DIFFUSION", "ADC"]}))
    read_scan(path, "adc")
    with pytest.raises(ImageError, match="modality ADC, which cannot be the channel dwi"):
        read_scan(path, "dwi")


@pytest.mark.parametrize(
    ("expected", "names"),
    [
        ("TRACE", "DWI dwi_b1000 b1000 TRACEW isoDWI diffusion diff DWIb1000 rec-TRACE"),
        ("ADC", "ADC adc_map ADCmap adcmap dADC dwi_adc ADC1000"),
        ("EXPONENTIAL_ADC", "eADC expADC"),
        ("B0", "b0 dwi_b0"),
        ("T1", "T1 T1w t1ce t1gd MPRAGE T1_FLAIR"),
        ("T2", "T2 T2w"),
        ("FLAIR", "FLAIR t2_flair"),
        ("CT", "CT NCCT head_CTA"),
        ("UNKNOWN", "headcoil HEADCOIL difficult tracer structural T2starw fast visit1 t10"),
    ],
)
def test_name_is_classified_by_whole_tokens(expected, names):
    assert {name: Modality.from_name(name).name for name in names.split()} == dict.fromkeys(names.split(), expected)


def test_channel_names_of_stored_models_select_the_same_diffusion_map():
    assert is_trace_channel("dwi_b0") and not is_trace_channel("b0")
    assert is_adc_channel("eADC") and not is_trace_channel("dwi_adc")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "expected"), [("diffusion", "RAW_DIFFUSION"), ("uneven-ct", "CT"), ("", "TRACE")])
def test_real_series_is_classified(real_data, tmp_path, name, expected):
    if name:
        shutil.unpack_archive(real_data / "dicom" / f"{name}.tar.xz", tmp_path)
    files = sorted((tmp_path if name else real_data / "dicom" / "enhanced").rglob("*.dcm"))[::10]
    headers = [pydicom.dcmread(file, specific_tags=list(METADATA_TAGS)) for file in files]
    assert classify_series(SeriesMetadata.from_dicom(headers)) is Modality[expected]

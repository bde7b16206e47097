"""Writing of a mask as a DICOM Segmentation with highdicom. This is the only output that contains patient tags."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pydicom
from nibabel.affines import apply_affine, from_matvec, voxel_sizes
from pydicom.sr.codedict import codes
from pydicom.uid import generate_uid
from pydicom.valuerep import DA, DS, DT, IS, TM, validate_value
from scipy.ndimage import affine_transform

from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.imaging.dicom.headers import Frame, find_series, list_frame_files, select_series
from nnunetv2_transrender.imaging.dicom.index import resolve_selector
from nnunetv2_transrender.imaging.dicom.segmentation_reader import DISTRIBUTION_NAME
from nnunetv2_transrender.imaging.dicom.series import exclude_maps, read_dicom, select_distinct_planes
from nnunetv2_transrender.imaging.diffusion import TARGET_B_VALUE
from nnunetv2_transrender.imaging.formats import split_selector
from nnunetv2_transrender.imaging.grid import SWAP_LPS_RAS, match_mask
from nnunetv2_transrender.imaging.mask_values import convert_to_labels
from nnunetv2_transrender.imaging.volume import ImageError, Volume, prefix_errors
from nnunetv2_transrender.utils.files import stage_output

try:
    import highdicom
except ModuleNotFoundError:
    raise TransRenderError('a .dcm mask needs highdicom: pip install "nnunetv2-transrender[dicom]"') from None

SERIES_DESCRIPTION = "TransRender, research use only"
SERIES_NUMBER = 9900  # viewers list it after the scans
# These tags are required, even if empty, but anonymisers delete them.
_REQUIRED_TAGS = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("AccessionNumber", "StudyID", "StudyDate", "StudyTime"),
)
_VALUE_PARSERS: dict[str, Callable[[str], object]] = {
    "DA": DA,
    "TM": TM,
    "DT": DT,
    "DS": DS,
    "IS": IS,
    "AS": str,
    "CS": str,
}


def write_segmentation(
    path: Path, mask: Volume, series_path: Path, names: Mapping[int, str], *, reviewed: bool = False
) -> None:
    """Write `mask` atomically on the frames of the series at `series_path`, with a segment per label in `names`.

    `mask` may have any voxel order and data type. The segments are marked as semi-automatic if `reviewed` is set,
    otherwise as automatic. Raises `ImageError` if `mask` is not on the series' grid, or has a label without a name.
    """
    with prefix_errors(series_path):
        stack, frames = read_dicom(*split_selector(series_path))
        mask = match_mask(mask, stack.first_volume)
        voxels, labels = convert_to_labels(mask.voxels, names)
        if unnamed := sorted(labels - set(names)):
            raise ImageError(f"the mask has the value {unnamed[0]}, but only the labels {list(names)} have names")
        mask = replace(mask, voxels=voxels)
        # For a diffusion series, reference a volume of the shell from which the trace is computed.
        frames = sorted(exclude_maps(frames) or frames, key=lambda frame: abs((frame.b_value or 0) - TARGET_B_VALUE))
        planes = select_distinct_planes(frames) if frames else _build_mosaic_frames(mask, series_path)
    # pydicom's warnings about invalid values would print the patient's tags.
    with pydicom.config.disable_value_validation(), stage_output(path) as temporary_path:
        _build_segmentation(mask, planes, names, reviewed).save_as(temporary_path)


def _build_segmentation(mask: Volume, planes: list[Frame], names: Mapping[int, str], reviewed: bool) -> pydicom.Dataset:
    """Build the Segmentation of `mask`, with one frame per segment and item of `planes`."""
    segment_numbers = np.zeros(max(names) + 1, np.uint16)
    segment_numbers[list(names)] = range(1, len(names) + 1)
    lps_affine = SWAP_LPS_RAS @ planes[0].affine
    column_mm, row_mm, _ = voxel_sizes(lps_affine)
    slice_gap = float(planes[0].affine[:3, 2] @ (planes[1].affine[:3, 3] - planes[0].affine[:3, 3]))
    thickness = planes[0].max_slice_gap or round(abs(slice_gap), 4)
    sources = _read_source_headers(list_frame_files(planes), thickness)
    # highdicom would print a name that has no ^ in a warning.
    person_names = sources[0].get("PatientName"), sources[0].get("ReferringPhysicianName")
    sources[0].PatientName = sources[0].ReferringPhysicianName = "^"
    segmentation = highdicom.seg.Segmentation(
        source_images=sources,
        pixel_array=segment_numbers[np.stack([_sample_mask_on_frame(mask, plane) for plane in planes])],
        segmentation_type="BINARY",
        segment_descriptions=[
            _build_segment_description(number, name, reviewed) for number, name in enumerate(names.values(), 1)
        ],
        plane_positions=[
            highdicom.PlanePositionSequence("PATIENT", apply_affine(SWAP_LPS_RAS, plane.affine[:3, 3]).tolist())
            for plane in planes
        ],
        plane_orientation=highdicom.PlaneOrientationSequence(
            "PATIENT", (lps_affine[:3, :2] / (column_mm, row_mm)).T.ravel().tolist()
        ),
        pixel_measures=highdicom.PixelMeasuresSequence((row_mm, column_mm), thickness),
        omit_empty_frames=False,  # readers infer the grid from the stored frames
        series_instance_uid=generate_uid(),
        series_number=SERIES_NUMBER,
        series_description=SERIES_DESCRIPTION,
        sop_instance_uid=generate_uid(),
        instance_number=1,
        manufacturer=DISTRIBUTION_NAME,
        manufacturer_model_name="TransRender",
        software_versions=version(DISTRIBUTION_NAME),
        device_serial_number="none",
        content_label="RESEARCH",
        content_description="An algorithm's result, not for diagnosis or treatment",
        specific_character_set="ISO_IR 192",
    )
    segmentation.PatientName, segmentation.ReferringPhysicianName = person_names
    segmentation.ContentQualification = "RESEARCH"
    return segmentation


def _sample_mask_on_frame(mask: Volume, plane: Frame) -> np.ndarray:
    """Return the (rows, columns) labels of `mask` at the pixels of `plane`, by nearest-neighbour sampling."""
    to_mask = np.linalg.solve(mask.affine, plane.affine)
    return affine_transform(mask.voxels, to_mask, output_shape=(*plane.size, 1), order=0, mode="nearest")[..., 0].T


def _build_mosaic_frames(mask: Volume, series_path: Path) -> list[Frame]:
    """Build one `Frame` per slice of `mask`, for a mosaic series whose stored frames each contain a whole volume."""
    directory, selector = split_selector(series_path)
    files, selector = resolve_selector(directory, selector)
    series, _ = select_series(find_series(files)[0], selector, directory)
    columns, rows, slice_count = mask.voxels.shape
    affines = (mask.affine @ from_matvec(np.eye(3), (0, 0, index)) for index in range(slice_count))
    return [Frame(series.frames[0].file, (columns, rows), affine, mask.spacing[2]) for affine in affines]


def _read_source_headers(files: list[Path], thickness: float) -> list[pydicom.FileDataset]:
    """Read the headers of `files`, normalised in memory where highdicom is stricter than scanners and anonymisers."""
    headers = [pydicom.dcmread(file, stop_before_pixels=True, force=True) for file in files]
    first = headers[0]
    for header in headers:
        _clear_invalid_values(header)
    first.decode()
    for keyword in _REQUIRED_TAGS:
        first.setdefault(keyword, "")
    for keyword in ("SeriesInstanceUID", "StudyInstanceUID", "FrameOfReferenceUID"):
        uid = first.get(keyword) or generate_uid(entropy_srcs=[keyword, str(first.get("SeriesInstanceUID"))])
        for header in headers:  # some exports have a UID per slice
            setattr(header, keyword, uid)
    if "PerFrameFunctionalGroupsSequence" in first:
        per_frame, shared = first.PerFrameFunctionalGroupsSequence[0], first.SharedFunctionalGroupsSequence[0]
        for keyword in ("PlaneOrientationSequence", "PixelMeasuresSequence"):
            shared.setdefault(keyword, per_frame.get(keyword))
        return [first]
    for header in headers:
        header.ImageOrientationPatient = first.ImageOrientationPatient  # they may differ in the last digit
        header.SliceThickness = header.get("SliceThickness") or thickness
    return headers


def _clear_invalid_values(header: pydicom.Dataset) -> None:
    """Empty the dates, times, numbers and codes that an anonymiser replaced with invalid text, such as "***"."""
    for tag in list(header.keys()):
        if not pydicom.datadict.dictionary_has_tag(tag):
            continue
        value_representation = pydicom.datadict.dictionary_VR(tag)
        if parse_value := _VALUE_PARSERS.get(value_representation):
            try:
                if header[tag].VM == 1:
                    parse_value(text := str(header[tag].value))
                    if value_representation != "DS":  # scanners often exceed its length limit
                        validate_value(value_representation, text, pydicom.config.RAISE)
            except (ValueError, TypeError, OverflowError):
                header.add_new(tag, value_representation, None)
    if header.get("PatientSex") not in ("M", "F", "O"):
        header.PatientSex = ""


def _build_segment_description(number: int, name: str, reviewed: bool) -> highdicom.seg.SegmentDescription:
    algorithm = highdicom.AlgorithmIdentificationSequence(
        "TransRender", codes.DCM.ArtificialIntelligence, version(DISTRIBUTION_NAME)
    )
    return highdicom.seg.SegmentDescription(
        segment_number=number,
        segment_label=name[:64],
        segmented_property_category=codes.SCT.MorphologicallyAbnormalStructure,
        segmented_property_type=codes.SCT.Lesion,
        algorithm_type="SEMIAUTOMATIC" if reviewed else "AUTOMATIC",
        algorithm_identification=algorithm,
    )

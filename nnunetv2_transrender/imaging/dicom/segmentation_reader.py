"""Reading of a DICOM Segmentation as the layers and segment names that a 3D Slicer segmentation also has."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import pydicom
from nibabel.affines import apply_affine

from nnunetv2_transrender.imaging.dicom.headers import parse_frame
from nnunetv2_transrender.imaging.dicom.tags import iter_frame_tags
from nnunetv2_transrender.imaging.grid import TOLERANCE_VOXELS
from nnunetv2_transrender.imaging.mask_values import build_segment_metadata
from nnunetv2_transrender.imaging.volume import ImageError, VolumeStack, build_volume, check_shape

DISTRIBUTION_NAME = "nnunetv2-transrender"  # the Manufacturer of the files that this package writes


def is_segmentation_file(path: Path) -> bool:
    """Return whether `path` is a DICOM Segmentation file."""
    with suppress(Exception):  # pydicom raises arbitrary exception types for corrupt files
        return pydicom.dcmread(path, specific_tags=["Modality"], force=True).get("Modality") == "SEG"
    return False


def is_automatic_segmentation(path: Path) -> bool:
    """Return whether `path` is a DICOM Segmentation that this package wrote for an unreviewed prediction."""
    if not is_segmentation_file(path):
        return False
    dataset = pydicom.dcmread(path, specific_tags=["Manufacturer", "SegmentSequence"], force=True)
    algorithms = {segment.get("SegmentAlgorithmType") for segment in dataset.get("SegmentSequence", ())}
    return dataset.get("Manufacturer") == DISTRIBUTION_NAME and algorithms == {"AUTOMATIC"}


def read_segmentation(path: Path) -> VolumeStack:
    """Read a binary Segmentation with one layer per segment. Raises `ImageError` if it is corrupt or has no 3D grid."""
    try:
        return _read_layers(path)
    except (ImageError, OSError):
        raise
    except Exception as error:
        raise ImageError(f"the DICOM Segmentation is corrupt or compressed ({type(error).__name__})") from None


def _read_layers(path: Path) -> VolumeStack:
    dataset = pydicom.dcmread(path, force=True)
    if dataset.SegmentationType != "BINARY":
        raise ImageError(f"expected a BINARY DICOM Segmentation, found {dataset.SegmentationType}")
    all_tags = list(iter_frame_tags(dataset))
    frames = [parse_frame(path, tags) for tags in all_tags]
    origins, affine = np.array([frame.affine[:3, 3] for frame in frames]), frames[0].affine.copy()
    positions = origins @ affine[:3, 2]
    extent = np.ptp(positions)
    # Other writers omit empty frames, so the smallest gap can be a multiple of the declared one.
    gaps = np.diff(np.unique(positions.round(2)))
    declared_gap = all_tags[0].get_number("SpacingBetweenSlices")
    is_complete = dataset.get("Manufacturer") == DISTRIBUTION_NAME
    gap = abs(declared_gap) if declared_gap and not (is_complete and extent) else min(gaps, default=1)
    step_count = round(extent / gap)
    first, last = origins[positions.argmin()], origins[positions.argmax()]
    affine[:3, 2], affine[:3, 3] = (last - first) / step_count if step_count else affine[:3, 2] * gap, first
    indices = apply_affine(np.linalg.inv(affine), origins)
    slice_indices = np.rint(indices[:, 2]).astype(int)
    if np.abs(indices - np.outer(slice_indices, (0, 0, 1))).max() > TOLERANCE_VOXELS:
        raise ImageError("the frames of the DICOM Segmentation are unevenly spaced; use a mask in another format")

    names = {int(segment.SegmentNumber): str(segment.SegmentLabel) for segment in dataset.SegmentSequence}
    check_shape(shape := (*frames[0].size, step_count + 1, len(names)))
    voxels = np.zeros(shape, np.min_scalar_type(max(names)), order="F")
    pixels = dataset.pixel_array.reshape(len(frames), *frames[0].size[::-1])
    for tags, index, plane in zip(all_tags, slice_indices, pixels, strict=True):
        (number,) = tags.get_values("ReferencedSegmentNumber")
        voxels[:, :, index, list(names).index(number)][plane.T > 0] = number
    metadata = build_segment_metadata(names, shape[:3])
    for layer in range(len(names)):
        metadata[f"Segment{layer}_Layer"] = str(layer)
        if not is_complete:  # only this package's segment numbers are label values
            del metadata[f"Segment{layer}_ID"]
    return VolumeStack(voxels, build_volume(voxels[..., 0], [affine]), metadata=metadata)

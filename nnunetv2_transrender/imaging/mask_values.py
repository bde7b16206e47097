"""Conversion of stored mask values and 3D Slicer segments to integer labels.

Tools store foreground as 1, 255, 0.01 or 0.99999998, and background as 0 or NaN. In a `.seg.nrrd` file the values are
arbitrary, and the header maps each to a segment.
"""

import colorsys
import itertools
import re
import unicodedata
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nnunetv2_transrender.imaging.formats import SELECTOR_SEPARATOR
from nnunetv2_transrender.imaging.volume import ImageError, Volume, VolumeStack

VALUE_TOLERANCE = 1e-3  # a round trip through 16-bit integers leaves errors of about 1e-5
MIN_SATURATED_VALUE = 255  # viewers save binary masks with a foreground of 255 or 65535


def binarise_mask(voxels: np.ndarray) -> np.ndarray:
    """Return a boolean array that is True where `voxels` is neither NaN nor zero within rounding error."""
    if voxels.dtype.kind != "f":
        return voxels != 0
    magnitudes = np.abs(_extract_nonzero(voxels))
    threshold = VALUE_TOLERANCE * min(float(np.fmax.reduce(magnitudes, initial=0)), 1)
    return voxels != 0 if (magnitudes > threshold).all() else np.abs(voxels) > threshold


def list_foreground_values(voxels: np.ndarray) -> list[float]:
    """List the distinct foreground values in ascending order, merging those that differ only by rounding error."""
    stored = np.unique(_extract_nonzero(voxels))
    values = stored[binarise_mask(stored)].astype(float)
    if len(values) > 1 and _are_integer_labels(values):
        values = np.rint(values)
    elif len(values) > 1 and values[-1] - values[0] <= VALUE_TOLERANCE * min(abs(values[-1]), 1):
        values = values[-1:]
    return list(dict.fromkeys(float(f"{value:.6g}") for value in values))


def is_binary_foreground(value: float) -> bool:
    """Return whether `value`, the only foreground value of a mask, denotes binary foreground and not a class index."""
    return not (_are_integer_labels(np.array(value)) and 1 < round(value) < MIN_SATURATED_VALUE)


def convert_to_labels(voxels: np.ndarray, known: Collection[int] = ()) -> tuple[np.ndarray, frozenset[int]]:
    """Return the mask as an integer array, and the set of its nonzero labels.

    A single foreground value becomes 1 if it `is_binary_foreground` and is not among the `known` labels. Raises
    `ImageError` for several non-integer values, as in a probability map.
    """
    foreground = binarise_mask(voxels)
    values = voxels.T[foreground.T]  # transposed for sequential memory access
    if not values.size:
        return foreground.view(np.uint8), frozenset()
    # The extremes show whether there is a single value, without sorting a whole probability map.
    extremes = list_foreground_values(np.array([values.min(), values.max()]))
    if len(extremes) == 1:
        (value,) = extremes
        is_known = _are_integer_labels(np.array(value)) and round(value) in known
        label = round(value) if is_known or not is_binary_foreground(value) else 1
        return foreground * np.min_scalar_type(label).type(label), frozenset([label])
    if voxels.dtype.kind != "f":
        return voxels, frozenset(np.unique(values).tolist())
    if not _are_integer_labels(values):
        low, high = values.min(), values.max()
        raise ImageError(f"the mask has non-integer values from {low:g} to {high:g}; threshold a probability map first")
    return np.rint(np.where(foreground, voxels, 0)).astype(np.int32), frozenset(map(int, np.unique(np.rint(values))))


def remap_labels(voxels: np.ndarray, value_to_label: Mapping[float, int]) -> np.ndarray:
    """Map stored values to uint8 labels with `value_to_label`. Unmapped values become 0."""
    if voxels.dtype.kind == "f" and _are_integer_labels(voxels.T[binarise_mask(voxels).T]):
        voxels = np.rint(voxels)
    labels = np.zeros_like(voxels, dtype=np.uint8)
    for value, label in value_to_label.items():
        if label:
            labels[(voxels >= value - VALUE_TOLERANCE) & (voxels <= value + VALUE_TOLERANCE)] = label
    return labels


def format_mask_values(values: list[float], limit: int = 6) -> str:
    """Join the first `limit` of `values` with commas, with an ellipsis if there are more."""
    return ", ".join(f"{value:g}" for value in values[:limit]) + (", ..." if len(values) > limit else "")


def _are_integer_labels(values: np.ndarray) -> bool:
    """Return whether all `values` are nonzero integers, within the error of uint8 scaling (1/510 of the maximum)."""
    rounded = np.rint(values)
    if not np.all(np.isfinite(rounded) & (rounded != 0)):
        return False
    tolerance = min(np.abs(rounded).max(initial=0) / 500, 0.25)
    return bool(np.all(np.abs(values - rounded) <= tolerance))


def _extract_nonzero(voxels: np.ndarray) -> np.ndarray:
    """Return the nonzero values as a flat array, which is small for a sparse mask."""
    flat = voxels.ravel(order="K")
    return flat[flat != 0]


_SEGMENT_ID_PATTERN = re.compile(r"label-(\d+)")  # Slicer preserves a segment's ID, but may change its value


class Segment(NamedTuple):
    """One segment in the header of a 3D Slicer segmentation."""

    name: str
    layer: int
    value: int
    label: int  # from an ID written by `build_segment_metadata`, otherwise 0


def build_segment_metadata(names: Mapping[int, str], shape: tuple[int, ...]) -> dict[str, str]:
    """Build the `.seg.nrrd` header fields that define one segment for each label in `names`."""
    metadata: dict[str, str] = {}
    for index, (label, name) in enumerate(names.items()):
        colour = colorsys.hsv_to_rgb(index * 0.382 % 1, 0.8, 0.9)  # red, then hues a golden angle apart
        segment = {
            "ID": f"label-{label}",
            "Name": name,
            "Layer": "0",
            "LabelValue": str(label),
            "Color": " ".join(f"{component:.2f}" for component in colour),
            "Extent": " ".join(f"0 {length - 1}" for length in shape),
        }
        metadata |= {f"Segment{index}_{key}": text for key, text in segment.items()}
    return metadata


def has_segments(metadata: Mapping[str, str]) -> bool:
    """Return whether the header `metadata` describes a 3D Slicer segmentation."""
    return "Segment0_Name" in metadata


def merge_segments(stack: VolumeStack, name_to_label: Mapping[str, int]) -> Volume:
    """Merge the segments in `name_to_label` into one label map. The higher label wins where they overlap.

    Segments that this package wrote keep their labels if none of them is requested. Raises `ImageError` if no requested
    segment exists, or if there are several segments and none is requested.
    """
    segments = _parse_segments(stack)
    names = ", ".join(repr(segment.name) for segment in segments)
    requested_names = {_normalise_name(name) for name in name_to_label}
    if all(segment.label and _normalise_name(segment.name) not in requested_names for segment in segments):
        name_to_label = {segment.name: segment.label for segment in segments}
    if not name_to_label and len(segments) > 1:
        example = f"FILE{SELECTOR_SEPARATOR}{segments[0].name}"
        raise ImageError(f"found the segments {names}; choose with --segment, or name the file as {example}")
    labels = {_normalise_name(name): label for name, label in (name_to_label or {segments[0].name: 1}).items()}
    if not any(_normalise_name(segment.name) in labels for segment in segments):
        raise ImageError(f"found the segments {names}, but not {' or '.join(map(repr, name_to_label))}")
    voxels = np.zeros_like(stack.first_volume.voxels, np.min_scalar_type(max(labels.values())))
    for label, segment in sorted((labels.get(_normalise_name(segment.name), 0), segment) for segment in segments):
        if label:
            voxels[stack.voxels[..., segment.layer] == segment.value] = label
    return replace(stack.first_volume, voxels=voxels, may_overhang=True)


def select_segments(stack: VolumeStack, selector: str, labels: Mapping[str, int]) -> dict[str, int]:
    """Map the comma-separated segment names in `selector` to their `labels`, or 1. Raises `ImageError` if absent."""
    available = {_normalise_name(segment.name): segment.name for segment in _parse_segments(stack)}
    names = [selector] if _normalise_name(selector) in available else selector.split(",")
    if missing := [name for name in names if _normalise_name(name) not in available]:
        raise ImageError(f"found the segments {', '.join(map(repr, available.values()))}, but not {missing[0]!r}")
    name_to_label = {_normalise_name(name): label for name, label in labels.items()}
    return {name: name_to_label.get(_normalise_name(name), 1) for name in names}


def _parse_segments(stack: VolumeStack) -> list[Segment]:
    """Parse the segments in the header of `stack`. Raises `ImageError` if their fields are invalid."""
    metadata = stack.metadata
    try:
        segments = [
            # Before version 4.11, Slicer stored each segment in a separate layer.
            Segment(
                metadata[f"Segment{index}_Name"],
                int(metadata.get(f"Segment{index}_Layer", index)),
                int(metadata.get(f"Segment{index}_LabelValue", 1)),
                int(match[1])
                if (match := _SEGMENT_ID_PATTERN.fullmatch(metadata.get(f"Segment{index}_ID", "")))
                else 0,
            )
            for index in itertools.takewhile(lambda index: f"Segment{index}_Name" in metadata, itertools.count())
        ]
    except ValueError as error:
        raise ImageError(f"the header has an invalid segment field ({error})") from None
    if not all(0 <= segment.layer < stack.voxels.shape[3] for segment in segments):
        raise ImageError("the header assigns a segment to a layer that does not exist")
    return segments


def _normalise_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold()

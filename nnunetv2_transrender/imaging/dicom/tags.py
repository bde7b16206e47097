"""Uniform access to the tags of a frame, classic or enhanced, and to each vendor's diffusion encoding."""

import math
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # most runs never need pydicom, which is slow to import
    from pydicom import Dataset
    from pydicom.tag import BaseTag

# Enhanced files store in these sequences the tags that classic files store at the top level.
_GROUP_KEYWORDS = (
    *("PlanePositionSequence", "PlaneOrientationSequence", "PixelMeasuresSequence", "MRImageFrameTypeSequence"),
    *("MRDiffusionSequence", "MREchoSequence", "MRModifierSequence", "MRTimingAndRelatedParametersSequence"),
    "SegmentIdentificationSequence",
)
# A private tag has its meaning only if the manufacturer or the group's private creator matches the pattern.
_VENDOR_PATTERNS = {
    "siemens": "SIEMENS",
    "ge": r"\bGE(MS|HC)?(\b|_)",
    "philips": "PHILIPS",
    "uih": "UIH|UNITED IMAGING",
    "canon": "CANON|TOSHIBA",
}
# (vendor, tag, value representation). dcm2niix documents these tags on its page for each vendor.
PrivateTag = tuple[str, int, str]
_B_VALUE_TAGS = (
    ("siemens", 0x0019100C, "IS"),
    ("ge", 0x00431039, "IS"),
    ("philips", 0x20011003, "FL"),
    ("uih", 0x00651009, "FD"),
)
_GRADIENT_TAGS = (
    ("siemens", 0x0019100E, "FD"),
    *(("ge", tag, "DS") for tag in (0x001910BB, 0x001910BC, 0x001910BD)),
    *(("philips", tag, "FL") for tag in (0x200510B0, 0x200510B1, 0x200510B2)),
    ("uih", 0x00651037, "FD"),
)
_SIEMENS_CSA_HEADER = ("siemens", 0x00291010, "OB")
_GE_IMAGE_KIND = ("ge", 0x00431030, "SS")
_GE_TENSOR_IMAGE_KINDS = (14, 16)  # the unweighted and the directional images of a tensor acquisition
_PHILIPS_DIRECTION = ("philips", 0x20011004, "CS")
PHILIPS_TECHNIQUE = ("philips", 0x20011020, "LO")
_PRIVATE_TAGS = (
    *_B_VALUE_TAGS,
    *_GRADIENT_TAGS,
    _SIEMENS_CSA_HEADER,
    _GE_IMAGE_KIND,
    _PHILIPS_DIRECTION,
    PHILIPS_TECHNIQUE,
)
_GE_B_VALUE_OFFSET = 10**9  # some software versions add it
# Siemens sequence names and Canon image comments survive anonymisation, unlike private tags. "ep_b0_1000" is a map.
_ENCODING_PATTERN = re.compile(r"(?:\b(?:ep|re|ez)_?b|\bb=)(\d+)(?![\d_])(t|#\d|\([^)]*[1-9])?")
# A CSA element has an 84-byte header that ends in its item count and a constant; an item has a 16-byte header.
_CSA_B_VALUE_PATTERN = re.compile(rb"B_value\0.{68}[^\0].{23}(\d+)", re.DOTALL)


@cache
def _get_tag(key: str | int) -> "BaseTag":
    """Convert a keyword or number to a tag once: pydicom's lookup of a keyword costs more than reading its value."""
    from pydicom.tag import Tag

    return Tag(key)


def _get_creator_tag(tag: int) -> int:
    return tag & 0xFFFF0000 | 0x10


FRAME_TAGS: tuple[str | int, ...] = (
    *("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence", *_GROUP_KEYWORDS),
    *("Manufacturer", "ImageType", "ScanningSequence", "SequenceName", "ImageComments"),
    *("DiffusionBValue", "DiffusionDirectionality", "DiffusionGradientOrientation"),
    *sorted({number for _, tag, _ in _PRIVATE_TAGS for number in (tag, _get_creator_tag(tag))}),
)
"""The tags that the properties of `FrameTags` read."""


@dataclass(frozen=True, eq=False)
class FrameTags:
    """The tags of one frame: those of its functional `groups`, then those of the file's `header`."""

    header: "Dataset"
    groups: tuple["Dataset", ...] = ()

    def get_values(self, key: str | int) -> list[Any]:
        """Return the values of the tag `key`, or [] if it is absent, empty or malformed."""
        tag = _get_tag(key)
        for dataset in (*self.groups, self.header):
            try:
                if tag in dataset and not (element := dataset[tag]).is_empty:
                    return list(element.value) if element.VM > 1 else [element.value]
            except Exception:  # pydicom raises arbitrary exception types for malformed values
                continue
        return []

    def get_text(self, *keys: str | int) -> str:
        """Return the values of the tags `keys`, joined by spaces."""
        return " ".join(str(value) for key in keys for value in self.get_values(key))

    def get_number(self, *keys: str | int) -> float | None:
        """Return the first finite number in the tags `keys`, or None."""
        return next((number for key in keys for number in parse_numbers(self.get_values(key))), None)

    def get_private_values(self, private_tag: PrivateTag) -> list[Any]:
        """Return the values of a vendor's tag, decoding the bytes that an archive stored with an unknown type."""
        vendor, tag, value_representation = private_tag
        values = self.get_values(tag)
        if not values or not self._is_from_vendor(vendor, _get_creator_tag(tag)):
            return []
        if not isinstance(content := values[0], bytes) or value_representation == "OB":
            return values
        if code := {"FD": "<d", "FL": "<f", "SS": "<h"}.get(value_representation):
            return [] if len(content) % struct.calcsize(code) else [x for (x,) in struct.iter_unpack(code, content)]
        return content.decode("latin-1").strip("\0 ").split("\\")

    def _is_from_vendor(self, vendor: str, *creator_tags: int) -> bool:
        return bool(re.search(_VENDOR_PATTERNS[vendor], self.get_text("Manufacturer", *creator_tags).upper()))

    @property
    def image_type(self) -> frozenset[str]:
        """The upper-case tokens of FrameType, or else of ImageType."""
        return split_terms(self.get_text("FrameType") or self.get_text("ImageType"))

    @property
    def b_value(self) -> float | None:
        """The b-value in s/mm² from the standard tag, the vendor's tag, or the sequence name or comments."""
        b_values = parse_numbers(self.get_values("DiffusionBValue"))
        if not any(b_values):  # some archives fill the standard tag with 0
            b_values = next(filter(None, self._iter_vendor_b_values()), b_values)
        if not b_values or b_values[0] < 0:
            return None
        b_value = b_values[0] % _GE_B_VALUE_OFFSET
        # In a tensor acquisition, GE stores the largest b-value, and scales the gradient for lower shells and for b=0.
        if any(kind in _GE_TENSOR_IMAGE_KINDS for kind in self.get_private_values(_GE_IMAGE_KIND)):
            gradient = self._get_gradient()
            if len(gradient) == 3 and (length := math.hypot(*gradient)) < 0.97:
                return round(b_value * length**2, -1)
        return b_value

    def _iter_vendor_b_values(self) -> Iterator[list[float]]:
        for private_tag in _B_VALUE_TAGS:
            yield parse_numbers(self.get_private_values(private_tag))
        for content in self.get_private_values(_SIEMENS_CSA_HEADER):
            yield parse_numbers(_CSA_B_VALUE_PATTERN.findall(content) if isinstance(content, bytes) else [])
        if match := self._match_encoding():
            yield [float(match[1])]
        if self._is_from_vendor("canon") and "EP" in self.get_text("ScanningSequence"):
            yield [0.0]  # Canon omits the tag at b=0

    @property
    def is_directional(self) -> bool | None:
        """True for one gradient direction, False for an isotropic image, and None if no tag tells."""
        directionality = self.get_text("DiffusionDirectionality")
        if directionality == "ISOTROPIC" or self.get_private_values(_PHILIPS_DIRECTION) == ["I"]:
            return False
        if gradient := self._get_gradient():
            return any(gradient)
        if (match := self._match_encoding()) and match[2]:
            return match[2] != "t"
        return directionality in ("DIRECTIONAL", "BMATRIX") or None

    def _get_gradient(self) -> list[float]:
        return parse_numbers(self.get_values("DiffusionGradientOrientation")) or parse_numbers(
            [value for private_tag in _GRADIENT_TAGS for value in self.get_private_values(private_tag)]
        )

    def _match_encoding(self) -> re.Match[str] | None:
        return _ENCODING_PATTERN.search(self.get_text("SequenceName", "ImageComments"))


def iter_frame_tags(header: "Dataset") -> Iterator[FrameTags]:
    """Yield the tags of each frame of an enhanced file, or of the only frame of a classic file."""

    def list_items(datasets: "list[Dataset]", *keywords: str) -> "list[Dataset]":
        return [item for dataset in datasets for keyword in keywords for item in dataset.get(keyword) or []]

    shared = list_items([header], "SharedFunctionalGroupsSequence")
    for per_frame in list_items([header], "PerFrameFunctionalGroupsSequence") or [header]:
        groups = list_items([per_frame, *shared], *_GROUP_KEYWORDS)
        yield FrameTags(header, (*groups, *list_items(groups, "DiffusionGradientDirectionSequence")))


def parse_numbers(values: list[Any]) -> list[float]:
    """Convert `values` to floats, or return [] unless all are finite numbers."""
    try:
        numbers = [float(value) for value in values]
    except (TypeError, ValueError):
        return []
    return numbers if all(map(math.isfinite, numbers)) else []


def split_terms(text: str) -> frozenset[str]:
    """Split coded values, such as "ADC_UNSPECIFIED" or "SE EP", into upper-case tokens."""
    return frozenset(re.findall(r"[A-Z0-9]+", text.upper()))

"""Mapping of the values stored in a mask to nnU-Net's consecutive labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from dataset_conversion.collection import ConversionError, ForegroundPolicy
from nnunetv2_transrender.imaging.mask_values import (
    VALUE_TOLERANCE,
    binarise_mask,
    format_mask_values,
    is_binary_foreground,
    list_foreground_values,
    remap_labels,
)
from nnunetv2_transrender.imaging.volume import ImageError

MAPPING_HINT = "map each to a class, as in --label lesion=1,2 --label background=3"
_FIRST_SEGMENT_VALUE = 60_000  # named segments get values from here on, which cannot collide with a label


@dataclass(frozen=True)
class LabelMapping:
    """The class names of a dataset, in label order, and the mask values that map to each."""

    names: tuple[str, ...] = ("background", "lesion")
    label_by_value: Mapping[float, int] = field(default_factory=dict)  # if empty, `foreground_policy` applies
    foreground_policy: ForegroundPolicy = ForegroundPolicy.ONE_PER_MASK
    value_by_segment: Mapping[str, int] = field(default_factory=dict)  # the value of each selected 3D Slicer segment

    @classmethod
    def from_classes(cls, classes: Sequence[tuple[str, Sequence[float | str]]]) -> "LabelMapping":
        """Build the mapping from pairs of a class name and its members: mask values, segment names, or both."""
        names = tuple(dict.fromkeys(["background", *(name for name, _ in classes)]))
        if len(names) == 1:
            raise ConversionError("--label defines no class other than background")
        if "ignore" in names[:-1]:
            raise ConversionError("nnU-Net needs the label 'ignore' to come last")
        label_by_value: dict[float, int] = {0: 0}
        segments: dict[str, int] = {}
        for name, members in classes:
            for member in members:
                if isinstance(member, float):
                    value, text = member, f"the value {member:g}"
                else:
                    value = segments.setdefault(member, _FIRST_SEGMENT_VALUE + len(segments))
                    text = f"the segment {member!r}"
                if (label := label_by_value.setdefault(value, names.index(name))) != names.index(name):
                    raise ConversionError(f"--label maps {text} to both {names[label]} and {name}")
        return cls(names, label_by_value, value_by_segment=segments)

    def to_identity_mapping(self) -> "LabelMapping":
        """Return the mapping for masks that already store these labels, or segments named after the classes."""
        segments = {name: label for label, name in enumerate(self.names) if label}
        labels = range(len(self.names))
        return replace(self, label_by_value={label: label for label in labels}, value_by_segment=segments)

    def map_values(self, voxels: np.ndarray) -> tuple[np.ndarray, list[float]]:
        """Return the label map of `voxels` and their foreground values. Raise `ImageError` for an unmapped value."""
        values = list_foreground_values(voxels)
        if self.label_by_value:
            mapped = np.array(list(self.label_by_value))
            if unmapped := [value for value in values if np.abs(mapped - value).min() > VALUE_TOLERANCE]:
                raise ImageError(f"--label does not map the mask values {format_mask_values(unmapped)} to a class")
            return remap_labels(voxels, self.label_by_value), values
        if len(values) > 1 and self.foreground_policy is not ForegroundPolicy.ANY_NONZERO:
            raise ImageError(f"the mask has {len(values)} values ({format_mask_values(values)}); {MAPPING_HINT}")
        return binarise_mask(voxels).view(np.uint8), values

    def get_lesion_mask(self, label_map: np.ndarray) -> np.ndarray:
        """Return the boolean mask of all labels except background and ignore."""
        return (label_map > 0) & (label_map != len(self.names) - 1) if "ignore" in self.names else label_map > 0

    def check_consistent_values(self, values_by_case: Mapping[str, Sequence[float]]) -> None:
        """Raise `ConversionError` if the policy requires one foreground value per dataset and the masks differ."""
        if self.label_by_value or self.foreground_policy is not ForegroundPolicy.ONE_PER_DATASET:
            return
        examples: dict[float, str] = {}
        for case, values in values_by_case.items():
            for value in values:
                examples.setdefault(1 if is_binary_foreground(value) else value, f"{value:g} in {case}")
        if len(examples) > 1:
            raise ConversionError(f"the masks use different values ({', '.join(examples.values())}); {MAPPING_HINT}")

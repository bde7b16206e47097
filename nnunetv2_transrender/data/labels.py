"""Label definitions, and the decoding of stored masks into label values."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np

from nnunetv2_transrender.data.cases import Case
from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.imaging.grid import match_mask, reorient_to_ras
from nnunetv2_transrender.imaging.io import read_mask
from nnunetv2_transrender.imaging.mask_values import convert_to_labels, format_mask_values, list_foreground_values
from nnunetv2_transrender.imaging.volume import ImageError, Volume, prefix_errors
from nnunetv2_transrender.imaging.whole_brain import check_lesion_extent
from nnunetv2_transrender.utils.files import read_json

MAX_UNNAMED_LABELS = 64
LESION_LABEL = re.compile(r"lesion|infarct|stroke|ischa?emi|core|penumbra|acute|chronic", re.IGNORECASE)

RegionValues = tuple[int, ...]


@dataclass(frozen=True)
class Labels:
    """The voxel values that make up each scored label or region."""

    regions: dict[str, RegionValues] | None = None  # by name; None if each value in the masks is a label
    ignore: int | None = None
    merged: bool = False  # every foreground value is lesion
    segments: Sequence[str] = ()  # the segments of a Slicer segmentation that are lesion

    @classmethod
    def from_dataset_json(cls, dataset_json: Mapping[str, Any], path: object = "dataset.json") -> "Labels":
        """Parse nnU-Net's labels or regions and its ignore label. If invalid, raise an error that names `path`."""
        try:
            declared = dict(dataset_json["labels"])
            ignore = int(declared.pop("ignore")) if "ignore" in declared else None
            regions = {name: tuple(int(value) for value in np.ravel(values)) for name, values in declared.items()}
        except (KeyError, TypeError, ValueError):
            raise TransRenderError(f"{path}: 'labels' must map names to numbers, as nnU-Net v2 writes it") from None
        regions = {name: values for name, values in regions.items() if any(values)}
        if not regions:
            raise TransRenderError(f"{path}: 'labels' names nothing but the background")
        return cls(regions, ignore)

    @classmethod
    def from_directories(cls, directories: Iterable[Path]) -> "Labels":
        """Read the first dataset.json in `directories`. Without one, every value is a label."""
        files = (directory / "dataset.json" for directory in directories)
        return next((cls.from_dataset_json(read_json(file), file) for file in files if file.is_file()), cls())

    @property
    def names(self) -> dict[int, str]:
        """The names of the regions that consist of a single value, by that value."""
        regions = self.get_regions(()) if self.regions or self.merged else {}
        return {values[0]: name for name, values in regions.items() if len(values) == 1}

    @property
    def segment_names(self) -> dict[int, str]:
        """A name for each value that a model with these labels can predict."""
        return {value: self.names.get(value, f"label {value}") for value in sorted(self._declared_values)}

    def get_segment_values(self) -> dict[str, int]:
        """Return the label value of each Slicer segment name: of `segments` if set, else of the labels' names."""
        values = {name: value for value, name in self.names.items()}
        if self.segments:
            return {name: values.get(name, 1) for name in self.segments}
        return {name: value for value, name in self.segment_names.items()} if len(values) > 1 else {}

    def get_regions(self, present_values: Iterable[int]) -> dict[str, RegionValues]:
        """Return the regions to score, by name. If none is declared, each of `present_values` is one."""
        if self.merged:
            return {"lesion": (1,)}
        return self.regions or {str(value): (value,) for value in sorted(present_values) or [1]}

    def format_volumes(self, mask: Volume) -> str:
        """Format the volume of each region in `mask`, as in "1.50 mL core, 4.00 mL oedema"."""
        values, regions = mask.voxels[mask.voxels != 0], self.get_regions(())
        return ", ".join(f"{np.isin(values, regions[name]).sum() * mask.voxel_ml:.2f} mL {name}" for name in regions)

    def decode_mask(self, voxels: np.ndarray) -> tuple[np.ndarray, frozenset[int]]:
        """Return `voxels` as integer labels, and the set of those present. Raise `ImageError` for undeclared ones."""
        voxels, present = self._convert_to_integers(voxels)
        if self.merged:
            ignored = False if self.ignore is None else voxels == self.ignore
            return np.where(ignored, voxels, voxels != 0), frozenset([1])
        if self.regions is None and len(present) > MAX_UNNAMED_LABELS:
            raise ImageError(
                f"the mask has {len(present)} values, above the limit of {MAX_UNNAMED_LABELS} labels; "
                "if they are lesion instance IDs, pass --binary"
            )
        if self.regions is not None and (unknown := present - self._declared_values - {self.ignore}):
            raise ImageError(
                f"the mask holds {format_mask_values(sorted(unknown))}, which dataset.json does not declare"
            )
        return voxels, present

    def _convert_to_integers(self, voxels: np.ndarray) -> tuple[np.ndarray, frozenset[int]]:
        """Return integer labels and their set. A binary mask's foreground becomes the only declared label."""
        declared = self._declared_values
        known = declared if self.ignore is None else {*declared, self.ignore}
        integers, present = convert_to_labels(voxels, known)
        if len(present) == 1 and not present <= known and len(declared) == 1:
            (label,) = declared
            return (integers != 0) * np.min_scalar_type(label).type(label), frozenset([label])
        # With several labels, a generic foreground value such as 255 identifies none of them.
        ambiguous = present == {1} and len(declared) > 1 and not self.merged
        if ambiguous and round(stored := list_foreground_values(voxels)[0]) != 1:
            raise ImageError(f"the mask holds {stored:g}, which dataset.json does not declare")
        return integers, present

    @property
    def _declared_values(self) -> set[int]:
        return {value for values in (self.regions or {}).values() for value in values}


@dataclass(frozen=True)
class LabelMap:
    """A decoded mask file."""

    path: Path
    volume: Volume  # integer labels, in the voxel order of their grid
    present_values: frozenset[int]

    def extract_region(self, values: RegionValues) -> Volume:
        """Return a boolean mask, in RAS order, of the voxels that have one of `values`."""
        # `np.isin` would be slower, and would change the array's memory layout.
        mask = reduce(np.logical_or, (self.volume.voxels == value for value in values))
        return reorient_to_ras(replace(self.volume, voxels=mask))

    def to_grid(self, grid: Volume, crop: bool = True) -> "LabelMap":
        """Return the labels on the voxel grid of `grid`. `crop` and the errors are those of `match_mask`."""
        if grid.voxels.shape == self.volume.voxels.shape and np.array_equal(grid.affine, self.volume.affine):
            return self
        with prefix_errors(self.path):
            return replace(self, volume=match_mask(self.volume, grid, crop))

    def clear_voxels(self, ignored: np.ndarray) -> "LabelMap":
        """Return a copy with background wherever the boolean array `ignored` is true."""
        return replace(self, volume=replace(self.volume, voxels=np.where(ignored, 0, self.volume.voxels)))


def read_label_map(path: Path, labels: Labels) -> LabelMap:
    """Read the mask at `path` and decode it with `labels`. Raise `ImageError` if it is invalid."""
    volume = read_mask(path, segments=labels.get_segment_values())
    with prefix_errors(path):
        voxels, present = labels.decode_mask(volume.voxels)
    return LabelMap(path, replace(volume, voxels=voxels), present)


def read_case_mask(case: Case, labels: Labels) -> LabelMap:
    """Read the mask of `case` like `read_label_map`. Also raise `ImageError` if its lesion fills the brain.

    A declared label is a lesion only if its name says so: an organ or a tissue may have any size.
    """

    def read_scan() -> Volume | None:
        with suppress(ImageError):
            return case.read_first_scan() if case.scans else None
        return None

    assert case.mask
    mask = read_label_map(case.mask, labels)
    declared = [values for name, values in (labels.regions or {}).items() if LESION_LABEL.search(name)]
    if labels.regions is None or declared:
        values = set().union(*declared) if declared and not labels.merged else mask.present_values
        if lesion_values := tuple(values & mask.present_values - {labels.ignore}):
            is_all = len(lesion_values) == len(mask.present_values) and labels.ignore is None
            with prefix_errors(case.mask):
                check_lesion_extent(mask.volume if is_all else mask.extract_region(lesion_values), read_scan)
    return mask

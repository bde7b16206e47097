"""Writing of cases under nnU-Net's file names."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import cc3d
import numpy as np

from dataset_conversion.case_loading import load_source_case
from dataset_conversion.collection import ConversionError, SourceCase, SourceChannel
from dataset_conversion.contact_sheet import save_case_thumbnail
from dataset_conversion.label_mapping import LabelMapping
from nnunetv2_transrender.data.digests import compute_content_key
from nnunetv2_transrender.imaging.grid import compute_bounding_box, is_tilted, remove_tilt
from nnunetv2_transrender.imaging.io import read_volume, write_volume
from nnunetv2_transrender.imaging.signatures import compute_mask_digest
from nnunetv2_transrender.utils.parallel import map_cases

FILE_ENDING = ".nii.gz"


@dataclass(frozen=True)
class ConvertedCase:
    """A case that was written, with its measurements. `lesion_ml` and `lesion_count` are None without a mask."""

    case: SourceCase
    lesion_ml: float | None
    lesion_count: int | None
    mask_values: list[float]
    signatures: list[str]
    stripped_signatures: list[str]
    repairs: list[str]
    affine: np.ndarray
    mask_digest: str
    unreviewed: bool  # whether the mask is a prediction that was neither corrected nor accepted


@dataclass(frozen=True)
class RejectedCase:
    """A case that could not be converted, with one message per error."""

    case: SourceCase
    errors: list[str]


@dataclass(frozen=True)
class CaseWriter:
    """Writes cases to a staging `directory`, where they stay until the split, which needs their lesion volumes."""

    channels: Sequence[SourceChannel]
    labels: LabelMapping
    directory: Path

    def write_cases(self, cases: Sequence[SourceCase], workers: int) -> tuple[list[ConvertedCase], list[RejectedCase]]:
        """Write `cases` in parallel, and return the converted and the rejected ones."""
        self.directory.mkdir()
        results = map_cases(self._write_case, cases, "Converting", workers)
        converted = [result for result in results if isinstance(result, ConvertedCase)]
        return converted, [result for result in results if isinstance(result, RejectedCase)]

    def correct_tilt(self, item: ConvertedCase, slice_axis: int) -> ConvertedCase:
        """Rewrite a case that is tilted against `slice_axis`, so that nnU-Net's reader slices it as it was acquired."""
        if not is_tilted(item.affine, slice_axis):
            return item
        for path in self._get_image_paths(item.case) + ([self._get_mask_path(item.case)] if item.case.masks else []):
            volume = remove_tilt(read_volume(path), slice_axis)
            write_volume(path, volume)
        return replace(item, repairs=[*item.repairs, volume.repairs[-1]])

    def get_digest_entries(self, item: ConvertedCase) -> dict[str, list[str]]:
        """Return the digest cache's entries for the files of `item`, which spare training from reading them."""
        paths = self._get_image_paths(item.case)
        digests = {path: [signature] for path, signature in zip(paths, item.signatures, strict=False)}
        for path, signature in zip(paths, item.stripped_signatures, strict=False):
            digests[path].append(signature)
        if item.case.masks:
            digests[self._get_mask_path(item.case)] = [item.mask_digest]
        return {compute_content_key(path): entry for path, entry in digests.items()}

    def move_images(self, case: SourceCase, output_directory: Path) -> None:
        """Move the staged channels of `case` to `output_directory`."""
        output_directory.mkdir(exist_ok=True)
        for path in self._get_image_paths(case):
            path.rename(output_directory / path.name)

    def move_mask(self, case: SourceCase, output_directory: Path) -> None:
        """Move the staged mask of `case` to `output_directory`."""
        output_directory.mkdir(exist_ok=True)
        self._get_mask_path(case).rename(output_directory / f"{case.name}{FILE_ENDING}")

    def get_thumbnail_path(self, case: SourceCase) -> Path:
        """Return the path of the staged image that shows `case` on a contact sheet."""
        return self.directory / f"{case.name}.bmp"

    def _get_image_paths(self, case: SourceCase) -> list[Path]:
        return [self.directory / f"{case.name}_{index:04d}{FILE_ENDING}" for index in range(len(self.channels))]

    def _get_mask_path(self, case: SourceCase) -> Path:
        return self.directory / f"{case.name}_mask{FILE_ENDING}"

    def _write_case(self, case: SourceCase) -> ConvertedCase | RejectedCase:
        """Load `case`, write its channels, mask and thumbnail, and measure its lesions."""
        try:
            loaded = load_source_case(case, self.channels, self.labels)
        except ConversionError as error:
            return RejectedCase(case, str(error).splitlines())

        volumes = list(loaded.images.items())
        for path, image in zip(self._get_image_paths(case), loaded.images.values(), strict=True):
            write_volume(path, image)
        lesion = lesion_ml = lesion_count = None
        digest = ""
        if loaded.mask:
            volumes.append(("mask", loaded.mask))
            write_volume(self._get_mask_path(case), loaded.mask)
            lesion = self.labels.get_lesion_mask(loaded.mask.voxels)
            box = compute_bounding_box(loaded.mask.voxels)
            digest = compute_mask_digest(loaded.mask.voxels[box])
            lesion_ml = int(np.count_nonzero(lesion[box])) * loaded.mask.voxel_ml
            _, lesion_count = cc3d.connected_components(lesion[box], connectivity=26, return_N=True)
        save_case_thumbnail(self.get_thumbnail_path(case), case.name, loaded.images, lesion)

        repairs = [f"{role}: {repair}" for role, volume in volumes for repair in dict.fromkeys(volume.repairs)]
        if case.inherited and case.inherited.repairs:
            repairs.insert(0, case.inherited.repairs)
        properties = loaded.mask_values, loaded.signatures, loaded.stripped_signatures, repairs, volumes[0][1].affine
        return ConvertedCase(case, lesion_ml, lesion_count, *properties, digest, case.is_unreviewed)

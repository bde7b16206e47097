"""Loading of one source case: its files are read, validated, aligned to one grid and optionally skull-stripped."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from dataset_conversion.collection import ConversionError, SourceCase, SourceChannel
from dataset_conversion.label_mapping import LabelMapping
from dataset_conversion.source_files import check_annex_content
from nnunetv2_transrender.data.channels import Alignment, align_channel
from nnunetv2_transrender.data.labels import LESION_LABEL
from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.imaging.brain_mask import apply_brain_mask, compute_brain_mask, has_skull, read_brain_mask
from nnunetv2_transrender.imaging.grid import compute_bounding_box, match_mask
from nnunetv2_transrender.imaging.io import read_mask
from nnunetv2_transrender.imaging.mask_values import format_mask_values
from nnunetv2_transrender.imaging.signatures import compute_scan_signature
from nnunetv2_transrender.imaging.volume import ImageError, Volume, prefix_errors
from nnunetv2_transrender.imaging.whole_brain import check_lesion_extent
from nnunetv2_transrender.quality.duplicates import CaseReader

MAX_FRACTION_OUTSIDE_BRAIN = 0.02  # of a lesion's voxels; a larger fraction is recorded among the repairs


@dataclass
class LoadedSourceCase:
    """The images and the mask of one case, on the grid of its first channel."""

    images: dict[str, Volume] = field(default_factory=dict)
    mask: Volume | None = None
    mask_values: list[float] = field(default_factory=list)  # the foreground values stored in the mask files
    signatures: list[str] = field(default_factory=list)  # of each channel before alignment, then each auxiliary scan
    stripped_signatures: list[str] = field(default_factory=list)  # of each channel after skull stripping


def load_source_case(case: SourceCase, channels: Sequence[SourceChannel], labels: LabelMapping) -> LoadedSourceCase:
    """Read and align the `channels` and the mask of `case`. Raise `ConversionError` with one line per invalid file."""
    if case.error:
        raise ConversionError(case.error)
    if case.inherited:
        channels = [replace(channel, alignment=Alignment.SAME_GRID) for channel in channels]
        labels = labels.to_identity_mapping()
    loaded, reader = LoadedSourceCase(), CaseReader()
    errors: list[str] = []
    reference = None
    for channel in channels:
        with _append_errors_to(errors):
            path = _get_single_file(case.images.get(channel.name, []), channel.name, case)
            check_annex_content(path)
            image = reader.read(path, channel.name)
            loaded.signatures.append(compute_scan_signature(image.voxels))
            with prefix_errors(path):
                if channel is channels[0]:
                    if not loaded.signatures[0]:
                        raise ImageError("the image is blank")
                    reference = image
                elif reference:
                    image = align_channel(image, reference, channel.alignment)
            loaded.images[channel.name] = image
    for path in case.auxiliary_scans:
        with suppress(ImageError):
            loaded.signatures.append(compute_scan_signature(reader.read(path).voxels))
    if case.masks or case.mask_expected:
        with _append_errors_to(errors):
            loaded.mask, loaded.mask_values = _load_merged_mask(case, reference, labels)
    if (channels[0].strip_skull or case.brain_mask) and not errors:
        with _append_errors_to(errors):
            _apply_brain_mask(loaded, case.brain_mask, labels)
    if errors:
        raise ConversionError("\n".join(errors))
    if case.inherited:
        loaded.signatures = [signatures[0] for signatures in case.inherited.signatures]
        stripped_signatures = [signatures[1] for signatures in case.inherited.signatures if signatures[1:]]
        loaded.stripped_signatures = loaded.stripped_signatures or stripped_signatures
    return loaded


def _apply_brain_mask(loaded: LoadedSourceCase, brain_mask: Path | None, labels: LabelMapping) -> None:
    """Skull-strip `loaded` in place with the file `brain_mask`, or with an estimated mask if a skull is detected."""
    images = list(loaded.images.values())
    if not (brain_mask or has_skull(images)):
        return
    try:
        brain = (
            read_brain_mask(brain_mask, images[0]) if brain_mask else compute_brain_mask(images, list(loaded.images))
        )
    except ImageError as error:
        raise ImageError(f"{error}. Give the case's brain mask in a table's column brain_mask") from None
    loaded.images = {name: apply_brain_mask(image, brain) for name, image in loaded.images.items()}
    loaded.stripped_signatures = [compute_scan_signature(image.voxels) for image in loaded.images.values()]
    if loaded.mask:
        is_outside = ~brain.voxels[labels.get_lesion_mask(loaded.mask.voxels)]
        if is_outside.sum() > MAX_FRACTION_OUTSIDE_BRAIN * is_outside.size:
            loaded.mask = loaded.mask.with_repair(f"{is_outside.mean():.0%} of the lesion lies outside the brain mask")


def _load_merged_mask(case: SourceCase, reference: Volume | None, labels: LabelMapping) -> tuple[Volume, list[float]]:
    """Return the union of the mask files of `case`, and the foreground values stored in them."""
    first, *others = case.masks if case.masks and case.merge_masks else [_get_single_file(case.masks, "mask", case)]
    union, values = _load_mask_file(first, reference, labels)
    for path in others:
        part, part_values = _load_mask_file(path, reference, labels)
        if reference:
            union = Volume(np.maximum(union.voxels, part.voxels), union.affine, repairs=union.repairs + part.repairs)
        values += part_values
    return (union.with_repair(f"merged {len(case.masks)} files") if others else union), values


def _load_mask_file(path: Path, reference: Volume | None, labels: LabelMapping) -> tuple[Volume, list[float]]:
    """Return the label map of one mask file, on the grid of `reference` if given, and its stored foreground values."""
    check_annex_content(path)
    mask = read_mask(path, segments=labels.value_by_segment)
    with prefix_errors(path):
        box = compute_bounding_box(mask.voxels != 0)  # usually small, so cropping saves time
        voxels = np.zeros_like(mask.voxels, np.uint8)
        voxels[box], values = labels.map_values(mask.voxels[box])
        if np.isnan(mask.voxels[box]).any():
            mask = mask.with_repair("read NaN as background")
        if not labels.label_by_value and values not in ([], [1]):
            mask = mask.with_repair(f"set the foreground of {format_mask_values(values)} to 1")
        mask = replace(mask, voxels=voxels)
        if reference:  # None if the first channel failed; the mask is then read only to report its own errors
            mask = match_mask(mask, reference)
            if not labels.label_by_value and mask.voxels.all():
                raise ImageError("the mask has no background; is it an image?")
            lesion_labels = [label for label, name in enumerate(labels.names) if label and LESION_LABEL.search(name)]
            lesion = (
                mask.voxels if lesion_labels == [*range(1, len(labels.names))] else np.isin(mask.voxels, lesion_labels)
            )
            check_lesion_extent(replace(mask, voxels=lesion), lambda: reference)
        return mask, values


def _get_single_file(paths: list[Path], role: str, case: SourceCase) -> Path:
    """Return the only item of `paths`, or raise `ConversionError`. `role` is a channel name or "mask"."""
    if len(paths) == 1:
        return paths[0]
    if paths:
        message = f"{len(paths)} {role} files where one is expected: {', '.join(map(str, paths))}"
    else:
        message = f"the {role} file is missing" + (f" for {case.paths[0]}" if case.paths else "")
    raise ConversionError(f"{message}. {case.ambiguity_hints[role]}" if role in case.ambiguity_hints else message)


@contextmanager
def _append_errors_to(errors: list[str]) -> Iterator[None]:
    """Suppress a `TransRenderError` or an `OSError`, and append its message to `errors`."""
    try:
        yield
    except (TransRenderError, OSError) as error:
        errors.append(str(error))

"""The masks of --masks directories that a person has drawn, corrected or accepted."""

from collections.abc import Sequence
from pathlib import Path

from dataset_conversion.collection import ConversionError
from nnunetv2_transrender.data.cases import format_case_list
from nnunetv2_transrender.outputs.mask_directory import MaskDirectory


def find_reviewed_masks(directories: Sequence[Path], prefer: Sequence[str] = ()) -> tuple[dict[str, Path], list[str]]:
    """Return the reviewed masks by case name, and one message per directory. Later `directories` take precedence."""
    reviewed: dict[str, Path] = {}
    messages = []
    for directory in directories:
        masks = MaskDirectory(directory.absolute()).list_masks(prefer)
        unreviewed = {name for name, mask in masks.items() if MaskDirectory.is_unreviewed(mask)}
        reviewed |= {name: mask for name, mask in masks.items() if name not in unreviewed}
        exclusions = f" Excluded as unreviewed predictions: {format_case_list(unreviewed)}" if unreviewed else ""
        messages.append(f"Masks taken from {directory}: {len(masks) - len(unreviewed)}.{exclusions}")
    if directories and not reviewed:
        raise ConversionError(
            f"every mask in {directories[-1]} is an unreviewed prediction. Correct some and save them in place, "
            f"or mark the correct ones with `transrender accept {directories[-1]} CASE`"
        )
    return reviewed, messages

"""The preprocessing that a dataset inherits from the model which drafted its masks."""

from collections.abc import Iterable
from pathlib import Path

from nnunetv2_transrender.outputs.mask_directory import BRAIN_MASKS_DIRECTORY
from nnunetv2_transrender.utils.files import METADATA_DIRECTORY

# Where `transrender predict` saves the brain mask of each scan that it strips.
_BRAIN_MASK_PATTERNS = (f"{BRAIN_MASKS_DIRECTORY}/*.nii.gz", "sub-*/**/*_desc-brain_mask.nii.gz")


def has_skull_stripped_drafts(mask_directories: Iterable[Path]) -> bool:
    """Return whether `transrender predict` removed a skull to draft a mask in one of `mask_directories`."""
    managed = (directory for directory in mask_directories if (directory / METADATA_DIRECTORY).is_dir())
    return any(any(directory.glob(pattern)) for directory in managed for pattern in _BRAIN_MASK_PATTERNS)

"""Channel names and indices, and the alignment of each channel to the first one's grid."""

import re
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

from nnunetv2_transrender.imaging.grid import GridMismatchError, match_grid
from nnunetv2_transrender.imaging.volume import Volume

ALIGNMENT_KEY = "channel_alignment"  # in dataset.json: each channel's `Alignment`, by channel index
STRIPPED_KEY = "skull_stripped"  # in dataset.json: whether the converter skull-stripped the scans


class Alignment(str, Enum):
    """How a channel is mapped onto the first channel's grid."""

    SAME_GRID = "same grid"
    RESAMPLE = "resample"
    REGISTER = "register"


def parse_channels(dataset_json: Mapping[str, Any]) -> list[tuple[str, Alignment]]:
    """Return each channel's name and alignment, in order. nnU-Net allows duplicate names, such as `zscore`."""
    names = dataset_json.get("channel_names") or dataset_json["modality"]
    alignments = dataset_json.get(ALIGNMENT_KEY, {})
    return [(names[key], Alignment(alignments.get(key, Alignment.SAME_GRID))) for key in sorted(names, key=int)]


def find_channel_index(name: str, channels: Sequence[str]) -> int | None:
    """Return the index of `name` in `channels`, ignoring case, or None unless it occurs exactly once."""
    indices = [index for index, channel in enumerate(channels) if channel.casefold() == name.casefold()]
    return indices[0] if len(indices) == 1 else None


def get_channel_keys(channels: Sequence[str]) -> list[str]:
    """Return a unique key for each channel: its name, or its index if the name is duplicated."""
    return [name if find_channel_index(name, channels) == index else str(index) for index, name in enumerate(channels)]


def split_channel_suffix(stem: str, channels: Sequence[str]) -> tuple[str, int] | None:
    """Split a stem such as CASE_dwi into the case name and channel index. Return None if no channel matches."""
    for name in sorted(channels, key=len, reverse=True):  # CASE_t2_flair must not be the flair of CASE_t2
        match = re.fullmatch(rf"(?:(.+)[_-])?{re.escape(name)}", stem, re.IGNORECASE)
        if match and (index := find_channel_index(name, channels)) is not None:
            return match[1] or "", index
    return None


def align_channel(image: Volume, reference: Volume, alignment: Alignment) -> Volume:
    """Return `image` on the grid of `reference`. Raise `GridMismatchError` if `SAME_GRID` does not hold."""
    if alignment is not Alignment.REGISTER:
        try:
            return match_grid(image, reference)
        except GridMismatchError:
            if alignment is Alignment.SAME_GRID:
                raise
    from nnunetv2_transrender.imaging import coregistration  # most runs never need SimpleITK

    return (
        coregistration.register_to_reference
        if alignment is Alignment.REGISTER
        else coregistration.resample_to_reference
    )(image, reference)

"""Any BIDS tree: each session that has a lesion mask, with the channels that its files' suffixes name."""

import os
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from dataset_conversion.collection import Collection, ForegroundPolicy, SourceCase, SourceChannel
from dataset_conversion.reviewed_masks import find_reviewed_masks
from nnunetv2_transrender.data import bids_names
from nnunetv2_transrender.data.bids_file import (
    ADC,
    DIFFUSION,
    DWI,
    STRUCTURAL,
    SUBJECT_PATTERN,
    BidsFile,
    normalize_modality,
)
from nnunetv2_transrender.data.bids_tables import SessionTables
from nnunetv2_transrender.data.bids_tree import is_data_directory, select_raw_scans
from nnunetv2_transrender.data.cases import parse_subject
from nnunetv2_transrender.data.channels import Alignment

EXAMPLE = "sub-01/ses-1/dwi/sub-01_ses-1_dwi.nii.gz"


def find_cases(
    files: list[Path], channels: Sequence[str] = (), prefer: Sequence[str] = (), masks: Sequence[Path] = ()
) -> Collection | None:
    """Return one case per session among `files`, or None if they hold no BIDS scan.

    `channels` are the channels to convert, if known. `prefer` has file name fragments that select among several
    matching files. The directories in `masks` replace the tree's own masks.
    """
    if not (bids_files := list(filter(None, map(BidsFile.from_path, files)))):
        return None
    root = Path(os.path.commonpath([file.parent for file in files]))

    @cache
    def is_data_tree(directory: Path) -> bool:
        is_under_subject = any(map(SUBJECT_PATTERN.fullmatch, directory.parts[-3:]))
        return directory == root or (
            (is_under_subject or is_data_directory(directory)) and is_data_tree(directory.parent)
        )

    bids_files = [file for file in bids_files if is_data_tree(file.path.parent)]
    sessions = bids_names.group_by_session(select_raw_scans([file for file in bids_files if file.modality], root))
    kinds = {file.modality for session in sessions.values() for file in session}
    if not (available := _make_bids_channels(kinds, channels)):
        return None
    if masks:
        reviewed, messages = find_reviewed_masks(masks, prefer)
        masks_by_case = {name: [mask] for name, mask in reviewed.items()}
    else:
        matches = bids_names.find_masks(bids_files, prefer)
        masks_by_case = {name: [mask.path for mask in matches[name]] for name in matches}
        roots = Counter(matches[name][0].root for name in matches)
        messages = [f"Masks taken from {path}: {count}." for path, count in roots.items() if path]

    cases, tables = [], SessionTables()
    for name in sorted(sessions.keys() | masks_by_case.keys()):
        case = SourceCase(name, parse_subject(name), masks=masks_by_case.get(name, []), mask_expected=False)
        _add_session_scans(case, sessions.get(name, []), available, channels[:1], prefer)
        if name in sessions:
            case.extra_columns = tables.read_columns(sessions[name][0])
            case.subject = case.extra_columns.pop("subject", case.subject)
            case.site = case.extra_columns.pop("site", "")
        if case.masks or any(case.images[channel] for channel in channels or case.images):
            cases.append(case)
    messages += bids_names.describe_unmatched_filters(prefer, (file for case in cases for file in case.paths))
    return Collection(
        "BIDS",
        "a BIDS tree",
        "",
        available,
        cases,
        ForegroundPolicy.ONE_PER_DATASET,
        fixed_channel_order=False,
        keep_unlabelled=False,
        messages=tuple(messages),
    )


def _make_bids_channels(kinds: set[str], requested: Sequence[str]) -> tuple[SourceChannel, ...]:
    """Return a channel per contrast in `kinds`, `requested` first. All are optional if the default is ambiguous."""
    kinds = kinds | {ADC} if DWI in kinds else kinds
    others = [
        kind for kind in (*DIFFUSION, *STRUCTURAL) if kind in kinds and kind not in map(normalize_modality, requested)
    ]
    names = [*(name for name in requested if normalize_modality(name) in kinds), *others]
    is_unambiguous = len(names) == 1 or all(normalize_modality(name) in DIFFUSION for name in names)

    def get_alignment(name: str) -> Alignment:
        if name == names[0]:
            return Alignment.SAME_GRID
        # A scanner's ADC is of the same acquisition as its DWI, but not always on its grid.
        return (
            Alignment.RESAMPLE
            if {normalize_modality(name), normalize_modality(names[0])} <= set(DIFFUSION)
            else Alignment.REGISTER
        )

    return tuple(SourceChannel(name, get_alignment(name), optional=not is_unambiguous) for name in names)


def _add_session_scans(
    case: SourceCase,
    session: list[BidsFile],
    channels: Sequence[SourceChannel],
    first_channels: Sequence[str],
    prefer: Sequence[str],
) -> None:
    """Set the images of `case` from `session`. The scan on which its mask was drawn must not conflict with the mask.

    That is the scan that the mask names, else the one of `first_channels`, else any. Each contrast has its own runs.
    """
    masks = list(filter(None, map(BidsFile.from_path, case.masks)))
    drawn_on = (masks[0].source_modalities if masks else set()) or set(map(normalize_modality, first_channels))
    drawn_on |= set(DIFFUSION) if drawn_on & set(DIFFUSION) else set()
    if masks[1:]:
        case.ambiguity_hints["mask"] = bids_names.format_prefer_hint(masks)
    for name in (channel.name for channel in channels):
        modality = normalize_modality(name)
        if masks and (modality in drawn_on or not drawn_on):
            files = bids_names.find_mask_scans(session, masks[0], name, prefer)
        else:
            filters = bids_names.get_scan_filters(masks[0]) if masks else []
            files = bids_names.find_scans(session, name, [*prefer, *filters])
        case.images[name] = [file.path for file in files]
        if files[1:]:
            case.ambiguity_hints[name] = bids_names.format_prefer_hint(files)
        elif not files and (unpaired := [file for file in session if file.modality == modality]):
            names = bids_names.format_names(unpaired)
            case.ambiguity_hints[name] = f"Not used, as 4D or in conflict with the entities of the other files: {names}"

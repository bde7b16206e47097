"""Selection of a BIDS session's scans and lesion masks. Files whose entities conflict never pair.

A name filter, as in `--prefer run-2`, is one or more tokens joined by underscores.
"""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

from nnunetv2_transrender.data.bids_file import (
    ADC,
    DWI,
    SCAN_ENTITIES,
    BidsFile,
    MaskKind,
    normalize_modality,
)
from nnunetv2_transrender.imaging.diffusion import find_bval_file

logger = logging.getLogger(__name__)


def group_by_session(files: Iterable[BidsFile]) -> dict[str, list[BidsFile]]:
    """Group `files` by case name, sorted by name and path."""
    sessions: dict[str, list[BidsFile]] = {}
    for file in sorted(files, key=lambda file: (file.case, file.path)):
        sessions.setdefault(file.case, []).append(file)
    return sessions


def apply_name_filters(files: Sequence[BidsFile], name_filters: Iterable[str]) -> list[BidsFile]:
    """Apply each filter in turn, skipping any that matches no remaining file. A whole name matches only itself."""
    for name_filter in name_filters:
        matches = [file for file in files if file.matches_filter(name_filter)]
        files = [file for file in matches if file.matches_filter(name_filter, exactly=True)] or matches or files
    return list(files)


def find_scans(session: Sequence[BidsFile], channel: str, prefer: Sequence[str] = ()) -> list[BidsFile]:
    """Return the files of `session` that match `channel` and the `prefer` filters best. Several mean ambiguity."""
    modality = normalize_modality(channel)
    if modality == ADC:
        return _find_adc_sources(session, prefer)
    selected = apply_name_filters([file for file in session if file.modality == modality], prefer)
    traces = [file for file in selected if file.is_trace]  # the scanner's trace takes precedence over its series
    return traces if traces and not any(a.conflicts_with(b) for a in traces for b in selected) else selected


def _find_adc_sources(session: Sequence[BidsFile], prefer: Sequence[str]) -> list[BidsFile]:
    """Return the ADC maps of the selected DWI, or else the diffusion series from which to compute one."""
    selected, all_dwi = find_scans(session, DWI, prefer), [file for file in session if file.modality == DWI]
    preferred = [file.acquisition for file in apply_name_filters(all_dwi, prefer)]
    unselected = [file.acquisition for file in all_dwi if file.acquisition not in preferred]

    def select_matches(files: Iterable[BidsFile]) -> list[BidsFile]:
        compatible = [file for file in files if not (selected and all(map(file.conflicts_with, selected)))]
        matches = apply_name_filters(compatible, prefer)
        return [file for file in matches if [file.acquisition] == [dwi.acquisition for dwi in selected]] or matches

    # dcm2niix's 4D _ADC is a copy of the series with a derived volume appended, and has no b-values.
    maps = (file for file in session if file.modality == ADC and (not file.is_series or find_bval_file(file.path)))
    return (
        select_matches(file for file in maps if file.acquisition not in unselected)
        or [file for file in selected if file.has_b_values]
        or select_matches(file for file in all_dwi if file.has_b_values)
    )


def find_mask_scans(
    session: Sequence[BidsFile], mask: BidsFile, channel: str, prefer: Sequence[str] = ()
) -> list[BidsFile]:
    """Apply `find_scans` to the files of `session` on which `mask` can have been drawn."""
    compatible = [file for file in session if not mask.conflicts_with(file)]
    return find_scans(compatible, channel, [*get_scan_filters(mask), *prefer])


def get_scan_filters(mask: BidsFile) -> list[str]:
    """Return the name filters that identify the scan on which `mask` was drawn."""
    return [*(["_".join(mask.source.tokens)] if mask.source else []), *mask.get_entities(*SCAN_ENTITIES)]


def find_masks(files: Iterable[BidsFile], prefer: Sequence[str] = ()) -> dict[str, list[BidsFile]]:
    """Return each session's best-matching lesion masks, and log those that are skipped. Several mean ambiguity.

    A filter in `prefer` that names a mask of unknown kind makes it a lesion mask. One that starts with desc or label
    excludes other masks in all sessions.
    """

    def is_lesion(mask: BidsFile) -> bool:
        named = (text for text in prefer if set(text.casefold().split("_")) & set(mask.descriptors))
        is_requested = mask.mask_kind is MaskKind.UNKNOWN and any(map(mask.matches_filter, named))
        return is_requested or mask.mask_kind is MaskKind.LESION

    masks = [file for file in files if file.is_mask]
    type_filters = [name_filter for name_filter in prefer if name_filter.startswith(("desc-", "label-"))]
    masks = [mask for mask in masks if any(map(mask.matches_filter, type_filters)) and is_lesion(mask)] or masks
    name_filters = [*prefer, "desc-lesion"]  # SOOP stores the whole lesion beside its acute and chronic parts
    matches, unknown, other = {}, [], []
    for case, session in group_by_session(masks).items():
        undecided = [mask for mask in session if mask.mask_kind is MaskKind.UNKNOWN and not is_lesion(mask)]
        if lesions := list(filter(is_lesion, session)):
            matches[case] = apply_name_filters(lesions, name_filters)
        elif undecided[1:]:  # such as the masks of two raters, between which the user must choose
            matches[case] = undecided
            continue
        elif not undecided:
            other += session
        unknown += undecided
    if other:
        logger.warning("Skipped, as masks of the brain or another structure: %s", format_names(other))
    if unknown:
        logger.warning(
            "Skipped, as nothing identifies them as lesion masks: %s. To use such masks, pass --prefer %s",
            format_names(unknown),
            (unknown[0].descriptors or unknown[0].tokens)[-1],
        )
    return matches


def describe_unmatched_filters(prefer: Sequence[str], selected: Iterable[Path | None]) -> list[str]:
    """Return a warning, if needed, on the `prefer` filters that match no `selected` file, as after a typo."""
    files = list(filter(None, map(BidsFile.from_path, filter(None, selected)))) if prefer else []
    unmatched = [name_filter for name_filter in prefer if not any(file.matches_filter(name_filter) for file in files)]
    return [f"No selected BIDS file matches --prefer {' '.join(unmatched)}"] if unmatched else []


def format_names(files: Iterable[BidsFile]) -> str:
    """Join the file names of `files` with commas."""
    return ", ".join(file.path.name for file in files)


def format_ambiguity(files: Sequence[BidsFile], role: str) -> str:
    """Return the error message for several `files` that match one `role`, such as "the channel DWI"."""
    is_one_directory = len({file.path.parent for file in files}) == 1
    names = format_names(files) if is_one_directory else ", ".join(str(file.path) for file in files)
    return f"{len(files)} files match {role}: {names}. {format_prefer_hint(files)}"


def format_prefer_hint(files: Sequence[BidsFile]) -> str:
    """Return a hint with a `--prefer` filter that selects one of `files`, if possible the shortest name."""
    for file in sorted(files, key=lambda file: len(file.tokens)):
        distinct = [token for token in file.tokens if not all(other.matches_filter(token) for other in files)]
        for text in ("_".join(distinct), "_".join(file.tokens)):
            if apply_name_filters(files, [text]) == [file]:
                return f"Choose one with --prefer {text}, or for this session alone with --prefer {file.case}_{text}"
    return "Pass a directory that contains only one of them"

"""A table (.csv, .tsv, .txt or .xlsx) with the columns case, one per channel, and optionally mask, subject and site."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from dataset_conversion.collection import Collection, ConversionError, ForegroundPolicy, SourceCase, SourceChannel
from dataset_conversion.column_heuristics import (
    find_shared_identifier,
    is_mask_column,
    is_modality_column,
    is_patient_column,
)
from dataset_conversion.reviewed_masks import find_reviewed_masks
from nnunetv2_transrender.data.cases import RESERVED_COLUMNS, Case, format_case_list, read_cases
from nnunetv2_transrender.data.tables import InputRow, TableError, is_table, read_table
from nnunetv2_transrender.imaging.formats import FORMAT_NAMES, READABLE_SUFFIXES, SELECTOR_SEPARATOR, is_image

EXAMPLE = "cases.csv or cases.xlsx"

_OTHER_IMAGE_SUFFIXES = (".mnc", ".img", ".nhdr", ".png", ".jpg", ".tif", ".tiff")
_DIRECTORY_PATH = re.compile(r"[a-z]{3}.*[/\\]|[/\\].*[a-z]{3}")  # unlike n/a or a date


def find_cases(
    files: list[Path], subject: str | None = None, not_subjects: Sequence[str] = (), masks: Sequence[Path] = ()
) -> Collection | None:
    """Return one case per row of the table among `files`, or None if there is no table.

    `subject` names the column that identifies patients, and `not_subjects` the columns that only seem to. A reviewed
    mask in the directories `masks` overrides that of its row.
    """
    if not (table := _select_case_table(files)):
        return None
    parsed, listed_cases = read_cases(table)
    columns, rows = parsed.columns, parsed.rows
    subject_column = _get_column_key(subject, columns, table) if subject else "subject"
    non_subject_keys = {_get_column_key(name, columns, table) for name in not_subjects}
    custom_columns = [name for key, name in columns.items() if key not in (*RESERVED_COLUMNS, subject_column)]
    channels = tuple(channel for name in custom_columns if (channel := _detect_channel(name, rows)))
    extra_columns = [name for name in custom_columns if all(channel.name != name for channel in channels)]

    has_subjects = any(row.cells.get(subject_column) for row in rows)
    if subject and not has_subjects:
        raise ConversionError(f"{table}: the column {subject!r} is empty, so it cannot name the subjects")
    subject_column = subject_column if has_subjects else ""
    cases = [
        _make_row_case(row, case, channels, extra_columns, subject_column)
        for row, case in zip(rows, listed_cases, strict=True)
    ]
    reviewed, messages = find_reviewed_masks(masks)
    if unlisted := reviewed.keys() - {case.name for case in cases}:
        messages.append(f"Masks excluded, as {table.name} has no such case: {format_case_list(unlisted)}")
    for case in cases:
        case.masks = [reviewed[case.name]] if case.name in reviewed else case.masks
    candidates = [name for name in extra_columns if name.casefold() not in non_subject_keys]
    return Collection(
        "Table",
        f"the table {table.name}",
        "",
        channels,
        cases,
        ForegroundPolicy.ONE_PER_DATASET,
        fixed_channel_order=False,
        keep_unlabelled=not masks,
        messages=tuple(messages),
        subject_errors=tuple(_find_subject_errors(candidates, cases, has_subjects)),
    )


def _select_case_table(files: list[Path]) -> Path | None:
    """Return the table of cases among `files`, if any. Raise `ConversionError` if several qualify."""
    tables = [path for path in files if is_table(path)]
    if len(tables) > 1:  # notes and other spreadsheets may be in the same directory
        tables = [path for path in tables if _has_case_rows(path)] or tables
        tables = [path for path in tables if path.suffix.lower() in (".csv", ".tsv")] or tables
    if len(tables) > 1:
        raise ConversionError(f"found several tables; give the path of one: {', '.join(map(str, tables))}")
    return tables[0] if tables else None


def _has_case_rows(path: Path) -> bool:
    with suppress(TableError):
        return bool(read_table(path).rows)
    return False


def _get_column_key(name: str, columns: Mapping[str, str], table: Path) -> str:
    """Return the case-folded key of the column `name`. Raise `ConversionError` if `columns` lacks it."""
    if name.casefold() not in columns:
        raise ConversionError(f"{table} has no column {name!r}, only {', '.join(columns.values())}")
    return name.casefold()


def _detect_channel(name: str, rows: list[InputRow]) -> SourceChannel | None:
    """Return a channel if the column `name` holds image paths, with a warning for masks and unsupported formats."""
    cells = [row.cells[name.casefold()].strip('"').lower() for row in rows]
    if _has_image_paths(name, cells, rows):
        warning = "seems to hold masks, which belong in the column 'mask'" if is_mask_column(name) else None
        return SourceChannel(name, warning=warning)
    if any(cell.endswith(_OTHER_IMAGE_SUFFIXES) for cell in cells):
        return SourceChannel(name, warning=f"names images that are not {FORMAT_NAMES}")
    return None


def _has_image_paths(name: str, cells: list[str], rows: list[InputRow]) -> bool:
    """Return whether the `cells` of the column `name` are paths of image files or DICOM directories."""
    if any(cell.endswith(READABLE_SUFFIXES) or f".nrrd{SELECTOR_SEPARATOR}" in cell for cell in cells):
        return True
    # A column whose directories are all missing must be reported, not treated as text.
    if is_modality_column(name) and any(map(_DIRECTORY_PATH.search, cells)):
        return True
    # A lone . or / means "none" rather than a directory to search.
    paths = (row.get_path(name) for row, cell in zip(rows, cells, strict=True) if any(map(str.isalnum, cell)))
    return not is_patient_column(name) and any(map(is_image, filter(None, paths)))


def _make_row_case(
    row: InputRow, case: Case, channels: Sequence[SourceChannel], extra_columns: Sequence[str], subject_column: str
) -> SourceCase:
    """Return the case of `row`. `subject_column` is "" if the subject comes from the case name."""

    def get_paths(column: str) -> list[Path]:
        return [path] if (path := row.get_path(column)) else []

    subject = row.cells[subject_column] if subject_column else case.subject
    # Excel saves merged cells as blanks, so a blank may mean the patient of the row above.
    blank_error = None if subject else f"{row.location}: the subject is blank, though other rows have one"
    return SourceCase(
        case.name,
        subject,
        row.cells.get("site", ""),
        {channel.name: get_paths(channel.name) for channel in channels},
        get_paths("mask"),
        mask_expected=False,
        extra_columns={name: row.cells[name.casefold()] for name in extra_columns},
        error=case.error or blank_error,
        brain_mask=row.get_path("brain_mask"),
    )


def _find_subject_errors(names: Sequence[str], cases: Sequence[SourceCase], has_subjects: bool) -> Iterator[str]:
    """Yield a message for each of the columns `names` that seems to link cases of different subjects."""
    subjects = [case.subject for case in cases]
    for name in names:
        cells = [case.extra_columns[name] for case in cases]
        if value := find_shared_identifier(name, cells, subjects, inspect_values=not has_subjects):
            yield (
                f"the column {name!r} seems to identify patients, and {value!r} occurs in several rows. "
                f"If it does, pass --subject {shlex.quote(name)} to keep each patient in one fold; "
                f"if not, --not-subject {shlex.quote(name)}"
            )

"""Reading of CSV, TSV and Excel tables, and writing of CSV. Cells are read as text, to preserve leading zeros."""

import csv
import io
import math
import os
import re
import unicodedata
import warnings
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from itertools import zip_longest
from json import detect_encoding
from pathlib import Path
from typing import Any

from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.imaging.formats import split_selector
from nnunetv2_transrender.utils.files import stage_output

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx")
MAX_TABLE_BYTES = 50_000_000
_DELIMITERS = ",;\t"
_FORMULA = re.compile(r"(?![+-][\d.]+$)[=+\-@\t\r]")
_WORKBOOK_ERRORS = (zipfile.BadZipFile, zlib.error, KeyError, ValueError, SyntaxError)  # the last is XML's

Cell = str | int | float | None
_Lines = Iterable[tuple[int, list[str]]]


class TableError(TransRenderError):
    """Raised when a table is unreadable or ambiguous."""


class NoHeaderError(TableError):
    """Raised when a readable table has no header row with the key column."""


@dataclass(frozen=True)
class InputRow:
    """One row of an `InputTable`."""

    table: Path
    line: int
    cells: dict[str, str]  # by case-casefolded column name

    @property
    def location(self) -> str:
        """The table's path and the line number, for messages."""
        return f"{self.table}, line {self.line}"

    def get_path(self, column: str) -> Path | None:
        """Return the path in `column`, resolved against the table's directory, or None if the cell is empty."""
        # Windows' "Copy as path" adds the quotes.
        cell = self.cells.get(column.casefold(), "").strip('"').replace("\\", "/")
        return _match_unicode_form(self.table.parent / os.path.expanduser(cell)) if cell else None  # noqa: PTH111


@dataclass(frozen=True)
class InputTable:
    """A table read from a user's file."""

    columns: dict[str, str]  # the original column names, by their case-casefolded form
    rows: list[InputRow]


def is_table(path: Path) -> bool:
    """Return whether `path` has a table's extension and is not an Excel lock file."""
    return path.suffix.lower() in TABLE_SUFFIXES and not path.name.startswith("~$")


def read_table(path: Path, key_column: str = "case", min_column_count: int = 2) -> InputTable:
    """Read a table whose header is the first row with `key_column` and `min_column_count` names.

    Raise `TableError` if the table is unreadable or ambiguous.
    """
    _check_table_size(path, path.stat().st_size)
    read = _read_workbook if path.suffix.lower() == ".xlsx" else _read_delimited_table
    # A title above the header may equal `key_column`, so a header of one name is the last resort.
    for column_count in range(2, min_column_count - 1, -1):
        if table := read(path, key_column, column_count):
            return table
    others = " and at least one other" if min_column_count > 1 else ""
    raise NoHeaderError(f"{path}: found no header row, which needs a column {key_column!r}{others}")


def read_case_table(path: Path) -> dict[str, dict[str, str]]:
    """Return each row's cells by case name. Raise `TableError` for a duplicate case."""
    rows: dict[str, dict[str, str]] = {}
    for row in read_table(path).rows:
        if rows.setdefault(row.cells["case"], row.cells) is not row.cells and row.cells["case"]:
            raise TableError(f"{row.location}: the case {row.cells['case']!r} is listed more than once")
    return rows


def write_csv_rows(path: Path, header: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    """Write a CSV file atomically. None and NaN become empty cells, and text that resembles a formula is escaped."""
    with (
        stage_output(path) as staged,
        staged.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(_encode_cell, header))
        writer.writerows(map(_encode_cell, row) for row in rows)


def write_csv_dicts(path: Path, rows: Sequence[Mapping[str, Cell]]) -> None:
    """Write a CSV file like `write_csv_rows`, with a column for each key of any row, ignoring case."""
    header = {name.casefold(): name for row in rows for name in row}
    casefolded = ({name.casefold(): cell for name, cell in row.items()} for row in rows)
    write_csv_rows(path, list(header.values()), (list(map(row.get, header)) for row in casefolded))


def _check_table_size(path: Path, size: int) -> None:
    if size > MAX_TABLE_BYTES:
        raise TableError(f"{path}: larger than the limit of {MAX_TABLE_BYTES:,} bytes for a table")


def _read_delimited_table(path: Path, key_column: str, min_column_count: int) -> InputTable | None:
    """Parse a text table with the first delimiter that gives a header, or return None."""
    content = path.read_bytes()
    try:
        text = content.decode(detect_encoding(content))  # UTF-8, or the UTF-16 of Excel's "Unicode Text"
    except UnicodeDecodeError:
        raise TableError(
            f"{path}: not Unicode text; convert its encoding to UTF-8, or in Excel save it as 'CSV UTF-8' or as .xlsx"
        ) from None
    tables = (
        _parse_table(path, _parse_csv_lines(path, text, delimiter), key_column, min_column_count)
        for delimiter in _DELIMITERS
    )
    return next(filter(None, tables), None)


def _parse_csv_lines(path: Path, text: str, delimiter: str) -> _Lines:
    """Yield the line number and cells of each CSV record in `text`."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            yield reader.line_num, cells
    except csv.Error as error:
        raise TableError(f"{path}, line {reader.line_num}: {error}") from None


def _read_workbook(path: Path, key_column: str, min_column_count: int) -> InputTable | None:
    """Parse the only visible sheet that has `key_column`, or return None if there is none."""
    from openpyxl import load_workbook

    try:
        with zipfile.ZipFile(path) as archive:
            _check_table_size(path, sum(member.file_size for member in archive.infolist()))
        warnings.filterwarnings("ignore", module="openpyxl")  # its warnings concern only styles and saving
        with (
            closing(load_workbook(path, read_only=True, data_only=True)) as results,
            closing(load_workbook(path, read_only=True)) as formulas,
        ):
            visible = [sheet.title for sheet in results.worksheets if sheet.sheet_state == "visible"]
            lines = {name: _read_sheet_lines(path, results[name], formulas[name]) for name in visible}
            tables = {
                name: table
                for name in visible
                if (table := _parse_table(path, lines[name], key_column, min_column_count))
            }
    except _WORKBOOK_ERRORS as error:
        raise TableError(f"{path}: damaged, protected by a password, or not an Excel workbook ({error})") from None
    if len(tables) > 1:
        raise TableError(f"{path}: the sheets {', '.join(tables)} each have a column {key_column!r}; hide all but one")
    return next(iter(tables.values()), None)


def _read_sheet_lines(path: Path, results: Any, formulas: Any) -> _Lines:
    """Yield the row number and cells of each row. Raise `TableError` for a formula without a cached result."""
    for sheet in (results, formulas):
        sheet.reset_dimensions()  # some programs declare too few rows, and others a million
    for line, (row, formula_row) in enumerate(zip(results.iter_rows(), formulas.iter_rows(), strict=True), start=1):
        for cell, formula in zip(row, formula_row, strict=True):
            if formula.data_type == "f" and cell.data_type == "n" and cell.value is None:
                raise TableError(f"{path}: the formula in {formula.coordinate} has no result; save it with Excel")
        yield line, [_format_workbook_cell(cell) for cell in row]


def _format_workbook_cell(cell: Any) -> str:
    """Return a workbook cell as text, keeping zero padding: 7 in the number format 000 is the ID 007."""
    value = cell.value
    if isinstance(value, datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if cell.data_type == "n" and value is not None and value == int(value):
        digits = len(cell.number_format) if re.fullmatch("0+", cell.number_format) else 1
        return f"{int(value):0{digits}d}"
    return "" if value is None else str(value)


def _parse_table(path: Path, lines: _Lines, key_column: str, min_column_count: int) -> InputTable | None:
    """Build a table from the header row and the rows below it, or return None if there is no header."""
    nonempty = _skip_empty_lines(lines)
    for _, header in nonempty:
        if key_column in map(str.casefold, header) and sum(map(bool, header)) >= min_column_count:
            columns = _index_columns(path, header)
            return InputTable(columns, [_parse_row(path, line, header, cells) for line, cells in nonempty])
    return None


def _skip_empty_lines(lines: _Lines) -> Iterator[tuple[int, list[str]]]:
    for line, cells in lines:
        if any(normalized := [_normalize_cell(cell) for cell in cells]):
            yield line, normalized


def _index_columns(path: Path, header: list[str]) -> dict[str, str]:
    """Map case-casefolded column names to the originals. Raise `TableError` for a duplicate."""
    columns: dict[str, str] = {}
    for name in filter(None, header):
        if name.casefold() in columns:
            raise TableError(f"{path}: two columns are called {name!r}, ignoring letter case; rename one")
        columns[name.casefold()] = name
    return columns


def _parse_row(path: Path, line: int, header: list[str], cells: list[str]) -> InputRow:
    """Pair `cells` with their column names. Raise `TableError` for a value in an unnamed column."""
    pairs = list(zip_longest(header, cells, fillvalue=""))
    if unnamed := [cell for name, cell in pairs if cell and not name]:
        raise TableError(f"{path}, line {line}: {unnamed[0]!r} is in a column without a header")
    return InputRow(path, line, {name.casefold(): cell for name, cell in pairs if name})


def _normalize_cell(cell: str) -> str:
    """Return `cell` stripped and NFC-normalized, without the apostrophe that `_encode_cell` adds."""
    text = unicodedata.normalize("NFC", cell).strip()
    return text[1:] if text.startswith("'") and _FORMULA.match(text, 1) else text


def _encode_cell(cell: Cell) -> Cell:
    """Round a float, convert NaN to None, and prefix formula-like text with an apostrophe."""
    if isinstance(cell, float):
        return None if math.isnan(cell) else round(float(cell), 8)
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def _match_unicode_form(path: Path) -> Path:
    """Return `path` in the Unicode form that exists on disk: cells are NFC, but names from macOS may be NFD."""
    if str(path).isascii() or os.path.lexists(path):
        return path
    composed = _match_unicode_form(path.parent) / path.name
    decomposed = composed.with_name(unicodedata.normalize("NFD", path.name))
    return decomposed if os.path.lexists(split_selector(decomposed)[0]) else composed

"""The metadata of a BIDS session, from participants.tsv, sessions.tsv and scans.tsv."""

import logging
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from nnunetv2_transrender.data.bids_file import BidsFile
from nnunetv2_transrender.data.cases import Case, normalize_subject_id, rename_group_column
from nnunetv2_transrender.data.tables import TableError, read_table

logger = logging.getLogger(__name__)

UNKNOWN_DATE = "unknown"  # the acq_time of a session whose table is unreadable
_DATE_COLUMNS = ("acq_time", "date")
_DATE_AND_TIME = re.compile(r"(?P<date>.+?)(?:,?[T ](?P<time>\d\d?:\d\d.*))?")
_UNAMBIGUOUS_FORMATS = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")

_Row = dict[str, str]


@dataclass
class SessionTables:
    """A caching reader of a BIDS dataset's tables. A table with an error is skipped with one warning."""

    _cache: dict[Path, dict[str, list[_Row]] | None] = field(default_factory=dict)

    def read_columns(self, file: BidsFile, roots: Iterable[Path | None] = ()) -> dict[str, str]:
        """Return the metadata of the subject and session of `file`, from the datasets at `roots` and then its own."""
        cells: _Row = {}
        for root in dict.fromkeys(Path(os.path.abspath(root)) for root in (*roots, file.root) if root):  # noqa: PTH100
            directory = root / file.subject
            scans = self._read_rows(directory / file.session / f"{file.case}_scans.tsv", "filename") or {}
            times = [time for rows in scans.values() for row in rows if (time := row.get("acq_time"))]
            sessions = directory / f"{file.subject}_sessions.tsv"
            for row in (
                self._find_row(root / "participants.tsv", "participant_id", file.subject, file.session),
                {"acq_time": min(times)} if times else {},
                self._find_row(sessions, "session_id", file.session) if file.session else {},
            ):
                cells |= {name: cell for name, cell in row.items() if cell or name not in cells}
            if self._cache.get(sessions, {}) is None:  # its dates may contradict the order of the sessions' numbers
                cells.setdefault("acq_time", UNKNOWN_DATE)
        reserved = ("case", "subject", "session")
        cells = rename_group_column({f"table_{name}" if name in reserved else name: cells[name] for name in cells})
        if ((parsed := Case(file.case)).subject, parsed.session) != (file.subject, file.session):  # as for ses-day_1
            cells |= {"subject": file.subject, "session": file.session}
        return cells

    def _find_row(self, path: Path, key: str, entity: str, session: str = "") -> _Row:
        """Return the row of `entity`, such as sub-01. Cells that differ among its rows for `session` become empty."""
        if not (table := self._read_rows(path, key)):
            return {}
        rows = table.get(_normalize_id(entity), [])
        # A spreadsheet turns the ID 01 into 1, but a dataset may also have both subjects.
        rows = [row for row in rows if row[key] in (entity, entity[4:])] or [
            row for row in rows if not (path.parent / f"{entity[:4]}{row[key].removeprefix(entity[:4])}").exists()
        ]
        if session:  # participants.tsv may have a row for each session
            rows = [row for row in rows if _normalize_id(row.get("session_id") or session) == _normalize_id(session)]
        if not rows:
            logger.warning("%s has no row for %s", path, f"{entity} {session}".strip())
            return {}
        if differing := [name for name in rows[0] if len({row[name] for row in rows}) > 1]:
            logger.warning("%s: the rows of %s differ in %s, which is left empty", path, entity, ", ".join(differing))
        return {name: "" if name in differing else cell for name, cell in rows[0].items() if name != key}

    def _read_rows(self, path: Path, key: str) -> dict[str, list[_Row]] | None:
        """Return a table's rows by their normalized ID in column `key`, or None if the table is invalid."""
        if path not in self._cache:
            table: dict[str, list[_Row]] = {}
            self._cache[path] = table
            try:
                rows = []
                if os.path.lexists(path) and not (rows := read_table(path, key, min_column_count=1).rows):
                    logger.warning("%s has no row below its header", path)
            except (TableError, OSError) as error:
                logger.warning("The table's columns are left out: %s", error)
                self._cache[path], rows = None, []
            cells = [{name: "" if cell == "n/a" else cell for name, cell in row.cells.items()} for row in rows]
            for column in _DATE_COLUMNS:
                _convert_date_column(cells, column, path)
            for row in cells:
                table.setdefault(_normalize_id(row[key]), []).append(row)
        return self._cache[path]


def _normalize_id(text: str) -> str:
    return normalize_subject_id(re.sub(r"(?i)^(sub|ses)-", "", text))


def _convert_date_column(rows: Sequence[_Row], column: str, path: Path) -> None:
    """Rewrite the dates in `column` as ISO 8601, and log those that are unreadable or ambiguous.

    One date such as 13.04.2025 determines the order of day and month in the whole column.
    """
    dated = [row for row in rows if row.get(column)]
    readings = [[_parse_date(row[column], order) for row in dated] for order in ("%d %m %Y", "%m %d %Y")]
    is_readable = list(map(any, zip(*readings, strict=True)))
    consistent = [reading for reading in readings if list(map(bool, reading)) == is_readable]
    unread = []
    for index, row in enumerate(dated):
        candidates = {reading[index] for reading in consistent or readings}
        if len(candidates) == 1 and (date := candidates.pop()):
            row[column] = date
        else:
            unread.append(repr(row[column]))
    if unread:
        message = "%s: %s has unreadable or ambiguous dates, so no change in volume is given: %s. Write them as %s"
        logger.warning(message, path, column, ", ".join(unread), "YYYY-MM-DD")


def _parse_date(text: str, numeric_format: str) -> str | None:
    """Return `text` as an ISO 8601 date with its time of day, if any, or None if it fits no format."""
    if not (match := _DATE_AND_TIME.fullmatch(text)):
        return None
    fields = " ".join(re.findall(r"\d+|[^\W\d]+", re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1 \2 \3", match["date"])))
    time = match["time"] or ""
    with suppress(ValueError):
        time = datetime.strptime(time, "%I:%M:%S %p" if time.count(":") == 2 else "%I:%M %p").time().isoformat()
    for date_format in (*_UNAMBIGUOUS_FORMATS, numeric_format):
        with suppress(ValueError):
            date = datetime.strptime(fields, date_format).date().isoformat()
            return f"{date}T{'0' if time[1] == ':' else ''}{time}" if time else date
    return None

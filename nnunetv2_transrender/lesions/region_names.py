"""An atlas's lookup table: each region's name, and the large artery that supplies it."""

import re
from collections.abc import Sequence
from itertools import takewhile
from json import detect_encoding
from pathlib import Path
from typing import NamedTuple

from nnunetv2_transrender.data.tables import TABLE_SUFFIXES, NoHeaderError, read_table
from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.imaging.formats import get_image_stem

ARTERY_BY_KEYWORD = {
    "anterior cerebral artery": "anterior cerebral artery",
    "middle cerebral artery": "middle cerebral artery",
    "posterior cerebral artery": "posterior cerebral artery",
    "basilar": "vertebrobasilar arteries",
}
_INDEX_COLUMNS = ("index", "id", "region", "label", "value")
_NUMBER = re.compile(r"[-+]?[\d.]+")
_COLOUR_COLUMN_COUNTS = (4, 3)

_RegionRow = tuple[int, str, str]  # a region's number, name and group


class AtlasRegion(NamedTuple):
    """A region's name, and its large artery if it has one."""

    name: str
    artery: str = ""


def find_region_table(atlas: Path) -> Path:
    """Return the table with the stem of `atlas`, such as MRIcron's NAME.nii.txt, or raise TransRenderError."""
    stem = get_image_stem(atlas.name) or atlas.stem
    for file in (atlas.with_name(stem + suffix) for suffix in (".nii.txt", *TABLE_SUFFIXES)):
        if file.is_file():
            return file
    raise TransRenderError(f"No region table {stem}.txt was found beside {atlas}. Pass one with --atlas-labels.")


def read_region_table(path: Path) -> dict[int, AtlasRegion]:
    """Read regions by number, from a table with columns `index` and `name` or from lines that start with a number.

    Raises TransRenderError if the file has no region, or two names for one number.
    """
    regions: dict[int, AtlasRegion] = {}
    for number, name, artery in _parse_table_with_header(path) or _map_groups_to_arteries(_parse_region_list(path)):
        if (first := regions.setdefault(number, AtlasRegion(name, artery))).name != name:
            raise TransRenderError(f"{path} names region {number} twice: {first.name!r} and {name!r}")
    if not regions:
        raise TransRenderError(f"{path} names no region; each line needs a region's number and then its name")
    return regions


def _parse_table_with_header(path: Path) -> list[_RegionRow]:
    """Return the rows of a table with a `name` column, or none for a text file without that header."""
    try:
        table = read_table(path, "name")
    except NoHeaderError:
        if path.suffix.lower() == ".xlsx":
            raise
        return []
    column = next((name for name in _INDEX_COLUMNS if name in table.columns), next(iter(table.columns)))
    rows = (row.cells for row in table.rows if row.cells[column].isdecimal() and row.cells["name"])
    return [(int(cells[column]), cells["name"], cells.get("artery", "")) for cells in rows]


def _parse_region_list(path: Path) -> list[_RegionRow]:
    """Parse a headerless list. The name is the quoted text, or else the longest field that is not a number."""
    content = path.read_bytes()
    lines, space_separated = [], []
    for line in content.decode(detect_encoding(content)).splitlines():
        if not (match := re.fullmatch(r"\s*(\d+)(?:\s*([|\t,;])|\s)(.*)", line)):
            continue
        if quoted := re.search('"(.+?)"', match[3]):
            lines.append((int(match[1]), quoted[1], ""))
        elif match[2]:
            fields = [" ".join(field.split()) for field in match[3].rstrip(match[2]).split(match[2])]
            name = max((field for field in fields if not _NUMBER.fullmatch(field)), key=len, default="")
            lines.append((int(match[1]), name, fields[-1] if fields[-1].isdecimal() else ""))
        elif not all(map(_NUMBER.fullmatch, words := match[3].split())):
            space_separated.append((int(match[1]), words))
    names = _strip_numeric_columns([words for _, words in space_separated]) if space_separated else []
    lines += [(number, name, "") for (number, _), name in zip(space_separated, names, strict=True)]
    return [line for line in lines if line[1]]


def _strip_numeric_columns(lines: Sequence[list[str]]) -> list[str]:
    """Join each line's words into a name, without numeric columns but with the 44 of "Brodmann area 44".

    Numbers form a column if every line has them, as a colour or as a code after a one-word name, and no name needs
    them to be unique.
    """
    leading = min(len(list(takewhile(_NUMBER.fullmatch, words))) for words in lines)
    trailing = min(len(list(takewhile(_NUMBER.fullmatch, reversed(words)))) for words in lines)
    full_names = [" ".join(words[leading:]) for words in lines]
    for column_count in (*_COLOUR_COLUMN_COUNTS, 1):
        names = [" ".join(words[leading:-column_count]) for words in lines]
        if (
            column_count <= trailing
            and len(set(names)) == len(names)
            and (column_count > 1 or " " not in "".join(names))
        ):
            return names
    return [" ".join(words[leading:-trailing]) for words in lines] if trailing in _COLOUR_COLUMN_COUNTS else full_names


def _map_groups_to_arteries(lines: list[_RegionRow]) -> list[_RegionRow]:
    """Replace each group number by the artery that the group's regions name; tissue classes get none."""
    groups: dict[str, list[str]] = {}
    for _, name, group in lines:
        groups.setdefault(group, []).append(name.casefold())
    arteries = {group: _identify_artery(names) for group, names in groups.items() if group}
    return [(number, name, arteries.get(group, "")) for number, name, group in lines]


def _identify_artery(names: Sequence[str]) -> str:
    """Return the one artery that `names` mention, with their common side, or "" for none or several."""
    arteries = {artery for keyword, artery in ARTERY_BY_KEYWORD.items() if any(keyword in name for name in names)}
    sides = [side for side in ("left", "right") if all(side in name.split() for name in names)]
    return " ".join([*arteries, *sides]) if len(arteries) == 1 else ""

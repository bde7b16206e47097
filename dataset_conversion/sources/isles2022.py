"""ISLES 2022, from Zenodo, the challenge or Kaggle: DWI, ADC and, if asked, FLAIR."""

import re
from pathlib import Path

from dataset_conversion.collection import Collection, ConversionError, SourceCase, SourceChannel
from dataset_conversion.source_files import get_release_stem
from nnunetv2_transrender.data.channels import Alignment
from nnunetv2_transrender.data.tables import is_table, read_case_table

EXAMPLE = "sub-strokecase0001_ses-0001_dwi.nii.gz"

_ISLES_CITATION = (
    "Hernandez Petzsche MR et al. ISLES 2022: A multi-center magnetic resonance imaging stroke lesion segmentation "
    "dataset. Scientific Data 9, 762 (2022). doi:10.1038/s41597-022-01875-5"
)
# Reported to share their FLAIR. The scans are compared, since other cohorts reuse this layout and its names.
_SUSPECTED_DUPLICATES = ("sub-strokecase0090", "sub-strokecase0169")
_SITE_TABLE_STEM = "center_ids"
_ISLES_STEM = re.compile(r"(?P<subject>sub-[a-z\d]+)_ses-(?P<session>\d+)_(?P<kind>dwi|adc|flair|msk)", re.IGNORECASE)


def find_cases(files: list[Path], centers: Path | None = None) -> Collection | None:
    """Return the ISLES 2022 cases among `files`, or None. `centers` is the site table, if `files` lacks it."""
    cases: dict[str, SourceCase] = {}
    for path in files:
        if not (match := _ISLES_STEM.fullmatch(get_release_stem(path))):
            continue
        subject, session, kind = match["subject"], match["session"], match["kind"].upper()
        case_name = subject if int(session) == 1 else f"{subject}_ses-{session}"
        case = cases.setdefault(case_name, SourceCase(case_name, subject))
        if kind == "MSK":
            case.masks.append(path)
        else:
            case.add_image(kind, path)
    if not cases:
        return None
    site_tables = (path for path in files if path.stem == _SITE_TABLE_STEM and is_table(path))
    sites = _read_site_table(centers or next(site_tables, None))
    for case in cases.values():
        case.site = sites.get(case.subject.casefold(), "")
        if case.subject in _SUSPECTED_DUPLICATES:
            case.auxiliary_scans = case.images.get("FLAIR", [])
    channels = (SourceChannel("DWI"), SourceChannel("ADC"), SourceChannel("FLAIR", Alignment.REGISTER, optional=True))
    return Collection("ISLES2022", "ISLES 2022", _ISLES_CITATION, channels, [*cases.values()], published_case_count=250)


def _read_site_table(table: Path | None) -> dict[str, str]:
    """Return the column `center` of `table` by case-folded subject ID, or an empty dict without a table."""
    rows = read_case_table(table) if table else {}
    if any("center" not in row for row in rows.values()):
        raise ConversionError(f"{table} has no column 'center'")
    return {case.casefold(): row["center"] for case, row in rows.items()}

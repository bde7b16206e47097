"""ATLAS R1.1, R1.2 (standardized), R2.0, R2.1 and R3.0: T1-weighted MRI."""

import re
from pathlib import Path

from dataset_conversion.collection import Collection, ConversionError, ForegroundPolicy, SourceCase, SourceChannel
from dataset_conversion.source_files import get_release_stem

EXAMPLE = "sub-r001s001_ses-1_space-MNI152NLin2009aSym_T1w.nii.gz"

_R1_CITATION = (
    "Liew S-L et al. A large, open source dataset of stroke anatomical brain images and manual lesion "
    "segmentations. Scientific Data 5, 180011 (2018). doi:10.1038/sdata.2018.11"
)
_R2_CITATION = (
    "Liew S-L et al. A large, curated, open-source stroke neuroimaging dataset to improve lesion segmentation "
    "algorithms. Scientific Data 9, 320 (2022). doi:10.1038/s41597-022-01401-7"
)
_CASE_COUNT_BY_VERSION = {"R1.1": 229, "R1.2": 239, "R2.0": 955, "R2.1": 955, "R3.0": 1453}
_DUPLICATE_SUBJECTS = {"sub-r064s006": "sub-r059s021", "sub-r064s012": "sub-r059s023"}
_LAST_R2_SITE = "R052"  # the sites that R3.0 adds, SOOP among them, sort after it

_R1_KIND = r"_(?:(?P<image>t1w(?:_deface)?)|LesionSmooth(?:_\d+)?)_stx"
_R1_1_STEM = re.compile(r"(?P<subject>\d+)" + _R1_KIND, re.IGNORECASE)
_R1_2_STEM = re.compile(r"(?P<case>(?P<subject>(?P<site>c\d+)s\d+)t\d+)" + _R1_KIND, re.IGNORECASE)
_R2_STEM = re.compile(
    r"(?P<subject>sub-(?P<site>r\d+|soop)?[a-z\d]+)_ses-(?P<session>[a-z\d]+)_(?P<entities>.*)"
    r"(?:(?P<image>T1w)|lesion_mask)",
    re.IGNORECASE,
)
_R2_0_TEST_PATH = re.compile(r"/Testing/(R\d+/)?sub-|/test/derivatives/")


def find_cases(files: list[Path]) -> Collection | None:
    """Return the ATLAS cases among `files`, or None. Raise `ConversionError` if they mix releases."""
    cases: dict[str, SourceCase] = {}
    layouts: dict[str, Path] = {}
    for path in files:
        stem = get_release_stem(path)
        if match := _R1_1_STEM.fullmatch(stem):
            layout, case = "R1.1", _make_r1_1_case(match, path)
        elif match := _R1_2_STEM.fullmatch(stem):
            layout, case = "R1.2", SourceCase(match["case"], match["subject"], match["site"], merge_masks=True)
        elif match := _R2_STEM.fullmatch(stem):
            layout, case = _detect_r2_layout(match["entities"]), _make_r2_case(match, path)
        else:
            continue
        case = cases.setdefault(case.name, case)
        if match["image"]:
            case.add_image("T1", path)
            layouts.setdefault(layout, path)
        else:
            case.masks.append(path)
    return _make_atlas_collection(list(cases.values()), layouts) if layouts else None


def _make_r1_1_case(match: re.Match[str], path: Path) -> SourceCase:
    """Return an R1.1 case without files. Its site and time point come from the directories of `path`."""
    site = _find_parent_name(path, r"Site\d+") or ""
    visit = _find_parent_name(path, r"t\d\d") or "t01"
    return SourceCase(f"{match['subject']}_{visit}", match["subject"], site, merge_masks=True)


def _find_parent_name(path: Path, pattern: str) -> str | None:
    """Return the name of the nearest ancestor of `path` that matches `pattern`, if any."""
    return next((parent.name for parent in path.parents if re.fullmatch(pattern, parent.name)), None)


def _make_r2_case(match: re.Match[str], path: Path) -> SourceCase:
    """Return an R2 or R3 case. The subject ID gives the site, since the challenge's script drops site directories."""
    subject, session = match["subject"], match["session"]
    return SourceCase(
        subject if session == "1" else f"{subject}_ses-{session}",
        subject,
        (match["site"] or "").upper(),
        mask_expected=not _R2_0_TEST_PATH.search(path.as_posix()),
        same_scan_as=_DUPLICATE_SUBJECTS.get(subject),
    )


def _detect_r2_layout(entities: str) -> str:
    """Return "raw", "preprocessed" or "R2.0" for the BIDS `entities` of a file name."""
    if "space-orig" in entities:
        return "raw"
    return "preprocessed" if "desc-brainnorm" in entities else "R2.0"


def _make_atlas_collection(cases: list[SourceCase], layouts: dict[str, Path]) -> Collection:
    """Identify the release from `layouts`, which has one example path per layout, and return its collection."""
    if len(layouts) > 1:
        examples = "".join(f"\n  {layout}: {path}" for layout, path in layouts.items())
        raise ConversionError(f"found several ATLAS releases, which share patients; give the path of one:{examples}")
    ((layout, example),) = layouts.items()
    if layout in _CASE_COUNT_BY_VERSION:
        version = release = layout
    else:
        is_r3 = "ATLAS3" in example.as_posix() or any(case.site > _LAST_R2_SITE for case in cases)
        version = "R3.0" if is_r3 else "R2.1"
        release = f"{version} {layout}"
    is_r1 = version.startswith("R1")
    return Collection(
        "ATLAS",
        f"ATLAS {release}",
        _R1_CITATION if is_r1 else _R2_CITATION,
        (SourceChannel("T1"),),
        cases,
        ForegroundPolicy.ANY_NONZERO if is_r1 else ForegroundPolicy.ONE_PER_MASK,
        _CASE_COUNT_BY_VERSION[version],
    )

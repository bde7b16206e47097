"""Heuristics that infer what a table's column holds from its name and its cells."""

import re
from collections.abc import Sequence
from itertools import accumulate, groupby

from nnunetv2_transrender.data.cases import normalize_subject_id

_PERSON_WORD = re.compile(r"pat(id)?|pa[tcz]ient\w*|sub(j\w*|id)?|suje\w+|(particip|proband|person|teilnehmer)\w*|mrn")
_ID_WORD = re.compile(r"(p|s|study|record)?id|nr|no|number|code")
_ATTRIBUTE_WORD = re.compile(
    r"(patient|subject)?(age|alter|sex|gender|geschlecht|weight|height|bmi|race|ethnicity|handedness|country"
    r"|scanner|vendor|manufacturer|model|device|field|tesla|protocol|sequence|modality|position|thickness"
    r"|site|cent(er|re)|zentrum|institution|cohort|dataset|arm|split|set|fold|batch"
    r"|rater|reader|annotator|quality|qc|comment|remark|note|status|consent"
    r"|visit|session|ses|time(point)?|date|year|month|week|day|hour|onset"
    r"|nihss|mrs|aspect|tici|toast|score|outcome|diagnosis|type|etiology|side|hemisphere|territory|volume|ml|count)s?"
    r"(id)?"
)
_MODALITY_WORD = re.compile(r"dwi|adc|trace|flair|swi|[a-z]{0,2}cta?|t|mri?|image|scan|dicom")
_PATH_WORDS = ("path", "dir", "folder")
_MASK_COLUMN_NAME = re.compile(r"mask|msk|label|seg|lesion|truth|\bgt\b", re.IGNORECASE)
_MEASUREMENT = re.compile(r"-?\d*[.,]\d*[1-9]\d*|-\d+|\d{4}-\d\d-\d\d.*|\d\d?[./]\d\d?[./]\d{2,4}|(19|20)\d\d")
_MAX_MEAN_VISITS = 10


def is_mask_column(column_name: str) -> bool:
    """Return whether `column_name` suggests a column of masks."""
    return bool(_MASK_COLUMN_NAME.search(column_name))


def is_modality_column(column_name: str) -> bool:
    """Return whether `column_name` names a modality, such as `T1`, `dwi_dir` or `CT folder`."""
    return _has_matching_word(column_name, _MODALITY_WORD) and all(
        _MODALITY_WORD.fullmatch(word) or word in _PATH_WORDS for word in _split_column_name(column_name)
    )


def is_patient_column(column_name: str) -> bool:
    """Return whether `column_name` suggests patient IDs or attributes, which may coincide with directory names."""
    return any(_has_matching_word(column_name, pattern) for pattern in (_PERSON_WORD, _ID_WORD, _ATTRIBUTE_WORD))


def find_shared_identifier(
    column_name: str, cells: Sequence[str], subjects: Sequence[str], inspect_values: bool
) -> str | None:
    """Return a cell that rows of different `subjects` share, if the column seems to identify patients.

    A recognised `column_name` decides that. Otherwise the `cells` do, if `inspect_values` is set.
    """
    is_person, is_id = _has_matching_word(column_name, _PERSON_WORD), _has_matching_word(column_name, _ID_WORD)
    if _has_matching_word(column_name, _ATTRIBUTE_WORD) and not (is_person and is_id):
        return None
    if is_person and inspect_values:  # Excel saves merged cells as blanks
        cells = list(accumulate(cells, _fill_blank_cell))
    elif not (is_person or (inspect_values and (is_id or _has_identifier_distribution(cells, subjects)))):
        return None
    subject_by_value: dict[str, str] = {}
    for cell, subject in zip(cells, map(normalize_subject_id, subjects), strict=True):
        if cell and subject_by_value.setdefault(normalize_subject_id(cell), subject) != subject:
            return cell
    return None


def _fill_blank_cell(previous: str, cell: str) -> str:
    return cell or previous


def _has_matching_word(column_name: str, pattern: re.Pattern[str]) -> bool:
    return any(map(pattern.fullmatch, _split_column_name(column_name)))


def _split_column_name(column_name: str) -> list[str]:
    """Return the case-folded words of `column_name`, split at non-letters and at camelCase boundaries."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column_name).casefold())


def _has_identifier_distribution(cells: Sequence[str], subjects: Sequence[str]) -> bool:
    """Return whether `cells` hold many codes that each occur a few times, unlike a category, measurement or score."""
    values = [cell for cell in cells if cell]
    distinct = set(values)
    if len(distinct) < max(2, len(values) / _MAX_MEAN_VISITS):
        return False
    if all(re.match(rf"{re.escape(cell)}[ _.-]", subject) for cell, subject in zip(cells, subjects, strict=True)):
        return True
    if len(distinct) ** 2 < len(values) or all(map(_MEASUREMENT.fullmatch, distinct)):
        return False
    if all(value.isdecimal() for value in distinct):
        numbers = set(map(int, distinct))
        is_code = all(len(value) > 2 for value in distinct) or any(re.match(r"0\d", value) for value in distinct)
        is_sequence = min(numbers) <= 1 and max(numbers) <= 1.25 * len(numbers)
        is_contiguous = len(list(groupby(values))) == len(distinct)  # a patient's visits tend to be adjacent
        return is_code or (len(numbers) > 2 and is_sequence) or (0 not in numbers and is_contiguous)
    is_code = all(re.search(r"\d", value) for value in distinct)
    return is_code or len(distinct) >= max(4, len(cells) / 3)

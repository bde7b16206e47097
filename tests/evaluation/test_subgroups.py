import pytest

from nnunetv2_transrender.data.cases import Case
from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.evaluation.subgroups import build_subgroups


def get_group_sizes(column, cells, by=None):
    cases = [Case(str(number), columns={column: str(cell)}) for number, cell in enumerate(cells)]
    (groups,) = build_subgroups(cases, [by or column]).values()
    assert sorted(index for members in groups.values() for index in members) == list(range(len(cases)))
    return [(name, len(members)) for name, members in groups.items()]


def test_groups_are_sorted_by_value_with_missing_last():
    assert get_group_sizes("nihss", [10, "", 2, "n/a", 2], by="NIHSS") == [("2", 2), ("10", 1), ("(no NIHSS)", 2)]


def test_continuous_column_is_split_at_quartiles_but_site_is_not():
    ages = [*range(50, 69), "69,5"]
    assert get_group_sizes("age", ages) == [("50 to 54", 5), ("55 to 59", 5), ("60 to 64", 5), ("65 to 69.5", 5)]
    assert len(get_group_sizes("site", range(20))) == 20


def test_non_numeric_cell_forms_its_own_group():
    assert get_group_sizes("age", [*range(50, 70), ">89"])[-2:] == [("65 to 69", 5), (">89", 1)]
    assert len(get_group_sizes("ward", [*range(11), *"abcdefghijkl"])) == 23


def test_case_and_whitespace_variants_merge_under_the_most_common():
    assert get_group_sizes("site", ["BERN", "Bern", "basel", "Bern", "St  Gall", "st gall"]) == [
        ("basel", 1),
        ("Bern", 3),
        ("St Gall", 2),
    ]


def test_unknown_column_and_too_many_groups_are_rejected():
    with pytest.raises(TransRenderError, match=r"needs a column 'sx' .* its columns are sex"):
        get_group_sizes("sex", "FM", by="sx")
    with pytest.raises(TransRenderError, match="101 groups, above the limit of 100"):
        get_group_sizes("note", [f"note {number}" for number in range(101)])

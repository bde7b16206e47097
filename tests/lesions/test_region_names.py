"""Parsing an atlas's lookup table."""

import pytest

from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.lesions.region_names import find_region_table, read_region_table


@pytest.fixture
def parse_regions(tmp_path):
    def parse_regions(text, encoding="utf-8"):
        (tmp_path / "names.txt").write_bytes(text.encode(encoding))
        return list(read_region_table(tmp_path / "names.txt").values())

    return parse_regions


@pytest.mark.parametrize(
    "names", [("Left area", "Right area"), ("Brodmann area 44", "Brodmann area 45"), ("V 1", "M 2")]
)
@pytest.mark.parametrize(
    "text",
    [
        "1|A|{}|3\n2|A|{}|4",
        "1 | A | {}\n2 | A | {}",
        "\ufeffindex;name;description\r\n1;{};a description that is longer\r\n2;{};\r\n",
        "name\tid\n{}\t1\n{}\t2\n",
        "# FreeSurfer\n\n1   {}   70 130 180 0\n2   {}  0 0 0 0\n",
        '# ITK-SNAP\n    1   255 0 0   1 1 1   "{}"\n    2   0 255 0   1 1 1   "{}"\n',
        "1, {}\n2, {}\n",
    ],
)
def test_region_names_are_parsed_from_common_atlas_formats(parse_regions, text, names):
    assert parse_regions(text.format(*names)) == [(name, "") for name in names]


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("1 Brodmann area 44", ["Brodmann area 44"]),
        ("1 Brodmann area 44\n2 Broca area 45", ["Brodmann area 44", "Broca area 45"]),
        ("1 Area 44\n2 Area 45", ["Area 44", "Area 45"]),
        ("1 Area 44 255 0 0\n2 Area 45 0 255 0", ["Area 44", "Area 45"]),
        ("1 Precentral_L 2001\n2 Precentral_R 2002", ["Precentral_L", "Precentral_R"]),
    ],
)
def test_numeric_columns_are_stripped_but_numbers_in_names_remain(parse_regions, text, names):
    assert [region.name for region in parse_regions(text)] == names


@pytest.mark.parametrize("text", ["index,name,comment\n1,Artère,a longer comment", "1 Artère"])
def test_non_unicode_table_is_rejected_with_a_hint(parse_regions, text):
    with pytest.raises(TransRenderError, match="CSV UTF-8"):
        parse_regions(text, "cp1252")
    assert parse_regions(text, "utf-16")[0].name == "Artère"


def test_groups_map_to_arteries_only_if_they_name_exactly_one(parse_regions):
    lines = "1|lenticulostriate left|3\n2|pars of Middle cerebral artery left|3\n3|basilar right|8\n4|ventricle left|9"
    arteries = ["middle cerebral artery left"] * 2 + ["vertebrobasilar arteries right", ""]
    assert [region.artery for region in parse_regions(lines)] == arteries
    assert not any(region.artery for region in parse_regions("1|basilar|1\n2|middle cerebral artery|1"))
    assert parse_regions("index,name,artery\n1,M1,MCA\n2,ventricle,") == [("M1", "MCA"), ("ventricle", "")]


def test_region_table_is_found_beside_the_atlas(tmp_path):
    with pytest.raises(TransRenderError, match="--atlas-labels"):
        find_region_table(tmp_path / "aal.nii.gz")
    (tmp_path / "aal.nii.txt").touch()
    assert find_region_table(tmp_path / "aal.nii.gz").name == "aal.nii.txt"

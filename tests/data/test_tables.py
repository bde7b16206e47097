import csv
import io
import unicodedata
from datetime import datetime

import numpy as np
import openpyxl
import pytest

from nnunetv2_transrender.data.cases import read_cases
from nnunetv2_transrender.data.tables import TableError, read_case_table, read_table, write_csv_rows

ROWS = [["Case", "DWI", "Site"], ["007", "Müller/dwi.nii", "Zürich; USZ"], ["010", "b.nii", "Besançon, Est"]]
EXPECTED_ROWS = {case: {"case": case, "dwi": dwi, "site": site} for case, dwi, site in ROWS[1:]}


def format_csv(rows, delimiter=",", newline="\r\n"):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=newline).writerows(rows)
    return text.getvalue()


def build_workbook(**sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return book


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("delimiter", "newline"), [(",", "\n"), (";", "\r\n"), ("\t", "\r")])
def test_text_table_is_parsed_in_any_encoding_and_delimiter(tmp_path, encoding, delimiter, newline):
    rows = [["Stroke cohort, 2024", "", ""], [], *ROWS, ["", "", ""]]
    (tmp_path / "table.txt").write_bytes(format_csv(rows, delimiter, newline).encode(encoding))
    assert read_case_table(tmp_path / "table.txt") == EXPECTED_ROWS


def test_workbook_cells_are_read_as_displayed(tmp_path):
    rows = [["Cohort"], [], [None, "Case", "Center", "Age", "Onset"], [None, 7, 1.0, 61.5, datetime(2024, 2, 1)]]
    book = build_workbook(notes=[["Exported by", "us"]], cases=rows, old=ROWS)
    book["cases"]["B4"].number_format = "000"
    book["cases"]["F900"].number_format = "0.0"
    book["old"].sheet_state = "hidden"
    book.save(tmp_path / "table.XLSX")

    cells = {"case": "007", "center": "1", "age": "61.5", "onset": "2024-02-01"}
    assert read_case_table(tmp_path / "table.XLSX") == {"007": cells}


@pytest.mark.parametrize(
    ("sheets", "message"),
    [
        ({"first": ROWS, "second": ROWS}, "the sheets first, second each have a column 'case'"),
        ({"cases": [["case", "subject"], ["a1", "=LEFT(A2)"]]}, "the formula in B2 has no result"),
    ],
)
def test_ambiguous_workbook_is_rejected(tmp_path, sheets, message):
    build_workbook(**sheets).save(tmp_path / "table.xlsx")
    with pytest.raises(TableError, match=message):
        read_table(tmp_path / "table.xlsx")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"", "no header row"),
        ("a.csv", b"id,dwi\n1,a.nii", "no header row"),
        ("a.csv", b"case,dwi,DWI\n", "two columns are called 'DWI'"),
        ("a.csv", b"case,dwi\n1,a.nii,b.nii", "line 2: 'b.nii' is in a column without a header"),
        ("a.csv", "case,site\n1,Zürich".encode("cp1252"), "save it as 'CSV UTF-8'"),
        ("a.xlsx", b"case,dwi\n1,a.nii", "not an Excel workbook"),
    ],
)
def test_malformed_table_is_rejected(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(TableError, match=message):
        read_table(tmp_path / name)


def test_csv_round_trips_and_escapes_formulas(tmp_path):
    random = np.random.default_rng(0)
    alphabet = list('=+-@,;"1aüßΩ中é')
    for _ in range(100):
        texts = ["".join(random.choice(alphabet, random.integers(1, 9))) for _ in range(4)]
        write_csv_rows(tmp_path / "a.csv", ["case", "text"], enumerate(texts))

        assert [row["text"] for row in read_case_table(tmp_path / "a.csv").values()] == texts
        with (tmp_path / "a.csv").open(encoding="utf-8") as file:
            assert all(text[0] not in "=+-@" or text[1:].isdigit() for _, text in csv.reader(file))


def test_missing_numbers_are_written_as_empty_cells(tmp_path):
    write_csv_rows(tmp_path / "a.csv", "abcd", [[None, float("nan"), 0.1 + 0.2, -1]])
    assert (tmp_path / "a.csv").read_text() == "a,b,c,d\n,,0.3,-1\n"


@pytest.mark.parametrize("table_form", ["NFC", "NFD"])
@pytest.mark.parametrize("disk_form", ["NFC", "NFD"])
def test_paths_resolve_in_any_unicode_normalization(tmp_path, monkeypatch, table_form, disk_form):
    monkeypatch.setenv("HOME", str(tmp_path))
    scan = tmp_path / "Zürich" / unicodedata.normalize(disk_form, "Müller.nii")
    scan.parent.mkdir()
    scan.touch()
    rows = [["case", "DWI", "adc", "mask"], ["Müller", "~/Zürich/Müller.nii", '"Zürich\\Müller.nii"', ""]]
    (tmp_path / "a.csv").write_text(unicodedata.normalize(table_form, format_csv(rows)), encoding="utf-8")

    table, (case,) = read_cases(tmp_path / "a.csv")

    assert (case.name, case.error) == ("Müller", None)
    assert table.rows[0].get_path("dwi").samefile(scan) and table.rows[0].get_path("ADC").samefile(scan)
    assert table.rows[0].get_path("mask") is None

"""A patient ID column is detected under any name, so that no patient spans two folds."""

import numpy as np
import pytest

from dataset_conversion.column_heuristics import find_shared_identifier
from nnunetv2_transrender.data.cases import normalize_subject_id
from tests.support.synthetic_scans import make_lesion_block, make_noise_scan, save_test_nifti

RNG = np.random.default_rng(0)
VISITS = RNG.permutation([*range(1, 41), *range(1, 21)])


def write_tab_separated_table(source, **columns):
    row_count = len(next(iter(columns.values())))
    columns = {"case": [f"c{row}" for row in range(row_count)], **columns}
    columns["t1"] = [save_test_nifti(source / f"{row}.nii", make_noise_scan(row)).name for row in range(row_count)]
    columns["prior"] = [save_test_nifti(source / "prior.nii", make_noise_scan("prior")).name] * row_count
    columns["mask"] = [save_test_nifti(source / "mask.nii", make_lesion_block()).name] * row_count
    rows = [columns, *zip(*columns.values(), strict=True)]
    (source / "table.txt").write_text("\n".join("\t".join(row) for row in rows))
    return source / "table.txt"


def is_identifier_column(column_name, cells):
    names = [f"case{row}" for row in range(len(cells))]
    return find_shared_identifier(column_name, list(map(str, cells)), names, inspect_values=True) is not None


@pytest.mark.parametrize(
    ("column_name", "cells"),
    [
        *(
            (column_name, "AAB")
            for column_name in ("patient", "Proband", "PatientID", "Pat.-Nr.", "MRN", "study_id", "Paziente")
        ),
        ("Patient ID (site)", "AAB"),
        ("patient", ["P1", "", "P2", ""]),
        ("Kennung", ["P1", "P1", "P2", "P2"]),
        ("Kennung", [f"K-{number}" for number in VISITS]),
        ("Nummer", VISITS),
        ("Nummer", VISITS * 7919),
        ("Nummer", [17, 17, 42, 42, 58]),
        ("Name", ["Meier", "Huber", "Meier", "Rossi", "Keller"]),
    ],
)
def test_repeated_identifiers_are_detected(column_name, cells):
    assert is_identifier_column(column_name, cells)


@pytest.mark.parametrize(
    ("column_name", "cells"),
    [
        *(
            (column_name, [1, 1, 2, 3])
            for column_name in ("sex", "PatientAge", "scanner_id", "Visit", "NIHSS", "patient sex")
        ),
        ("patient", "ABC"),
        ("Sesso", RNG.choice(["m", "f"], 6)),
        ("Età", RNG.integers(35, 95, 60)),
        ("Gerät", RNG.choice(["Siemens", "GE", "Philips"], 6)),
        ("Feldstärke", RNG.choice(["1.5T", "3T"], 12)),
        ("Größe", RNG.normal(1.7, 0.1, 60).round(2) + 0.001),
        ("Aufnahme", ["2024-01-02", "2024-01-02", "2024-03-04"]),
        ("Covid", ["yes", "no", "no"]),
        ("Lyse", RNG.integers(2, size=8)),
    ],
)
def test_attribute_columns_are_not_identifiers(column_name, cells):
    assert not is_identifier_column(column_name, cells)


def test_subject_spellings_share_one_key():
    assert len(set(map(normalize_subject_id, ["1", "001", "1.0", "sub-01", "sub-1_ses-2_run-1"]))) == 1
    assert len(set(map(normalize_subject_id, ["1", "10", "100", "1-1", "11", "P1", "Q1", "0"]))) == 8


def test_identifier_column_requires_subject_or_not_subject(source, convert, convert_expecting_error):
    path = write_tab_separated_table(
        source, Proband=["1", "001", "2", "3"], sex="ffmf", group="aabb", Fall=["F1", "F2", "F3", "F3"]
    )

    stdout = convert_expecting_error("table", path, "--channels", "t1", "prior", "--skip-bad")
    with_subject = convert("table", path, "--subject", "proband")
    without_subject = convert("table", path, "--not-subject", "Proband", "Fall", dataset_id=2)

    assert "--subject Proband" in stdout and "--not-subject Fall" in stdout and "'sex'" not in stdout
    assert list(with_subject.load_column("group").values()) == ["c0", "c0", "c2", "c3"]
    assert sorted(fold["val"] for fold in with_subject.load_json("splits_final.json")) == [["c0", "c1"], ["c2"], ["c3"]]
    assert (list(with_subject.load_column("sex").values()), list(with_subject.load_column("table_group").values())) == (
        [*"ffmf"],
        [*"aabb"],
    )
    assert len(set(without_subject.load_column("group").values())) == 4


def test_bids_sessions_share_a_subject(source, convert):
    dataset = convert("table", write_tab_separated_table(source, case=["sub-01_ses-1", "sub-01_ses-2", "sub-02_ses-1"]))
    assert list(dataset.load_column("subject").values()) == ["sub-01", "sub-01", "sub-02"]
    assert len(dataset.load_json("splits_final.json")) == 2

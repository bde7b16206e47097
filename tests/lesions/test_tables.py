"""The columns of volumes.csv."""

import numpy as np
import pytest

from nnunetv2_transrender.lesions.components import Lesion
from nnunetv2_transrender.lesions.findings import Findings
from nnunetv2_transrender.lesions.report import report_masks
from nnunetv2_transrender.lesions.tables import write_lesion_tables
from tests.support.masks import CUBE, EMPTY, SHAPE, read_csv_rows, save_masks


def test_volume_table_joins_input_columns_and_reports_volume_change(tmp_path):
    scan = np.random.default_rng(0).uniform(size=SHAPE)
    save_masks(tmp_path, {"masks/a": EMPTY, "masks/b": CUBE, "masks/c": CUBE, "scan": scan})
    (tmp_path / "scans.csv").write_text(
        "case;T1;Subject;Session;Age;group;model\n"
        "a;scan.nii.gz;007;V10;70;treated;Prisma\n"
        "b;scan.nii.gz;7;V2;69;treated;Prisma\n"
        "c;scan.nii.gz;8;V10;55;treated;Skyra\n"
    )

    report_masks(tmp_path / "masks", tmp_path / "out", images=tmp_path / "scans.csv")

    rows = read_csv_rows(tmp_path / "out/volumes.csv")
    column_names = ["subject", "session", "first_session", "change_ml", "age", "table_group", "table_model"]
    assert [[row[name] for name in column_names] for row in rows] == [
        ["007", "V10", "V2", "-0.64", "70", "treated", "Prisma"],
        ["7", "V2", "V2", "0.0", "69", "treated", "Prisma"],
        ["8", "V10", "V10", "0.0", "55", "treated", "Skyra"],
    ]
    assert "t1" not in rows[0]


@pytest.mark.parametrize(
    ("sessions", "times", "expected_changes"),
    [
        (("10", "9"), ("", ""), ["-2.0", "0.0"]),
        (("post", "pre"), ("", ""), ["", ""]),
        (("1yr", "3mo"), ("", ""), ["", ""]),
        (("post", "pre"), ("2025-03-01T09:00:00", "2024-12-31T10:00:00"), ["-2.0", "0.0"]),
        (("post", "pre"), ("01/03/2025", "31/12/2024"), ["", ""]),
        (("1", "01"), ("", ""), ["", ""]),
    ],
)
def test_volume_change_is_empty_if_session_order_is_ambiguous(tmp_path, sessions, times, expected_changes):
    cases = [
        Findings(f"sub-1_ses-{session}", (Lesion(1, 1, volume_ml, (0, 0, 0)),), 1, None, columns={"acq_time": time})
        for session, time, volume_ml in zip(sessions, times, (3, 5), strict=True)
    ]
    write_lesion_tables(cases, {}, tmp_path, None)
    assert [row["change_ml"] for row in read_csv_rows(tmp_path / "volumes.csv")] == expected_changes


def test_failed_first_session_gives_days_but_no_volume_change(tmp_path):
    lesions = (Lesion(1, 1, 2.0, (0, 0, 0)),)
    cases = [
        Findings("sub-1_ses-a", columns={"date": "2024-02-28T23:00:00"}, failure="missing_scan"),
        Findings("sub-1_ses-b", lesions, 1, columns={"date": "2024-03-01"}),
        Findings("sub-2_ses-1", lesions, 1, columns={"status": "alive", "table_status": "enrolled"}),
    ]
    write_lesion_tables(cases, {}, tmp_path, None)
    rows = read_csv_rows(tmp_path / "volumes.csv")
    names = ("status", "volume_ml", "first_session", "change_ml", "days_since_first_session")
    assert [[row[name] for name in names] for row in rows] == [
        ["failed", "", "ses-a", "", "0"],
        ["external", "2.0", "ses-a", "", "2"],
        ["external", "2.0", "ses-1", "0.0", ""],
    ]
    assert (rows[2]["table_table_status"], rows[2]["table_status"]) == ("alive", "enrolled")

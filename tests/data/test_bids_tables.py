import pytest

from nnunetv2_transrender.data.bids_tree import match_derivative_masks
from nnunetv2_transrender.data.dataset import Dataset
from nnunetv2_transrender.lesions.report import report_masks
from tests.support.bids_trees import create_files
from tests.support.masks import read_csv_rows
from tests.support.synthetic_scans import VOXEL_ML, make_lesion_block, save_test_nifti


def write_sessions(root, dates):
    """Write two masks without scans, of 8 and 12 voxels, and sessions.tsv in the raw dataset. Return the masks."""
    (root / "sub-1").mkdir()
    (root / "sub-1/sub-1_sessions.tsv").write_text("session_id\tacq_time\nses-1\t{}\nses-2\t{}\n".format(*dates))
    name = "derivatives/x/sub-1/ses-{0}/anat/sub-1_ses-{0}_label-lesion_mask.nii"
    return {f"sub-1_ses-{n}": save_test_nifti(root / name.format(n), make_lesion_block(n + 1)) for n in (1, 2)}


@pytest.mark.parametrize(
    ("dates", "expected"),
    [
        (("13.04.2025", "02.03.2025"), ("2025-04-13", "2025-03-02")),
        (("4/13/2025", "3/2/2025"), ("2025-04-13", "2025-03-02")),
        (("2025/04/13 9:05", "20250302"), ("2025-04-13T09:05", "2025-03-02")),
        (("13-Apr-2025", "March 2, 2025 1:30 PM"), ("2025-04-13", "2025-03-02T13:30:00")),
        (("2025-04-13T10:00:00.5Z", "n/a"), ("2025-04-13T10:00:00.5Z", "")),
        (("01/04/2025", "02/03/2025"), None),
        (("13/04/2025", "03/14/2025"), None),
        (("13.04.25", "spring"), None),
    ],
)
def test_dates_become_iso_unless_ambiguous(tmp_path, caplog, dates, expected):
    cases = match_derivative_masks(write_sessions(tmp_path, dates))
    assert tuple(case.columns["acq_time"] for case in cases) == (expected or dates)
    assert all(repr(date) in caplog.text for date in dates) == (expected is None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dates", "expected_voxels"),
    [(("13.04.2025", "02.03.2025"), [-4, 0]), (("01/04/2025", "02/03/2025"), []), (("1\t2", "3"), [])],
)
def test_volume_change_follows_dates_of_masks_without_scans(tmp_path, dates, expected_voxels):
    write_sessions(tmp_path, dates)
    report_masks(tmp_path / "derivatives/x", tmp_path / "report")
    changes = [row["change_ml"] for row in read_csv_rows(tmp_path / "report/volumes.csv")]
    assert [round(float(change) / VOXEL_ML) for change in changes if change] == expected_voxels


@pytest.mark.parametrize(
    ("content", "expected_columns", "message"),
    [
        (b"participant_id\tage\tAge\nsub-01\t1\t2", {}, "two columns are called 'Age'"),
        ("participant_id\tsite\nsub-01\tZürich".encode("latin-1"), {}, "convert its encoding to UTF-8"),
        (b"subject\tage\nsub-01\t70", {}, "needs a column 'participant_id'"),
        (b"participant_id\tage\nsub-02\t70", {}, "no row for sub-01"),
        (b"participant_id\tage\nsub-01\t70\nsub-01\t71", {"age": ""}, "differ in age"),
        (b"participant_id\tage\n", {}, "no row below its header"),
        (b"participant_id\nsub-01", {}, ""),
        (b"Participant_ID;age\n1;70", {"age": "70"}, ""),
    ],
)
def test_invalid_participants_table_is_named_and_keeps_cases(tmp_path, caplog, content, expected_columns, message):
    create_files(tmp_path, ["sub-01/anat/sub-01_T1w.nii"]).joinpath("participants.tsv").write_bytes(content)
    (case,) = Dataset.from_scans(tmp_path, ["T1"]).cases
    assert (case.error, case.columns) == (None, expected_columns)
    assert message in caplog.text and len(caplog.records) == bool(message)


def test_row_of_similarly_named_subject_is_not_used(tmp_path):
    create_files(tmp_path, [f"sub-{label}/anat/sub-{label}_T1w.nii" for label in ("01", "1")])
    (tmp_path / "participants.tsv").write_text("participant_id\tage\nsub-1\t70\n")
    assert [case.columns for case in Dataset.from_scans(tmp_path, ["T1"]).cases] == [{}, {"age": "70"}]

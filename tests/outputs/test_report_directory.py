import pytest

from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.outputs.report_directory import ReportDirectory


def write_report(directory, *names, report_type="report"):
    output = ReportDirectory(directory, report_type, ["page"])
    with output.stage_files() as staged:
        (staged / "figures").mkdir()
        for name in ("page", *names):
            (staged / name).write_text("generated")
        output.commit_files(staged)


def read_contents(directory):
    files = (path for path in directory.rglob("[!.]*") if path.is_file() and ".transrender" not in path.parts)
    return {"/".join(path.relative_to(directory).parts[::2]): path.read_text() for path in files}


def test_new_report_removes_previous_files_and_keeps_user_files(tmp_path):
    write_report(tmp_path, "old.png", "table.csv")
    (tmp_path / "user.png").write_text("user")
    (tmp_path / "table.csv").write_text("annotated")
    write_report(tmp_path, "table.csv")
    assert read_contents(tmp_path) == {
        "page": "generated",
        "table.csv": "generated",
        "user.png": "user",
        "replaced/table.csv": "annotated",
    }


def test_conflicting_file_or_report_type_raises_without_changes(tmp_path):
    write_report(tmp_path, "old.png")
    (tmp_path / "a.png").write_text("user")
    with pytest.raises(TransRenderError, match=r"a\.png was not written by an earlier report"):
        write_report(tmp_path, "a.png")
    with pytest.raises(TransRenderError, match="another kind of report"):
        write_report(tmp_path, report_type="evaluation")
    assert read_contents(tmp_path) == {"page": "generated", "old.png": "generated", "a.png": "user"}

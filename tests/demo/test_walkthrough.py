import pytest

from tests.support.commands import run


@pytest.mark.slow
def test_non_empty_demo_directory_is_rejected(tmp_path):
    (tmp_path / "notes.txt").touch()
    assert "is not empty" in run("transrender", "demo", tmp_path, succeeds=False)

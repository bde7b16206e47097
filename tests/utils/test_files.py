import pytest

from nnunetv2_transrender.utils.files import stage_output


def write_directory(path, name, fail=False):
    with stage_output(path) as staged:
        staged.mkdir()
        (staged / name).touch()
        if fail:
            raise KeyboardInterrupt


def test_staged_directory_replaces_destination_only_on_success(tmp_path):
    output = tmp_path / "output"
    write_directory(output, "first")
    with pytest.raises(KeyboardInterrupt):
        write_directory(output, "second", fail=True)
    assert sorted(tmp_path.rglob("*")) == [output, output / "first"]
    write_directory(output, "third")
    assert sorted(tmp_path.rglob("*")) == [output, output / "third"]

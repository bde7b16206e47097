"""Failures that a user can fix end a command with one line."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from dataset_conversion import cli as converter
from nnunetv2_transrender.cli.main import main
from nnunetv2_transrender.utils.error_reporting import exit_on_user_error
from nnunetv2_transrender.utils.files import stage_output
from tests.support.commands import create_nnunet_variables, start
from tests.support.workspace import TRAINER

DEEP_JSON = "[" * 100_000
DISK_FULL = os.strerror(errno.ENOSPC)


def get_exit_message(function):
    with pytest.raises(SystemExit) as raised, exit_on_user_error("program"):
        function()
    (message,) = str(raised.value.code).splitlines()
    return message


def test_deeply_nested_json_is_named(tmp_path, monkeypatch):
    (tmp_path / "fold_0").mkdir()
    (tmp_path / "fold_0/checkpoint_final.pth").touch()
    (tmp_path / "fold_0/record.json").write_text(DEEP_JSON)
    monkeypatch.setattr(sys, "argv", ["transrender", "info", str(tmp_path)])
    assert "record.json is not valid JSON: it is nested too deeply" in get_exit_message(main)


def test_deeply_nested_directories_give_one_line(tmp_path, monkeypatch):
    directories = [tmp_path / "source" / ("d/" * depth) for depth in range(220)]
    for directory in directories:
        directory.mkdir()
    for name, value in create_nnunet_variables(tmp_path).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys, "argv", ["transrender-convert", "atlas", str(directories[0]), "-d", "1"])
    monkeypatch.setattr(converter.signal, "signal", lambda *_: None)
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(len(directories))  # 1,100 levels would take seconds
    try:
        assert str(directories[0]) in get_exit_message(converter.main)
    finally:
        sys.setrecursionlimit(limit)


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, DISK_FULL), RuntimeError(f"ITK: {DISK_FULL}")])
def test_full_disk_names_the_staged_output(tmp_path, error):
    def write_output():
        with stage_output(tmp_path / "mask.nii.gz"):
            raise error

    assert f"cannot write {tmp_path / 'mask.nii.gz'}: {DISK_FULL}" in get_exit_message(write_output)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_full_disk_names_a_file_that_is_written_directly():
    assert f"cannot write /dev/full: {DISK_FULL}" in get_exit_message(lambda: Path("/dev/full").write_text("text"))


def test_bug_keeps_its_traceback():
    with pytest.raises(KeyError), exit_on_user_error("program"):
        raise KeyError


def test_training_process_reports_a_file_that_nnunet_cannot_parse(tmp_path):
    (tmp_path / "plans.json").write_text(DEEP_JSON)
    script = tmp_path / "nnUNetv2_train"
    script.write_text("import json, nnunetv2_transrender.training\njson.load(open('plans.json'))")
    result = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and line.startswith("nnUNetv2_train: error:") and "plans.json" in line


def test_interrupted_training_gives_one_line(workspace):
    workspace.configure(epochs=1000)
    process = start(
        "nnUNetv2_train",
        1,
        "2d",
        0,
        "-tr",
        TRAINER,
        "-device",
        "cpu",
        env=workspace.variables | {"PYTHONUNBUFFERED": "1"},
    )
    assert any("train_loss" in line for line in process.stdout)
    process.send_signal(signal.SIGINT)
    output = process.communicate()[0]
    assert "Traceback" not in output and output.endswith("nnUNetv2_train: interrupted. Resume with --c.\n")

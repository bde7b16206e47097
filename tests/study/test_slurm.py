"""Submission to Slurm, with shell scripts in place of its commands."""

import errno
import os
import re
from unittest import mock

import pytest

from nnunetv2_transrender.cli.study_command import parse_sbatch_option
from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.study import slurm
from nnunetv2_transrender.study.jobs import FoldJob


@pytest.fixture
def install_script(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(slurm, "POLL_SECONDS", 0)
    monkeypatch.chdir(tmp_path)

    def write(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    write("srun", "exit 1")
    write("sbatch", 'cat "$1" >> submitted; echo Submitted batch job 7')
    write("squeue", "cat queue; : > queue")  # the queue empties once it has been read
    (tmp_path / "queue").touch()
    return write


def run_folds(directory, count, **options):
    jobs = [FoldJob(f"fold {fold}", ("true",), directory / f"fold_{fold}") for fold in range(count)]
    return [log.name for _, log in slurm.run_on_slurm(jobs, directory / "logs", 60, True, options)]


def test_jobs_are_submitted_as_one_requeueable_array(install_script, tmp_path):
    assert run_folds(tmp_path, 2, partition="gpu", mem="") == ["7_0_0_log.out", "7_1_0_log.out"]
    script = (tmp_path / "submitted").read_text()
    for option in ("array=0-1", "requeue", "partition=gpu", "gres=gpu:1", "time=60"):
        assert script.count(f"#SBATCH --{option}") == 1
    assert "--mem" not in script


@pytest.mark.parametrize(
    ("options", "cores"), [({}, ["8"] * 2), ({"cpus-per-task": "3"}, ["3"] * 2), ({"cpus-per-task": ""}, [])]
)
def test_srun_receives_the_cpu_count_of_sbatch(install_script, tmp_path, options, cores):
    run_folds(tmp_path, 1, **options)
    script = (tmp_path / "submitted").read_text()
    assert re.findall(r"^(?:#SBATCH|srun .*) --cpus-per-task=(\d+)", script, re.MULTILINE) == cores


def test_queued_jobs_are_not_submitted_again(install_script, tmp_path):
    run_folds(tmp_path, 2)
    (tmp_path / "queue").write_text("7_1\n")
    install_script("sbatch", "echo Submitted batch job 8")
    assert run_folds(tmp_path, 3) == ["7_1_0_log.out", "8_0_0_log.out", "8_1_0_log.out"]


@pytest.mark.parametrize("command", ["sbatch", "squeue"])
def test_slurm_error_message_is_reported(install_script, tmp_path, command):
    install_script(command, "echo no such partition >&2; exit 1")
    with pytest.raises(TransRenderError, match="no such partition"):
        run_folds(tmp_path, 2)


def test_user_options_replace_conflicting_defaults(install_script, tmp_path):
    run_folds(tmp_path, 1, **dict(map(parse_sbatch_option, ["mem-per-cpu=4G", "gpus=1", "exclusive", "no-requeue"])))
    options = set(re.findall(r"^#SBATCH --(.*)", (tmp_path / "submitted").read_text(), re.MULTILINE))
    assert {"mem-per-cpu=4G", "gpus=1", "exclusive", "no-requeue", "cpus-per-task=8"} <= options
    assert not {"mem=32G", "gres=gpu:1", "requeue"} & options


def test_allocation_variables_do_not_leak_into_jobs(install_script, tmp_path, monkeypatch):
    for name, value in {"SLURM_MEM_PER_CPU": "100", "SLURM_CONF": "site.conf", "SBATCH_ACCOUNT": "lab"}.items():
        monkeypatch.setenv(name, value)
    install_script("sbatch", 'cat "$1" > submitted; env > inherited; echo Submitted batch job 7')
    run_folds(tmp_path, 1)
    assert re.findall("^SLURM_.*", (tmp_path / "inherited").read_text(), re.MULTILINE) == ["SLURM_CONF=site.conf"]
    assert "#SBATCH --account=lab" in (tmp_path / "submitted").read_text()
    assert os.environ["SLURM_MEM_PER_CPU"] == "100"


def test_missing_flock_support_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr("fcntl.flock", mock.Mock(side_effect=OSError(errno.ENOSYS, "Function not implemented")))
    with pytest.raises(TransRenderError, match=r"\.study\.lock cannot be locked"):
        FoldJob("fold 0", ("true",), tmp_path)()

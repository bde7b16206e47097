"""Running, failing and killing jobs, with shell scripts in place of the trainer."""

import os
import pickle
import signal
import subprocess
import sys
import time
from dataclasses import replace

import pytest

from nnunetv2_transrender.study.jobs import PROGRESS_FILE, FoldJob
from nnunetv2_transrender.study.scheduling import list_visible_gpus, run_locally
from nnunetv2_transrender.training.fold_directory import remove_partial_files
from nnunetv2_transrender.utils.files import STAGING_PREFIX

SUCCEED = "mkdir -p validation"
AWAIT_RELEASE = f"echo start >> events; until [ -e release ]; do sleep 0.05; done; echo end >> events; {SUCCEED}"


def build_shell_job(directory, script):
    return FoldJob(directory.name, ("sh", "-c", f'cd "$0"; {script}', str(directory)), directory)


def start_job_process(job):
    """Start `job` in a new process group, with a short progress interval."""
    code = "import pickle, sys; from nnunetv2_transrender.study import jobs; jobs.PROGRESS_INTERVAL_SECONDS = 0.05; "
    code += "pickle.load(sys.stdin.buffer)()"
    process = subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
    )
    with process.stdin:
        pickle.dump(job, process.stdin)
    return process


def wait_until(condition):
    for _ in range(1200):
        if condition():
            return
        time.sleep(0.05)
    pytest.fail("timed out waiting for the condition")


def read_events(job):
    file = job.folder / "events"
    return file.read_text().split() if file.exists() else []


@pytest.mark.slow
def test_failed_job_is_logged_and_other_jobs_finish(tmp_path):
    jobs = [
        build_shell_job(tmp_path / "bad", f"{SUCCEED}; echo out of memory >&2; exit 3"),
        build_shell_job(tmp_path / "ok", SUCCEED),
    ]
    logs = dict(run_locally(jobs, tmp_path / "logs"))
    assert [job.is_finished for job in jobs] == [False, True]
    assert logs[jobs[0]].read_text().splitlines()[-2:] == ["out of memory", "sh ended with status 3."]


@pytest.mark.slow
def test_each_gpu_runs_one_job_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-a,GPU-b")
    gpu_marker = '"../$CUDA_VISIBLE_DEVICES"'
    both_busy = "until [ -e ../GPU-a.used ] && [ -e ../GPU-b.used ]; do sleep 0.05; done"
    script = f"mkdir {gpu_marker} || exit; touch {gpu_marker}.used; {both_busy}; rmdir {gpu_marker}; {SUCCEED}"
    jobs = [build_shell_job(tmp_path / f"fold_{fold}", script) for fold in range(3)]
    assert [job.is_finished for job, _ in run_locally(jobs, tmp_path / "logs", list_visible_gpus(2))] == [True] * 3


def test_finished_job_is_not_run_again(tmp_path):
    job = build_shell_job(tmp_path, f"echo start >> events; {SUCCEED}")
    job()
    job()
    assert read_events(job) == ["start"]


def test_tuning_follows_training_and_its_failure_retains_the_training(tmp_path):
    tuning = build_shell_job(tmp_path, "echo tune >> events; test -e release").command
    with pytest.raises(SystemExit, match="status 3"):
        replace(build_shell_job(tmp_path, "exit 3"), tuning=tuning)()
    job = replace(build_shell_job(tmp_path, f"echo train >> events; {SUCCEED}"), tuning=tuning)
    with pytest.raises(SystemExit, match="status 1"):
        job()
    trained = job.progress
    (tmp_path / "release").touch()
    job()
    assert read_events(job) == ["train", "tune", "tune"]
    assert job.progress == trained


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
@pytest.mark.parametrize(("override", "workers"), [(None, "1"), ("5", "5")])
def test_augmentation_workers_default_to_the_usable_cores(tmp_path, monkeypatch, override, workers):
    monkeypatch.setenv("nnUNet_n_proc_DA", override) if override else monkeypatch.delenv(
        "nnUNet_n_proc_DA", raising=False
    )
    job, cores = build_shell_job(tmp_path, "echo $nnUNet_n_proc_DA > events"), os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        job()
    finally:
        os.sched_setaffinity(0, cores)
    assert read_events(job) == [workers]


def test_job_and_trainer_remove_only_their_own_staged_files(tmp_path):
    job_file, trainer_file = (
        tmp_path / f"{STAGING_PREFIX}0-{name}" for name in (PROGRESS_FILE, "checkpoint_latest.pth")
    )
    for clean_up, expected in (
        (build_shell_job(tmp_path, SUCCEED), trainer_file),
        (lambda: remove_partial_files(tmp_path), job_file),
    ):
        job_file.touch()
        trainer_file.touch()
        clean_up()
        assert list(tmp_path.glob(f"{STAGING_PREFIX}*")) == [expected]


@pytest.mark.slow
def test_stopping_the_study_interrupts_its_trainers(tmp_path):
    slow = build_shell_job(tmp_path / "slow", f"trap 'echo stopped >> events; exit 1' INT; {AWAIT_RELEASE}")
    running = run_locally([slow, build_shell_job(tmp_path / "quick", SUCCEED)], tmp_path / "logs", ["0", "1"])
    next(running)
    wait_until(lambda: read_events(slow))
    running.close()
    wait_until(lambda: read_events(slow) == ["start", "stopped"])
    assert not slow.is_finished


def test_orphaned_trainer_retains_the_fold_lock(tmp_path):
    job = build_shell_job(tmp_path, AWAIT_RELEASE)
    with start_job_process(job) as first:
        wait_until(lambda: read_events(job))
        first.kill()
    with start_job_process(job) as second:
        first_line = second.stdout.readline()
        (tmp_path / "release").touch()
    assert first_line.startswith(b"Waiting for another process")
    assert read_events(job) == ["start", "end", "start", "end"]
    assert job.is_finished


def test_killed_job_resumes_and_accumulates_training_time(tmp_path):
    job = build_shell_job(tmp_path, AWAIT_RELEASE)
    with start_job_process(job) as first:
        wait_until(lambda: job.progress.training_seconds > 0.5)
        os.killpg(first.pid, signal.SIGKILL)
    before = job.progress
    (tmp_path / "release").touch()
    job()
    assert (before.finished, job.is_finished) == (False, True)
    assert job.progress.training_seconds > before.training_seconds

"""Running jobs as a Slurm array."""

import logging
import os
import shutil
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import submitit
from submitit.core.utils import FailedJobError, JobPaths
from submitit.helpers import clean_env

from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.study.jobs import FoldJob
from nnunetv2_transrender.utils.files import write_text

logger = logging.getLogger(__name__)

JOB_NAME = "transrender-study"
JOB_ID_FILE = "slurm_job_id.txt"
DEFAULT_RESOURCES = {"cpus-per-task": "8", "mem": "32G"}
GPU_RESOURCES = {"gres": "gpu:1"}
# Each default is dropped if the user passes one of these, since sbatch would reject the pair or prefer the default.
CONFLICTING_OPTIONS = {
    "cpus-per-task": ("cpus-per-gpu",),
    "mem": ("mem-per-cpu", "mem-per-gpu"),
    "gres": ("gpus", "gpus-per-node", "gpus-per-task"),
    "requeue": ("no-requeue",),
}
# Users and sites set these deliberately. Slurm's other variables describe the current allocation, and are cleared.
INHERITED_OPTIONS = {"SBATCH_ACCOUNT": "account", "SBATCH_PARTITION": "partition", "SBATCH_QOS": "qos"}
MAX_TIMEOUTS = 50
REQUEUE_WAIT_SECONDS = 600
POLL_SECONDS = 15


class SlurmRequest(NamedTuple):
    """The time limit of each job, and additional sbatch options."""

    minutes: int
    options: Mapping[str, str]


def require_slurm() -> None:
    """Raise `TransRenderError` unless srun is on the PATH."""
    if not shutil.which("srun"):
        raise TransRenderError("--slurm needs Slurm's commands, and srun was not found. Run it on a login node.")


def run_on_slurm(
    jobs: Sequence[FoldJob], log_directory: Path, minutes: int, on_gpu: bool, options: Mapping[str, str]
) -> Iterator[tuple[FoldJob, Path]]:
    """Submit the jobs that are not already queued, and yield each job with its log file when it leaves the queue.

    `options` are passed to sbatch. An empty value removes a default option, and makes any other option a flag.
    """
    queued = _query_queued_job_ids()
    job_ids = {job: job_id for job in jobs if (job_id := _read_job_id(job)) in queued}
    if new_jobs := [job for job in jobs if job not in job_ids]:
        job_ids |= _submit_array(new_jobs, log_directory, minutes, _merge_default_options(options, on_gpu))
    logger.info(
        f"Slurm jobs: {len(new_jobs)} submitted, {len(job_ids) - len(new_jobs)} already queued. Logs: {log_directory}"
    )
    logger.info(f"They continue if this command stops; `scancel --me --name {JOB_NAME}` cancels them.")

    while job_ids:
        time.sleep(POLL_SECONDS)
        queued = _query_queued_job_ids()
        for job in [job for job, job_id in job_ids.items() if job_id not in queued]:
            yield job, JobPaths(log_directory, job_ids.pop(job)).stdout


def _merge_default_options(options: Mapping[str, str], on_gpu: bool) -> dict[str, str | bool]:
    """Return `options` and the defaults that they neither override nor conflict with. True denotes a flag."""
    defaults: dict[str, str | bool] = {"requeue": True, "ntasks-per-node": "1", **DEFAULT_RESOURCES}
    defaults |= GPU_RESOURCES if on_gpu else {}
    defaults |= {key: os.environ[name] for name, key in INHERITED_OPTIONS.items() if name in os.environ}
    retained = {
        key: value
        for key, value in defaults.items()
        if options.keys().isdisjoint((key, *CONFLICTING_OPTIONS.get(key, ())))
    }
    return retained | {
        key: value or True for key, value in options.items() if value or key not in defaults | GPU_RESOURCES
    }


def _submit_array(
    jobs: Sequence[FoldJob], log_directory: Path, minutes: int, options: Mapping[str, str | bool]
) -> dict[FoldJob, str]:
    """Submit `jobs` as one array, store each job's ID in its fold directory, and return the IDs."""
    executor = submitit.SlurmExecutor(log_directory, max_num_timeout=MAX_TIMEOUTS)
    executor.update_parameters(
        job_name=JOB_NAME,
        time=minutes,
        # From Slurm 22.05 to 23.02, srun does not inherit this one from sbatch.
        srun_args=[f"--cpus-per-task={options['cpus-per-task']}"] if "cpus-per-task" in options else [],
        stderr_to_stdout=True,
        additional_parameters=options,
    )
    configuration = {name: value for name, value in os.environ.items() if name.startswith("SLURM_CONF")}
    try:
        with clean_env(), executor.batch():
            os.environ.update(configuration)
            submitted = {job: executor.submit(job, requeue_wait_seconds=REQUEUE_WAIT_SECONDS) for job in jobs}
    except FailedJobError as error:
        raise TransRenderError(f"Slurm refused the jobs: {error}") from None
    for job, entry in submitted.items():
        job.folder.mkdir(parents=True, exist_ok=True)
        write_text(job.folder / JOB_ID_FILE, entry.job_id)
    return {job: entry.job_id for job, entry in submitted.items()}


def _read_job_id(job: FoldJob) -> str:
    """Return the Slurm ID of the job's last submission, or an empty string."""
    file = job.folder / JOB_ID_FILE
    return file.read_text() if file.exists() else ""


def _query_queued_job_ids() -> set[str]:
    """Return the IDs that squeue lists. submitit uses sacct, which may be absent or report a requeued job as ended."""
    command = ["squeue", "--all", "--array", "--noheader", "--format=%i", f"--name={JOB_NAME}"]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise TransRenderError(f"squeue failed: {result.stderr.strip()}. Run the study again to reattach to its jobs.")
    return set(result.stdout.split())

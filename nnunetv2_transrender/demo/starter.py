"""A starter model for DWI and ADC from simulated scans only: resumable simulation, training, tuning and export."""

import logging
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from nnunetv2_transrender.data.planned_dataset import FOLDS, SPLITS_FILE
from nnunetv2_transrender.demo.sandbox import DATASET, PREPROCESS_COMMAND, Sandbox
from nnunetv2_transrender.errors import DirectoryLockedError, TransRenderError
from nnunetv2_transrender.folders import DEFAULT_PLANS, DEFAULT_TRAINER
from nnunetv2_transrender.imaging.formats import list_images
from nnunetv2_transrender.models.export import export_model
from nnunetv2_transrender.models.trained_model import SIMULATION_ONLY, TrainedModel
from nnunetv2_transrender.runtime.device import choose_device
from nnunetv2_transrender.settings import Settings
from nnunetv2_transrender.utils.files import read_json, write_json
from nnunetv2_transrender.utils.locking import lock_directory

logger = logging.getLogger(__name__)

COMPLETED_STEPS_FILE = "finished_steps.json"
MAX_VALIDATION_CASES = 24


class TrainingSchedule(NamedTuple):
    """The default number of simulated cases and the default settings for a device type."""

    case_count: int
    settings: dict[str, Any]


CPU_SCHEDULE = TrainingSchedule(280, {"context": 1, "epochs": 10, "batch_size": 8})
GPU_SCHEDULE = TrainingSchedule(1000, {"context": 1, "epochs": 80, "batch_size": 32})


def build_starter_model(
    output: Path, device: str | None, case_count: int | None, voxel_mm: float, overrides: Mapping[str, Any]
) -> None:
    """Train a model on simulated scans and export it as the new zip `output`.

    An interrupted run resumes from the sibling `.unfinished` directory, which is deleted after the export. `case_count`
    and `overrides` replace the device's defaults. Raise `TransRenderError` for invalid arguments or a failed step.
    """
    if output.suffix != ".zip" or output.exists():
        raise TransRenderError(f"-o must name a .zip file that does not exist yet, not {output}.")
    if case_count is not None and case_count < FOLDS:
        raise TransRenderError(f"--cases must be at least {FOLDS}, so that one case remains for validation.")
    device_type = choose_device(device).type
    schedule = GPU_SCHEDULE if device_type == "cuda" else CPU_SCHEDULE
    settings = {key: value for key, value in (schedule.settings | dict(overrides)).items() if value is not None}
    Settings.from_mapping(settings)  # validate before the slow simulation
    steps = _build_step_commands(
        f"--cases {case_count or schedule.case_count} --voxel-mm {voxel_mm:g}", settings, device_type
    )

    directory = output.absolute().with_suffix(".unfinished")
    if not directory.exists():
        directory.mkdir(parents=True)
        write_json(directory / COMPLETED_STEPS_FILE, [])
    elif not (directory / COMPLETED_STEPS_FILE).is_file():
        raise TransRenderError(f"{directory} exists and is not an unfinished starter. Choose another -o.")
    try:
        with lock_directory(directory, "lock", wait=False):
            _run_remaining_steps(steps, directory)
            export_model(
                TrainedModel(directory / "nnUNet_results" / DATASET / f"{DEFAULT_TRAINER}__{DEFAULT_PLANS}__2p5d"),
                output,
            )
    except DirectoryLockedError:
        raise TransRenderError(f"Another `transrender starter` is running in {directory}.") from None
    shutil.rmtree(directory)
    logger.info(f"\nModel: {output} ({SIMULATION_ONLY})\nNext:")
    logger.info(f"  transrender predict -m {shlex.quote(str(output))} -i dwi=DWI adc=ADC -o mask.nii.gz --report")


def _build_step_commands(simulation_options: str, settings: Mapping[str, Any], device: str) -> dict[str, str]:
    """Return each step's command by title, in execution order."""
    assignments = shlex.join(f"{key}={value}" for key, value in settings.items())
    return {
        "Simulating": f"transrender-convert simulated -d 1 {simulation_options} --overwrite",
        "Preprocessing": PREPROCESS_COMMAND,
        "Configuring": f"transrender configure -d 1 --name 2p5d --set {assignments}",
        "Training": f"nnUNetv2_train 1 2p5d 0 -tr {DEFAULT_TRAINER} -device {device} --c",
        "Tuning": f"transrender tune -d 1 -c 2p5d -device {device}",
    }


def _run_remaining_steps(steps: Mapping[str, str], directory: Path) -> None:
    """Run the steps from the first one that is incomplete or whose command has changed."""
    completed, commands = read_json(directory / COMPLETED_STEPS_FILE), list(steps.values())
    if completed and completed[0] != commands[0]:
        raise TransRenderError(
            f"{directory} was started with `{completed[0]}`. Pass the same --cases and --voxel-mm, or delete it."
        )
    sandbox = Sandbox(directory)
    for number, (title, command) in enumerate(steps.items(), start=1):
        is_completed = completed[:number] == commands[:number]
        logger.info(f"\nStep {number} of {len(steps)}: {title}{' (already completed)' if is_completed else ''}")
        if not is_completed:
            sandbox.run(command, "The same `transrender starter` command resumes at this step.")
            if number == 1:
                _write_single_split(directory / "nnUNet_raw" / DATASET)
            write_json(directory / COMPLETED_STEPS_FILE, completed := commands[:number])


def _write_single_split(dataset_directory: Path) -> None:
    """Hold out only the first cases, which cover every lesion type. Predicting a fifth is too slow on a CPU."""
    case_names = sorted(list_images(dataset_directory / "labelsTr"))
    validation_count = min(MAX_VALIDATION_CASES, len(case_names) // FOLDS)
    write_json(
        dataset_directory / SPLITS_FILE,
        [{"train": case_names[validation_count:], "val": case_names[:validation_count]}],
    )

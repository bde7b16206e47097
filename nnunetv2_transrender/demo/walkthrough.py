"""The demo: the commands from conversion to evaluation, run on simulated heads."""

import itertools
import logging
from collections.abc import Iterator
from pathlib import Path

from nnunetv2_transrender.demo.sandbox import DATASET, PREPROCESS_COMMAND, Sandbox
from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.evaluation.gallery import OUTLINE_DESCRIPTION, draw_worst_median_best
from nnunetv2_transrender.evaluation.scoring import evaluate
from nnunetv2_transrender.imaging.formats import list_images
from nnunetv2_transrender.utils.files import stage_output

logger = logging.getLogger(__name__)

DEFAULT_DIRECTORY = "transrender-demo"
# A minute of training is enough for coarse scans of large infarcts alone.
SIMULATION_OPTIONS = "--cases 25 --voxel-mm 3 --lesions territory"
TRAINING_SETTINGS = "pretrained=none epochs=3 iterations_per_epoch=60 batch_size=6"


def _generate_commands(directory: Path, simulation_options: str, settings: str) -> Iterator[str]:
    """Yield the demo's commands lazily, since the last one names a case that an earlier one predicts."""
    yield f"transrender-convert simulated -d 1 {simulation_options} --test-share 0.2"
    yield PREPROCESS_COMMAND
    yield f"transrender configure -d 1 --name 2d --set {settings}"
    yield "nnUNetv2_train 1 2d 0 -tr nnUNetTrainerTransRender -device cpu"
    yield f"transrender predict -i nnUNet_raw/{DATASET}/imagesTs -o predictions -d 1 -device cpu"
    yield f"transrender evaluate nnUNet_raw/{DATASET}/labelsTs predictions -o report"
    test_case = f"nnUNet_raw/{DATASET}/imagesTs/{next(iter(list_images(directory / 'predictions')))}"
    scans = f"dwi={test_case}_0000.nii.gz adc={test_case}_0001.nii.gz"
    yield f"transrender predict -m nnUNet_results/{DATASET} -i {scans} -o mask.nii.gz"


def run_demo(
    directory: Path | None, simulation_options: str = SIMULATION_OPTIONS, settings: str = TRAINING_SETTINGS
) -> None:
    """Simulate, train, predict and evaluate in `directory`. Raise `TransRenderError` if it is not empty."""
    sandbox = Sandbox(_select_empty_directory(directory))
    for command in _generate_commands(sandbox.directory, simulation_options, settings):
        sandbox.run(command)
    _log_results(sandbox.directory)


def _select_empty_directory(requested: Path | None) -> Path:
    """Return `requested` as an absolute path or, for None, the first unused default directory."""
    if requested is None:
        numbered = (f"{DEFAULT_DIRECTORY}-{number}" for number in itertools.count(2))
        return next(
            path
            for name in itertools.chain([DEFAULT_DIRECTORY], numbered)
            if not (path := Path(name).absolute()).exists()
        )
    if requested.exists() and any(requested.iterdir()):
        raise TransRenderError(f"{requested} is not empty. Specify a new directory for the demo.")
    return requested.absolute()


def _log_results(directory: Path) -> None:
    """Write overlay.png, and log the mean Dice and the paths of the outputs."""
    evaluation = evaluate(directory / "nnUNet_raw" / DATASET / "labelsTs", {"predictions": directory / "predictions"})
    (scores,) = evaluation.scores["predictions"].values()
    with stage_output(directory / "overlay.png") as staged:
        draw_worst_median_best(evaluation).save(staged)

    dice = sum(case.values["dice"] for case in scores) / len(scores)
    logger.info(f"\nMean Dice on {len(scores)} unseen simulated heads: {dice:.3f}")
    logger.info(f"Worst, median and best case ({OUTLINE_DESCRIPTION}): {directory / 'overlay.png'}")
    logger.info(f"Report: {directory / 'report' / 'report.html'}")

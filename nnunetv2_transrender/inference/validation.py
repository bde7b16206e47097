"""Writing and scoring of the validation masks of a fold, from its preprocessed data."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from nnunetv2.configuration import default_num_processes
from nnunetv2.evaluation.evaluate_predictions import compute_metrics_on_folder

from nnunetv2_transrender.data.cases import Case
from nnunetv2_transrender.errors import FailedCasesError
from nnunetv2_transrender.inference.export import NnunetExporter, Segmentation
from nnunetv2_transrender.inference.predictor import Predictor
from nnunetv2_transrender.inference.preprocessing import PreprocessedScan
from nnunetv2_transrender.nnunet_compat import load_preprocessed_case
from nnunetv2_transrender.utils.files import STAGING_PREFIX, stage_output
from nnunetv2_transrender.utils.parallel import count_usable_cores, run_pipeline

CASES_PER_SCORING_PROCESS = 64  # each process takes seconds to start


def read_preprocessed_scan(data: Any, name: str) -> PreprocessedScan:
    """Read the case `name` from nnU-Net's preprocessed dataset `data`."""
    scans, _, properties = load_preprocessed_case(data, name)
    return PreprocessedScan(torch.from_numpy(np.array(scans[:])), properties)


def write_validation(
    predictor: Predictor, data: Any, names: Sequence[str], directory: Path, save_probabilities: bool
) -> None:
    """Predict the cases `names` of `data` into `directory`, as nnU-Net does. Raise `FailedCasesError` if any fail."""

    def export_case(name: str, segmentation: Segmentation) -> None:
        mask_name = name + predictor.dataset_json["file_ending"]
        with TemporaryDirectory(prefix=STAGING_PREFIX, dir=directory) as staging:
            NnunetExporter(predictor).write_files(
                segmentation, Path(staging, mask_name), Case(name), save_probabilities
            )
            # The mask is moved last, so a case that has one is complete.
            for file in sorted(Path(staging).iterdir(), key=lambda file: file.name == mask_name):
                file.replace(directory / file.name)

    directory.mkdir(exist_ok=True)
    if errors := run_pipeline(names, partial(read_preprocessed_scan, data), predictor.segment_scan, export_case):
        raise FailedCasesError(errors)


def score_validation(predictor: Predictor, references: Path, directory: Path, case_count: int) -> dict[str, Any]:
    """Score the masks in `directory` against `references`, and write and return nnU-Net's summary.json."""
    labels, process_count = predictor.label_manager, 1 + case_count // CASES_PER_SCORING_PROCESS
    with stage_output(directory / "summary.json") as summary:
        return compute_metrics_on_folder(
            str(references),
            str(directory),
            str(summary),
            predictor.plans_manager.image_reader_writer_class(),
            predictor.dataset_json["file_ending"],
            labels.foreground_regions if labels.has_regions else labels.foreground_labels,
            labels.ignore_label,
            num_processes=min(default_num_processes, count_usable_cores(), process_count),
        )

"""Reuse of folds that the user trained with `nnUNetv2_train`, under a configuration name of their own."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunetv2_transrender.data.dataset import CASE_TABLE
from nnunetv2_transrender.data.planned_dataset import SPLITS_FILE
from nnunetv2_transrender.evaluation.predictions import read_validated_cases
from nnunetv2_transrender.models.checkpoint import FINAL, StockCheckpoint, read_fold_record
from nnunetv2_transrender.models.record import RECORD_FILE, ModelRecord
from nnunetv2_transrender.network import building
from nnunetv2_transrender.nnunet_compat import find_checkpoint, list_checkpoint_aliases
from nnunetv2_transrender.settings import MACHINE_SETTINGS, SETTINGS_KEY, strip_plans_paths
from nnunetv2_transrender.study.jobs import JobProgress, write_progress
from nnunetv2_transrender.study.model import StudyModel, list_source_files
from nnunetv2_transrender.training.fold_directory import FINGERPRINT_FILE, MODEL_FILES
from nnunetv2_transrender.training.learning_curve import CURVE_FILE, read_learning_curve
from nnunetv2_transrender.training.settings_resolution import NEW_MODEL_SETTINGS
from nnunetv2_transrender.utils.files import read_json, stage_output, write_json

STOCK_TRAINER = "nnUNetTrainer"
DEBUG_FILE = "debug.json"  # nnU-Net writes it whenever a training starts


def find_reusable_fold(model: StudyModel, fold: int) -> Path | None:
    """Return a finished fold outside the studies that has the inputs of `model`, if `model` has not started `fold`."""
    if (model.directory / f"fold_{fold}").exists():
        return None
    trainer = STOCK_TRAINER if model.variant.is_stock else model.trainer
    directories = sorted(model.dataset.results.glob(f"{trainer}__{model.dataset.plans_file.stem}__*/fold_{fold}"))
    return next((path for path in directories if _is_equivalent(model, fold, path)), None)


def copy_fold(source: Path, model: StudyModel) -> None:
    """Copy the results in the fold directory `source` into `model`, so that tuning leaves the user's model as it is."""
    model.directory.mkdir(parents=True, exist_ok=True)
    files = [source / name for name in (RECORD_FILE, DEBUG_FILE, CURVE_FILE)]
    if model.variant.is_stock:  # prediction looks up the study's configuration in this file
        write_json(model.directory / "plans.json", strip_plans_paths(read_json(model.dataset.plans_file)))
    else:
        files += [*list_checkpoint_aliases(source / FINAL), *source.glob("tuning_*.npz")]
    for name in (*MODEL_FILES, FINGERPRINT_FILE):
        if (source.parent / name).exists() and not (model.directory / name).exists():
            with stage_output(model.directory / name) as staged:
                shutil.copy(source.parent / name, staged)
    with stage_output(model.directory / source.name) as staged:
        shutil.copytree(source / "validation", staged / "validation", ignore=shutil.ignore_patterns("*.npz"))
        for file in filter(Path.exists, files):
            shutil.copy2(file, staged)
        if model.variant.is_stock:
            _copy_stock_weights(source / FINAL, staged / FINAL, model)
        curve = read_learning_curve(source)
        write_progress(staged, JobProgress(curve[-1].training_seconds if curve else 0.0, finished=True))


def _copy_stock_weights(source: Path, destination: Path, model: StudyModel) -> None:
    """Copy a checkpoint under the trainer and configuration of `model`, which all folds of an ensemble must share."""
    checkpoint = StockCheckpoint.from_path(find_checkpoint(source) or source)
    replace(checkpoint, trainer=model.trainer, configuration=model.configuration).save(destination)


def _is_equivalent(model: StudyModel, fold: int, directory: Path) -> bool:
    """Return whether the fold in `directory` is validated, and was trained as `model` would train `fold`."""
    configuration, debug_file = directory.parent.name.rpartition("__")[2], directory / DEBUG_FILE
    checkpoint, summary = find_checkpoint(directory / FINAL), directory / "validation/summary.json"
    if configuration.startswith("study_") or not (checkpoint and debug_file.exists()):
        return False
    if read_validated_cases(summary) != set(model.dataset.get_split(fold)["val"]):
        return False
    debug = read_json(debug_file)
    is_current = _get_last_input_change(model) <= debug_file.stat().st_mtime
    is_current &= checkpoint.stat().st_mtime <= summary.stat().st_mtime
    if not (is_current and debug["device"].startswith(model.device)):
        return False
    if record := read_fold_record(directory):
        return _has_same_plans(model, record.plans, configuration) and _has_same_settings(model, record)
    budget = model.settings.epochs, model.settings.iterations_per_epoch, model.batch_size
    return (
        not model.settings.minutes
        and budget == tuple(int(debug[key]) for key in ("num_epochs", "num_iterations_per_epoch", "batch_size"))
        and _has_same_plans(model, read_json(directory.parent / "plans.json"), configuration)
    )


def _get_last_input_change(model: StudyModel) -> float:
    """Return the latest modification time of the model's preprocessed data, splits, custom code and sites."""
    dataset, files = model.dataset, list_source_files(model.variant, model.settings)
    uses_sites = building.accepts_argument(building.find_network(model.settings.network), "sites")
    files += filter(None, map(dataset.find_file, (SPLITS_FILE, CASE_TABLE) if uses_sites else (SPLITS_FILE,)))
    return max([dataset.get_preprocessing_time(model.variant.base) or 0, *(file.stat().st_mtime for file in files)])


def _has_same_plans(model: StudyModel, plans: dict[str, Any], configuration: str) -> bool:
    """Return whether `configuration` of the stored `plans` is the model's base, apart from what settings change."""
    if configuration not in plans["configurations"]:
        return False
    stored, expected = PlansManager(plans).get_configuration(configuration).configuration, model.planned.configuration
    keys = expected.keys() - {SETTINGS_KEY, "inherits_from", "batch_size", "patch_size"}
    dimensions = len(expected["spacing"])
    return (
        all(plans.get(key) == value for key, value in model.dataset.plans.plans.items() if key != "configurations")
        and all(stored.get(key) == expected[key] for key in keys)
        and stored["patch_size"][-dimensions:] == expected["patch_size"][-dimensions:]
    )


def _has_same_settings(model: StudyModel, record: ModelRecord) -> bool:
    """Return whether `record` has the labels of `model`, and its settings with the trainer's defaults filled in."""
    stored = record.settings.model_dump(exclude={"pretrained", *MACHINE_SETTINGS})
    expected = NEW_MODEL_SETTINGS | model.settings.model_dump(exclude_none=True)
    if any(value != expected.get(key) for key, value in stored.items()):
        return False
    if record.labels != model.dataset.description["labels"] or bool(record.parents) != bool(model.settings.start_from):
        return False  # -pretrained_weights gives a model a parent without any setting
    if model.settings.pretrained or record.built_by_trainer:
        return record.settings.pretrained == model.settings.pretrained
    configuration = PlansManager(record.plans).get_configuration(record.configuration)
    network = building.build_network(configuration, len(record.channel_names), len(record.labels))
    return record.settings.pretrained == network.default_weights

"""The imports of the process from which commands under test are forked."""

import contextlib
import gc
import importlib
import io
import os

MODULES = (
    "nnunetv2.run.run_training",
    "nnunetv2.experiment_planning.plan_and_preprocess_entrypoints",
    "nnunetv2_transrender.cli.main",
    "nnunetv2_transrender.evaluation.outputs",
    "nnunetv2_transrender.inference.folder",
    "nnunetv2_transrender.lesions.report",
    "nnunetv2_transrender.study.report",
    "dataset_conversion.cli",
    "dataset_conversion.pipeline",
    "tests.support.commands",
)

os.environ["nnUNet_def_n_proc"] = "1"  # noqa: SIM112 (nnU-Net reads it on import)
for name in MODULES:
    importlib.import_module(name)
with contextlib.redirect_stdout(io.StringIO()):  # the search imports all of nnU-Net's trainers, and ours
    importlib.import_module("nnunetv2.utilities.find_objects").recursive_find_trainer_class_by_name(
        "nnUNetTrainerTransRender"
    )
gc.freeze()  # a collection in a fork would copy every page that holds an object

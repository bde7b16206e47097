"""A set of nnU-Net directories that holds one tiny dataset."""

import json
import os
import shutil
from unittest import mock

import nibabel as nib
import numpy as np
from filelock import FileLock

from nnunetv2_transrender.nnunet_compat import CHECKPOINT_SUFFIXES
from tests.support.commands import create_nnunet_variables, run

DATASET = "Dataset001_ISLES2022"
TRAINER = "nnUNetTrainerTransRender"
# The smallest encoder, for tests that are not about the network.
MINIMAL_SETTINGS = {"encoder": "unet", "pretrained": "none", "epochs": 1, "iterations_per_epoch": 2, "batch_size": 2}


class Workspace:
    """The raw, preprocessed and results directories under `root`."""

    def __init__(self, root):
        self.root = root
        self.variables = create_nnunet_variables(root)
        self.raw = root / "raw" / DATASET
        self.preprocessed = root / "preprocessed" / DATASET
        self.plans_file = self.preprocessed / "nnUNetPlans.json"
        self.trainer_name = TRAINER

    @classmethod
    def copy_of(cls, source, root):
        """Copy the dataset in `source` to `root`, and apply `MINIMAL_SETTINGS`."""
        for name in ("raw", "preprocessed"):
            shutil.copytree(source / name, root / name)
        workspace = cls(root)
        workspace.configure(**MINIMAL_SETTINGS)
        return workspace

    def configure(self, name="2d", **settings):
        """Apply `settings` to the configuration `name`, and return its settings."""
        from nnunetv2_transrender.training.plans_editing import edit_configuration

        return edit_configuration(self.plans_file, name, settings)

    def run(self, *command, env=None, **options):
        """Run `command` with this workspace's environment variables, and return its output."""
        return run(*command, env=self.variables | (env or {}), **options)

    def get_model_directory(self, configuration="2d"):
        return self.root / "results" / DATASET / f"{self.trainer_name}__nnUNetPlans__{configuration}"

    def get_fold_directory(self, fold=0, configuration="2d"):
        return self.get_model_directory(configuration) / f"fold_{fold}"

    def create_trainer(
        self, fold=0, configuration="2d", *, resume=False, pretrained_weights=None, device="cpu", trainer_class=None
    ):
        """Set up a trainer as `nnUNetv2_train` does, but in this process."""
        import torch
        from nnunetv2.run.run_training import get_trainer_from_args, maybe_load_checkpoint

        if trainer_class:
            plans, description = (
                json.loads(f.read_text()) for f in (self.plans_file, self.preprocessed / "dataset.json")
            )
            trainer = trainer_class(
                plans | {"continue_training": resume}, configuration, fold, description, torch.device(device)
            )
        else:
            trainer = get_trainer_from_args(
                "1", configuration, fold, TRAINER, "nnUNetPlans", resume, torch.device(device)
            )
        flag = ["-pretrained_weights", str(pretrained_weights)] if pretrained_weights else []
        with mock.patch("sys.argv", ["nnUNetv2_train", *flag]):
            maybe_load_checkpoint(trainer, resume, False, pretrained_weights and str(pretrained_weights))
        return trainer

    def train(self, *arguments, **options):
        """Create a trainer, run its training, and return it."""
        trainer = self.create_trainer(*arguments, **options)
        trainer.run_training()
        return trainer


def copy_workspace_tree(source, destination):
    """Copy a tree, hard-linking its large checkpoints. A test must replace one, never write into it."""

    def copy(file, target):
        (os.link if file.endswith(CHECKPOINT_SUFFIXES) else shutil.copy2)(file, target)

    shutil.copytree(source, destination, dirs_exist_ok=True, copy_function=copy)


def edit_json(file, change):
    """Rewrite `file` after `change` has modified its content in place."""
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def load_voxels(file):
    return np.asarray(nib.load(file).dataobj)


def compute_mask_dice(first, second):
    """Return the Dice of two label maps, of which `first` must not be empty."""
    assert first.any(), "two empty masks would agree whatever the code did"
    return 2 * ((first == second) & (first > 0)).sum() / ((first > 0).sum() + (second > 0).sum())


def build_once(tmp_path_factory, name, build):
    """Return a directory that `build` fills once for all of pytest's workers, and the result of `build`."""
    base = tmp_path_factory.getbasetemp()
    root = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / name
    result = root.with_suffix(".json")
    with FileLock(root.with_suffix(".lock")):
        if not result.exists():
            shutil.rmtree(root, ignore_errors=True)
            root.mkdir()
            result.write_text(json.dumps(build(root)))
    return root, json.loads(result.read_text())

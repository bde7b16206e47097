import pytest

from nnunetv2_transrender.data.planned_dataset import PlannedDataset
from tests.support.commands import create_nnunet_variables, run
from tests.support.studies import SHORT_TRAINING, STUDY_DATASET, write_block_dataset
from tests.support.workspace import build_once, copy_workspace_tree


@pytest.fixture(scope="session")
def completed_study(tmp_path_factory):
    """Return the root, environment, command and output of the default study, run for one fold from raw data."""
    command = ["transrender", "study", "-d", "7", "--folds", "0", "--epochs", "1", "-device", "cpu", "--by", "scanner"]
    command += ["--set", *(f"{key}={value}" for key, value in SHORT_TRAINING.items())]

    def run_study(root):
        env = create_nnunet_variables(root) | {"nnUNet_n_proc_DA": "1", "nnUNet_def_n_proc": "1"}
        write_block_dataset(root / "raw" / STUDY_DATASET)
        return env, run(*command, env=env)

    root, (env, output) = build_once(tmp_path_factory, "study", run_study)
    return root, env, command, output


@pytest.fixture
def dataset(completed_study, tmp_path, monkeypatch):
    """Return the dataset of a private copy of the completed study."""
    copy_workspace_tree(completed_study[0], tmp_path)
    for name, value in (completed_study[1] | create_nnunet_variables(tmp_path)).items():
        monkeypatch.setenv(name, value)
    return PlannedDataset.from_name(STUDY_DATASET)

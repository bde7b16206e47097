import gc
import multiprocessing.dummy
import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from nnunetv2_transrender.utils.console import configure_logging
from tests.support.commands import create_nnunet_variables, run
from tests.support.custom_code import ROOT, write_custom_code
from tests.support.phantoms import write_phantoms
from tests.support.workspace import TRAINER, Workspace, build_once

# Tests run in parallel, where spin-waiting threads would compete for the cores.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
STARTUP_DIRECTORY = str(ROOT / "tests" / "support" / "startup")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), STARTUP_DIRECTORY]))
# A shell's background job ignores Ctrl-C, and so would every command that it starts.
signal.signal(signal.SIGINT, signal.default_int_handler)
configure_logging()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark as slow every test that needs nnU-Net's preprocessing."""
    for item in items:
        if "preprocessed" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
    gc.freeze()  # collections would otherwise traverse all of torch's modules
    gc.set_threshold(700)  # Python's default, which sitecustomize.py raised for the imports


@pytest.fixture(scope="session")
def real_data():
    """Return the directory of real scans, masks and listings, which are not part of the repository."""
    directory = os.environ.get("TRANSRENDER_TEST_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("TRANSRENDER_TEST_DATA is not a directory")
    return Path(directory).resolve()


@pytest.fixture(scope="session")
def preprocessed(tmp_path_factory):
    """Convert and preprocess six tiny phantoms with the installed commands. Tests work on copies."""
    root = tmp_path_factory.mktemp("preprocessed")
    write_phantoms(root / "phantoms", 6, shape=(32, 36, 4))
    variables = create_nnunet_variables(root)
    run("transrender-convert", "isles2022", root / "phantoms", "-d", 1, env=variables)
    run("nnUNetv2_plan_and_preprocess", "-d", 1, "-c", "2d", "-npfp", 1, "-np", 1, env=variables)
    return root


@pytest.fixture
def workspace(preprocessed, tmp_path, monkeypatch):
    """Return a private copy of the phantoms, configured for minimal training, and set nnU-Net's variables to it."""
    workspace = Workspace.copy_of(preprocessed, tmp_path)
    for name, value in workspace.variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("nnUNet_compile", raising=False)
    # nnU-Net scores a validation in new interpreters, which each take seconds to import torch.
    threads = SimpleNamespace(get_context=lambda method: multiprocessing.dummy)
    monkeypatch.setattr("nnunetv2.evaluation.evaluate_predictions.multiprocessing", threads)
    return workspace


@pytest.fixture(scope="session")
def trained(preprocessed, tmp_path_factory):
    """Return a shared, read-only workspace whose fold 0 `nnUNetv2_train` has trained enough to predict lesions."""
    trainer = f"{TRAINER}_5epochs"

    def train_fold(root):
        workspace = Workspace.copy_of(preprocessed, root)
        workspace.configure(encoder="transrender", iterations_per_epoch=12, batch_size=6)
        return workspace.run("nnUNetv2_train", 1, "2d", 0, "-tr", trainer, "-device", "cpu", "--npz")

    root, log = build_once(tmp_path_factory, "trained", train_fold)
    workspace = Workspace(root)
    workspace.log, workspace.trainer_name = log, trainer
    return workspace


@pytest.fixture
def fp32(monkeypatch):
    """Force fp32, for tests that compare logits with tight tolerances."""
    monkeypatch.setenv("TRANSRENDER_PRECISION", "fp32")


@pytest.fixture
def graphs(monkeypatch):
    """Emulate CUDA graphs on the CPU, and yield the list of captured graphs."""
    from tests.support.emulated_gpu import emulate_cuda_graphs

    monkeypatch.delenv("TRANSRENDER_CUDA_GRAPHS", raising=False)
    with emulate_cuda_graphs() as captured:
        yield captured


@pytest.fixture
def seeded():
    """Seed torch's random number generator."""
    import torch

    torch.manual_seed(0)


@pytest.fixture
def custom_code(tmp_path, monkeypatch):
    """Yield a directory of user code that this process and commands can import, but that is not imported or trusted."""
    write_custom_code(directory := tmp_path / "code")
    monkeypatch.syspath_prepend(directory)
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setenv("PYTHONPATH", str(directory), prepend=os.pathsep)
    monkeypatch.setenv("nnUNet_extTrainer", str(directory / "trainers"), prepend=os.pathsep)
    monkeypatch.delenv("TRANSRENDER_NETWORK_MODULES", raising=False)
    yield directory
    sys.modules.pop("my_networks", None)

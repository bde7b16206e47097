import multiprocessing.dummy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from dataset_conversion import cli
from tests.support.commands import create_nnunet_variables, run
from tests.support.converter import ConverterOutput


@pytest.fixture
def nnunet_env(tmp_path):
    """Return nnU-Net's environment variables, set to empty directories."""
    return create_nnunet_variables(tmp_path / "nnunet")


@pytest.fixture
def source(tmp_path):
    """Return an empty source directory, with a space in its name."""
    directory = tmp_path / "my download"
    directory.mkdir()
    return directory


@pytest.fixture
def verify_integrity(monkeypatch):
    """Return nnU-Net's integrity check, patched to use threads: its worker processes take seconds to import torch."""
    from nnunetv2.experiment_planning import verify_dataset_integrity as module
    from nnunetv2.utilities import utils

    monkeypatch.setattr(module, "multiprocessing", SimpleNamespace(get_context=lambda _: multiprocessing.dummy))
    monkeypatch.setattr(utils, "Pool", multiprocessing.dummy.Pool)
    return module.verify_dataset_integrity


@pytest.fixture
def convert(nnunet_env, verify_integrity, capsys):
    """Return a function that converts a training dataset, which must pass the integrity check without a warning."""

    def convert_dataset(*arguments, dataset_id=1):
        stdout = run("transrender-convert", *arguments, "-d", dataset_id, env=nnunet_env)
        (directory,) = Path(nnunet_env["nnUNet_raw"]).glob(f"Dataset{dataset_id:03d}_*")
        verify_integrity(str(directory), 1)
        assert "warning" not in (capsys.readouterr().out + stdout.replace(str(directory), "")).lower()
        return ConverterOutput(directory, stdout)

    return convert_dataset


@pytest.fixture
def convert_images(nnunet_env, tmp_path):
    """Return a function that converts with --images-only."""

    def convert_images(*arguments, directory="new scans"):
        stdout = run("transrender-convert", *arguments, "--images-only", "-o", tmp_path / directory, env=nnunet_env)
        return ConverterOutput(tmp_path / directory, stdout)

    return convert_images


@pytest.fixture
def convert_expecting_error(nnunet_env, tmp_path):
    """Return a function that runs a conversion which must fail without a traceback or a file change."""

    def snapshot_files():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    def convert_expecting_error(*arguments, dataset_id=1):
        before = snapshot_files()
        id_arguments = ("-d", dataset_id) if dataset_id else ()
        stdout = run("transrender-convert", *arguments, *id_arguments, env=nnunet_env, succeeds=False)
        assert "Traceback" not in stdout
        assert snapshot_files() == before
        return stdout

    return convert_expecting_error


@pytest.fixture
def convert_in_process(nnunet_env, monkeypatch, capsys):
    """Return a function that calls `cli.main` directly, for tests that convert many times."""
    for name, value in nnunet_env.items():
        monkeypatch.setenv(name, value)

    def convert_dataset(dataset_id, *arguments):
        monkeypatch.setattr(sys, "argv", ["transrender-convert", *map(str, arguments), "-d", str(dataset_id)])
        monkeypatch.setattr(cli.signal, "signal", lambda *_: None)
        monkeypatch.setattr(sys.stdout, "reconfigure", lambda **_: None, raising=False)
        cli.main()
        return ConverterOutput(
            next(Path(nnunet_env["nnUNet_raw"]).glob(f"Dataset{dataset_id:03d}_*")), capsys.readouterr().out
        )

    return convert_dataset

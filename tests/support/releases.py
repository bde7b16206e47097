"""Runs the code of an earlier release, taken from the project's history, on the nnU-Net that it supported."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from nnunetv2_transrender.nnunet_compat import IS_NNUNET_2_9

NNUNET_2_8 = Path(sys.prefix, "nnunet-2.8.1")  # the Makefile installs it there


def get_nnunet_2_8_path():
    """Return the PYTHONPATH entries under which nnU-Net 2.8.1 is imported, or skip the test."""
    if IS_NNUNET_2_9 and not NNUNET_2_8.is_dir():
        pytest.skip(f"needs nnU-Net 2.8.1 in {NNUNET_2_8}")
    return [str(NNUNET_2_8)] if NNUNET_2_8.is_dir() else []


def run_with_release(commit, code, directory, variables=None):
    """Unpack the commit into `directory`, run `code` there, and return what it printed."""
    archive = ["git", "archive", commit, "nnunetv2_transrender", "dataset_conversion"]
    source = subprocess.run(archive, cwd=Path(__file__).parents[2], capture_output=True)
    if source.returncode:
        pytest.skip("needs the project's git history")
    subprocess.run(["tar", "-x"], input=source.stdout, cwd=directory, check=True)
    environment = {name: value for name, value in os.environ.items() if name != "nnUNet_extTrainer"}
    environment |= (variables or {}) | {"PYTHONPATH": os.pathsep.join([str(directory), *get_nnunet_2_8_path()])}
    code = f"from nnunetv2_transrender.registration import register; register()\n{code}"  # as its .pth file did
    return subprocess.check_output([sys.executable, "-c", code], cwd=directory, env=environment, text=True)

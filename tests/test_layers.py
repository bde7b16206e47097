"""The layers of docs/architecture.md, as pyproject.toml states them."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import run

pytestmark = pytest.mark.slow


def test_imports_follow_the_layers():
    assert "3 kept, 0 broken" in run("lint-imports", "--no-cache", cwd=Path(__file__).parents[1])


def test_evaluation_reports_and_converter_load_no_torch():
    script = """
import importlib, pkgutil, sys
for package in ("nnunetv2_transrender.evaluation", "nnunetv2_transrender.reports", "dataset_conversion"):
    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        importlib.import_module(module.name)
sys.exit("torch" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)

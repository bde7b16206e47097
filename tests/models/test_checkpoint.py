"""Checkpoints that cannot or must not be loaded."""

from pathlib import Path

import pytest
import torch

from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.inference.api import load_predictor
from nnunetv2_transrender.models.checkpoint import Checkpoint
from nnunetv2_transrender.nnunet_compat import IS_NNUNET_2_9

pytestmark = pytest.mark.nnunet


@pytest.mark.skipif(IS_NNUNET_2_9, reason="needs nnU-Net 2.8")
def test_safetensors_checkpoint_under_nnunet_2_8_asks_for_an_upgrade(tmp_path):
    (tmp_path / "fold_0").mkdir()
    (tmp_path / "fold_0" / "checkpoint_final.safetensors").touch()
    with pytest.raises(TransRenderError, match="pip install --upgrade nnunetv2"):
        load_predictor(tmp_path, device="cpu")


def test_newer_format_is_rejected_with_its_version(tmp_path):
    torch.save({"transrender": {"format_version": 6}}, tmp_path / "new.pth")
    with pytest.raises(TransRenderError, match=r"is in format 6, .* reads formats 1 to 5"):
        Checkpoint.from_path(tmp_path / "new.pth")


def test_loading_checkpoint_runs_no_code(tmp_path):
    class TouchOnUnpickle:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    torch.save({"transrender": {"format_version": 2}, "logging": TouchOnUnpickle()}, tmp_path / "model.pth")
    with pytest.raises(TransRenderError, match="could run code"):
        Checkpoint.from_path(tmp_path / "model.pth")
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("resumable", [True, False])
@pytest.mark.parametrize("length", [0, 100, 5000])
def test_truncated_checkpoint_is_rejected(tmp_path, length, resumable):
    torch.save(torch.zeros(5000), file := tmp_path / "cut.pth")
    file.write_bytes(file.read_bytes()[:length])
    with pytest.raises(TransRenderError, match="truncated"):
        Checkpoint.from_path(file, resumable)

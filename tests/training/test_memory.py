"""Memory estimates, and the batch size and error message that depend on them."""

import pytest
import torch

from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.training.memory import StepMemory, limit_default_batch_size
from tests.support.tiny_network import TinyNetwork
from tests.support.workspace import edit_json


@pytest.mark.slow
def test_out_of_memory_error_names_settings_to_lower(workspace):
    def raise_out_of_memory(_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    trainer = workspace.create_trainer()
    trainer.validation_step = raise_out_of_memory
    with pytest.raises(
        TransRenderError, match=r"at a batch of 2 slices.* batch_size=N pool_gb=1`, and resume with --c"
    ):
        trainer.run_training()


def test_memory_estimate_scales_with_precision_and_slice_size(monkeypatch):
    def measure_memory(precision, size):
        monkeypatch.setenv("TRANSRENDER_PRECISION", precision)
        return StepMemory.measure(TinyNetwork(), torch.zeros(1, 1, size, 32))

    half, full, larger = measure_memory("fp16", 32), measure_memory("fp32", 32), measure_memory("fp32", 64)
    assert 1.5 * half.slice_gb < full.slice_gb == pytest.approx(larger.slice_gb / 2, rel=0.01)
    assert full.get_pool_gb(16, 10**4) < half.get_pool_gb(16, 10**4) < 8


@pytest.mark.parametrize(("total_gb", "overrides", "batch_size"), [(80, None, 16), (3.45, None, 5), (3.45, 9, 9)])
@pytest.mark.slow
def test_small_gpu_lowers_only_the_default_batch_size(workspace, monkeypatch, total_gb, overrides, batch_size):
    monkeypatch.setattr(StepMemory, "measure", lambda *_: StepMemory(fixed_gb=1.9, slice_gb=0.1))
    edit_json(workspace.plans_file, lambda plans: plans["configurations"]["2d"].update(batch_size=50))
    workspace.configure(batch_size=overrides)
    trainer = workspace.create_trainer()
    trainer.num_input_channels = 2
    limit_default_batch_size(trainer, total_gb)
    trainer.initialize()
    assert trainer.batch_size == trainer.settings.batch_size == batch_size

"""Device placement in training and prediction, tested on fake CUDA tensors: a device and a dtype, but no values."""

from operator import itemgetter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

from nnunetv2_transrender.network.building import assemble_network
from nnunetv2_transrender.runtime import device
from nnunetv2_transrender.runtime.segmenter import Segmenter
from nnunetv2_transrender.settings import Settings
from nnunetv2_transrender.training import steps
from nnunetv2_transrender.training.augmentation import Augmentation
from nnunetv2_transrender.training.batches import BatchSource, SliceSampler
from nnunetv2_transrender.training.pool import CasePool
from tests.support.emulated_gpu import HostOperationCounter
from tests.support.memory_dataset import MemoryDataset
from tests.support.tiny_network import BINARY, CPU, LOSS

GPU = torch.device("cuda", 0)
SLICE_SIZE = (72, 40)


def create_gpu_tensor_like(tensor):
    """Return an uninitialized CUDA tensor with the shape, strides and dtype of `tensor`."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=GPU)


def move_to_gpu(network):
    """Emulate `network.to(GPU)`, which does not support fake tensors. Unregistered tensors keep their device."""
    for module in network.modules():
        for name, parameter in module.named_parameters(recurse=False):
            setattr(module, name, torch.nn.Parameter(create_gpu_tensor_like(parameter)))
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, create_gpu_tensor_like(buffer))


@pytest.mark.parametrize(("dtype", "context"), [(torch.bfloat16, 0), (torch.float16, 1)])
def test_step_and_prediction_use_no_host_tensors_and_return_fp32(monkeypatch, dtype, context):
    monkeypatch.setenv("TRANSRENDER_CUDA_GRAPHS", "0")
    monkeypatch.setattr(device, "_find_fastest_dtype", lambda _: dtype)
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    with torch.device("meta"):
        network = assemble_network(Settings(context=context), 1, SLICE_SIZE, BINARY)
    pool = CasePool(MemoryDataset([(np.ones((1, 3, *SLICE_SIZE)), np.ones((3, *SLICE_SIZE)))]), 1e9, CPU, 0)

    with FakeTensorMode(), monkeypatch.context() as patch:
        move_to_gpu(network)
        for owner in (pool, LOSS.encode):
            for name, value in vars(owner).items():
                if isinstance(value, torch.Tensor):
                    patch.setattr(owner, name, create_gpu_tensor_like(value))
        # Creating a CUDA tensor from a list requires a driver, even in fake mode.
        patch.setattr(torch, "tensor", lambda data, device, build=torch.tensor: build(data).to(device))
        augmentation = Augmentation(SLICE_SIZE, 2, [True], GPU, shading=[0.25])
        source = BatchSource(
            SliceSampler(pool, 4, SLICE_SIZE, 0.33, context, augmentation.margin), LOSS.encode, augmentation
        )

        with HostOperationCounter() as host_counter:
            data, target = itemgetter("data", "target")(next(source))
            with steps._guard_running_statistics(network):  # the backward pass would need a driver
                terms = LOSS.compute_terms(steps._run_forward(network, data), target)
            with torch.inference_mode():
                scores = steps._compute_validation_outputs(network.eval(), LOSS, data, target)
                segmenter_stub = SimpleNamespace(network=network, _round_weights=lambda _: None)
                logits = Segmenter.predict(segmenter_stub, data.mT).logits  # a new size makes timm rebuild its masks

    assert not host_counter.operations
    assert {(result.device, result.dtype) for result in (terms, logits, *scores)} == {(GPU, torch.float32)}

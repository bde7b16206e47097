import os
import platform
import subprocess
import sys

import pytest
import torch

from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.runtime import device


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_usable_core_count_follows_cpu_affinity():
    script = (
        "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]);"
        "from nnunetv2_transrender.utils.parallel import count_usable_cores; print(count_usable_cores())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1\n"


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_retained_memory_is_reused_without_page_faults():
    script = """
import resource
from nnunetv2_transrender.runtime.device import retain_freed_memory
retain_freed_memory()
for _ in range(2):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    blocks = [b"x" * 2**24 for _ in range(8)]
    del blocks
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) < 1000  # of 32,768 pages


@pytest.mark.slow
def test_training_limits_threads_and_restores_them(workspace, monkeypatch, request):
    original_count = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(original_count))
    monkeypatch.setattr(device, "count_usable_cores", lambda: 1)
    trainer = workspace.create_trainer()
    thread_counts = []
    trainer.on_epoch_start = lambda start=trainer.on_epoch_start: (
        thread_counts.append(torch.get_num_threads()) or start()
    )
    torch.set_num_threads(3)
    trainer.run_training()
    assert (thread_counts, torch.get_num_threads()) == ([1], 3)


@pytest.mark.slow
def test_missing_cuda_error_names_the_wheel_to_install(workspace, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert device.choose_device(None).type == "cpu"
    for start in (lambda: device.choose_device("cuda"), lambda: workspace.train(device="cuda")):
        with pytest.raises(TransRenderError, match=r'device cpu.* --force-reinstall "torch[<>].*" torchvision .*cu130'):
            start()


@pytest.mark.parametrize(("capability", "build"), [((7, 0), "cu126"), ((12, 0), "cu130")])
def test_missing_kernel_error_names_the_wheel_to_install(monkeypatch, capability, build):
    def raise_no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    cuda_stubs = {
        "is_available": True,
        "device_count": 1,
        "get_device_capability": capability,
        "get_device_name": "card",
    }
    for name, result in cuda_stubs.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, result=result: result)
    monkeypatch.setattr(torch, "ones", raise_no_kernel)
    with pytest.raises(TransRenderError, match=f"no kernels for the card: .*{build}`.$"):
        device.choose_device(None)
    with pytest.raises(TransRenderError, match="no cuda:1; the last GPU is cuda:0"):
        device.choose_device("cuda:1")


def test_device_without_a_training_operation_is_rejected(monkeypatch):
    def raise_not_implemented(*_, **__):
        raise NotImplementedError("The operator 'aten::grid_sampler_2d_backward' is not implemented\nIf you want...")

    monkeypatch.setattr(device.F, "grid_sample", raise_not_implemented)
    with pytest.raises(TransRenderError, match=r"grid_sampler_2d_backward' is not implemented\). Use -device cpu"):
        device.require_trainable_device(torch.device("cpu"))

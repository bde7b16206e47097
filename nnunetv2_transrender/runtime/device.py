"""Configuring torch for a device: availability, threads, memory allocation and precision."""

import ctypes
import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import requires

import torch
import torch.nn.functional as F

from nnunetv2_transrender.errors import TransRenderError, summarize_error
from nnunetv2_transrender.utils.parallel import count_usable_cores

PRECISION_VARIABLE = "TRANSRENDER_PRECISION"
MIN_CUDA_13_CAPABILITY = (7, 5)
M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3  # from malloc.h
MALLOC_OPTIONS = {M_TRIM_THRESHOLD: 2**30, M_TOP_PAD: 2**26, M_MMAP_THRESHOLD: 2**25}


def choose_device(device: str | torch.device | None) -> torch.device:
    """Return `device`, by default CUDA if available and else the CPU. Raises `TransRenderError` if it is unusable."""
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    require_usable_device(device)
    return device


def require_usable_device(device: torch.device) -> None:
    """Raise `TransRenderError` if `device` does not exist or this build of torch has no kernels for it."""
    if device.type != "cpu" and not torch.get_device_module(device).is_available():
        message = f"No {device.type.upper()} device is available to torch {torch.__version__}. Choose the device cpu."
        if device.type == "cuda":
            message += (
                f" If there is an NVIDIA card, {_format_install_hint('cu130')}; cu126 suits older cards and drivers."
            )
        raise TransRenderError(message)
    if device.type == "cuda":
        if (device.index or 0) >= torch.cuda.device_count():
            raise TransRenderError(f"There is no {device}; the last GPU is cuda:{torch.cuda.device_count() - 1}.")
        try:
            torch.ones(1, device=device).item()
        except RuntimeError as error:
            if "no kernel image" not in str(error):
                raise
            build = "cu126" if torch.cuda.get_device_capability(device) < MIN_CUDA_13_CAPABILITY else "cu130"
            reason = f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(device)}"
            raise TransRenderError(f"{reason}: {_format_install_hint(build)}.") from None


def _format_install_hint(build: str) -> str:
    """Return the advice to install the torch `build`, such as cu130, within this package's version bounds."""
    versions = next(line for line in requires("nnunetv2-transrender") or () if re.match(r"torch\b", line))
    index_url = f"https://download.pytorch.org/whl/{build}"
    return f'run `pip install --force-reinstall "{versions}" torchvision --index-url {index_url}`'


@contextmanager
def limit_threads() -> Iterator[None]:
    """Limit torch's threads to the usable cores within the block. nnU-Net's commands ignore CPU affinity."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(min(thread_count, count_usable_cores()))
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


def require_trainable_device(device: torch.device) -> None:
    """Raise `TransRenderError` if `device` lacks an operation of a training step, as MPS does in some releases."""
    try:
        maps = torch.ones(1, 1, 2, 2, device=device, requires_grad=True)
        scaler, optimiser = torch.GradScaler(device.type), torch.optim.AdamW([maps], fused=True)
        scaler.scale(F.grid_sample(maps, maps.new_zeros(1, 1, 1, 2), align_corners=False).sum()).backward()
        scaler.unscale_(optimiser)
        scaler.step(optimiser)
        scaler.update()
    except (RuntimeError, TypeError) as error:
        raise TransRenderError(
            f"torch {torch.__version__} cannot train TransRender on {device.type} ({summarize_error(error)}). "
            "Use -device cpu."
        ) from error


def get_compute_dtype(device: torch.device) -> torch.dtype:
    """Return the dtype of matrix products and convolutions on `device`. Logits and losses are always fp32.

    Raises `TransRenderError` if TRANSRENDER_PRECISION is invalid.
    """
    requested = os.environ.get(PRECISION_VARIABLE) or "auto"
    choices = {"auto": _find_fastest_dtype(device), "fp16": torch.float16, "fp32": torch.float32}
    if requested.lower() not in choices:
        raise TransRenderError(f"{PRECISION_VARIABLE} must be auto, fp16 or fp32, not {requested!r}.")
    return choices[requested.lower()]


def use_mixed_precision(device: torch.device) -> torch.autocast:
    """Return the autocast context for `device`. It overrides an enclosing one, such as nnU-Net's fp16."""
    dtype = get_compute_dtype(device)
    if dtype == torch.float32:
        return torch.autocast(device.type, enabled=False)
    # A cached cast would freeze the current weights into a CUDA graph, and no weight is used twice.
    return torch.autocast(device.type, dtype, cache_enabled=False)


@cache
def _find_fastest_dtype(device: torch.device) -> torch.dtype:
    """Return the fastest dtype that `device` supports natively."""
    require_usable_device(device)  # nnU-Net's own predictor gets here first
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if device.type == "cpu" and _has_native_bf16() else torch.float32


def _has_native_bf16() -> bool:
    if not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return False
    # On x86, oneDNN also says yes where it would emulate bf16, which is slower than fp32.
    return not is_x86() or torch.cpu._is_avx512_bf16_supported()


def is_x86() -> bool:
    """Return whether the CPU is a 64-bit Intel or AMD one."""
    return platform.machine().lower() in ("x86_64", "amd64")


@cache
def retain_freed_memory() -> None:
    """Make glibc's malloc keep freed memory for reuse, for the rest of the process.

    By default it returns large blocks to the kernel, and every pass then takes a page fault per 4 KiB of its tensors.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, value in MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)

"""Hardware detection that does not import torch, which takes seconds."""

import shutil


def get_device_flags() -> list[str]:
    """Return the `-device` arguments for a suggested nnUNetv2_train command, which assumes a GPU by default."""
    return [] if shutil.which("nvidia-smi") else ["-device", "cpu"]

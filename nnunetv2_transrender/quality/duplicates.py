"""Detection of one image given for two channels: exactly on reading, and by correlation after preprocessing."""

from pathlib import Path

import numpy as np

from nnunetv2_transrender.imaging.channels import is_adc_channel, is_trace_channel
from nnunetv2_transrender.imaging.io import ScanReader
from nnunetv2_transrender.imaging.volume import ImageError, Volume, VolumeStack

DUPLICATE_CORRELATION = 0.995


class CaseReader(ScanReader):
    """Reads one case's channels, and raises `ImageError` if its trace and ADC are identical, which is never valid."""

    def __init__(self) -> None:
        super().__init__()
        self._diffusion_voxels: dict[str, np.ndarray] = {}

    def _validate_volume(self, stack: VolumeStack, path: Path | None, channel: str) -> Volume:
        """Also compare a trace or ADC with the channels read before it, and keep its voxels for later ones."""
        scan = super()._validate_volume(stack, path, channel)
        if is_adc_channel(channel) or is_trace_channel(channel):
            for other, voxels in self._diffusion_voxels.items():
                is_other_map = is_adc_channel(other) != is_adc_channel(channel)
                if is_other_map and np.array_equal(voxels, stack.voxels) and voxels.any():
                    raise ImageError(f"{other} and {channel} are the same image; give both maps, or a series with b=0")
            self._diffusion_voxels[channel] = stack.voxels
        return scan


def find_duplicate_channels(correlation: np.ndarray, max_in_training: np.ndarray) -> list[list[int]]:
    """Return the index pairs of channels that are one image, unless they also were in training. Both are (C, C)."""
    is_duplicate = (correlation > DUPLICATE_CORRELATION) & (max_in_training < DUPLICATE_CORRELATION)
    return np.argwhere(np.triu(is_duplicate, 1)).tolist()

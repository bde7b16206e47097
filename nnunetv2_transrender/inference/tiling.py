"""Cutting a volume into nnU-Net's sliding-window tiles, and blending their logits."""

from collections.abc import Iterable, Sequence

import torch
from acvl_utils.cropping_and_padding.padding import pad_nd_image
from nnunetv2.inference.sliding_window_prediction import compute_gaussian, compute_steps_for_sliding_window
from torch import Tensor

from nnunetv2_transrender.network.transrender import unfold_context_slices

Tile = tuple[int, slice, slice]
"""A slice index, and a range of rows and of columns."""


class TiledVolume:
    """A preprocessed (C, D, H, W) `volume`, padded to `slice_size` and tiled with the relative stride `step`."""

    def __init__(self, volume: Tensor, slice_size: tuple[int, int], context: int, step: float) -> None:
        padded, self._unpadded = pad_nd_image(volume, slice_size, "constant", {"value": 0}, return_slicer=True)
        self._slices = unfold_context_slices(padded, context)
        self._slice_size = slice_size
        self._shape = padded.shape[1:]
        height, width = slice_size
        tops, lefts = compute_steps_for_sliding_window(self._shape[1:], slice_size, step)
        self._windows = [(slice(top, top + height), slice(left, left + width)) for top in tops for left in lefts]
        self.tiles: list[Tile] = [(index, *window) for index in range(self._shape[0]) for window in self._windows]

    def extract_tiles(self, tiles: Sequence[Tile], device: torch.device) -> Tensor:
        """Stack `tiles` and their context slices into a (B, C * (2 * context + 1), H, W) tensor on `device`."""
        return torch.stack([self._slices[i, ..., rows, columns] for i, rows, columns in tiles]).flatten(1, 2).to(device)

    def blend_logits(self, predicted: Iterable[tuple[Tile, Tensor]], channels: int, gaussian: bool) -> Tensor:
        """Average the (K, H, W) logits of all tiles into a (K, D, H, W) volume, with `gaussian` or equal weights."""
        total = self.create_zeros(channels, torch.float32)
        # nnU-Net's weights, which it rounds to half precision.
        weight = compute_gaussian(self._slice_size, 1 / 8, 10, device=total.device).float() if gaussian else 1
        coverage = torch.zeros_like(total[0, 0])
        for window in self._windows:
            coverage[window] += weight
        for tile, logits in predicted:
            total[(slice(None), *tile)].add_(logits.to(total.device) * weight)
        return self.remove_padding(total.div_(coverage))

    def create_zeros(self, channels: int, dtype: torch.dtype) -> Tensor:
        """Return a zero tensor with `channels` channels and the padded volume's size."""
        return self._slices.new_zeros((channels, *self._shape), dtype=dtype)

    def remove_padding(self, padded: Tensor) -> Tensor:
        """Crop a `padded` (K, D, H, W) tensor to the original volume's size."""
        return padded[(slice(None), *self._unpadded[1:])]

"""Sampling batches of patches from the case pool, as nnU-Net's 2D data loader does, but on the device."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from nnunetv2_transrender.runtime.cuda_graphs import LogCallback, TensorFunction, wrap_in_cuda_graph
from nnunetv2_transrender.training.augmentation import OUTSIDE, Augmentation, Batch
from nnunetv2_transrender.training.loss import TargetEncoder
from nnunetv2_transrender.training.pool import ANCHORS, ANNOTATED, FOREGROUND, NO_ANCHOR, CasePool

logger = logging.getLogger(__name__)


class SliceSampler:
    """Samples a case, then a patch of one of its slices. `foreground_fraction` of a batch is centred on foreground.

    Patches include `context` neighbouring slices and, for rotation and scaling, `margin` pixels on each side.
    """

    def __init__(
        self,
        pool: CasePool,
        batch_size: int,
        slice_size: tuple[int, int],
        foreground_fraction: float,
        context: int = 0,
        margin: tuple[int, int] = (0, 0),
    ) -> None:
        self.pool = pool
        self.batch_size = batch_size
        device = pool.images.device
        unforced = round(batch_size * (1 - foreground_fraction))
        self._anchor_kinds = torch.tensor(
            [ANNOTATED] * unforced + [FOREGROUND] * (batch_size - unforced), device=device
        )
        self._patch_size = torch.tensor([1, *slice_size], device=device)
        self._axis_offsets = [
            torch.arange(-padding, length + padding, device=device)
            for length, padding in zip((1, *slice_size), (context, *margin), strict=True)
        ]

    def __call__(self) -> Batch:
        """Sample one batch of patches."""
        return self.extract_patches(self.sample_cases())

    def sample_cases(self) -> Tensor:
        """Return the (B,) pool slots of uniformly sampled cases."""
        return torch.randint(len(self.pool), (self.batch_size,), device=self._patch_size.device)

    def extract_patches(self, slots: Tensor) -> Batch:
        """Extract one random patch from the case in each of the (B,) `slots`."""
        pool = self.pool
        shapes = pool.shapes[slots]
        corners = self._sample_corners(slots, shapes)

        index = torch.zeros_like(slots)
        inside = torch.ones_like(slots, dtype=torch.bool)
        for axis, offsets in enumerate(self._axis_offsets):
            # Each axis adds a dimension: (B,), (B, D), (B, D, H), (B, D, H, W).
            per_sample = (-1, *[1] * (axis + 1))
            length, position = shapes[:, axis].view(per_sample), corners[:, axis].view(per_sample) + offsets
            index = index[..., None] * length + position
            inside = inside[..., None] & (position >= 0) & (position < length)
        index = (index + pool.starts[slots].view(-1, 1, 1, 1)) * inside

        images = torch.stack([channel[index] for channel in pool.images], dim=1).float()
        return Batch(images * inside[:, None], pool.labels[index].masked_fill(~inside, OUTSIDE))

    def _sample_corners(self, slots: Tensor, shapes: Tensor) -> Tensor:
        """Sample each patch's (B, 3) first voxel. A scan smaller than the patch is centred in it."""
        max_corner = shapes - self._patch_size
        min_corner = max_corner.clamp(max=0) // 2
        corner_counts = torch.where(max_corner >= 0, max_corner, max_corner % 2) + 1
        uniform = min_corner + torch.randint_like(max_corner, 2**31) % corner_counts

        anchors = self.pool.anchors[slots, self._anchor_kinds, torch.randint_like(slots, ANCHORS)].long()
        centred = (anchors - self._patch_size // 2).maximum(min_corner)
        return torch.where(anchors == NO_ANCHOR, uniform, centred)


class BatchSource:
    """An endless iterator of batches in nnU-Net's format, built on the device.

    `data` is (B, C * D, H, W), `target` is the central slice's `TargetEncoder.to_nnunet_target`, and `sites` has each
    slice's site index. `log` receives a message if the CUDA graph is disabled.
    """

    def __init__(
        self,
        sampler: SliceSampler,
        encoder: TargetEncoder,
        augmentation: Callable[[Batch], Batch] | None = None,
        log: LogCallback = logger.info,
    ) -> None:
        self.sampler = sampler
        self._encoder = encoder
        self._augmentation = augmentation
        self._next_batch: TensorFunction = self._build_batch
        if type(augmentation) is Augmentation:  # a CUDA graph would freeze a custom one's Python logic
            self._next_batch = wrap_in_cuda_graph(self._build_batch, sampler.pool.images.device, log=log)

    def __iter__(self) -> "BatchSource":
        return self

    def __next__(self) -> dict[str, Tensor]:
        data, target, sites = self._next_batch()
        self.sampler.pool.advance(self.sampler.batch_size)
        return {"data": data, "target": target, "sites": sites}

    def close(self) -> None:
        """Close the pool and free the device memory. The iterator is unusable afterwards."""
        self.sampler.pool.close()
        del self._next_batch  # breaks a reference cycle, so that the memory is freed immediately

    def _build_batch(self) -> tuple[Tensor, ...]:
        """Sample and augment one batch, and return its data, target and site indices."""
        slots = self.sampler.sample_cases()
        batch = self.sampler.extract_patches(slots)
        if self._augmentation:
            batch = self._augmentation(batch)
        return batch.inputs, self._encoder.to_nnunet_target(batch.central_labels), self.sampler.pool.sites[slots]

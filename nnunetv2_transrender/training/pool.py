"""A cache of preprocessed cases on the training device."""

import math
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetBaseDataset
from torch import Tensor

from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.network.target import NO_SITE
from nnunetv2_transrender.nnunet_compat import load_foreground_locations, load_preprocessed_case
from nnunetv2_transrender.utils.parallel import prefetch_items

IMAGE_DTYPE = torch.float16
LABEL_DTYPE = torch.int16
ANCHORS = 8192
ANNOTATED, FOREGROUND = 0, 1
NO_ANCHOR = -1
READER_THREADS = 4
SAMPLES_PER_REPLACEMENT = 256


class PooledCase(NamedTuple):
    """A preprocessed case as tensors, in the layout of a `CasePool` slot."""

    image: Tensor
    """(C, voxels)"""
    labels: Tensor
    """(voxels,)"""
    shape: Tensor
    """Slices, rows and columns."""
    anchors: Tensor
    """(2, ANCHORS, 3) voxels to centre a sample on, ANNOTATED and FOREGROUND ones; NO_ANCHOR if there are none."""
    site: Tensor


def load_pooled_case(dataset: nnUNetBaseDataset, name: str, seed: int, site: int = NO_SITE) -> PooledCase:
    """Load the case `name` and sample its anchors with `seed`. Raise `TransRenderError` for non-finite voxels."""
    data, segmentation, properties = load_preprocessed_case(dataset, name)
    image = torch.from_numpy(np.array(data[:], copy=None)).to(IMAGE_DTYPE)
    if not all(extreme.isfinite() for extreme in image.aminmax()):
        raise TransRenderError(
            f"The preprocessed case {name} holds NaN, or intensities too large for mixed precision. "
            "Repair or normalise its images and preprocess again."
        )
    return PooledCase(
        image.flatten(1),
        torch.from_numpy(np.array(segmentation[:], copy=None)).to(LABEL_DTYPE).flatten(),
        torch.tensor(image.shape[1:]),
        _sample_anchors(load_foreground_locations(dataset, name, properties), np.random.default_rng(seed)),
        torch.tensor(site),
    )


def _sample_anchors(locations: dict[Any, Any], rng: np.random.Generator) -> Tensor:
    """Sample the anchors from nnU-Net's `locations`, equally many for each class whatever its size."""
    # A dataset with an ignore label lists its annotated voxels under a key that includes -1.
    annotated = [voxels for key, voxels in locations.items() if -1 in np.atleast_1d(key)]
    foreground = [voxels for key, voxels in locations.items() if -1 not in np.atleast_1d(key)]

    anchors = np.full((2, ANCHORS, 3), NO_ANCHOR, dtype=np.int16)
    for kind, classes in ((ANNOTATED, annotated), (FOREGROUND, foreground or annotated)):
        for index, voxels in enumerate(classes):
            class_anchors = anchors[kind, index :: len(classes)]
            class_anchors[:] = voxels[rng.integers(len(voxels), size=len(class_anchors))]
    return torch.from_numpy(anchors)


class CasePool:
    """Cases in slots of flat buffers, which change only in place so that a CUDA graph can read them.

    A dataset within `budget_bytes` is cached whole. Of a larger one the pool holds a rotating subset, loaded in
    shuffled passes and evicted oldest first, so every case is sampled equally often, as in nnU-Net.
    """

    def __init__(
        self,
        dataset: nnUNetBaseDataset,
        budget_bytes: float,
        device: torch.device,
        seed: int,
        sites: Mapping[str, int] | None = None,
    ) -> None:
        self._dataset = dataset
        self._site_indices = sites or {}
        self._device = device
        shapes = {name: load_preprocessed_case(dataset, name)[0].shape for name in dataset.identifiers}
        channels = next(iter(shapes.values()))[0]
        sizes = {name: math.prod(shape[1:]) for name, shape in shapes.items()}
        budget_voxels = int(budget_bytes / (channels * IMAGE_DTYPE.itemsize + LABEL_DTYPE.itemsize))

        self.rotates = sum(sizes.values()) > budget_voxels
        if self.rotates:
            largest = max(sizes.values())
            capacities = [largest] * max(1, budget_voxels // largest)
        else:
            capacities = list(sizes.values())
        self._starts = [0, *accumulate(capacities[:-1])]

        self.images = torch.zeros(channels, sum(capacities), dtype=IMAGE_DTYPE, device=device)
        self.labels = torch.zeros(sum(capacities), dtype=LABEL_DTYPE, device=device)
        self.starts = torch.tensor(self._starts, device=device)
        self.shapes = torch.zeros(len(self), 3, dtype=torch.long, device=device)
        self.anchors = torch.zeros(len(self), 2, ANCHORS, 3, dtype=torch.int16, device=device)
        self.sites = torch.zeros(len(self), dtype=torch.long, device=device)

        self._rng = np.random.default_rng(seed)
        self._readers = ThreadPoolExecutor(READER_THREADS)
        names = self._iterate_shuffled_names() if self.rotates else iter(sizes)
        reads = (self._readers.submit(self._load_case, name, int(self._rng.integers(2**32))) for name in names)
        self._pending_cases = prefetch_items(reads, READER_THREADS)
        self._oldest_slot = 0
        self._sample_count = 0
        for _ in capacities:
            self._replace_oldest_case()

    def __len__(self) -> int:
        return len(self._starts)

    def advance(self, sample_count: int) -> None:
        """Count `sample_count` samples, and replace a case per `SAMPLES_PER_REPLACEMENT` if the pool rotates."""
        if self.rotates:
            replacements, self._sample_count = divmod(self._sample_count + sample_count, SAMPLES_PER_REPLACEMENT)
            for _ in range(replacements):
                self._replace_oldest_case()

    def close(self) -> None:
        """Stop the reader threads."""
        self._readers.shutdown(cancel_futures=True)
        del self._pending_cases  # it refers back to the pool, whose memory would wait for the garbage collector

    def _replace_oldest_case(self) -> None:
        case, slot = next(self._pending_cases).result(), self._oldest_slot
        voxels = slice(self._starts[slot], self._starts[slot] + len(case.labels))
        for stored, channel in zip(self.images, case.image, strict=True):
            stored[voxels].copy_(channel, non_blocking=True)
        self.labels[voxels].copy_(case.labels, non_blocking=True)
        self.shapes[slot].copy_(case.shape, non_blocking=True)
        self.anchors[slot].copy_(case.anchors, non_blocking=True)
        self.sites[slot].copy_(case.site, non_blocking=True)
        self._oldest_slot = (slot + 1) % len(self)

    def _iterate_shuffled_names(self) -> Iterator[str]:
        while True:
            yield from self._rng.permutation(self._dataset.identifiers).tolist()

    def _load_case(self, name: str, seed: int) -> PooledCase:
        case = load_pooled_case(self._dataset, name, seed, self._site_indices.get(name, NO_SITE))
        if self._device.type != "cuda" or not self.rotates:
            return case
        with torch.cuda.device(self._device):  # a copy from pinned memory does not block the step
            return PooledCase(*(tensor.pin_memory() for tensor in case))

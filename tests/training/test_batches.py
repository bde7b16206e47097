import weakref
from collections import Counter

import numpy as np
import pytest
import torch

from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.training.batches import SliceSampler
from nnunetv2_transrender.training.pool import SAMPLES_PER_REPLACEMENT, CasePool
from tests.support.memory_dataset import MemoryDataset

pytestmark = pytest.mark.usefixtures("seeded")
CPU = torch.device("cpu")


def make_numbered_case(number, shape):
    """Return a case whose four channels hold `number` and each voxel's 1-based slice, row and column."""
    return np.concatenate([np.full((1, *shape), number), np.indices(shape) + 1]), np.zeros(shape)


def sample_batch(cases, batch_size, size, foreground_fraction=0.0, **options):
    pool = CasePool(MemoryDataset(cases, options.pop("ignore", None)), 1e9, CPU, seed=0)
    return SliceSampler(pool, batch_size, size, foreground_fraction, **options)()


@pytest.mark.parametrize("seed", range(5))
def test_patches_equal_crops_with_their_context_slices(seed):
    random = np.random.default_rng(seed)
    shapes = random.integers(1, 14, (4, 3))
    cases = [(make_numbered_case(n + 1, shape)[0], random.integers(2, size=shape)) for n, shape in enumerate(shapes)]
    batch = sample_batch(cases, 40, (8, 6), foreground_fraction=0.33, context=2, margin=(1, 2))
    for images, labels in zip(*batch, strict=True):
        inside = (images[0] > 0).nonzero()[0]
        number, *position = images[(slice(None), *inside)].long().tolist()
        crop = tuple(slice(p + 19 - i, p + 19 - i + n) for p, i, n in zip(position, inside, (5, 10, 10), strict=True))
        data, segmentation = cases[number - 1]
        assert np.array_equal(images, [np.pad(channel, 20)[crop] for channel in data])
        assert np.array_equal(labels, np.pad(segmentation, 20, constant_values=-1)[crop])
        assert images[0, 2].any()


def test_cases_then_positions_are_sampled_uniformly():
    corners = sample_batch([make_numbered_case(1, (2, 4, 4)), make_numbered_case(2, (5, 6, 4))], 9000, (4, 4)).images[
        ..., 0, 0, 0
    ]
    counts = Counter(map(tuple, corners[:, :3].tolist()))
    assert len(counts) == 2 + 5 * 3
    for (case, _, _), count in counts.items():
        assert count == pytest.approx(4500 / (2 if case == 1 else 15), rel=0.2)


def test_scan_smaller_than_the_patch_is_centred():
    rows = sample_batch([make_numbered_case(1, (1, 4, 8))], 20, (8, 8)).images[:, 2, 0, :, 0]
    assert rows.unique(dim=0).tolist() == [[0, 0, 1, 2, 3, 4, 0, 0]]


def test_foreground_oversampling_centres_patches_on_each_class_equally():
    data, labels = make_numbered_case(1, (30, 40, 40))
    labels[3, 20, 21], labels[10:14, 10:20, 10:20] = 1, 2
    centres = sample_batch([(data, labels)], 3000, (8, 8), foreground_fraction=0.33).central_labels[:, 4, 4]
    assert (centres[-990:] > 0).all()
    assert (centres[-990:] == 1).float().mean() == pytest.approx(0.5, abs=0.05)
    assert (centres[:-990] > 0).float().mean() < 0.05


def test_patches_are_centred_on_annotation_with_an_ignore_label():
    data, labels = make_numbered_case(1, (20, 16, 16))
    labels[:] = 2
    labels[7, 6:10, 6:10], labels[7, 8, 8] = 0, 1
    centres = sample_batch([(data, labels)], 300, (8, 8), foreground_fraction=0.33, ignore=2).central_labels[:, 4, 4]
    assert set(centres[:201].tolist()) == {0, 1}
    assert set(centres[201:].tolist()) == {1}


def test_rotating_pool_respects_its_budget_and_samples_cases_equally():
    cases = [make_numbered_case(n + 1, (1 + n % 5, 6, 6)) for n in range(20)]
    pool = CasePool(MemoryDataset(cases), 8000, CPU, seed=0)
    buffers = (pool.images, pool.labels, pool.shapes, pool.anchors)
    assert pool.images.nbytes + pool.labels.nbytes <= 8000

    sampler, counts = SliceSampler(pool, 96, (6, 6), 0.33), Counter()
    for _ in range(20 * 30 * SAMPLES_PER_REPLACEMENT // 96):
        corners = sampler().images[..., 0, 0, 0]
        assert (corners[:, 1] <= 1 + (corners[:, 0] - 1) % 5).all(), "a slot kept slices of its former case"
        counts.update(corners[:, 0].tolist())
        pool.advance(96)
    assert list(counts.values()) == pytest.approx([30 * SAMPLES_PER_REPLACEMENT] * 20, rel=0.1)
    assert all(a is b for a, b in zip(buffers, (pool.images, pool.labels, pool.shapes, pool.anchors), strict=True))


def test_closed_pool_frees_its_memory_immediately():
    pool = CasePool(MemoryDataset([make_numbered_case(1, (2, 6, 6))] * 9), 2000, CPU, seed=0)
    images = weakref.ref(pool.images)
    pool.close()
    del pool
    assert images() is None


@pytest.mark.parametrize("value", [np.nan, np.inf, -1e6])
def test_case_outside_the_fp16_range_is_rejected_by_name(value):
    cases = [(np.zeros((1, 2, 4, 4)), np.zeros((2, 4, 4))) for _ in range(3)]
    cases[1][0][0, 1, 2, 3] = value
    with pytest.raises(TransRenderError, match="case_1 holds NaN"):
        sample_batch(cases, 2, (4, 4))

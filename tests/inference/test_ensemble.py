"""Screening, disagreement and threading, in `Ensemble` and under nnU-Net's predictor."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from torch import nn

from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.inference.ensemble import DisagreementAccumulator, Ensemble
from nnunetv2_transrender.models.operating_point import OperatingPoint
from nnunetv2_transrender.network.building import assemble_network
from nnunetv2_transrender.network.contract import Network
from nnunetv2_transrender.network.outputs import OutputSpace, Prediction
from nnunetv2_transrender.runtime import batching, segmenter
from nnunetv2_transrender.runtime.screening import EVERY_SLICE_VARIABLE, screen_slices
from nnunetv2_transrender.runtime.segmenter import Segmenter
from nnunetv2_transrender.settings import Settings
from nnunetv2_transrender.tuning.sweep import THRESHOLDS

pytestmark = pytest.mark.usefixtures("seeded", "fp32")
CPU, SIZE, AXES = torch.device("cpu"), (8, 12), (-2, -1)
for_classes_and_regions = pytest.mark.parametrize("regions", [False, True], ids=["classes", "regions"])


class BrightVoxelNetwork(Network):
    """Predicts a lesion at each bright voxel of the central slice. Each fold and mirror gives different logits."""

    def __init__(self, regions, context=0):
        super().__init__("spots", SIZE, OutputSpace(3, regions), context)
        self.bias = nn.Parameter(torch.rand(3, *SIZE) - torch.tensor([7.0 if regions else 0, 7, 7])[:, None, None])

    def forward(self, slices):
        return Prediction(self.bias + slices[:, self.context, None] * torch.tensor([0, 0, 1])[:, None, None], {})


def make_volume(depth):
    """Return a volume, and flags for the third of its slices that have a voxel on which the members disagree."""
    data, has_spot = 0.1 * torch.rand(1, depth, *SIZE), torch.rand(depth) < 1 / 3
    data[0, has_spot, 2, 3] = 7
    return data, has_spot


@pytest.fixture
def batch_sizes(monkeypatch):
    """Record the batch size of each forward pass."""
    sizes, forward = [], BrightVoxelNetwork.forward
    monkeypatch.setattr(
        BrightVoxelNetwork, "forward", lambda self, slices: sizes.append(len(slices)) or forward(self, slices)
    )
    return sizes


def predict_with_nnunet(network, weights, data, mirroring=True):
    patch = [4, *SIZE] if network.context else SIZE
    predictor = nnUNetPredictor(1, use_gaussian=False, use_mirroring=mirroring, device=CPU, allow_tqdm=False)
    plans = SimpleNamespace(get_label_manager=lambda _: SimpleNamespace(num_segmentation_heads=3))
    axes = [axis + len(patch) for axis in AXES]
    predictor.manual_initialization(Segmenter(network), plans, SimpleNamespace(patch_size=patch), weights, {}, "", axes)
    return predictor.predict_logits_from_preprocessed_data(data).float()


@for_classes_and_regions
@pytest.mark.parametrize("channels", [2, 3, 100])
def test_screening_selects_every_slice_above_the_lowest_tuning_threshold(regions, channels):
    """With many classes, every probability can be low even where a foreground class exceeds the background."""
    logits = 0.1 * torch.randn(500, channels, 2, 2)
    logits[:, 0 if regions else 1 :] -= 6 * torch.rand(500, 1, 1, 1)
    lowest = OperatingPoint(threshold=min(THRESHOLDS))
    shifted = lowest.shift_logits(logits.transpose(0, 1).numpy(), SimpleNamespace(has_regions=regions))
    lesion = ((shifted > 0).any(axis=0) if regions else shifted.argmax(axis=0) > 0).any(axis=(1, 2))
    is_candidate = torch.tensor(screen_slices(logits, regions)).numpy()
    assert is_candidate[lesion].all()
    assert 0 < lesion.sum() < is_candidate.sum() < len(logits)


@for_classes_and_regions
@pytest.mark.parametrize("threshold", THRESHOLDS)
def test_low_first_pass_probability_loses_no_lesion_at_any_threshold(regions, threshold):
    """The first fold predicts a twentieth of the threshold, and the second almost 1."""
    faint, confident = BrightVoxelNetwork(regions), BrightVoxelNetwork(regions)
    for network, probability in ((faint, threshold / 20), (confident, 1 - 1e-7)):
        network.bias.data[:] = torch.tensor([-20.0 if regions else 0, -20, -20])[:, None, None]
        network.bias.data[2, 4, 4] = torch.tensor(probability).logit()
    ensemble = Ensemble(Segmenter(BrightVoxelNetwork(regions)), [faint.state_dict(), confident.state_dict()], CPU)
    assert ensemble.predict(torch.zeros(1, 1, *SIZE), threshold).logits[2, 0, 4, 4].sigmoid() > threshold


@for_classes_and_regions
@pytest.mark.parametrize(("folds", "axes"), [(1, AXES), (3, AXES), (2, ()), (1, ())])
def test_screening_skips_passes_without_changing_masks_or_disagreement(batch_sizes, monkeypatch, regions, folds, axes):
    monkeypatch.setattr(batching, "MAX_BATCH_SIZE", 2)  # so that there are several groups
    (data, has_spot), weights = make_volume(300), [BrightVoxelNetwork(regions).state_dict() for _ in range(folds)]
    network, member_count = BrightVoxelNetwork(regions), folds * 2 ** len(axes)
    full = Ensemble(Segmenter(network), weights, CPU, axes, every_slice=True).predict(data)
    assert sum(batch_sizes) == 300 * member_count

    batch_sizes.clear()
    screened = Ensemble(Segmenter(network), weights, CPU, axes).predict(data)
    assert sum(batch_sizes) == 300 + has_spot.sum() * (member_count - 1)
    assert torch.equal(screened.logits[:, has_spot], full.logits[:, has_spot])
    first_pass = network(data.transpose(0, 1)).logits.transpose(0, 1)
    torch.testing.assert_close(screened.logits[:, ~has_spot], first_pass[:, ~has_spot])
    assert screened.disagreement == full.disagreement


@for_classes_and_regions
@pytest.mark.parametrize("context", [0, 1], ids=["2d", "2p5d"])
def test_nnunet_predictor_screens_each_fold_like_the_ensemble(batch_sizes, monkeypatch, regions, context):
    (data, has_spot), weights = make_volume(24), [BrightVoxelNetwork(regions).state_dict() for _ in range(2)]
    wasted_prefetches = (
        0 if context else (has_spot[:-1] & ~has_spot[1:]).sum()
    )  # a candidate prefetches the next mirrors
    for every_slice, mirrored in (("0", has_spot.sum() + wasted_prefetches), ("1", 24)):
        monkeypatch.setenv(EVERY_SLICE_VARIABLE, every_slice)
        fold_outputs = [
            Ensemble(Segmenter(BrightVoxelNetwork(regions, context)), [fold], CPU, AXES).predict(data)
            for fold in weights
        ]
        batch_sizes.clear()
        logits = predict_with_nnunet(BrightVoxelNetwork(regions, context), weights, data)
        assert sum(batch_sizes) == 2 * (24 + 3 * mirrored)
        torch.testing.assert_close(logits, (fold_outputs[0].logits + fold_outputs[1].logits) / 2, atol=0.02, rtol=0)


def test_mirrors_are_not_predicted_when_mirroring_is_off(batch_sizes):
    network = BrightVoxelNetwork(False)
    predict_with_nnunet(network, [network.state_dict()], make_volume(12)[0], mirroring=False)
    assert batch_sizes == [1] * 12


def test_invalid_every_slice_variable_is_rejected(monkeypatch):
    monkeypatch.setenv(EVERY_SLICE_VARIABLE, "yes")
    with pytest.raises(TransRenderError, match="must be 0 or 1, not 'yes'"):
        screen_slices(torch.zeros(1, 2, 1, 1), False)


@pytest.mark.parametrize("precision", ["auto", "fp32"])
def test_logits_are_independent_of_core_count_and_thread_settings_are_preserved(monkeypatch, request, precision):
    monkeypatch.setenv("TRANSRENDER_PRECISION", precision)
    monkeypatch.setattr(batching, "count_usable_cores", lambda: 8)
    monkeypatch.setattr(batching, "MAX_BATCH_SIZE", 2)
    batching._get_thread_pool.cache_clear()
    before = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(before))
    network = Segmenter(assemble_network(Settings(encoder="unet"), 1, (32, 32), OutputSpace(2, False)))
    ensemble, data = Ensemble(network, [], CPU, AXES, every_slice=True), torch.randn(1, 3, 32, 32)
    workers, results = {}, []
    network.network.register_forward_pre_hook(
        lambda *_: workers.update({threading.get_ident(): torch.get_num_threads()})
    )
    for cores in (1, 3):
        torch.set_num_threads(cores)
        workers.clear()
        results.append([ensemble.predict(data).logits, network(data.transpose(0, 1))])
        assert set(workers.values()) == {1} and min(cores, 2) <= len(workers) <= cores
        with ThreadPoolExecutor(1) as new_pool:
            assert torch.get_num_threads() == new_pool.submit(torch.get_num_threads).result() == cores
    assert all(map(torch.equal, *results))


def test_gpu_batches_are_padded_to_one_shape(monkeypatch):
    monkeypatch.setattr(segmenter, "get_compute_dtype", lambda _: torch.float32)
    network, shapes = Segmenter(BrightVoxelNetwork(False)), set()
    for count in range(1, 12):
        slices = torch.empty(count, 1, *SIZE, device="meta")
        assert network.map_batches(lambda batch: shapes.add(batch.shape) or batch, slices, 4).shape == slices.shape
    assert shapes == {(4, 1, *SIZE)}


@for_classes_and_regions
@pytest.mark.parametrize(
    ("masks", "expected"),
    [([[1, 1, 0], [1, 1, 0]], 0), ([[1, 1, 0], [0, 1, 1]], 0.5), ([[1, 0], [0, 0], [0, 1]], 1), ([[0], [0]], 0)],
)
def test_disagreement_is_one_minus_pairwise_dice(masks, expected, regions):
    logits = torch.tensor(masks)[:, None, None, None] - 0.5
    accumulator = DisagreementAccumulator(len(masks), regions)
    accumulator.add_masks(
        sum(map(accumulator.binarize_logits, logits if regions else torch.cat([-logits, logits], dim=2) + 3))
    )
    assert accumulator.disagreement == expected

import numpy as np
import pytest

from dataset_conversion.simulation.scanner import _apply_distortion


@pytest.mark.parametrize("seed", range(3))
def test_distortion_compresses_signal_and_conserves_its_sum(seed):
    rng = np.random.default_rng(seed)
    signal = np.pad(rng.uniform(1, 2, (4, 20, 3)), ((0, 0), (12, 12), (0, 0))).astype(np.float32)
    shift = np.broadcast_to(4 * np.sin(np.arange(44) / 5 + rng.uniform(0, 6))[:, None], signal.shape)
    (warped,), density = _apply_distortion([signal], shift.astype(np.float32))
    assert (warped * density).sum() == pytest.approx(signal.sum(), rel=0.05)
    assert density[warped > 0.5].max() > 2 and warped.max() <= 2

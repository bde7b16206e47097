import numpy as np
import pytest

from dataset_conversion.simulation.head import BrainTemplate, HeadPhantom
from dataset_conversion.simulation.tissue import add_mimics, make_healthy_tissue


@pytest.mark.slow
def test_mimics_brighten_dwi_without_lowering_adc():
    template, max_ratios = BrainTemplate.from_nilearn(), []
    for seed in range(6):
        head = HeadPhantom(template, (44, 52, 36), (4, 4, 4), np.random.default_rng(seed))
        tissue = make_healthy_tissue(head)
        weighted, adc = tissue.weighted_signal, tissue.adc.copy()
        add_mimics(head, tissue)
        assert (tissue.adc >= adc).all() and not tissue.infarct.any()
        max_ratios.append((tissue.weighted_signal / weighted).max())
    assert max(max_ratios) > 1.2

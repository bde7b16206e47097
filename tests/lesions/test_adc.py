"""The ADC measures of lesions, and the inference of an ADC map's unit."""

from dataclasses import replace

import numpy as np
import pytest

from nnunetv2_transrender.imaging.io import read_volume
from nnunetv2_transrender.imaging.midline import find_midline
from nnunetv2_transrender.imaging.volume import Volume
from nnunetv2_transrender.lesions.adc import measure_adc
from nnunetv2_transrender.lesions.case_view import CaseImages
from nnunetv2_transrender.lesions.components import Components
from tests.support.diffusion_head import AFFINE, LEFT_BOX, RIGHT_BOX, make_box_mask, make_diffusion_head

MIDLINE = np.array([1.0, 0, 0, 0])


def measure_boxes(scans, *boxes, midline=MIDLINE):
    return measure_adc(scans, None, Components.from_mask(Volume(make_box_mask(*boxes), AFFINE)), midline)


@pytest.mark.parametrize(
    ("scale", "expected_unit"),
    [
        *((1, "1e-6 mm2/s"), (1e-3, "1e-3 mm2/s"), (1e-6, "mm2/s")),
        *((scale, "unknown") for scale in (0.1, 1 / 800, 100 / 800, 1000 / 800, 1 / 3000)),
    ],
)
def test_physical_measures_need_an_unambiguous_unit(scale, expected_unit):
    scans = make_diffusion_head()
    scans["adc"] = replace(scans["adc"], voxels=scans["adc"].voxels * scale)
    unit, measures = measure_boxes(scans, LEFT_BOX, RIGHT_BOX)
    total_mean = (18 * 400 + 4 * 720) / 22
    expected = [(total_mean, total_mean / 800, 1.728), (400, 0.5, 1.728), (720, 0.9, 0)]
    if expected_unit == "unknown":
        expected = [(None, ratio, None) for _, ratio, _ in expected]
    assert unit == expected_unit and measures == [pytest.approx(row, abs=1e-3) for row in expected]


def test_mirrored_fluid_and_lesion_are_not_the_reference():
    scans, mirrored_box = make_diffusion_head(), np.s_[26:29, 12:15, 7:9]
    scans["adc"].voxels[mirrored_box] = 3000
    assert measure_boxes(scans, LEFT_BOX)[1][0].ratio == pytest.approx(0.5)
    scans["adc"].voxels[mirrored_box] = 400
    assert measure_boxes(scans, LEFT_BOX, mirrored_box)[1][0].ratio == pytest.approx(0.5)


def test_missing_data_gives_empty_measures():
    scans = make_diffusion_head()
    assert measure_boxes({"dwi": scans["dwi"], "eADC": scans["adc"]}, LEFT_BOX) == ("", [])
    assert measure_boxes(scans)[1] == [(None, None, 0)]
    assert measure_boxes(scans, LEFT_BOX, midline=None)[1][0] == pytest.approx((400, None, 1.728))
    scans["adc"].voxels[LEFT_BOX] = 0
    assert measure_boxes(scans, LEFT_BOX)[1][0] == (None, None, None)


@pytest.mark.slow
@pytest.mark.parametrize(("stem", "expected_unit"), [("acute-dwi/large", "mm2/s"), ("soop/sub-267", "unknown")])
def test_real_acute_strokes_restrict_diffusion(real_data, stem, expected_unit):
    dwi, adc, mask = (read_volume(real_data / f"{stem}_{suffix}.nii.gz") for suffix in ("dwi", "adc", "mask"))
    images = CaseImages.from_volumes(replace(mask, voxels=(mask.voxels > 0).view(np.uint8)), {"dwi": dwi, "adc": adc})
    midline = find_midline(images.primary_scan, images.lesion.voxels)
    unit, (total, *_) = measure_adc(images.scans, None, images.components, midline)
    assert unit == expected_unit and 0.6 < total.ratio < 0.85
    expected_mean = None if unit == "unknown" else 1e6 * adc.voxels[(mask.voxels > 0) & (adc.voxels > 0)].mean()
    assert total.mean == pytest.approx(expected_mean, abs=0.1)

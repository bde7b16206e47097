import nibabel as nib
import numpy as np
import pytest

from nnunetv2_transrender.imaging.io import read_mask
from nnunetv2_transrender.imaging.mask_values import convert_to_labels, list_foreground_values, remap_labels
from nnunetv2_transrender.imaging.volume import ImageError
from tests.support.synthetic_scans import AFFINE, make_noise_scan


@pytest.mark.parametrize(
    "values", [(0, 0, 1, 1), (0, 0, 0.01, 0.01), (0, np.nan, 255, 255), (7.6e-6, -1e-9, 0.99999998, 1.00000006)]
)
def test_single_foreground_value_becomes_1_despite_rounding_error(values):
    assert convert_to_labels(np.array(values))[0].tolist() == [0, 0, 1, 1]


def test_single_class_index_is_preserved():
    assert convert_to_labels(np.array([0, 2.0]))[1] == {2}
    assert convert_to_labels(np.array([0, 255]), known=[255])[1] == {255}


@pytest.mark.parametrize("background", [0, 0.0, np.nan])
def test_empty_mask_has_no_labels(background):
    assert not convert_to_labels(np.full(4, background))[0].any()


@pytest.mark.parametrize("values", [(0, 1, 2), (0, 0.5, 1), (0, 1.0, 65535), (0, 1000, 1001), (0, -1, 1), (1, np.inf)])
def test_distinct_values_are_not_merged(values):
    assert len(list_foreground_values(np.array(values))) == 2


def test_labels_stored_with_a_slope_are_rounded_to_integers(tmp_path):
    labels = np.array([0, 1, 2, 4])[make_noise_scan(1).astype(int) % 4]
    nib.save(nib.Nifti1Image(labels.astype(float), AFFINE, dtype=np.uint8), tmp_path / "a.nii")
    stored = read_mask(tmp_path / "a.nii").voxels

    assert np.unique(stored).round(3).tolist() == [0, 1.004, 1.992, 4]
    assert list_foreground_values(stored) == [1, 2, 4]
    assert np.array_equal(convert_to_labels(stored)[0], labels)
    assert np.array_equal(remap_labels(stored, {1: 1, 2: 2, 4: 3}), labels.clip(max=3))


def test_probability_map_is_rejected():
    with pytest.raises(ImageError, match="threshold a probability map"):
        convert_to_labels(np.array([0, 0.9, 1]))

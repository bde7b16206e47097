import numpy as np
import pytest
from PIL import Image
from scipy.spatial.distance import pdist

from nnunetv2_transrender.imaging.grid import AXIAL, CORONAL, SAGITTAL
from nnunetv2_transrender.imaging.overlay import (
    BLUE,
    LESION_COLOUR,
    SKY_BLUE,
    VERMILION,
    YELLOW,
    add_caption,
    draw_overlay,
    find_max_area_slice,
)


def make_box_mask(shape, *slices):
    mask = np.zeros(shape, bool)
    mask[slices] = True
    return mask


def find_pixels(overlay, colour):
    """Return the row and column indices of the pixels that equal `colour`."""
    return np.nonzero((np.asarray(overlay) == colour).all(axis=2))


def test_max_area_slice_defaults_to_middle_for_empty_mask():
    mask = make_box_mask((8, 8, 9), 0, 0, 1) | make_box_mask((8, 8, 9), slice(2), 0, 7)
    assert find_max_area_slice(mask) == 7
    assert find_max_area_slice(np.zeros_like(mask)) == 4


@pytest.mark.parametrize(
    ("axis", "index", "expected_bounds"),
    [(AXIAL, 22, (20, 49, 150, 179)), (CORONAL, 32, (70, 99, 150, 179)), (SAGITTAL, 6, (70, 99, 20, 49))],
)
def test_overlay_uses_radiological_orientation(axis, index, expected_bounds):
    lesion = make_box_mask((40, 40, 40), slice(4, 10), slice(30, 36), slice(20, 26))
    overlay = draw_overlay(
        np.zeros(lesion.shape), [(lesion, LESION_COLOUR)], (1, 1, 1), index=index, axis=axis, size=200, fill=1
    )
    rows, columns = find_pixels(overlay, LESION_COLOUR)
    assert (rows.min(), rows.max(), columns.min(), columns.max()) == expected_bounds


def test_outline_does_not_cover_single_voxel_lesion():
    single_voxel = make_box_mask((40, 40, 1), 20, 20, 0)
    overlay = draw_overlay(single_voxel * 5.0, [(single_voxel, LESION_COLOUR)], (1, 1, 1), index=0, size=200)
    assert len(find_pixels(overlay, LESION_COLOUR)[0]) == 7 * 7 - 5 * 5
    assert (np.asarray(overlay)[97, 97] == 255).all()


@pytest.mark.parametrize("title", ["Müller β", "sub-r001s001_ses-1_space-MNI152NLin2009aSym" * 9])
def test_caption_fits_image_at_legible_size(title):
    rows, columns = np.nonzero(np.asarray(add_caption(Image.new("RGB", (192, 10)), title)).any(axis=2))
    assert np.ptp(rows) >= 9
    assert 0 < columns.min() < columns.max() < 191


# Machado, Oliveira and Fernandes (2009): full protanopia, deuteranopia and tritanopia, in linear RGB.
@pytest.mark.parametrize(
    "deficiency_matrix",
    [
        [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
        [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
        [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
    ],
)
def test_error_colours_are_distinct_under_colour_blindness(deficiency_matrix):
    perceived = np.clip(
        (np.array([SKY_BLUE, YELLOW, VERMILION]) / 255) ** 2.2 @ np.transpose(deficiency_matrix), 0, 1
    ) ** (1 / 2.2)
    assert pdist(perceived).min() > 0.4


def test_aspect_ratio_is_preserved_for_anisotropic_voxels():
    lesion = make_box_mask((100, 25, 1), slice(40, 60), slice(10, 15), 0)
    rows, columns = find_pixels(
        draw_overlay(np.zeros(lesion.shape), [(lesion, LESION_COLOUR)], (0.5, 2, 5), index=0, size=200, fill=1),
        LESION_COLOUR,
    )
    assert np.ptp(rows) == np.ptp(columns) == 39


@pytest.mark.parametrize("x", range(250, 254))
def test_single_voxel_survives_downsampling_and_last_layer_is_on_top(x):
    single_voxel = make_box_mask((512, 512, 1), x, 100, 0)
    overlay = draw_overlay(
        np.zeros(single_voxel.shape),
        [(single_voxel, LESION_COLOUR), (single_voxel, BLUE)],
        (1, 1, 1),
        index=0,
        size=128,
        fill=1,
    )
    assert len(find_pixels(overlay, BLUE)[0]) == 1
    assert len(find_pixels(overlay, LESION_COLOUR)[0]) == 0


def test_non_finite_and_outlier_voxels_do_not_reduce_contrast():
    image = np.random.default_rng(0).uniform(100, 200, (64, 64, 1))
    image[:3, 0, 0] = np.nan, np.inf, 1e9
    assert np.asarray(draw_overlay(image, [], (1, 1, 1), index=0, size=64)).std() > 50


def test_side_labels_are_drawn():
    overlay = np.asarray(draw_overlay(np.zeros((8, 8, 1)), [], (1, 1, 1), index=0, size=200))
    assert overlay[:, :20].sum() > overlay[:, -20:].sum() > 0  # "R" has more pixels than "L"
    assert not overlay[:, 20:-20].any()

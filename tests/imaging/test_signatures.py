import nibabel as nib
import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from nnunetv2_transrender.imaging.signatures import compute_mask_digest, compute_scan_signature, group_duplicates
from tests.support.duplicate_scans import DUPLICATE_TRANSFORMS, make_duplicate_scan, make_registered_scan


def group_by_signature(*cases):
    return group_duplicates([[compute_scan_signature(scan) for scan in case] for case in cases], [()] * len(cases))


@pytest.mark.parametrize("transform_name", DUPLICATE_TRANSFORMS)
def test_resaved_scan_matches_only_its_original(transform_name):
    rng = np.random.default_rng(0)
    scans = [make_registered_scan(rng) for _ in range(6)]
    copies = [DUPLICATE_TRANSFORMS[transform_name](scan, rng) for scan in scans]
    assert group_by_signature(*([scan] for scan in scans + copies)) == [*range(6)] * 2


def test_patients_on_high_contrast_template_are_not_grouped():
    rng = np.random.default_rng(0)
    template = rng.normal(500, 100, (30, 30, 30))
    assert group_by_signature(*([template + rng.normal(0, 10, template.shape)] for _ in range(8))) == [*range(8)]


def test_shared_channel_groups_cases_unless_it_is_a_common_prior():
    rng = np.random.default_rng(0)
    prior, flair, *scans = (make_registered_scan(rng) for _ in range(8))
    cases = [[scan, make_duplicate_scan(prior, rng)] for scan in scans[:4]] + [[scan, flair] for scan in scans[4:]]
    assert group_by_signature(*cases, cases[1]) == [0, 1, 2, 3, 4, 4, 1]
    assert group_by_signature(*cases[:2]) == [0, 1]


def test_noise_free_and_single_slice_duplicates_are_detected():
    rng = np.random.default_rng(0)
    synthetic = np.zeros((2, 20, 20, 20), np.float32)
    synthetic[0, 3:9, 3:9, 3:9] = synthetic[1, 3:9, 3:9, 3:10] = 1
    slices = gaussian_filter(rng.normal(size=(2, 80, 80, 1)), 0.7, axes=(1, 2))
    scans = [*synthetic, *slices, 3 * synthetic[0].T[::-1], slices[0].T[:, 2:], 0 * synthetic[0], 0 * synthetic[0]]
    assert group_by_signature(*([scan] for scan in scans)) == [0, 1, 2, 3, 0, 2, 6, 7]


def test_mask_digest_is_invariant_to_orientation_and_padding():
    mask = gaussian_filter(np.random.default_rng(0).normal(size=(20, 22, 18)), 2) > 0.05
    assert (
        compute_mask_digest(mask)
        == compute_mask_digest(np.pad(mask.T[::-1], 3) * 0.01)
        != compute_mask_digest(mask[1:])
    )
    assert compute_mask_digest(mask[:3, :3, :3]) == ""


@pytest.mark.slow
def test_real_scans_match_only_their_copies(real_data):
    rng = np.random.default_rng(0)
    paths = sorted((real_data / "Dataset004_Hippocampus" / "imagesTr").iterdir())
    scans = [nib.load(path).get_fdata(dtype=np.float32) for path in paths]
    copies = [make_duplicate_scan(scan, rng) for scan in scans[:40]]
    assert group_by_signature(*([scan] for scan in scans + copies)) == [*range(260), *range(40)]

import numpy as np
import pytest

from nnunetv2_transrender.tuning.selection import assign_outer_folds, select_candidate, select_nested_candidates
from nnunetv2_transrender.tuning.sweep import SWEEP_DTYPE


def make_sweep_scores(dice, lesion_f1):
    """Build sweep scores from (cases, candidates - 1) gains over candidate 0."""
    scores = np.zeros((len(dice), np.shape(dice)[1] + 1, 1), SWEEP_DTYPE)
    scores["dice"][:, 1:, 0], scores["lesion_f1"][:, 1:, 0] = dice, lesion_f1
    return scores


@pytest.mark.parametrize(
    ("dice", "lesion_f1", "patients", "expected"),
    [
        ([0.02, 0.0], [0.02, 0.1], 20, 2),
        ([0.02, -0.02], [0.02, 0.3], 20, 1),  # a gain in lesion F1 does not offset a loss in Dice
        ([0.0, 0.0], [0.1, 0.1], 20, 1),  # a tie selects the first
        ([0.001, 0.001], [0.001, 0.001], 20, 0),
        ([0.1, 0.1], [0.1, 0.1], 9, 0),
    ],
)
def test_best_significant_gain_is_selected(dice, lesion_f1, patients, expected):
    assert select_candidate(make_sweep_scores([dice] * 20, [lesion_f1] * 20), np.arange(20) % patients) == expected


def test_gain_from_one_patient_is_not_significant():
    gains = np.r_[np.full(20, 0.3), np.zeros(20)][:, None]
    assert select_candidate(make_sweep_scores(gains, gains), np.arange(40)) == 1
    assert select_candidate(make_sweep_scores(gains, gains), np.r_[np.zeros(20), np.arange(1, 21)]) == 0


def test_nested_selection_removes_optimism_on_noise():
    generator, patients, in_sample, nested = np.random.default_rng(0), np.arange(60), [], []
    for _ in range(8):
        scores = make_sweep_scores(*generator.normal(0, 0.1, (2, 60, 100)))
        in_sample.append(scores["dice"][:, select_candidate(scores, patients)].mean())
        nested.append(scores["dice"][patients, select_nested_candidates(scores, patients, patients % 3)].mean())
    assert np.mean(in_sample) > 0.015
    assert abs(np.mean(nested)) < 0.008


@pytest.mark.parametrize("seed", range(6))
def test_nested_selection_ignores_the_scored_patient(seed):
    generator = np.random.default_rng(seed)
    patients, folds = generator.integers(50, size=60), generator.integers(1 + seed % 3, size=60)
    scores, outer_folds = (
        make_sweep_scores(*generator.normal(0.1, 0.05, (2, 60, 5))),
        assign_outer_folds(folds, patients),
    )
    same_patient, before = patients == patients[0], select_nested_candidates(scores, patients, outer_folds)
    scores["dice"][same_patient, before[0]] = -100
    after = select_nested_candidates(scores, patients, outer_folds)
    assert before[same_patient].all()
    assert (after[same_patient] == before[same_patient]).all()
    assert (after[outer_folds != outer_folds[0]] != before[0]).all()

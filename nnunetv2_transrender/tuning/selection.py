"""Selection of an operating point, and a nested cross-validation estimate of its gain.

`scores` has shape (cases, candidates, labels) and dtype `SWEEP_DTYPE`; candidate 0 leaves the masks unchanged.
`folds` and `patients` hold each case's fold and patient index.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from nnunetv2_transrender.data.planned_dataset import FOLDS
from nnunetv2_transrender.data.protocols import Protocol
from nnunetv2_transrender.evaluation.statistics import Estimate, estimate_mean
from nnunetv2_transrender.models.operating_point import OperatingPoint
from nnunetv2_transrender.tuning.sweep import LESION_COUNT_FIELDS, TUNED_METRICS

MIN_TUNING_PATIENTS = 10  # with fewer, a bootstrap interval is far too narrow
MIN_GAIN = 0.005
MAX_METRIC_DROP = 0.003  # about the change in Dice between two seeds


def select_candidate(scores: np.ndarray, patients: np.ndarray) -> int:
    """Return the candidate with the best mean of both metrics that degrades neither, or 0 if no gain is significant."""
    if len(set(patients)) < MIN_TUNING_PATIENTS:
        return 0
    values = np.stack([scores[metric].mean(axis=2) for metric in TUNED_METRICS])
    gains = values - values[..., :1]
    means = gains.mean(axis=1)
    best = int(np.where(means.min(axis=0) >= -MAX_METRIC_DROP, means.mean(axis=0), -np.inf).argmax())
    if means[:, best].mean() < MIN_GAIN:
        return 0
    return best if (estimate_mean(gains[..., best].mean(axis=0), patients).low or 0) > 0 else 0


def assign_outer_folds(folds: np.ndarray, patients: np.ndarray) -> np.ndarray:
    """Assign each case the fold of its patient's first case. If that gives one fold, split the patients into five."""
    _, first_cases, patient_indices = np.unique(patients, return_index=True, return_inverse=True)
    outer_folds = folds[first_cases][patient_indices]
    return outer_folds if len(set(outer_folds)) > 1 else patient_indices % FOLDS


def select_nested_candidates(scores: np.ndarray, patients: np.ndarray, outer_folds: np.ndarray) -> np.ndarray:
    """Return for each case the candidate selected on the cases of all other `outer_folds`."""
    selected = np.zeros(len(scores), int)
    for fold in set(outer_folds):
        others = outer_folds != fold
        selected[~others] = select_candidate(scores[others], patients[others])
    return selected


@dataclass(frozen=True)
class TuningResult:
    """The selected operating point, and each case's scores before and after nested tuning."""

    point: OperatingPoint  # selected on all cases
    before: np.ndarray  # (cases, labels) of `SWEEP_DTYPE`, as is `after`
    after: np.ndarray
    nested_points: np.ndarray  # the description of the operating point applied to each case
    folds: np.ndarray
    patients: np.ndarray

    @classmethod
    def from_scores(
        cls, scores: np.ndarray, points: Sequence[OperatingPoint], folds: np.ndarray, patients: np.ndarray
    ) -> "TuningResult":
        """Select among `points`, the candidates of `scores`, both on all cases and by nested cross-validation."""
        nested = select_nested_candidates(scores, patients, assign_outer_folds(folds, patients))
        before, after = scores[:, 0], scores[np.arange(len(scores)), nested]
        descriptions = np.array([str(points[index]) for index in nested])
        return cls(points[select_candidate(scores, patients)], before, after, descriptions, folds, patients)

    def select_subset(self, cases: Sequence[int], labels: Sequence[int]) -> "TuningResult":
        """Return the result restricted to these case and label indices, with the same `point`."""
        per_case = (array[list(cases)] for array in (self.nested_points, self.folds, self.patients))
        index = np.ix_(cases, labels)
        return TuningResult(self.point, self.before[index], self.after[index], *per_case)

    def get_values(self, metric: str) -> tuple[np.ndarray, np.ndarray]:
        """Return each case's mean of `metric` over the labels, before and after tuning."""
        return self.before[metric].mean(axis=1), self.after[metric].mean(axis=1)

    def estimate_gain(self, metric: str) -> Estimate:
        """Return the mean paired change in `metric` due to tuning, with its bootstrap interval."""
        before, after = self.get_values(metric)
        return estimate_mean(after - before, self.patients)

    def count_lesions(self, field: str) -> tuple[int, int]:
        """Return the total of one of `LESION_COUNT_FIELDS` before and after tuning."""
        return int(self.before[field].sum()), int(self.after[field].sum())

    def to_report(self, cases: Sequence[str]) -> dict[str, Any]:
        """Return this result's section of tuning.json. `cases` holds the case names."""

        def label_pair(before: float, after: float) -> dict[str, Any]:
            return {"before": before, "after": after}

        values = {metric: self.get_values(metric) for metric in TUNED_METRICS}
        gains = {metric: {"gain": asdict(self.estimate_gain(metric))} for metric in TUNED_METRICS}
        return {
            "chosen": self.point.model_dump(),
            **{metric: label_pair(*np.mean(values[metric], axis=1)) | gains[metric] for metric in TUNED_METRICS},
            **{field: label_pair(*self.count_lesions(field)) for field in LESION_COUNT_FIELDS},
            "cases": {
                case: {
                    "fold": int(self.folds[index]),
                    "chosen_by_others": str(self.nested_points[index]),
                    **{metric: label_pair(before[index], after[index]) for metric, (before, after) in values.items()},
                }
                for index, case in enumerate(cases)
            },
        }


@dataclass(frozen=True)
class TuningRun:
    """The results of tuning one model on its validation `cases`."""

    protocol: Protocol
    cases: list[str]
    outcome: TuningResult  # of the threshold and minimum volume
    size_filter: TuningResult  # of a minimum voxel count alone, for nnU-Net's postprocessing
    seconds_per_case: float  # the median, which is robust to the first case's warm-up

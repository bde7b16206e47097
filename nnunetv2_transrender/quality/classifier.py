"""A linear classifier of valid and corrupted inputs, which can be fitted to a few cases."""

import numpy as np
from pydantic import BaseModel, ConfigDict
from scipy import special

SCANNER_SHIFT = 0.05  # assumed shift of every feature on another scanner, as all training scans may share one
STORED_DECIMALS = 4


class LinearClassifier(BaseModel):
    """Rejects a case if the weighted sum of its features is below `threshold`."""

    model_config = ConfigDict(frozen=True)

    weights: tuple[float, ...]
    threshold: float
    false_alarms: float = 0.0  # leave-one-out fraction of valid cases rejected
    misses: float = 1.0  # leave-one-out fraction of corrupted cases accepted

    def is_rejected(self, features: np.ndarray) -> bool:
        """Return whether the case with these `features` is classified as corrupted."""
        return bool(features @ self.weights < self.threshold)

    @classmethod
    def fit(cls, valid: np.ndarray, corrupted: np.ndarray, false_alarm_rate: float) -> "LinearClassifier":
        """Fit and cross-validate on two paired (cases, features) arrays, aiming at `false_alarm_rate` or less."""
        errors = []
        for index in range(len(valid)):
            others = np.arange(len(valid)) != index
            classifier = cls._fit_discriminant(valid[others], corrupted[others], false_alarm_rate)
            errors.append((classifier.is_rejected(valid[index]), not classifier.is_rejected(corrupted[index])))
        false_alarms, misses = np.mean(errors, axis=0).round(STORED_DECIMALS).tolist()
        classifier = cls._fit_discriminant(valid, corrupted, false_alarm_rate)
        return classifier.model_copy(update={"false_alarms": false_alarms, "misses": misses})

    @classmethod
    def _fit_discriminant(cls, valid: np.ndarray, corrupted: np.ndarray, false_alarm_rate: float) -> "LinearClassifier":
        """Fit a diagonal linear discriminant, shrinking each gap by its sampling error and `SCANNER_SHIFT`."""
        count, gap = len(valid), valid.mean(axis=0) - corrupted.mean(axis=0)
        variance = (valid.var(axis=0) + corrupted.var(axis=0)) / 2
        shrunk_gap = np.sign(gap) * (np.abs(gap) - 2 * SCANNER_SHIFT - 2 * np.sqrt(variance / count)).clip(0)
        weights = shrunk_gap / (variance + SCANNER_SHIFT**2)
        weights = (weights / (np.abs(weights).sum() or 1)).round(STORED_DECIMALS)
        valid_scores, corrupted_scores = valid @ weights, corrupted @ weights
        # Student's t prediction bound for a new case, in standard deviations.
        bound = special.stdtrit(count - 1, 1 - false_alarm_rate) * np.sqrt((count + 1) / (count - 1))
        min_valid = valid_scores.mean() - bound * valid_scores.std() - SCANNER_SHIFT
        # Most of the margin between the classes goes to the valid cases.
        limits = corrupted_scores.mean() + np.multiply((0.35, 0.5), gap @ weights)
        threshold = min(min_valid, np.clip(corrupted_scores.mean() + bound * corrupted_scores.std(), *limits))
        return cls(weights=weights.tolist(), threshold=round(threshold, STORED_DECIMALS))

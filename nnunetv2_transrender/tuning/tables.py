"""The tables and text that report a tuning."""

import numpy as np

from nnunetv2_transrender.evaluation.metric_config import METRICS
from nnunetv2_transrender.evaluation.score_tables import INTERVAL_TITLE, format_estimate
from nnunetv2_transrender.reports.numbers import format_count
from nnunetv2_transrender.reports.text_tables import TextTable
from nnunetv2_transrender.tuning.selection import MIN_TUNING_PATIENTS, TuningResult, TuningRun
from nnunetv2_transrender.tuning.sweep import SMALL_LESION_ML, TUNED_METRICS

NESTED_SCORES_NOTE = "Scores after tuning are nested: each case is scored with settings selected on other patients."


def describe_tuning(tuning: TuningRun) -> str:
    """Return the terminal report: scores before and after tuning, overall and per fold, and the selected settings."""
    result, size_filter = tuning.outcome, tuning.size_filter
    folds, patient_count = sorted(set(result.folds.tolist())), len(set(result.patients))
    title = f"{format_count(len(tuning.cases), 'case')} of {format_count(patient_count, 'patient')}"
    tables = [_build_gain_table(title, result), *([_build_fold_table(result, folds)] if len(folds) > 1 else [])]
    reason = f"{MIN_TUNING_PATIENTS} patients are needed" if patient_count < MIN_TUNING_PATIENTS else "no gain is clear"
    gains = ", ".join(f"{METRICS[metric].title} {_format_gain(size_filter, metric)}" for metric in TUNED_METRICS)
    lines = [
        f"Protocol {tuning.protocol.description}.",
        f"{NESTED_SCORES_NOTE} Brackets hold the {INTERVAL_TITLE}.",
        "",
        f"Chosen on {'folds' if len(folds) > 1 else 'fold'} {', '.join(map(str, folds))}: {result.point}"
        + ("." if result.point.changes_masks else f", as {reason}."),
        f"For nnU-Net's postprocessing (--size-filter): {size_filter.point}"
        + (f"; {gains}." if size_filter.point.changes_masks else "."),
    ]
    return "\n\n".join([*(table.to_text() for table in tables), "\n".join(lines)])


def format_before_after(result: TuningResult, metric: str, cases: np.ndarray | slice = slice(None)) -> str:
    """Format the mean of `metric` over the indices `cases` as "before to after"."""
    return " to ".join(f"{values[cases].mean():.3f}" for values in result.get_values(metric))


def _format_gain(result: TuningResult, metric: str) -> str:
    return format_estimate(result.estimate_gain(metric), 3, "+")


def _build_gain_table(title: str, result: TuningResult) -> TextTable:
    """Tabulate the tuned metrics and the lesion counts before and after tuning."""
    rows = []
    for metric in TUNED_METRICS:
        means = (f"{values.mean():.3f}" for values in result.get_values(metric))
        rows.append([METRICS[metric].title, *means, _format_gain(result, metric)])
    for field, row_title in (
        ("detected", f"Lesions found, of {result.count_lesions('lesions')[0]}"),
        ("small_detected", f"Those under {SMALL_LESION_ML:g} mL, of {result.count_lesions('small_lesions')[0]}"),
        ("false_lesions", "False lesions"),
    ):
        before, after = result.count_lesions(field)
        rows.append([row_title, str(before), str(after), f"{after - before:+}"])
    return TextTable(title, ["Score", "Before", "After", "Change"], rows)


def _build_fold_table(result: TuningResult, folds: list[int]) -> TextTable:
    """Tabulate each fold's scores at the operating point selected on the other folds."""
    rows = []
    for fold in folds:
        cases = np.flatnonzero(result.folds == fold)
        points = "; ".join(dict.fromkeys(result.nested_points[cases]))
        rows.append([str(fold), points, *(format_before_after(result, metric, cases) for metric in TUNED_METRICS)])
    header = ["Fold", "Point", *(METRICS[metric].title for metric in TUNED_METRICS)]
    return TextTable("Each fold, tuned on the others", header, rows, key_count=2)

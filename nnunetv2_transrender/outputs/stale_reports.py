"""Removal of the lesion reports in a mask directory that a new mask has made stale."""

import csv
import logging
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.outputs.managed_directory import REPORT_INDEX
from nnunetv2_transrender.outputs.report_directory import REPORT_SUBDIRECTORIES, ReportDirectory

logger = logging.getLogger(__name__)


def remove_stale_reports(directory: Path, changed: Collection[str], is_cohort: bool, current: Path | None) -> None:
    """Delete each report in `directory`, except `current`, that lists one of the `changed` cases.

    With `is_cohort`, report/ describes the whole directory, so a new case also makes it stale. Report files that the
    user has edited are backed up.
    """
    paths = [directory, directory / "report", *directory.glob("report_part_*"), *directory.glob("*_report")]
    for path in paths if changed else ():
        if path == current or not (path / REPORT_INDEX).is_file():
            continue
        if (is_cohort and path == directory / "report") or _read_case_names(path).intersection(changed):
            with suppress(TransRenderError):  # an evaluation is not a lesion report
                _remove_report(ReportDirectory(path, "lesion report", ()))


def _read_case_names(report: Path) -> set[str]:
    with suppress(OSError, csv.Error), (report / "volumes.csv").open(encoding="utf-8-sig", errors="replace") as file:
        return {row.get("case") or "" for row in csv.DictReader(file)}
    return set()


def _remove_report(report: ReportDirectory) -> None:
    if not report.read_manifest():
        return
    with report.stage_files() as empty:
        report.commit_files(empty)
    for name in REPORT_SUBDIRECTORIES:
        with suppress(OSError):
            (report.path / name).rmdir()
    logger.info("Removed the report in %s, since its masks have changed. --report writes a new one.", report.path)

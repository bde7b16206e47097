"""The result of a conversion and its metadata files: dataset.json, the splits, the case tables and the citation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from dataset_conversion.base_dataset import BaseDataset
from dataset_conversion.case_writer import FILE_ENDING, ConvertedCase, RejectedCase
from dataset_conversion.collection import Collection, SourceChannel
from dataset_conversion.label_mapping import LabelMapping
from dataset_conversion.splits import BY_SITE_KEY, CaseGroup, DatasetSplit
from nnunetv2_transrender.data.channels import ALIGNMENT_KEY, STRIPPED_KEY
from nnunetv2_transrender.data.dataset import SIMULATED_KEY
from nnunetv2_transrender.data.planned_dataset import CONVERTER_MARK
from nnunetv2_transrender.data.tables import Cell, write_csv_dicts, write_csv_rows
from nnunetv2_transrender.utils.files import write_json


@dataclass(frozen=True)
class ConversionResult:
    """The converted and the rejected cases of a conversion, with their split."""

    collection: Collection
    channels: Sequence[SourceChannel]
    labels: LabelMapping
    converted: list[ConvertedCase]
    rejected: list[RejectedCase]
    patients: list[CaseGroup]
    split: DatasetSplit
    base_dataset: BaseDataset | None

    @property
    def training_names(self) -> list[str]:
        """The names of the cases that have a mask and are not in the test set."""
        test = set(self.split.test)
        return [item.case.name for item in self.converted if item.lesion_ml is not None and item.case.name not in test]


def write_nnunet_files(directory: Path, result: ConversionResult) -> None:
    """Write dataset.json to `directory`, and splits_final.json if there are folds."""
    channels, collection, training_names = result.channels, result.collection, result.training_names
    dataset_json = {
        "channel_names": {str(index): channel.name for index, channel in enumerate(channels)},
        "labels": {name: label for label, name in enumerate(result.labels.names)},
        "numTraining": len(training_names),
        "file_ending": FILE_ENDING,
        # Without reorientation, a 2D model would slice a scan with another voxel order along the wrong axis.
        "overwrite_image_reader_writer": "NibabelIOWithReorient",
        ALIGNMENT_KEY: {str(index): channel.alignment.value for index, channel in enumerate(channels)},
        STRIPPED_KEY: channels[0].strip_skull,
        BY_SITE_KEY: result.split.by_site,
        "release": collection.release,
        "citation": collection.citation,
        **CONVERTER_MARK,
    }
    if collection.simulated:
        dataset_json[SIMULATED_KEY] = True
    write_json(directory / "dataset.json", dataset_json)
    if folds := result.split.folds:
        splits = [{"train": sorted(set(training_names) - set(fold)), "val": fold} for fold in folds]
        write_json(directory / "splits_final.json", splits)


def write_provenance_files(directory: Path, result: ConversionResult, restore_paths: Callable[[str], str]) -> None:
    """Write cases.csv, and if needed skipped.csv and CITATION.txt. `restore_paths` replaces temporary paths in text."""
    _write_cases_csv(directory / "cases.csv", result, restore_paths)
    if result.rejected:
        rows = [(item.case.name, restore_paths(error)) for item in result.rejected for error in item.errors]
        write_csv_rows(directory / "skipped.csv", ("case", "cause"), rows)
    if citation := result.collection.citation:
        (directory / "CITATION.txt").write_text(f"{citation}\n", encoding="utf-8")


def _write_cases_csv(path: Path, result: ConversionResult, restore_paths: Callable[[str], str]) -> None:
    """Write one row per converted case. An extra column whose name is reserved gets the prefix `table_`."""
    group_by_case = {item.case.name: patient[0].case.name for patient in result.patients for item in patient}
    fold_by_case = {name: fold for fold, names in enumerate(result.split.folds) for name in names}
    set_by_case = dict.fromkeys(result.training_names, "train") | dict.fromkeys(result.split.test, "test")
    rows = []
    for item in result.converted:
        case = item.case
        sources = {channel.name: case.images[channel.name] for channel in result.channels} | {"mask": case.masks}
        if result.collection.simulated:  # its source files are temporary
            sources = {}
        row: dict[str, Cell] = {
            "case": case.name,
            "subject": case.subject,
            "site": case.site,
            "group": group_by_case[case.name],
            "set": set_by_case.get(case.name, "unlabelled"),
            "fold": fold_by_case.get(case.name),
            "lesion_ml": None if item.lesion_ml is None else round(item.lesion_ml, 6),
            "lesion_count": item.lesion_count,
            "unreviewed": "yes" if item.unreviewed else None,
            "repairs": "; ".join(item.repairs),
            **{f"source_{role}": restore_paths("; ".join(map(str, paths))) for role, paths in sources.items()},
        }
        reserved = {column.casefold() for column in row}
        row |= {f"table_{key}" if key.casefold() in reserved else key: cell for key, cell in case.extra_columns.items()}
        rows.append(row)
    write_csv_dicts(path, rows)

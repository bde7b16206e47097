"""The dataset that --extend names, whose cases, labels and folds the new dataset inherits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from dataset_conversion.case_writer import FILE_ENDING, ConvertedCase, RejectedCase
from dataset_conversion.collection import Collection, ConversionError, InheritedMetadata, SourceCase, SourceChannel
from dataset_conversion.destination import glob_dataset_directories
from dataset_conversion.label_mapping import LabelMapping
from dataset_conversion.splits import BY_SITE_KEY, TEST_SET, TRAINING_ONLY, Partition, SplitOptions
from nnunetv2_transrender.data.cases import format_case_list
from nnunetv2_transrender.data.channels import parse_channels
from nnunetv2_transrender.data.dataset import CASE_TABLE
from nnunetv2_transrender.data.digests import DigestCache
from nnunetv2_transrender.data.planned_dataset import SPLITS_FILE, was_converted
from nnunetv2_transrender.data.tables import read_case_table
from nnunetv2_transrender.folders import DEFAULT_TRAINER
from nnunetv2_transrender.imaging.io import read_scan
from nnunetv2_transrender.imaging.signatures import compute_scan_signature, group_duplicates
from nnunetv2_transrender.models.checkpoint import FINAL
from nnunetv2_transrender.models.lookup import EXPORT_TAG
from nnunetv2_transrender.nnunet_compat import find_checkpoint
from nnunetv2_transrender.utils.files import read_json

_SUFFIX_BY_SET = {"train": "Tr", "test": "Ts"}
_GROUPING_COLUMNS = ("case", "subject", "site", "group", "set", "fold")
_GENERATED_COLUMNS = (*_GROUPING_COLUMNS, "lesion_ml", "lesion_count", "unreviewed", "repairs")  # of cases.csv


@dataclass(frozen=True)
class BaseDataset:
    """A raw dataset that `transrender-convert` wrote to `directory`."""

    directory: Path

    @classmethod
    def from_id(cls, dataset_id: int) -> "BaseDataset":
        """Open `dataset_id`. Raise `ConversionError` if it is missing, ambiguous or written by another program."""
        if len(paths := glob_dataset_directories("raw", dataset_id)) != 1:
            raise ConversionError(f"--extend needs one dataset {dataset_id} in nnUNet_raw, and found {len(paths)}")
        if not was_converted((base := cls(paths[0])).dataset_json):
            raise ConversionError(f"--extend needs a dataset that transrender-convert wrote, unlike {base.directory}")
        return base

    @property
    def dataset_id(self) -> int:
        """The ID in the directory name `DatasetID_name`."""
        return int(self.directory.name.partition("_")[0].removeprefix("Dataset"))

    @property
    def name(self) -> str:
        """The name in the directory name `DatasetID_name`."""
        return self.directory.name.partition("_")[2]

    @cached_property
    def dataset_json(self) -> dict[str, Any]:
        """The content of dataset.json."""
        return read_json(self.directory / "dataset.json")

    @property
    def channel_names(self) -> list[str]:
        """The channel names, in order."""
        return [name for name, _ in parse_channels(self.dataset_json)]

    @cached_property
    def labelled_rows(self) -> dict[str, dict[str, str]]:
        """The rows of cases.csv for the cases that have masks, by name."""
        rows = read_case_table(self.directory / CASE_TABLE)
        return {name: row for name, row in rows.items() if row.get("set") in _SUFFIX_BY_SET}

    @cached_property
    def partitions(self) -> dict[str, Partition]:
        """The partition of each labelled case. The preprocessed splits take precedence, as training reads those."""
        preprocessed = glob_dataset_directories("preprocessed", self.dataset_id)
        files = (directory / SPLITS_FILE for directory in (*preprocessed, self.directory))
        splits: list[dict[str, list[str]]] = next((read_json(file) for file in files if file.is_file()), [])
        folds: dict[str, Partition] = {name: fold for fold, split in enumerate(splits) for name in split["val"]}
        rows = self.labelled_rows.items()
        return {name: TEST_SET if row["set"] == "test" else folds.get(name, TRAINING_ONLY) for name, row in rows}

    def find_latest_model(self) -> Path | None:
        """Return the directory of the TransRender model that finished training on this dataset last, if any."""
        results = glob_dataset_directories("results", self.dataset_id)
        folds = (fold for directory in results for fold in directory.glob(f"{DEFAULT_TRAINER}*/*/"))
        checkpoints = [file for fold in folds if (file := find_checkpoint(fold / FINAL))]
        checkpoints = [file for file in checkpoints if not EXPORT_TAG.search(file.parents[1].name)] or checkpoints
        return sorted(checkpoints, key=lambda file: file.stat().st_mtime)[-1].parents[1] if checkpoints else None

    def resolve_split_options(self, requested: SplitOptions) -> SplitOptions:
        """Return `requested` with this dataset's partitions, and with `by_site` set if this dataset was split so."""
        by_site = requested.by_site or self.dataset_json.get(BY_SITE_KEY, False)
        return replace(requested, by_site=by_site, base_partitions=self.partitions)

    def resolve_labels(self, requested: LabelMapping) -> LabelMapping:
        """Return `requested` with this dataset's classes. Raise `ConversionError` if --label defines other classes."""
        names = tuple(sorted(self.dataset_json["labels"], key=self.dataset_json["labels"].get))
        if not requested.label_by_value:  # new multi-class masks then store the labels that the models predict
            labels = replace(requested, names=names)
            return labels.to_identity_mapping() if len(names) > 2 else labels
        if requested.names != names:
            raise ConversionError(f"--label must give the classes of {self.directory.name}: {', '.join(names[1:])}")
        return requested

    def merge_collection(self, collection: Collection, channels: Sequence[SourceChannel]) -> Collection:
        """Return `collection` plus this dataset's cases. A source case with a reviewed mask overrides its namesake."""
        unreviewed = {case.name for case in collection.cases if case.is_unreviewed}
        cases = {
            case.name: replace(case, masks=[], mask_expected=False) if case.name in unreviewed else case
            for case in collection.cases
        }
        inherited = [name for name in self.labelled_rows if not (name in cases and cases[name].masks)]
        cases |= {name: self._make_inherited_case(name, channels) for name in inherited}
        messages = [f"Excluded as unreviewed predictions: {format_case_list(unreviewed)}"] if unreviewed else []
        citations = f"{self.dataset_json.get('citation', '')}\n{collection.citation}".strip().splitlines()
        return replace(
            collection,
            cases=list(cases.values()),
            citation="\n".join(dict.fromkeys(citations)),
            published_case_count=None,
            messages=(*collection.messages, *messages),
        )

    def check_cases_preserved(self, converted: Sequence[ConvertedCase], rejected: Sequence[RejectedCase]) -> None:
        """Raise `ConversionError` if a base case was rejected or replaced by another scan, which risks data leakage."""
        rows = self.labelled_rows
        if errors := [f"{item.case.name}: {item.errors[0]}" for item in rejected if item.case.name in rows]:
            raise ConversionError(f"a case of {self.directory.name} cannot be skipped; {'; '.join(errors)}")
        overriding = (item for item in converted if item.case.name in rows and not item.case.inherited)
        if conflicting := [item.case.name for item in overriding if not self._has_same_scan(item)]:
            raise ConversionError(
                f"{self.directory.name} has another scan under the name of {format_case_list(conflicting)}. "
                "Give each new scan a unique name, and the same subject if it is of the same patient"
            )

    def _has_same_scan(self, item: ConvertedCase) -> bool:
        """Return whether the first channel of `item` matches that of the base case with the same name."""
        signatures = self._read_signatures(self._get_case_path("images", item.case.name, "_0000"))
        return any(group_duplicates([[signature], item.signatures[:1]], [(), ()]) == [0, 0] for signature in signatures)

    def _make_inherited_case(self, name: str, channels: Sequence[SourceChannel]) -> SourceCase:
        """Return a `SourceCase` that points to the converted files of the base case `name`."""
        row = self.labelled_rows[name]
        images = [self._get_case_path("images", name, f"_{index:04d}") for index in range(len(channels))]
        signatures = list(map(self._read_signatures, images))
        extra_names = [
            column for column in row if column not in _GENERATED_COLUMNS and not column.startswith("source_")
        ]
        return SourceCase(
            name,
            row["subject"],
            row["site"],
            {channel.name: [image] for channel, image in zip(channels, images, strict=True)},
            [self._get_case_path("labels", name)],
            same_scan_as=row["group"],
            extra_columns={column: row[column] for column in extra_names},
            inherited=InheritedMetadata(signatures, row["repairs"], bool(row.get("unreviewed"))),
        )

    def _get_case_path(self, kind: str, name: str, channel_suffix: str = "") -> Path:
        """Return the path of a file of case `name`. `kind` is "images" or "labels"."""
        subdirectory = kind + _SUFFIX_BY_SET[self.labelled_rows[name]["set"]]
        return self.directory / subdirectory / f"{name}{channel_suffix}{FILE_ENDING}"

    def _read_signatures(self, image: Path) -> list[str]:
        """Return the cached signatures of `image`, or compute one from its voxels."""
        return self._digests.get_file_digests(image, lambda: compute_scan_signature(read_scan(image).voxels))

    @cached_property
    def _digests(self) -> DigestCache:
        return DigestCache(self.directory)

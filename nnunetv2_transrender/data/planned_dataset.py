"""A dataset in nnU-Net's directories: its plans, its folds and its preprocessed cases."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from isal.isal_zlib import crc32

from nnunetv2_transrender.data.cases import Case
from nnunetv2_transrender.data.channels import get_channel_keys, parse_channels
from nnunetv2_transrender.data.dataset import Dataset
from nnunetv2_transrender.data.digests import DigestCache
from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.folders import DEFAULT_PLANS, get_nnunet_directory, model_folder
from nnunetv2_transrender.imaging.io import ImageSource
from nnunetv2_transrender.imaging.signatures import compute_scan_signature
from nnunetv2_transrender.imaging.volume import ImageError
from nnunetv2_transrender.nnunet_compat import find_properties_file, list_preprocessed_cases, load_preprocessed_case
from nnunetv2_transrender.utils.files import read_json, write_json

if TYPE_CHECKING:
    from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager

FOLDS = 5
NNUNET_SEED = 12345
SPLITS_FILE = "splits_final.json"
CONVERTER_MARK = {"converted_by": "transrender-convert"}


class PlannedDataset(Dataset):
    """The training cases of the dataset that `plans_file` plans. `directory` is the raw data's, or None if absent."""

    def __init__(self, plans_file: Path) -> None:
        self.plans_file, self.preprocessed = plans_file, plans_file.parent
        self.references = self.preprocessed / "gt_segmentations"
        raw = get_nnunet_directory("raw")
        super().__init__(None, raw / self.name if raw and (raw / self.name).is_dir() else None)

    @classmethod
    def from_name(cls, name: str, plans: str = DEFAULT_PLANS) -> "PlannedDataset":
        """Open the dataset `name` under nnUNet_preprocessed."""
        if not (root := get_nnunet_directory("preprocessed")):
            raise TransRenderError(f"Set nnUNet_preprocessed: this needs the preprocessed data of {name}.")
        return cls(root / name / f"{plans}.json")

    @property
    def name(self) -> str:
        """The name of the dataset, such as "Dataset001_ISLES"."""
        return self.preprocessed.name

    @property
    def results(self) -> Path:
        """The dataset's directory under nnUNet_results."""
        return model_folder(self.name).parent

    @cached_property
    def cases(self) -> list[Case]:  # type: ignore[override]
        """The preprocessed cases, with those of their raw scans and masks that exist."""
        description, cases = self.description, []
        keys = get_channel_keys([name for name, _ in parse_channels(description)])
        for name in self.names:
            listed = description.get("dataset", {}).get(name, {}).get("images")
            files = listed or [f"imagesTr/{name}_{index:04d}{self._file_suffix}" for index in range(len(keys))]
            paths = [self.directory / os.path.expandvars(file) for file in files] if self.directory else []
            scans = {key: path for key, path in zip(keys, paths, strict=False) if path.exists()}
            mask = self.get_reference_path(name)
            cases.append(Case(name, scans, mask if mask.exists() else None, aligned=True))
        return self._add_table_columns(cases)

    @property
    def sites(self) -> dict[str, int]:
        """The site index of each case that has a site."""
        sites = {case.name: case.site.casefold() for case in self.cases if case.site}
        indices = {site: index for index, site in enumerate(sorted(set(sites.values())))}
        return {case: indices[site] for case, site in sites.items()}

    @property
    def names(self) -> list[str]:
        """The names of the cases that nnU-Net has preprocessed so far."""
        return sorted(set().union(*map(list_preprocessed_cases, self.preprocessed.glob("*/"))))

    @property
    def description(self) -> dict[str, Any]:
        """The content of dataset.json."""
        if not (file := self.find_file("dataset.json")):
            raise TransRenderError(f"There is no {self.name}/dataset.json under nnUNet_raw or nnUNet_preprocessed.")
        return read_json(file)

    @property
    def plans(self) -> "PlansManager":
        """The plans, read again on each access."""
        from nnunetv2.utilities.plans_handling.plans_handler import PlansManager  # it loads torch

        return PlansManager(read_json(self.plans_file))

    def get_configuration(self, name: str = "2d") -> "ConfigurationManager":
        """Return the configuration `name`. Raise `TransRenderError` if the plans lack it."""
        if name not in (plans := self.plans).available_configurations:
            raise TransRenderError(f"{self.plans_file} has no {name} configuration.")
        return plans.get_configuration(name)

    @property
    def splits(self) -> list[dict[str, list[str]]]:
        """The folds in splits_final.json, or else nnU-Net's random folds unless the dataset was converted."""
        if file := self.find_file(SPLITS_FILE):
            return read_json(file)
        if was_converted(self.description):
            raise TransRenderError(
                f"{self.preprocessed} has no {SPLITS_FILE}, and random folds could put a patient on both sides. "
                "Copy it from the converted dataset. If that has none, as it holds one patient, train the fold `all`."
            )
        if len(names := self.names) < FOLDS:
            raise TransRenderError(f"{len(names)} cases are too few for {FOLDS} folds. Train the fold `all` instead.")
        from nnunetv2.utilities.crossval_split import generate_crossval_split  # scikit-learn takes a second to load

        return generate_crossval_split(names, NNUNET_SEED, FOLDS)

    @property
    def fold_count(self) -> int:
        """The number of folds in splits_final.json, or `FOLDS` without that file."""
        return len(read_json(file)) if (file := self.find_file(SPLITS_FILE)) else FOLDS

    def get_split(self, fold: int) -> dict[str, list[str]]:
        """Return the "train" and "val" cases of `fold`. Raise if out of range, where nnU-Net would split at random."""
        if not 0 <= fold < len(splits := self.splits):
            raise TransRenderError(f"{self.name} has folds 0 to {len(splits) - 1}, so there is no fold {fold}.")
        return splits[fold]

    def write_splits(self) -> None:
        """Write splits_final.json if missing. Unlike nnU-Net's write this is atomic, as folds may start at once."""
        if not (self.preprocessed / SPLITS_FILE).exists():
            write_json(self.preprocessed / SPLITS_FILE, self.splits)

    def get_reference_path(self, case: str) -> Path:
        """Return the path of the reference mask of `case`."""
        return self.references / f"{case}{self._file_suffix}"

    def require_references(self, cases: Iterable[str]) -> None:
        """Raise `TransRenderError` if one of `cases` lacks the mask that the final validation will need."""
        if missing := [case for case in cases if not self.get_reference_path(case).is_file()]:
            raise TransRenderError(
                f"{self.references} lacks the masks of {len(missing)} validation cases, such as {missing[0]}, so the "
                "fold could not be scored. Copy them from the raw dataset's labelsTr, or run "
                "`nnUNetv2_preprocess -d ID -c 2d` again."
            )

    def find_file(self, name: str) -> Path | None:
        """Return the file `name` in the preprocessed directory, or else in the raw one, or None."""
        directories = filter(None, (self.preprocessed, self.directory))
        return next((path for directory in directories if (path := directory / name).exists()), None)

    def get_signatures(self, case: Case) -> tuple[str, ...]:
        """Return the signatures of the raw scans, or else of preprocessed ones that nnU-Net did not resample."""

        def compute_signatures(directory: Path) -> list[str]:
            scans, _, properties = load_preprocessed_case(open_preprocessed_dataset(directory), case.name)
            resampled = scans.shape[1:] != tuple(properties["shape_after_cropping_and_before_resampling"])
            return [] if resampled else [compute_scan_signature(channel) for channel in scans[:]]

        if case.scans:
            return super().get_signatures(case)
        for directory in sorted(self.preprocessed.glob("*/")):
            if find_properties_file(directory, case.name):
                key = f"scans {_get_case_cache_key(directory, case.name)}"
                if signatures := self.digests.get_or_compute(key, partial(compute_signatures, directory)):
                    return tuple(filter(None, signatures))
        return ()

    def get_preprocessing_time(self, configuration: str) -> float | None:
        """Return the modification time of the newest preprocessed case, or None if a case or mask is missing."""
        names, data = self.names, self.preprocessed / self.get_configuration(configuration).data_identifier
        labelled = (name for name in names if self.get_reference_path(name).exists())
        files = [file for name in labelled if (file := find_properties_file(data, name))]
        is_complete = len(files) == len(names) >= self.description["numTraining"]
        return max(file.stat().st_mtime for file in files) if is_complete else None

    def compute_data_digest(self, configuration: str) -> str:
        """Hash the voxels of `configuration`. Copying the data or preprocessing it again preserves the digest."""
        directory = self.preprocessed / self.get_configuration(configuration).data_identifier
        cases = {}
        for name in sorted(list_preprocessed_cases(directory)):
            key = f"voxels {_get_case_cache_key(directory, name)}"
            cases[name] = self.digests.get_or_compute(key, partial(_compute_case_checksums, directory, name))
        self.digests.save(self.preprocessed)
        return hashlib.sha256(repr(cases).encode()).hexdigest()[:16]

    @cached_property
    def _file_suffix(self) -> str:
        return self.description["file_ending"]

    @cached_property
    def digests(self) -> DigestCache:
        """The digest cache of the preprocessed and the raw directory."""
        return DigestCache(self.preprocessed, self.directory)

    def _read_voxels(self, image: ImageSource, channel: str | None) -> np.ndarray:
        try:
            return super()._read_voxels(image, channel)
        except ImageError:  # such as PNG, TIFF or 2D files, which nnU-Net has read all the same
            return self.plans.image_reader_writer_class().read_images([str(image)])[0][0]


def was_converted(dataset_json: Mapping[str, Any]) -> bool:
    """Return whether the converter wrote the dataset, whose folds by patient random ones must never replace."""
    return CONVERTER_MARK.items() <= dataset_json.items()


@cache
def open_preprocessed_dataset(directory: Path) -> Any:
    """Return nnU-Net's reader of the cases in `directory`. It is cached, as choosing it lists every file."""
    from nnunetv2.training.dataloading.nnunet_dataset import infer_dataset_class

    return infer_dataset_class(str(directory))(str(directory), [])


def _get_case_cache_key(directory: Path, case: str) -> str:
    """Return a cache key that changes whenever nnU-Net preprocesses `case` again."""
    properties_file = find_properties_file(directory, case)
    return f"{directory.name}/{case} {properties_file and properties_file.stat().st_mtime_ns}"


def _compute_case_checksums(directory: Path, name: str) -> list[str]:
    scans, mask, _ = load_preprocessed_case(open_preprocessed_dataset(directory), name)
    return [f"{crc32(np.ascontiguousarray(array[:]).data):08x}" for array in (scans, mask)]

"""The test set and the cross-validation folds, grouped by patient and stratified by lesion volume and site."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from dataset_conversion.case_writer import ConvertedCase
from dataset_conversion.collection import ConversionError
from nnunetv2_transrender.data.cases import assign_patient_indices
from nnunetv2_transrender.data.planned_dataset import FOLDS
from nnunetv2_transrender.imaging.signatures import group_by_shared_keys

VOLUME_BIN_COUNT = 8
BY_SITE_KEY = "folds_by_site"  # in dataset.json
TEST_SET, TRAINING_ONLY = "the test set", "training only"

CaseGroup = list[ConvertedCase]
Partition = int | str  # the index of the fold that validates a case, or `TEST_SET` or `TRAINING_ONLY`


@dataclass(frozen=True)
class SplitOptions:
    """The command's split options. `base_partitions` has the partition of each case of the base dataset, if any."""

    test_fraction: float = 0.0
    by_site: bool = False
    seed: int = 0
    base_partitions: Mapping[str, Partition] = field(default_factory=dict)


@dataclass(frozen=True)
class DatasetSplit:
    """The names of the test cases, and of each fold's validation cases."""

    test: list[str]
    folds: list[list[str]]  # fewer than five if there are fewer patients or sites, and none for a single patient
    by_site: bool = False

    @property
    def partitions(self) -> dict[str, Partition]:
        """The partition of each test or validation case, by name."""
        folds: dict[str, Partition] = {name: fold for fold, names in enumerate(self.folds) for name in names}
        return folds | dict.fromkeys(self.test, TEST_SET)


def group_converted_cases(cases: Sequence[ConvertedCase]) -> list[CaseGroup]:
    """Return one group per patient: the cases that are connected, transitively, by a subject ID or a duplicate scan."""
    signatures = [item.signatures + item.stripped_signatures for item in cases]
    return _group_by_id(cases, assign_patient_indices([item.case.to_case() for item in cases], signatures))


def make_split(patients: Sequence[CaseGroup], options: SplitOptions) -> DatasetSplit:
    """Split the cases that have masks. A patient with an unreviewed prediction as a mask is used for training only."""
    rng = np.random.default_rng(options.seed)
    groups = [group for patient in patients if (group := [case for case in patient if case.lesion_ml is not None])]
    if options.base_partitions:
        return _extend_split(groups, options, rng)
    groups = [group for group in groups if not any(case.unreviewed for case in group)]
    groups, test = _split_train_test(groups, options.test_fraction, rng)
    if options.by_site:
        groups = _group_by_site(groups)
    if len(groups) < 2:
        return DatasetSplit(_sort_case_names(test), [])
    quotas = [len(part) for part in np.array_split(np.arange(sum(map(len, groups))), min(FOLDS, len(groups)))]
    folds = _assign_groups(groups, quotas, rng)
    return DatasetSplit(_sort_case_names(test), list(map(_sort_case_names, folds)), options.by_site)


def _extend_split(groups: Sequence[CaseGroup], options: SplitOptions, rng: np.random.Generator) -> DatasetSplit:
    """Keep the base dataset's partitions. Add each new case to that of its patient or site, or to the smallest fold."""
    by_partition: dict[Partition | None, list[CaseGroup]] = defaultdict(list)
    for group in groups:
        by_partition[_get_base_partition(group, options.base_partitions, "patient")].append(group)
    new_groups, test = _split_train_test(by_partition[None], options.test_fraction, rng)
    base_folds = [partition for partition in by_partition if isinstance(partition, int)]
    validation = [group for index in base_folds for group in by_partition[index]] + new_groups
    folds: list[list[CaseGroup]] = [[] for _ in range(max([FOLDS, *(index + 1 for index in base_folds)]))]
    unassigned: list[CaseGroup] = []
    for group in _group_by_site(validation) if options.by_site else validation:
        fold = _get_base_partition(group, options.base_partitions, "site")
        (folds[fold] if isinstance(fold, int) else unassigned).append(group)
    sizes = [sum(map(len, fold)) for fold in folds]
    # In this order, groups of similar lesion volume go to different folds.
    for group in sorted(unassigned, key=lambda group: (-len(group), -sum(case.lesion_ml or 0 for case in group))):
        folds[smallest := sizes.index(min(sizes))].append(group)
        sizes[smallest] += len(group)
    test_names = _sort_case_names(by_partition[TEST_SET] + test)
    return DatasetSplit(test_names, [_sort_case_names(fold) for fold in folds if fold], options.by_site)


def _get_base_partition(group: CaseGroup, partitions: Mapping[str, Partition], group_kind: str) -> Partition | None:
    """Return the partition of `group` in the base dataset, if any. Raise `ConversionError` if it spans several."""
    examples = {partitions[item.case.name]: item.case.name for item in group if item.case.name in partitions}
    if len(examples) > 1:
        conflicts = (f"{name} in {f'fold {key}' if isinstance(key, int) else key}" for key, name in examples.items())
        raise ConversionError(
            f"these cases belong to one {group_kind}, but the dataset to extend has {' and '.join(conflicts)}. Its "
            "models have data leakage, so convert without --extend, and start from a model trained on none of them"
        )
    return next(iter(examples), None)


def _split_train_test(groups: list[CaseGroup], test_fraction: float, rng: np.random.Generator) -> list[list[CaseGroup]]:
    """Return the training groups and the test groups, which hold about `test_fraction` of the cases."""
    if not test_fraction:
        return [groups, []]
    if len(groups) < 2:
        raise ConversionError("--test-share needs at least two subjects whose masks are not unreviewed predictions")
    case_count = sum(map(len, groups))
    test_count = min(max(1, round(test_fraction * case_count)), case_count - 1)
    return _assign_groups(groups, [case_count - test_count, test_count], rng)


def _group_by_site(patients: Sequence[CaseGroup]) -> list[CaseGroup]:
    """Return one group per site, merging sites that share a patient."""
    cases = [item for patient in patients for item in patient]
    keys = [[item.case.site.casefold(), index] for index, patient in enumerate(patients) for item in patient]
    if len(sites := _group_by_id(cases, group_by_shared_keys(keys))) < 2:
        raise ConversionError("--folds-by-site needs at least two sites that share no patient")
    return sites


def _group_by_id(cases: Sequence[ConvertedCase], group_ids: Sequence[int]) -> list[CaseGroup]:
    groups: dict[int, CaseGroup] = {}
    for case, group_id in zip(cases, group_ids, strict=True):
        groups.setdefault(group_id, []).append(case)
    return list(groups.values())


def _assign_groups(groups: list[CaseGroup], quotas: Sequence[int], rng: np.random.Generator) -> list[list[CaseGroup]]:
    """Assign `groups` greedily to partitions of about `quotas` cases, balancing the strata of `_count_strata`."""
    strata = _count_strata(groups)
    sizes = np.array([len(group) for group in groups])
    volume_bins = strata[:, :VOLUME_BIN_COUNT].argmax(axis=1)
    # Large groups and large lesions go first, while later groups can still compensate for them.
    order = np.lexsort((rng.permutation(len(groups)), -volume_bins, -sizes))

    partitions: list[list[CaseGroup]] = [[] for _ in quotas]
    counts = np.zeros((len(quotas), strata.shape[1]))
    capacity = np.array(quotas)
    for assigned_count, index in enumerate(order):
        is_empty = np.array([not partition for partition in partitions])
        has_capacity = capacity >= min(sizes[index], capacity.max())
        allowed = is_empty if is_empty.sum() == len(groups) - assigned_count else has_capacity
        # The increase of sum(counts² / quota), which is minimal when every partition has each stratum in proportion.
        cost = (counts + strata[index] / 2) @ strata[index] / quotas
        selected = int(np.where(allowed, cost, np.inf).argmin())
        partitions[selected].append(groups[index])
        counts[selected] += strata[index]
        capacity[selected] -= sizes[index]
    return partitions


def _count_strata(groups: Sequence[CaseGroup]) -> np.ndarray:
    """Return a (groups, bins + sites + 1) array of case counts: per lesion volume quantile, per site, and in total."""
    cases = [item for group in groups for item in group]
    rows = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    volumes = np.array([item.lesion_ml for item in cases])
    bins = np.searchsorted(np.sort(volumes), volumes) * VOLUME_BIN_COUNT // len(cases)
    sites, site_indices = np.unique([item.case.site.casefold() for item in cases], return_inverse=True)
    counts = np.zeros((len(groups), VOLUME_BIN_COUNT + len(sites)))
    np.add.at(counts, (rows, bins), 1)
    np.add.at(counts, (rows, VOLUME_BIN_COUNT + site_indices), 1)
    return np.column_stack([counts, np.bincount(rows)])


def _sort_case_names(groups: Iterable[CaseGroup]) -> list[str]:
    return sorted(item.case.name for group in groups for item in group)

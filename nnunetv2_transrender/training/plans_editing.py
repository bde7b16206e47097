"""Adding and editing the plans configurations that carry TransRender's settings."""

import hashlib
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunetv2_transrender.data.channels import parse_channels
from nnunetv2_transrender.data.planned_dataset import PlannedDataset
from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.models.record import ModelRecord
from nnunetv2_transrender.network import building
from nnunetv2_transrender.settings import (
    ARCHITECTURE_SETTINGS,
    FAST_ENCODER,
    FAST_SETTINGS,
    NO_PRETRAINING,
    SETTINGS_KEY,
    TRANSRENDER,
    Settings,
    get_setting_overrides,
    get_settings,
    validate_setting_names,
)
from nnunetv2_transrender.training.fine_tuning import match_channels_by_name, read_parent_record
from nnunetv2_transrender.utils.files import read_json, write_json
from nnunetv2_transrender.utils.parallel import count_usable_cores

logger = logging.getLogger(__name__)

BASE_CONFIGURATION = "2d"
SLAB_CONFIGURATION = "2p5d"
FAST_CONFIGURATION = "fast"
CONTEXT_RADIUS_MM = 4.0
MAX_DEFAULT_CONTEXT = 2
# nnU-Net weights a slab by a Gaussian. At this depth the slices that lack context get a negligible weight.
MIN_SLAB_DEPTH = 16
SLAB_DEPTH_PER_CONTEXT = 8
NORMALISATION_KEYS = ("normalization_schemes", "use_mask_for_norm")
PREPROCESSING_KEYS = ("spacing", *NORMALISATION_KEYS)
PARENT_DATA_TAG = "_parent_"  # in the identifier of data that is preprocessed like a parent's
SPACING_TOLERANCE = 0.1  # relative; augmentation scales slices by more than this
MAX_PROCESSES, CASES_PER_PROCESS = 8, 32  # of preprocessing; each process takes seconds to start


def edit_configuration(
    plans_file: Path,
    name: str,
    changes: Mapping[str, Any],
    base: str = BASE_CONFIGURATION,
    *,
    match_parent: bool = False,
) -> Settings:
    """Apply `changes` to the configuration `name`, which inherits from `base` if new, and return its settings.

    A value of None restores the default. With `match_parent`, a new `start_from` also brings the parent's context and
    preprocessing. An invalid name or setting raises `TransRenderError` before any write.
    """
    if not re.fullmatch(r"[A-Za-z0-9]+([_.-][A-Za-z0-9]+)*", name):
        raise TransRenderError(
            f"{name!r} cannot name a configuration: it becomes part of a directory name that nnU-Net splits at '__'. "
            "Use letters and digits, joined by single '_', '-' or '.'."
        )
    plans = _read_plans(plans_file)
    manager = PlansManager(plans)
    is_new = name not in plans["configurations"]
    current = manager.get_configuration(base if is_new else name).configuration
    entry = plans["configurations"].setdefault(name, {"inherits_from": base})

    overrides = get_setting_overrides(current)
    if is_new and name == SLAB_CONFIGURATION:
        overrides["context"] = choose_context(manager.original_median_spacing_after_transp[0])
    validate_setting_names(changes)
    if is_new and (named := _get_name_defaults(name, changes, overrides)):
        if overrides.get("pretrained") != NO_PRETRAINING:
            overrides["pretrained"] = None  # 2d's are another backbone's weights
        changes = named | dict(changes)
    entry[SETTINGS_KEY] = {key: value for key, value in (overrides | dict(changes)).items() if value is not None}
    configured = Settings.from_mapping(entry[SETTINGS_KEY])
    if changes.keys() & {"start_from", *ARCHITECTURE_SETTINGS} and (parent := _read_parent(configured, overrides)):
        entry[SETTINGS_KEY] |= _inherit_architecture(configured, parent.settings, changes)
        if match_parent and changes.get("start_from"):
            has_context = changes.get("context") is not None or "context" in get_setting_overrides(current)
            _match_parent(entry, name, parent, PlannedDataset(plans_file), has_context)

    required_context = building.get_required_context(Settings.from_mapping(entry[SETTINGS_KEY]).network)
    if required_context is not None and changes.get("context") is None:
        entry[SETTINGS_KEY]["context"] = required_context
    settings = Settings.from_mapping(entry[SETTINGS_KEY])
    building.validate_network_settings(settings)

    context = settings.context
    if context and name == BASE_CONFIGURATION:
        raise TransRenderError(
            f"context={context} is invalid for configuration '2d', which nnU-Net's trainers share. "
            f"Use --name {SLAB_CONFIGURATION}."
        )
    patch_size = (current | entry)["patch_size"]
    if context != get_setting_overrides(current).get("context", 0) or patch_size != current["patch_size"]:
        depth = [max(MIN_SLAB_DEPTH, SLAB_DEPTH_PER_CONTEXT * context)] if context else []
        entry["patch_size"] = depth + patch_size[-2:]

    settings = get_settings(current | entry)
    write_json(plans_file, plans)
    return settings


def preprocess_for_parent(plans_file: Path, name: str) -> None:
    """Run nnU-Net's preprocessing for the configuration `name`, unless its data is complete or the raw data absent."""
    dataset = PlannedDataset(plans_file)
    if dataset.directory and dataset.get_preprocessing_time(name) is None:
        from nnunetv2.experiment_planning.plan_and_preprocess_api import preprocess_dataset

        process_count = min(
            count_usable_cores(), MAX_PROCESSES, 1 + dataset.description["numTraining"] // CASES_PER_PROCESS
        )
        preprocess_dataset(int(dataset.name.removeprefix("Dataset")[:3]), plans_file.stem, [name], [process_count])


def choose_context(slice_spacing_mm: float) -> int:
    """Return the number of slices per side within `CONTEXT_RADIUS_MM`, from 1 to `MAX_DEFAULT_CONTEXT`."""
    return min(max(round(CONTEXT_RADIUS_MM / slice_spacing_mm), 1), MAX_DEFAULT_CONTEXT)


def _get_name_defaults(name: str, changes: Mapping[str, Any], inherited: Mapping[str, Any]) -> dict[str, Any]:
    """Return the architecture that a new configuration's `name` implies, unless `changes` choose one."""
    if name == FAST_CONFIGURATION:
        has_parent = changes.get("start_from", inherited.get("start_from"))  # it determines the decoder and context
        return {"encoder": FAST_ENCODER} if has_parent else FAST_SETTINGS
    return {} if changes.keys() & ARCHITECTURE_SETTINGS else building.get_named_architecture(name)


def _read_parent(settings: Settings, previous: Mapping[str, Any]) -> ModelRecord | None:
    """Return the record of `settings.start_from`, if it is set. Only a `previous` parent may be missing."""
    try:
        return read_parent_record(Path(settings.start_from)) if settings.start_from else None
    except TransRenderError:
        if settings.start_from != previous.get("start_from"):
            raise
        return None  # a finished training no longer needs its parent


def _inherit_architecture(settings: Settings, parent: Settings, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings to take from `parent`. Raise `TransRenderError` if `changes` set another architecture."""
    keys = ARCHITECTURE_SETTINGS if parent.network == TRANSRENDER else ("network",)
    inherited = {key: getattr(parent, key) for key in keys if getattr(parent, key) != getattr(settings, key)}
    for key, value in inherited.items():
        if changes.get(key) is not None:
            raise TransRenderError(
                f"{key}={changes[key]} conflicts with start_from={settings.start_from}, which has {key}={value}. "
                f"Set {key}={value}, or start_from=default."
            )
    if "network" in inherited:
        building.require_trusted_module(parent)  # the parent's files have named it, and the user has not
    if parent.channel_dropout and "channel_dropout" not in settings.model_fields_set:
        inherited["channel_dropout"] = parent.channel_dropout
    return inherited


def _match_parent(
    entry: dict[str, Any], name: str, parent: ModelRecord, dataset: PlannedDataset, has_context: bool
) -> None:
    """Give the `entry` of `name` the context, patch size and preprocessing of `parent`, or warn that it cannot."""
    context = 0 if has_context else parent.settings.context
    sources = match_channels_by_name(parent.channel_names, [key for key, _ in parse_channels(dataset.description)])
    # With no channel in common, the parent's scans were of another kind, and their preparation says nothing.
    is_same_kind = set(sources) != {None}
    preprocessing = _get_parent_preprocessing(parent, sources, dataset) if is_same_kind else {}
    if name == BASE_CONFIGURATION:
        if context or preprocessing:
            logger.warning(
                "Warning: nnU-Net's trainers share 2d, so it cannot take the parent's spacing, normalisation and "
                "neighbouring slices. To keep those, fine-tune a new configuration, such as --name fine_tuned."
            )
        return
    if context:
        entry[SETTINGS_KEY]["context"] = context
    has_own_data = PARENT_DATA_TAG not in entry.get("data_identifier", PARENT_DATA_TAG)
    if is_same_kind and not has_own_data:
        for key in ("data_identifier", *PREPROCESSING_KEYS):  # an earlier parent's
            entry.pop(key, None)
        entry.update(preprocessing, patch_size=parent.planned["patch_size"][-2:])
        if parent.plans["transpose_forward"][0] != dataset.plans.transpose_forward[0]:
            logger.warning("Warning: nnU-Net has planned slices in another plane than the parent's.")


def _get_parent_preprocessing(
    parent: ModelRecord, sources: Sequence[int | None], dataset: PlannedDataset
) -> dict[str, Any]:
    """Return the parent's `PREPROCESSING_KEYS` and a data identifier, or nothing if 2d's data is equivalent.

    `sources` has the parent's index of each channel. A new channel keeps its planned normalisation.
    """
    planned, inherited = dataset.get_configuration(BASE_CONFIGURATION).configuration, parent.planned
    values = {
        key: [own if index is None else inherited[key][index] for own, index in zip(planned[key], sources, strict=True)]
        for key in NORMALISATION_KEYS
    }
    if all(values[key] == planned[key] for key in values) and np.allclose(
        planned["spacing"], parent.spacing, rtol=SPACING_TOLERANCE
    ):
        return {}
    values["spacing"] = parent.spacing
    digest = hashlib.sha256(repr(values).encode()).hexdigest()[:8]  # so that no other parent's data is reused
    return values | {"data_identifier": f"{dataset.plans_file.stem}{PARENT_DATA_TAG}{digest}"}


def _read_plans(plans_file: Path) -> dict[str, Any]:
    if not plans_file.is_file():
        raise TransRenderError(f"{plans_file} does not exist. Run nnUNetv2_plan_and_preprocess first.")
    plans = read_json(plans_file)
    if BASE_CONFIGURATION not in plans["configurations"]:
        raise TransRenderError(f"{plans_file} has no {BASE_CONFIGURATION} configuration to build on.")
    return plans

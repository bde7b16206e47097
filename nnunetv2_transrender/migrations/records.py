"""Conversion of older model records, case fingerprints and tunings to the current format."""

import hashlib
from collections.abc import Iterable
from typing import Any

from nnunetv2_transrender.data.cases import Case, normalize_subject_id
from nnunetv2_transrender.settings import SETTINGS_KEY, Settings

LEGACY_SETTINGS = {"slice_dice": 0.0, "start_from": None, "shading": 0.0, "network": "transrender", "skull": "parent"}
"""The values with which models were trained before each setting existed."""


def extract_legacy_record(checkpoint: dict[str, Any]) -> dict[str, Any] | None:
    """Return the arguments of `ModelRecord.from_plans` for formats 1 and 2, which had no record, or else None."""
    if (section := checkpoint[SETTINGS_KEY])["format_version"] >= 3:
        return None
    arguments = checkpoint["init_args"]
    return {key: arguments[key] for key in ("plans", "configuration", "dataset_json")} | {
        "trainer": checkpoint["trainer_name"],
        "fold": str(arguments["fold"]),
        "settings": Settings.from_mapping(LEGACY_SETTINGS | section["settings"]),
        "seen": migrate_case_names(section["training_cases"], arguments["plans"]["dataset_name"]),
    }


def migrate_record(record: dict[str, Any]) -> dict[str, Any]:
    """Convert a record of format 3 or later. Format 5 changed only the checkpoint around the record."""
    if record.get("format_version") != 3:
        return record
    return record | {"settings": LEGACY_SETTINGS | record["settings"], "seen": migrate_fingerprints(record["seen"])}


def migrate_tuning(tuning: Any) -> Any:
    """Fill in the `folds` of a 0.3.0 tuning with all folds trained by then. Leave malformed input to validation."""
    if isinstance(tuning, dict) and isinstance(weights := tuning.get("weights"), dict):
        return tuning | {"folds": tuning.get("folds") or list(weights)}
    return tuning


def migrate_case_names(names: Iterable[str], dataset: str) -> list[dict[str, Any]]:
    """Return the fingerprints of cases of which only the `names` were stored."""
    return [{"name": name, "patient": hash_patient_keys(Case(name).patient_keys), "dataset": dataset} for name in names]


def migrate_fingerprints(seen: dict[str, Any]) -> list[dict[str, Any]]:
    """Convert the training cases of format 3, which stored names and groups as plain text, and subjects hashed."""
    fingerprints = []
    for stored in seen["cases"]:
        case = Case(stored["name"], columns={"group": stored["group"]})
        other_keys = hash_patient_keys(case.patient_keys - {normalize_subject_id(case.subject)})
        fingerprints.append(stored | {"patient": (stored["subject"], *other_keys)})
    return fingerprints


def hash_patient_keys(patient_keys: Iterable[str]) -> tuple[str, ...]:
    """Hash the sorted keys as format 3 did. Later formats pseudonymize these guessable hashes, to stay comparable."""
    return tuple(hashlib.sha256(key.encode(errors="replace")).hexdigest()[:16] for key in sorted(patient_keys))

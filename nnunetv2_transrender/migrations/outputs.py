"""Conversion of the mask and report directories of earlier releases.

0.3.0 kept a file for each model in `models/`. Up to 0.4.1, a mask had no provenance header, and only a file digest.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from nnunetv2_transrender.imaging.formats import get_image_suffix
from nnunetv2_transrender.imaging.io import read_volume, write_mask
from nnunetv2_transrender.imaging.mask_values import convert_to_labels
from nnunetv2_transrender.imaging.volume import ImageError
from nnunetv2_transrender.migrations.records import migrate_fingerprints
from nnunetv2_transrender.utils.files import compute_file_digest, read_json


def migrate_provenance(stored: Any, metadata_directory: Path) -> list[dict[str, Any]]:
    """Return a case's provenance records with their model inlined. A mask whose model file is missing has none."""
    if isinstance(stored, list):
        return stored
    if not (file := metadata_directory / "models" / f"{stored['model']}.json").exists():
        return []
    model = read_json(file)
    name, _, tuning = model["name"].removesuffix(")").partition(" (tuned: ")
    return [stored | {"model": {"id": model["id"], "name": name, "tuning": tuning, "folds": model["folds"]}}]


def matches_legacy_digest(mask: Path, recorded_name: str, digest: str) -> bool:
    """Return whether `mask` has the file `digest`, as it is or when written again as `recorded_name`.

    The writer is deterministic, so this undoes a change of compression or data type.
    """
    if not mask.is_file():
        return False
    if compute_file_digest(mask) == digest:
        return True
    if not get_image_suffix(mask.name):
        return False
    with tempfile.TemporaryDirectory() as directory:
        try:
            volume, rewritten = read_volume(mask), Path(directory, Path(recorded_name).name)
            labels, present = convert_to_labels(volume.voxels)
            write_mask(rewritten, labels.astype(np.min_scalar_type(max(present, default=0))), volume)
        except ImageError:
            return False
        return compute_file_digest(rewritten) == digest


def read_legacy_fingerprints(metadata_directory: Path, model_id: str) -> list[dict[str, Any]] | None:
    """Return the fingerprints of a model's training cases, or None if it has no model file."""
    file = metadata_directory / "models" / f"{model_id}.json"
    return migrate_fingerprints(read_json(file)["seen"]) if file.exists() else None


def consume_legacy_models(metadata_directory: Path) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    """Yield each model file's ID and training fingerprints, and delete the file once the caller has handled them."""
    for file in list(metadata_directory.glob("models/[!.]*.json")):
        yield file.stem, read_legacy_fingerprints(metadata_directory, file.stem) or []
        file.unlink(missing_ok=True)


def migrate_manifest(stored: dict[str, str | None] | list[str]) -> dict[str, str | None]:
    """Return a report's digests by path. A plain list of paths gives None for each digest."""
    return stored if isinstance(stored, dict) else dict.fromkeys(stored)

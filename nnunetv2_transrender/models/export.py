"""Export of a model as an anonymised zip in nnU-Net's layout. Only allow-listed content is included."""

import json
import secrets
import tempfile
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from nnunetv2_transrender.data.channels import ALIGNMENT_KEY, STRIPPED_KEY
from nnunetv2_transrender.data.dataset import SIMULATED_KEY
from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.models.card import CARD_KEY, build_card_metadata, describe_model
from nnunetv2_transrender.models.checkpoint import FINAL, read_checkpoint_digest
from nnunetv2_transrender.models.lookup import tag_model_name
from nnunetv2_transrender.models.record import ModelRecord
from nnunetv2_transrender.models.trained_model import TUNING_KEY, TrainedModel
from nnunetv2_transrender.models.training_cases import SecretKeys, read_secret_keys
from nnunetv2_transrender.settings import get_path_basenames, strip_plans_paths
from nnunetv2_transrender.utils.files import stage_output

CARD_FILE = "model_card.txt"
# A dataset.json may also list its cases, and hold any text.
DATASET_KEYS = {
    *("channel_names", "modality", "labels", "regions_class_order", "numTraining", "file_ending"),
    *("overwrite_image_reader_writer", ALIGNMENT_KEY, STRIPPED_KEY, SIMULATED_KEY, "release", "citation"),
}


def export_model(model: TrainedModel, file: Path, licence: str = "") -> None:
    """Write `model` to the zip `file`, without case names, subjects, per-case scores, paths or host names."""
    if file.suffix.lower() != ".zip":
        raise TransRenderError(f"The output file must end in .zip, but is {file}.")
    checkpoints = model.read_checkpoints()
    keys = read_secret_keys(model.directory) or {secrets.token_hex(4): secrets.token_hex(32)}
    records = {fold: _anonymize_record(checkpoint.record, keys) for fold, checkpoint in checkpoints.items()}
    first = next(iter(records.values()))
    name, tuning = first.name.rpartition("/")[0], model.read_tuning()[0]
    directory = tag_model_name(name, model.compute_identity(name, str(tuning.point) if tuning else "").id)
    dataset_json = first.dataset_json | {CARD_KEY: build_card_metadata(model, licence)}
    if tuning:
        dataset_json[TUNING_KEY] = tuning.model_dump(mode="json") | {"checkpoint": FINAL}

    file.parent.mkdir(parents=True, exist_ok=True)
    with (
        stage_output(file) as partial,
        zipfile.ZipFile(partial, "w") as archive,  # weights hardly compress
        tempfile.TemporaryDirectory() as staging,
    ):
        archive.writestr(f"{directory}/{CARD_FILE}", describe_model(model, licence, Path(directory)))
        for file_name, content in (("dataset.json", dataset_json), ("plans.json", first.plans)):
            archive.writestr(f"{directory}/{file_name}", json.dumps(content, indent=4))
        for fold, record in records.items():
            checkpoint = replace(checkpoints[fold], record=record, iteration_in_epoch=0)
            checkpoint.save(packed := Path(staging, FINAL), read_checkpoint_digest(model.folds[fold]))
            archive.write(packed, f"{directory}/fold_{fold}/{FINAL}")


def _anonymize_record(record: ModelRecord, keys: SecretKeys) -> ModelRecord:
    """Return `record` without paths or free text, and with every training case pseudonymized."""
    changes: dict[str, Any] = {
        "settings": record.settings.model_copy(update=get_path_basenames(record.settings.model_dump())),
        "plans": strip_plans_paths(record.plans),
        "dataset_json": {key: value for key, value in record.dataset_json.items() if key in DATASET_KEYS},
        "seen": tuple(case.pseudonymize(min(keys), keys) for case in record.seen),
    }
    return record.model_copy(update=changes)

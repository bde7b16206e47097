"""The layout of a fold's checkpoint, in either of nnU-Net's file formats.

Loading a checkpoint never runs code from the file, and torch is imported only to load or save one.
"""

import hashlib
import io
import json
import pickle
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from isal.isal_zlib import crc32
from safetensors import SafetensorError

from nnunetv2_transrender import nnunet_compat
from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.migrations.records import extract_legacy_record
from nnunetv2_transrender.models.record import FORMAT_VERSION, RECORD_FILE, ModelRecord, parse_record
from nnunetv2_transrender.nnunet_compat import CHECKPOINT_SUFFIX, SAFETENSORS, find_checkpoint, list_checkpoints
from nnunetv2_transrender.settings import SETTINGS_KEY
from nnunetv2_transrender.utils.files import compute_file_digest, read_json, stage_output

if TYPE_CHECKING:
    from torch import Tensor

BEST, LATEST, FINAL = (f"checkpoint_{name}{CHECKPOINT_SUFFIX}" for name in ("best", "latest", "final"))
DIGEST_LENGTH = 16
_WEIGHTS_KEY = "network_weights"
_PREDICTION_KEYS = ("trainer_name", "init_args", "inference_allowed_mirroring_axes")
_METADATA_KEYS = (*_PREDICTION_KEYS, "logging", "_best_ema", "current_epoch", SETTINGS_KEY)
_TRAINING_STATE_KEYS = ("optimizer_state", "grad_scaler_state")


class OtherTrainerError(TransRenderError):
    """Raised when a valid checkpoint has no `transrender` key."""


@dataclass(frozen=True)
class Checkpoint:
    """A fold's weights and record, and the state from which its training resumes."""

    record: ModelRecord
    weights: Mapping[str, "Tensor"] = field(repr=False)
    mirror_axes: tuple[int, ...] | None
    epoch: int
    """The number of finished epochs."""
    iteration_in_epoch: int
    history: dict[str, Any] = field(repr=False)
    """The state of nnU-Net's logger."""
    best_ema_dice: float | None
    optimizer_state: dict[str, Any] | None = field(default=None, repr=False)
    grad_scaler_state: dict[str, Any] | None = None

    @classmethod
    def from_path(cls, path: Path, resumable: bool = False) -> "Checkpoint":
        """Load `path`, or its alias in the other file format, and verify the checksums of its weights.

        With `resumable`, the optimiser's state is loaded too. Without it, the weights of a .pth file are memory-mapped,
        so the file stays open while they live. Raises OtherTrainerError for another trainer's checkpoint, and
        TransRenderError for a file that is missing, corrupt, unsafe or of a newer format.
        """
        path = find_checkpoint(path) or path
        keys = (_WEIGHTS_KEY, *_METADATA_KEYS, *(_TRAINING_STATE_KEYS if resumable else ()))
        content = _load_content(path, keys, mmap=not resumable)
        record = _extract_record(content, path)
        _require_intact_weights(path, content)
        return cls(
            record,
            content[_WEIGHTS_KEY],
            content["inference_allowed_mirroring_axes"],
            content["current_epoch"],
            content[SETTINGS_KEY]["iteration_in_epoch"],
            content["logging"],
            content["_best_ema"],
            *(content.get(key) if resumable else None for key in _TRAINING_STATE_KEYS),
        )

    def save(self, path: Path, digest: str | None = None) -> None:
        """Write the checkpoint atomically to `path`, in the file format that its suffix names.

        `digest` identifies the weights in model IDs and tunings. It defaults to their checksum, and a copy passes its
        original's.
        """
        record, checksum = self.record, _compute_checksum(self.weights)
        content = {
            _WEIGHTS_KEY: self.weights,
            "trainer_name": record.trainer,
            "init_args": {
                "plans": record.plans,
                "configuration": record.configuration,
                "fold": int(record.fold) if record.fold.isdecimal() else record.fold,
                "dataset_json": record.dataset_json,
            },
            "inference_allowed_mirroring_axes": self.mirror_axes,
            "logging": self.history,
            "_best_ema": self.best_ema_dice,
            "current_epoch": self.epoch,
            SETTINGS_KEY: {
                "format_version": FORMAT_VERSION,
                "record": record.model_dump(mode="json"),
                "iteration_in_epoch": self.iteration_in_epoch,
                "checksum": checksum,
                "digest": digest or checksum,
            },
        }
        if self.optimizer_state is not None:
            content |= {key: getattr(self, key) for key in _TRAINING_STATE_KEYS}
        _save_content(content, path, digest or checksum)


@dataclass(frozen=True)
class StockCheckpoint:
    """What prediction needs from the checkpoint of a trainer that is not TransRender's, and so stores no record."""

    trainer: str
    configuration: str
    mirror_axes: tuple[int, ...] | None
    weights: Mapping[str, "Tensor"] = field(repr=False)

    @classmethod
    def from_path(cls, path: Path) -> "StockCheckpoint":
        """Load `path`. Raises TransRenderError for a file that is missing, corrupt, unsafe or not nnU-Net's."""
        # Not memory-mapped, since nnU-Net 2.8.1 overwrites its checkpoints in place.
        content = _load_content(path, (_WEIGHTS_KEY, *_PREDICTION_KEYS), mmap=False)
        try:
            trainer, configuration = content["trainer_name"], content["init_args"]["configuration"]
            weights = content[_WEIGHTS_KEY]
        except (KeyError, IndexError, TypeError):
            raise TransRenderError(f"{path} is not the checkpoint of an nnU-Net trainer.") from None
        _require_intact_weights(path, content)
        return cls(trainer, configuration, content.get("inference_allowed_mirroring_axes"), weights)

    def save(self, path: Path) -> None:
        """Write the checkpoint atomically to `path`, in the file format that its suffix names."""
        content = {
            _WEIGHTS_KEY: self.weights,
            "trainer_name": self.trainer,
            "init_args": {"configuration": self.configuration},
            "inference_allowed_mirroring_axes": self.mirror_axes,
        }
        _save_content(content, path, _compute_checksum(self.weights))


def read_checkpoint_digest(path: Path) -> str:
    """Return the digest that identifies the weights in `path`, without loading them or torch."""
    try:
        if path.suffix == SAFETENSORS:
            section = json.loads(nnunet_compat.read_safetensors_state(path)).get(SETTINGS_KEY, {})
            return section.get("digest") or compute_file_digest(path)[:DIGEST_LENGTH]
        with zipfile.ZipFile(path) as archive:
            return archive.comment.hex() or _hash_checksums([member.CRC for member in archive.infolist()])
    except (zipfile.BadZipFile, SafetensorError, ValueError):
        return "unreadable"  # loading the checkpoint reports the reason


def read_fold_record(fold_directory: Path) -> ModelRecord | None:
    """Return the record of the fold in `fold_directory`, or None for another trainer's fold.

    record.json is used unless the final checkpoint is newer, as it is after a model was installed over the fold.
    """
    record_file, final = fold_directory / RECORD_FILE, find_checkpoint(fold_directory / FINAL)
    if record_file.is_file() and not (final and final.stat().st_mtime > record_file.stat().st_mtime):
        return parse_record(read_json(record_file), record_file)
    if not (path := final or max(list_checkpoints(fold_directory), default=None)):
        return None
    try:
        return _extract_record(_load_content(path, _METADATA_KEYS, mmap=True), path)
    except OtherTrainerError:
        return None


def _extract_record(content: Any, path: Path) -> ModelRecord:
    if not isinstance(content, dict) or SETTINGS_KEY not in content:
        raise OtherTrainerError(f"{path} is not a TransRender checkpoint. A stock model can only predict and be tuned.")
    if legacy := extract_legacy_record(content):
        return ModelRecord.from_plans(**legacy)
    section = content[SETTINGS_KEY]
    return parse_record(section.get("record", {}) | {"format_version": section["format_version"]}, path)


def _load_content(path: Path, keys: tuple[str, ...], mmap: bool) -> Any:
    """Return the dictionary in `path`. A safetensors file gives only `keys`, and a .pth file all that it has."""
    try:
        if path.suffix == SAFETENSORS and path.exists():
            return nnunet_compat.load_safetensors_checkpoint(path, keys)
        return _load_pth(path, mmap)
    except pickle.UnpicklingError:
        raise TransRenderError(f"{path} was not opened: it holds more than weights, and could run code.") from None
    except FileNotFoundError:
        raise TransRenderError(f"{path} does not exist.") from None
    except (SafetensorError, RuntimeError, EOFError, OSError, ValueError) as error:
        if "not an nnU-Net checkpoint" in str(error):  # a bare state dictionary
            return None
        raise TransRenderError(f"{path} is unreadable, truncated or no checkpoint.") from error


def _save_content(content: dict[str, Any], path: Path, digest: str) -> None:
    with stage_output(path) as partial:
        if path.suffix == SAFETENSORS:
            nnunet_compat.save_safetensors_checkpoint(content, partial)
        else:
            partial.write_bytes(_serialize_pth(content, digest))


def _load_pth(path: Path, mmap: bool) -> Any:
    import torch

    # nnU-Net's log holds NumPy scalars. NumPy 1 and 2 name their constructor differently.
    scalar = np.float64().__reduce__()[0]
    allowed: list[Any] = [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    allowed += [np.dtype, *(type(np.dtype(code)) for code in ("f2", "f4", "f8", "i4", "i8", "?"))]
    with torch.serialization.safe_globals(allowed):
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)


def _serialize_pth(content: dict[str, Any], digest: str) -> memoryview:
    import torch

    torch.save(content, buffer := io.BytesIO())  # torch's file writer would hide why a write failed
    with zipfile.ZipFile(buffer, "a") as archive:
        archive.comment = bytes.fromhex(digest)
    return buffer.getbuffer()


def _require_intact_weights(path: Path, content: dict[str, Any]) -> None:
    if path.suffix == SAFETENSORS:  # the format has no checksums, and a stock or converted checkpoint has none of ours
        checksum = content.get(SETTINGS_KEY, {}).get("checksum")
        is_intact = checksum is None or checksum == _compute_checksum(content[_WEIGHTS_KEY])
    else:
        with zipfile.ZipFile(path) as archive:  # torch writes each tensor's CRC, but never verifies it
            is_intact = archive.testzip() is None
    if not is_intact:
        raise TransRenderError(f"{path} is damaged: its weights do not match their checksums. Copy it again.")


def _compute_checksum(weights: Mapping[str, "Tensor"]) -> str:
    import torch

    flattened = (tensor.detach().cpu().contiguous().view(-1) for tensor in weights.values())
    return _hash_checksums([crc32(tensor.view(torch.uint8).numpy().data) for tensor in flattened])


def _hash_checksums(checksums: list[int]) -> str:
    return hashlib.sha256(repr(checksums).encode()).hexdigest()[:DIGEST_LENGTH]

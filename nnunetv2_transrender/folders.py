"""Paths of datasets and models, in nnU-Net's three directories or on the Hugging Face Hub."""

import logging
import os
from functools import partial
from pathlib import Path

from nnunetv2_transrender.errors import TransRenderError, summarize_error

logger = logging.getLogger(__name__)

DEFAULT_TRAINER = "nnUNetTrainerTransRender"
DEFAULT_PLANS = "nnUNetPlans"


def get_nnunet_directory(kind: str) -> Path | None:
    """Return nnU-Net's "raw", "preprocessed" or "results" directory, or None if its environment variable is unset."""
    value = os.environ.get(f"nnUNet_{kind}")
    return Path(value).absolute() if value else None


def get_plans_path(dataset: str | int, plans: str = DEFAULT_PLANS) -> Path:
    """Return the path of the plans file of `dataset`, which is an ID or a name."""
    return _get_dataset_directory("preprocessed", dataset) / f"{plans}.json"


def model_folder(
    dataset: str | int, configuration: str = "2d", trainer: str = DEFAULT_TRAINER, plans: str = DEFAULT_PLANS
) -> Path:
    """Return a model's directory under `nnUNet_results`. Raise `TransRenderError` for an unknown dataset ID."""
    return _get_dataset_directory("results", dataset) / f"{trainer}__{plans}__{configuration}"


def is_hub_url(model: Path) -> bool:
    """Return whether `model` is an hf:// URL."""
    return model.parts[:1] == ("hf:",)


def download_from_hub(model: Path) -> Path:
    """Download hf://OWNER/NAME[@REVISION][/FILE.zip] and return its path in the Hub's cache, which works offline."""
    from huggingface_hub import snapshot_download

    name, _, revision = "/".join(model.parts[1:3]).partition("@")
    pattern = "/".join(model.parts[3:]) or "*.zip"
    download = partial(snapshot_download, name, revision=revision or None, allow_patterns=pattern)
    try:
        directory = Path(download())
    except Exception as error:  # the Hub's HTTP client differs by version, and its errors share no base class
        try:
            directory = Path(download(local_files_only=True))
        except (OSError, ValueError):
            raise TransRenderError(f"hf://{name} could not be fetched: {summarize_error(error)}") from None
        logger.warning(f"Using the cached hf://{name}, as the Hub request failed: {summarize_error(error)}")
    if not (files := sorted(directory.glob(pattern))):
        raise TransRenderError(f"hf://{name} contains no {pattern}. It needs the zip that `transrender export` writes.")
    if files[1:]:
        raise TransRenderError(f"hf://{name} contains several zips. Specify one, such as hf://{name}/{files[0].name}")
    return files[0]


def _get_dataset_directory(kind: str, dataset: str | int) -> Path:
    """Return the directory of a dataset ID or name under `nnUNet_{kind}`."""
    from nnunetv2.utilities.dataset_name_id_conversion import maybe_convert_to_dataset_name

    if not (root := get_nnunet_directory(kind)):
        raise TransRenderError(f"nnUNet_{kind} is not defined. Set it to nnU-Net's {kind} directory.")
    try:
        return root / maybe_convert_to_dataset_name(dataset)
    except (RuntimeError, ValueError) as error:
        raise TransRenderError(str(error)) from error

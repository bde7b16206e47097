"""The summary that the command prints after a conversion, which ends with the commands to run next."""

import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from dataset_conversion.base_dataset import BaseDataset
from dataset_conversion.channel_selection import TargetModel
from dataset_conversion.contact_sheet import CONTACT_SHEET_DIRECTORY
from dataset_conversion.destination import glob_dataset_directories
from dataset_conversion.metadata import ConversionResult
from nnunetv2_transrender.data.cases import normalize_subject_id
from nnunetv2_transrender.data.planned_dataset import FOLDS
from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.folders import DEFAULT_TRAINER
from nnunetv2_transrender.imaging.formats import format_file_names
from nnunetv2_transrender.utils.hardware import get_device_flags


def summarize_dataset_conversion(result: ConversionResult, directory: Path, dataset_id: int) -> Iterator[str]:
    """Yield the summary lines for a training dataset, with its preprocessing and training commands."""
    yield from _summarize_converted_cases(result, directory)
    training_count, test_count, fold_count = len(result.training_names), len(result.split.test), len(result.split.folds)
    unlabelled_count = len(result.converted) - training_count - test_count
    counts = f"Training: {training_count}. Held out for testing: {test_count}."
    yield f"{counts} Without a mask, in imagesTs: {unlabelled_count}."
    if base := result.base_dataset:
        base_count = len(base.labelled_rows)
        new_count = training_count + test_count - base_count
        yield f"The {base_count} cases of {base.directory.name} keep their folds and test set. New: {new_count}."
    else:
        yield from _suggest_base_datasets(result, directory)
    fold = "0" if fold_count == FOLDS or result.split.by_site else "all"
    if fold_count < FOLDS:
        units = "sites" if result.split.by_site else "subjects"
        hint = f"use only folds 0 to {fold_count - 1}" if fold_count else "there are no folds"
        yield f"Fewer than {FOLDS} {units}: {hint}. Fold `all` trains on every case."
    if device := get_device_flags():
        yield "This machine has no NVIDIA GPU. On one that has, train without -device cpu."
    yield "Next:"
    yield f"  nnUNetv2_plan_and_preprocess -d {dataset_id} -c 2d --verify_dataset_integrity"
    configuration = "2d"
    if base and (model := base.find_latest_model()):
        configuration = model.name.rpartition("__")[2]
        setting = shlex.quote(f"start_from={model}")
        yield f"  transrender configure -d {dataset_id} --name {configuration} --set {setting}"
    yield "  " + shlex.join(["nnUNetv2_train", str(dataset_id), configuration, fold, "-tr", DEFAULT_TRAINER, *device])


def summarize_image_conversion(result: ConversionResult, directory: Path, target: TargetModel) -> Iterator[str]:
    """Yield the summary lines for --images-only, with the prediction command."""
    yield from _summarize_converted_cases(result, directory)
    directory = directory.resolve()
    if target.dataset_id:
        model = ["-d", str(target.dataset_id)]
    else:
        model = ["-m", str(target.path.resolve()) if target.path else "MODEL"]
    yield "Next:" if target.dataset_id or target.path else "Next, with your model's directory or zip for MODEL:"
    yield "  " + shlex.join(["transrender", "predict", *model, "-i", str(directory), "-o", f"{directory}_predicted"])


def _summarize_converted_cases(result: ConversionResult, directory: Path) -> Iterator[str]:
    """Yield the lines that both summaries share: what was converted, skipped, repaired or unused."""
    collection, converted = result.collection, result.converted
    channel_names = [channel.name for channel in result.channels]
    yield f"Converted {len(converted)} cases of {collection.release} ({', '.join(channel_names)}) to {directory}"
    yield from collection.messages
    if collection.published_case_count not in (None, len(collection.cases)):
        yield f"The complete release has {collection.published_case_count} cases."
    if unused := [channel.name for channel in collection.channels if channel.name not in channel_names]:
        yield f"Unused channels: {', '.join(unused)}"
    if collection.unmatched_images:
        yield f"Ignored images that match no case: {format_file_names(collection.unmatched_images)}"
    if extra_columns := dict.fromkeys(column for item in converted for column in item.case.extra_columns):
        yield f"Columns copied to cases.csv: {', '.join(extra_columns)}"
    if result.rejected:
        yield f"Skipped, with the errors in skipped.csv: {', '.join(item.case.name for item in result.rejected)}"
    if empty := [item.case.name for item in converted if item.lesion_count == 0]:
        yield f"Empty masks, kept: {', '.join(empty)}"
    if unreviewed := [item.case.name for item in converted if item.unreviewed]:
        yield f"Masks that are uncorrected predictions, excluded from validation and test sets: {', '.join(unreviewed)}"
    for patient in result.patients:
        if len({normalize_subject_id(item.case.subject) for item in patient}) > 1:
            yield f"One scan under several subjects, kept together: {', '.join(item.case.name for item in patient)}"
    if repaired_count := sum(bool(item.repairs) for item in converted):
        yield f"Cases with repairs, listed in cases.csv: {repaired_count}"
    yield f"Check the overlays in {directory / CONTACT_SHEET_DIRECTORY}"


def _suggest_base_datasets(result: ConversionResult, directory: Path) -> Iterator[str]:
    """Yield an --extend hint for each other dataset whose cases are a subset of these, but partitioned differently."""
    partitions = result.split.partitions
    for other in map(BaseDataset, glob_dataset_directories("raw", None)):
        with suppress(TransRenderError, OSError, LookupError, TypeError, ValueError):  # written by another program
            previous = other.partitions if other.directory != directory else {}
            moved_count = sum(partitions.get(name) != partition for name, partition in previous.items())
            if previous.keys() < partitions.keys() and moved_count:
                yield (
                    f"{other.directory.name} has {len(previous)} of these case names, {moved_count} of them in another "
                    f"fold or set. To fine-tune its models, convert again with --extend {other.dataset_id}."
                )

"""The conversion pipeline: find the cases, convert them, split them, write the metadata, commit the output."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from types import ModuleType
from typing import Any

from dataset_conversion.base_dataset import BaseDataset
from dataset_conversion.case_writer import CaseWriter, RejectedCase
from dataset_conversion.channel_selection import (
    ChannelOptions,
    TargetModel,
    match_dataset_channels,
    match_model_channels,
    select_source_channels,
)
from dataset_conversion.collection import Collection, ConversionError
from dataset_conversion.contact_sheet import CONTACT_SHEET_DIRECTORY, save_contact_sheets
from dataset_conversion.destination import DatasetDestination, create_work_directory, stage_image_directory
from dataset_conversion.draft_preprocessing import has_skull_stripped_drafts
from dataset_conversion.label_mapping import LabelMapping
from dataset_conversion.metadata import ConversionResult, write_nnunet_files, write_provenance_files
from dataset_conversion.source_files import SourceTree
from dataset_conversion.sources import dicom
from dataset_conversion.splits import SplitOptions, group_converted_cases, make_split
from nnunetv2_transrender.data.digests import DIGESTS_FILE
from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.imaging.grid import find_cohort_slice_axis
from nnunetv2_transrender.utils.files import write_json


@dataclass(frozen=True)
class ConversionRequest:
    """The source to convert, and the options of the conversion."""

    source: ModuleType  # a module of `dataset_conversion.sources`
    path: Path | None  # None for a source that generates its cases
    channels: ChannelOptions
    labels: LabelMapping
    split: SplitOptions
    skip_bad: bool
    workers: int
    source_options: Mapping[str, Any]  # keyword arguments for the source's `find_cases` or `make_cases`
    base_dataset: BaseDataset | None


def convert_dataset(
    request: ConversionRequest, dataset_id: int, name: str | None, overwrite: bool
) -> tuple[Path, ConversionResult]:
    """Write a training dataset under `nnUNet_raw`, and return its directory. A `ConversionError` leaves no output."""
    destination = DatasetDestination(dataset_id, overwrite)
    with create_work_directory(destination.parent) as scratch, _open_source(request, scratch) as (tree, collection):
        name = name or (request.base_dataset or collection).name
        destination.check_overwrite(name, chain([request.path or scratch], *(case.paths for case in collection.cases)))
        labels = replace(request.labels, foreground_policy=collection.foreground_policy)
        if base := request.base_dataset:
            request = replace(request, split=base.resolve_split_options(request.split))
            labels = base.resolve_labels(labels)
        _check_training_source(collection, request)
        if has_skull_stripped_drafts(request.source_options.get("masks", ())):
            request = replace(request, channels=replace(request.channels, strip_skull=True))
            collection = replace(collection, messages=(*collection.messages, "Skulls are removed, as for the drafts."))
        if base:
            channels = match_dataset_channels(base.directory, collection.channels, request.channels)
            collection = base.merge_collection(collection, channels)
        else:
            channels = select_source_channels(collection.channels, request.channels)
        if not collection.keep_unlabelled:
            collection = replace(collection, cases=[case for case in collection.cases if case.masks])
        writer = CaseWriter(channels, labels, scratch / "cases")
        result = _convert_cases(collection, writer, request, tree)
        if not (training_names := set(result.training_names)):
            raise _make_rejection_error(result.rejected, "No case with a mask is left.")

        staging_directory = scratch / "output"
        staging_directory.mkdir()
        digests = {key: entry for item in result.converted for key, entry in writer.get_digest_entries(item).items()}
        write_json(staging_directory / DIGESTS_FILE, digests)
        for item in result.converted:
            suffix = "Tr" if item.case.name in training_names else "Ts"
            writer.move_images(item.case, staging_directory / f"images{suffix}")
            if item.case.masks:
                writer.move_mask(item.case, staging_directory / f"labels{suffix}")
        write_nnunet_files(staging_directory, result)
        _write_review_files(staging_directory, result, writer, tree)
        destination.commit_dataset(staging_directory, name)
    return destination.get_directory(name), result


def convert_images(
    request: ConversionRequest, output: Path, target: TargetModel
) -> tuple[TargetModel, ConversionResult]:
    """Write scans for prediction to the directory `output`, ignoring masks. Return `target`, or the inferred one."""
    with (
        stage_image_directory(output.resolve()) as (scratch, staging_directory),
        _open_source(request, scratch) as (tree, collection),
    ):
        channels, target = match_model_channels(collection, request.channels, target)
        cases = [replace(case, masks=[], mask_expected=False) for case in collection.cases]
        collection = replace(collection, cases=cases, published_case_count=None, messages=())
        writer = CaseWriter(channels, LabelMapping(), scratch / "cases")
        result = _convert_cases(collection, writer, request, tree)
        for item in result.converted:
            writer.move_images(item.case, staging_directory)
        _write_review_files(staging_directory, result, writer, tree)
    return target, result


@contextmanager
def _open_source(request: ConversionRequest, scratch: Path) -> Iterator[tuple[SourceTree, Collection]]:
    """Yield the source's file tree and its cases. Errors in the block name archive members, not temporary paths."""
    tree = SourceTree(request.path or scratch, scratch / "extracted")
    if request.path is None:
        yield tree, request.source.make_cases(scratch / "generated", request.workers, **request.source_options)
        return
    try:
        collection = (
            dicom.find_export_cases(tree.extract_directory(), **request.source_options)
            if request.source is dicom
            else tree.find_collection(partial(request.source.find_cases, **request.source_options))
        )
        if collection is None:
            raise ConversionError(f"found no case in {request.path}; expected a file like {request.source.EXAMPLE}")
        yield tree, collection
    except TransRenderError as error:
        raise ConversionError(tree.restore_archive_paths(str(error))) from None


def _check_training_source(collection: Collection, request: ConversionRequest) -> None:
    """Raise `ConversionError` unless `collection` has masks, unambiguous subjects, and the sites that a split needs."""
    labelled = [case for case in collection.cases if case.masks]
    if not labelled:
        raise ConversionError(f"found no mask in {request.path}; for new scans, use --images-only -o DIR")
    if collection.subject_errors:
        raise ConversionError("\n".join(collection.subject_errors))
    if request.split.by_site and (without_site := [case.name for case in labelled if not case.site]):
        raise ConversionError(f"--folds-by-site needs every case's site, and {without_site[0]} has none")


def _convert_cases(
    collection: Collection, writer: CaseWriter, request: ConversionRequest, tree: SourceTree
) -> ConversionResult:
    """Extract, write, validate and split the cases. Their files stay in the staging directory of `writer`."""
    images = (case.images.get(channel.name, []) for case in collection.cases for channel in writer.channels)
    brain_masks = [case.brain_mask for case in collection.cases if case.brain_mask]
    tree.extract_images(chain(*images, brain_masks, *(case.masks + case.auxiliary_scans for case in collection.cases)))
    # Sorted, so that the folds do not depend on a table's row order or on the directory layout.
    converted, rejected = writer.write_cases(sorted(collection.cases, key=lambda case: case.name), request.workers)
    if not converted:
        raise _make_rejection_error(rejected, "No case is left.")
    if rejected and not request.skip_bad:
        raise _make_rejection_error(rejected, "Fix them, or pass --skip-bad to convert the rest.")
    if base := request.base_dataset:
        base.check_cases_preserved(converted, rejected)
    labels = writer.labels
    labels.check_consistent_values({item.case.name: item.mask_values for item in converted if not item.case.inherited})
    slice_axis = find_cohort_slice_axis(item.affine for item in converted)
    converted = [writer.correct_tilt(item, slice_axis) for item in converted]
    patients = group_converted_cases(converted)
    split = make_split(patients, request.split)
    return ConversionResult(collection, writer.channels, labels, converted, rejected, patients, split, base)


def _write_review_files(directory: Path, result: ConversionResult, writer: CaseWriter, tree: SourceTree) -> None:
    """Write the provenance files and the contact sheets to `directory`."""
    write_provenance_files(directory, result, tree.restore_archive_paths)
    thumbnails = [writer.get_thumbnail_path(item.case) for item in result.converted]
    save_contact_sheets(directory / CONTACT_SHEET_DIRECTORY, thumbnails, len(result.channels))


def _make_rejection_error(rejected: Sequence[RejectedCase], hint: str) -> ConversionError:
    """Return an exception that lists every error of the `rejected` cases, followed by `hint`."""
    lines = [f"  {item.case.name}: {error}" for item in rejected for error in item.errors]
    return ConversionError("\n".join([f"bad cases ({len(rejected)}):", *lines, f"Nothing was written. {hint}"]))

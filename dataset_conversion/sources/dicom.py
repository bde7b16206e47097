"""A PACS export: DICOM files in any layout, with a case for each study and its series chosen by their headers."""

from collections.abc import Sequence
from pathlib import Path

from dataset_conversion.collection import Collection, ConversionError, ForegroundPolicy, SourceCase, SourceChannel
from dataset_conversion.reviewed_masks import find_reviewed_masks
from nnunetv2_transrender.data.cases import format_case_list
from nnunetv2_transrender.data.channels import Alignment
from nnunetv2_transrender.data.dataset import Dataset
from nnunetv2_transrender.imaging.modality import DIFFUSION_MAPS, DIFFUSION_WEIGHTED, Modality

DEFAULT_CHANNELS = ("DWI", "ADC")


def find_export_cases(directory: Path, channels: Sequence[str] = (), masks: Sequence[Path] = ()) -> Collection:
    """Return a case per study under `directory`, named as by prediction, with its reviewed mask from `masks`."""
    channels = channels or DEFAULT_CHANNELS
    dataset = Dataset.from_export(directory, channels)
    reviewed, messages = find_reviewed_masks(masks)
    if unlisted := reviewed.keys() - {case.name for case in dataset.cases}:
        message = f"the export has no {format_case_list(unlisted)}; name each mask as `transrender series` does"
        if len(unlisted) == len(reviewed):
            raise ConversionError(message)
        messages.append(f"Masks excluded, as {message}")
    cases = [
        SourceCase(
            case.name,
            case.subject,
            images={channel: [Path(str(scan))] for channel, scan in case.scans.items()},
            masks=[reviewed[case.name]] if case.name in reviewed else [],
            mask_expected=False,
            extra_columns={"date": case.columns.get("date", "")},
            error=case.error,
        )
        for case in dataset.cases
    ]
    if masks and (unlabelled := [case.name for case in cases if not case.masks]):
        messages.append(f"Not converted, for lack of a reviewed mask: {format_case_list(unlabelled)}")
    return Collection(
        "Export",
        "a DICOM export",
        "",
        tuple(SourceChannel(name, _get_alignment(name, channels[0])) for name in channels),
        cases,
        ForegroundPolicy.ONE_PER_DATASET,
        keep_unlabelled=False,
        messages=(*dataset.notes, *messages),
    )


def _get_alignment(channel: str, first_channel: str) -> Alignment:
    """Return the alignment of `channel`. Only the maps of one diffusion acquisition need no registration."""
    modalities = {Modality.from_name(channel), Modality.from_name(first_channel)}
    return Alignment.RESAMPLE if modalities <= {*DIFFUSION_WEIGHTED, *DIFFUSION_MAPS} else Alignment.REGISTER

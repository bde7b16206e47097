"""Selection of the channels to convert, with their order and their alignment."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from dataset_conversion.collection import Collection, ConversionError, SourceChannel
from dataset_conversion.destination import glob_dataset_directories
from nnunetv2_transrender.data.channels import STRIPPED_KEY, Alignment, parse_channels
from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.imaging.formats import FORMAT_NAMES
from nnunetv2_transrender.models.trained_model import TrainedModel
from nnunetv2_transrender.utils.files import read_json


@dataclass(frozen=True)
class ChannelOptions:
    """The command's channel options. `names` are the channels in order; empty selects all but the optional ones."""

    names: Sequence[str] = ()
    extra_names: Sequence[str] = ()
    names_to_register: Sequence[str] = ()
    names_to_resample: Sequence[str] = ()
    strip_skull: bool = False


@dataclass(frozen=True)
class TargetModel:
    """The model for which new scans are prepared: its dataset ID, its directory or zip, or neither if unknown."""

    dataset_id: int | None = None
    path: Path | None = None


def select_source_channels(available: Sequence[SourceChannel], options: ChannelOptions) -> list[SourceChannel]:
    """Return the channels that `options` selects. Raise `ConversionError` if the selection is empty or ambiguous."""
    warnings = [f"the column {channel.name!r} {channel.warning}" for channel in available if channel.warning]
    if warnings and not options.names:
        raise ConversionError(f"{'; '.join(warnings)}. Change the table, or list the channels with --channels")
    names = [*(options.names or (channel.name for channel in available if not channel.optional)), *options.extra_names]
    selected = list(dict.fromkeys(_get_channel_by_name(name, available) for name in names))
    if available and not selected:
        listing = " ".join(channel.name for channel in available)
        raise ConversionError(
            f"found the channels {listing}; choose with --channels, starting with the one that the masks were drawn on"
        )
    if not selected:
        raise ConversionError(f"found no channel: the table needs a column of images ({FORMAT_NAMES})")
    return _apply_channel_options(selected, options)


def match_dataset_channels(
    directory: Path, available: Sequence[SourceChannel], options: ChannelOptions
) -> list[SourceChannel]:
    """Return the channels of the raw dataset in `directory`. Raise `ConversionError` if `options.names` differ."""
    channels = _read_dataset_channels(directory / "dataset.json", available, options.names, directory)
    names = [channel.name for channel in channels]
    if options.names and [_get_channel_by_name(name, available).name for name in options.names] != names:
        raise ConversionError(f"{directory.name} has the channels {', '.join(names)}, and --channels must match them")
    return _apply_channel_options(channels, options)


def match_model_channels(
    collection: Collection, options: ChannelOptions, target: TargetModel
) -> tuple[list[SourceChannel], TargetModel]:
    """Return the channels of `target`, matched by name, and the target. An empty target is inferred from the names."""
    available = collection.channels
    if target.path:
        with TrainedModel.open(target.path) as model:
            channels = _read_dataset_channels(model.directory / "dataset.json", available, options.names, target.path)
        return _apply_channel_options(channels, options), target
    if target.dataset_id:
        if not (paths := _find_dataset_jsons(target.dataset_id)):
            raise ConversionError(
                f"found no dataset {target.dataset_id} in nnUNet_raw, nnUNet_preprocessed or nnUNet_results; "
                "give the model's directory or zip with -m"
            )
        candidates = {path: _read_dataset_channels(path, available, options.names, path) for path in paths}
        return _apply_channel_options(_get_common_channels(candidates), options), target

    selected = select_source_channels(available, options)
    if options.names:
        return selected, target
    candidates = {}
    for path in _find_dataset_jsons(None):
        with suppress(TransRenderError):  # a dataset with other channels
            if len(channels := _read_dataset_channels(path, selected, (), path)) == len(selected):
                candidates[path] = channels
    if candidates:
        ids = {int(matches[-1]) for path in candidates if (matches := re.findall(r"\bDataset(\d{3})_", str(path)))}
        target = TargetModel(ids.pop() if len(ids) == 1 else None)
        return _apply_channel_options(_get_common_channels(candidates), options), target
    if len(selected) > 1 and not collection.fixed_channel_order:
        raise ConversionError(
            f"no local dataset has the channels {', '.join(channel.name for channel in selected)}, so their order is "
            "unknown. Name the model with -m or its dataset with -d, or give the order with --channels"
        )
    return selected, target


def read_channel_names(target: TargetModel) -> list[str]:
    """Return the channel names of `target`, or [] if it is unknown."""
    if target.path:
        with TrainedModel.open(target.path) as model:
            return [name for name, _ in parse_channels(model.dataset_json)]
    paths = _find_dataset_jsons(target.dataset_id) if target.dataset_id else []
    return [name for path in paths[:1] for name, _ in parse_channels(read_json(path))]


def _apply_channel_options(channels: list[SourceChannel], options: ChannelOptions) -> list[SourceChannel]:
    """Return `channels` with the alignment and the skull stripping that `options` requests."""
    channels = [replace(channel, strip_skull=channel.strip_skull or options.strip_skull) for channel in channels]
    channels[0] = replace(channels[0], alignment=Alignment.SAME_GRID)
    requested = {Alignment.RESAMPLE: options.names_to_resample, Alignment.REGISTER: options.names_to_register}
    for alignment, names in requested.items():
        for name in names:
            index = channels.index(_get_channel_by_name(name, channels))
            if index == 0:
                raise ConversionError(f"cannot {alignment.value} {name}: the first channel is the reference grid")
            channels[index] = replace(channels[index], alignment=alignment)
    return channels


def _get_common_channels(candidates: dict[Path, list[SourceChannel]]) -> list[SourceChannel]:
    """Return the channel list of the `candidates`. Raise `ConversionError` unless all have the same one."""
    first, *others = candidates.values()
    if any(channels != first for channels in others):
        paths = ", ".join(map(str, candidates))
        raise ConversionError(f"datasets with these channels preprocess them differently; name one with -d: {paths}")
    return first


def _find_dataset_jsons(dataset_id: int | None) -> list[Path]:
    """Return each dataset.json of `dataset_id`, or of any ID. Trained models have a copy, so no raw data is needed."""
    patterns = {"raw": "dataset.json", "preprocessed": "dataset.json", "results": "*/dataset.json"}
    directories = ((path, kind) for kind in patterns for path in glob_dataset_directories(kind, dataset_id))
    return [path for directory, kind in directories for path in directory.glob(patterns[kind])]


def _read_dataset_channels(
    path: Path, available: Sequence[SourceChannel], requested_names: Sequence[str], display_path: Path
) -> list[SourceChannel]:
    """Return the `available` channels that the dataset.json at `path` lists, in its order and with its alignment."""
    try:
        dataset_json = read_json(path)
        names, alignments = zip(*parse_channels(dataset_json), strict=True)
        if len({name.casefold() for name in names}) < len(names):  # names such as `zscore` may repeat
            if len(requested_names) != len(names):
                raise ConversionError(f"its channels are called {', '.join(names)}; give their order with --channels")
            names = tuple(requested_names)
        strip_skull = dataset_json.get(STRIPPED_KEY, False)
        channels = [replace(_get_channel_by_name(name, available), strip_skull=strip_skull) for name in names]
    except ConversionError as error:
        raise ConversionError(f"{display_path}: {error}") from None
    except (AttributeError, ValueError, KeyError, TypeError) as error:
        raise ConversionError(f"{display_path}: cannot read its channels ({error!r})") from None
    return [
        channel if alignment is Alignment.SAME_GRID else replace(channel, alignment=alignment)
        for channel, alignment in zip(channels, alignments, strict=True)
    ]


def _get_channel_by_name(name: str, channels: Sequence[SourceChannel]) -> SourceChannel:
    for channel in channels:
        if channel.name.casefold() == name.casefold():
            return channel
    raise ConversionError(f"the channel {name!r} is not among {', '.join(channel.name for channel in channels)}")

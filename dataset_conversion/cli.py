"""Entry point of `transrender-convert`: parses the arguments, runs the pipeline and prints the summary."""

import argparse
import io
import re
import signal
import sys
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

from dataset_conversion.base_dataset import BaseDataset
from dataset_conversion.channel_selection import ChannelOptions, TargetModel, read_channel_names
from dataset_conversion.label_mapping import LabelMapping
from dataset_conversion.pipeline import ConversionRequest, convert_dataset, convert_images
from dataset_conversion.sources import arc, atlas, bids, dicom, isles2022, simulated, soop, table
from dataset_conversion.splits import SplitOptions
from dataset_conversion.summary import summarize_dataset_conversion, summarize_image_conversion
from nnunetv2_transrender.cli.options import add_prefer_option
from nnunetv2_transrender.utils.console import configure_logging
from nnunetv2_transrender.utils.error_reporting import exit_on_user_error
from nnunetv2_transrender.utils.parallel import count_usable_cores

SOURCES = {source.__name__.rpartition(".")[2]: source for source in (atlas, isles2022, soop, arc, bids, dicom, table)}
DEFAULT_WORKER_LIMIT = 8
_TRAINING_OPTIONS = ("name", "overwrite", "test_share", "folds_by_site", "label", "segment", "extend", "masks")
_SOURCE_OPTIONS = {
    isles2022: ("centers",),
    bids: ("channels", "prefer", "masks"),
    dicom: ("channels", "masks"),
    table: ("subject", "not_subjects", "masks"),
    simulated: ("seed", "case_count", "voxel_mm", "lesions"),
}


def main() -> None:
    """Run `transrender-convert`. User errors exit with a message instead of a traceback."""
    parser = _build_converter_parser()
    arguments = parser.parse_args()
    _check_option_combinations(parser, arguments)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that SIGTERM also removes the work directory
    cast(io.TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")  # for names the console cannot encode
    configure_logging()
    with exit_on_user_error(parser.prog, arguments.workers):
        print(*_run_conversion(arguments), sep="\n")


def _run_conversion(arguments: argparse.Namespace) -> Iterable[str]:
    """Run the conversion that `arguments` describe, and return its summary lines."""
    labels = LabelMapping.from_classes(arguments.label) if arguments.label else LabelMapping()
    base = BaseDataset.from_id(arguments.extend) if arguments.extend else None
    if base and arguments.kind in ("bids", "dicom"):  # these sources search for scans by channel name
        arguments.channels = arguments.channels or base.channel_names
    if arguments.kind == "dicom" and arguments.images_only:
        arguments.channels = arguments.channels or read_channel_names(TargetModel(arguments.id, arguments.model))
    request = ConversionRequest(
        source := SOURCES.get(arguments.kind, simulated),
        arguments.source,
        ChannelOptions(
            arguments.channels, arguments.extra, arguments.register, arguments.resample, arguments.strip_skull
        ),
        replace(labels, value_by_segment={**dict.fromkeys(arguments.segment, 1), **labels.value_by_segment}),
        SplitOptions(arguments.test_share, arguments.folds_by_site, arguments.seed),
        arguments.skip_bad,
        arguments.workers,
        {name: getattr(arguments, name) for name in _SOURCE_OPTIONS.get(source, ())},
        base,
    )
    if arguments.images_only:
        target, result = convert_images(request, arguments.output, TargetModel(arguments.id, arguments.model))
        return summarize_image_conversion(result, arguments.output, target)
    directory, result = convert_dataset(request, arguments.id, arguments.name, arguments.overwrite)
    return summarize_dataset_conversion(result, directory, arguments.id)


def _build_converter_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="transrender-convert", description="Convert a stroke dataset for nnU-Net.")
    parser.set_defaults(channels=(), extra=(), register=(), resample=(), masks=(), extend=None)
    commands = parser.add_subparsers(dest="kind", required=True)
    for kind, source in SOURCES.items():
        command = commands.add_parser(kind, help=source.__doc__, description=source.__doc__)
        _add_source_arguments(command)
        if source in (isles2022, soop):
            text = "add FLAIR as a third channel, rigidly registered to the DWI"
            command.add_argument("--flair", dest="extra", action="store_const", const=["FLAIR"], default=(), help=text)
        if source is isles2022:
            text = "the release's center_ids.xlsx, which gives the sites, if it is not in SOURCE"
            command.add_argument("--centers", type=Path, metavar="FILE", help=text)
        if source is table:
            _add_table_arguments(command)
        if source is bids:
            _add_bids_arguments(command)
        if source is dicom:
            text = f"the masks are on the grid of the first (default: {' '.join(dicom.DEFAULT_CHANNELS)})"
            command.add_argument("--channels", nargs="+", default=(), metavar="CHANNEL", help=text)
        if source in (bids, dicom, table):
            text = "read the masks from these directories; a prediction is used once it is corrected or accepted"
            command.add_argument("--masks", type=Path, nargs="+", action="extend", default=[], metavar="DIR", help=text)
    _add_simulation_arguments(commands.add_parser("simulated", help=simulated.__doc__, description=simulated.__doc__))
    return parser


def _add_simulation_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(source=None, skip_bad=False, folds_by_site=False, label=None, segment=[])
    parser.set_defaults(images_only=False, model=None, output=None, strip_skull=False)
    add = parser.add_argument
    add("-d", dest="id", type=_make_range_parser(1, 999), required=True, help="the dataset ID")
    text = "the number of cases (default: %(default)s)"
    add("--cases", dest="case_count", type=_make_range_parser(1, 9999), default=200, metavar="N", help=text)
    text = "the typical in-plane voxel size; slices are one to three times as thick (default: %(default)s)"
    add("--voxel-mm", type=float, choices=(1, 1.5, 2, 3, 4, 6), default=2, help=text)
    kinds = list(dict.fromkeys(simulated.LESION_CYCLE))
    text = f"the lesion kinds to cycle through, of {', '.join(kinds)} (default: all)"
    add("--lesions", nargs="+", choices=kinds, default=simulated.LESION_CYCLE, metavar="KIND", help=text)
    _add_output_dataset_arguments(parser, "the simulation, the test set and the folds")


def _add_output_dataset_arguments(parser: argparse.ArgumentParser, seed_scope: str) -> Callable[..., argparse.Action]:
    """Add the options of all subcommands, and return the `add_argument` method of the "training data" group."""
    workers, text = (
        min(count_usable_cores(), DEFAULT_WORKER_LIMIT),
        "the number of parallel workers (default: %(default)s)",
    )
    parser.add_argument("-j", "--workers", type=_make_range_parser(1, 256), default=workers, metavar="N", help=text)
    add = parser.add_argument_group("training data").add_argument
    add("--name", type=_parse_dataset_name, help="the part of the directory name after DatasetID_")
    add("--overwrite", action="store_true", help="replace this dataset and delete its preprocessed data")
    text = "hold out this fraction of the cases in imagesTs and labelsTs"
    add("--test-share", type=_parse_test_fraction, default=0.0, metavar="FRACTION", help=text)
    add("--seed", type=_make_range_parser(0, 2**32), default=0, help=f"seed of {seed_scope} (default: %(default)s)")
    return add


def _add_bids_arguments(parser: argparse.ArgumentParser) -> None:
    add = partial(parser.add_argument_group("channels").add_argument, nargs="+", default=(), metavar="CHANNEL")
    add("--channels", help="such as dwi adc flair, or t1; the masks are on the grid of the first")
    add("--resample", help="channels that are aligned with the first already, and need no registration")
    add_prefer_option(parser)


def _add_table_arguments(parser: argparse.ArgumentParser) -> None:
    normalize = partial(unicodedata.normalize, "NFC")
    add = partial(parser.add_argument_group("columns").add_argument, metavar="COLUMN", type=normalize)
    add("--channels", nargs="+", default=(), help="the channels, in this order; other columns of images are ignored")
    add("--register", nargs="+", default=(), help="channels to register rigidly to the first")
    add("--resample", nargs="+", default=(), help="channels that are aligned with the first, but on another grid")
    add("--subject", help="the column that identifies patients, each of whom stays in one fold (default: subject)")
    text = "columns whose values repeat, but do not identify patients"
    add("--not-subject", dest="not_subjects", nargs="+", action="extend", default=[], help=text)


def _add_source_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of all subcommands that read a SOURCE."""
    add = parser.add_argument
    add("source", type=Path, metavar="SOURCE", help="a directory, its zip or tar, or the table")
    add("-d", dest="id", type=_make_range_parser(1, 999), help="the dataset ID; with --images-only, the one to match")
    add("--strip-skull", action="store_true", help="remove the skull from the cases that show one")
    add("--skip-bad", action="store_true", help="convert the valid cases and list the others in skipped.csv")

    add = _add_output_dataset_arguments(parser, "the test set and the folds")
    text = "add to the cases of this dataset, which keep their folds and test set"
    add("--extend", type=_make_range_parser(1, 999), metavar="OLD", help=text)
    add("--folds-by-site", action="store_true", help="make each fold validate on whole sites")
    text = "a class and its mask values or segment names; repeatable"
    add("--label", type=_parse_label_option, action="append", metavar="NAME=V[,V...]", help=text)
    text = "the segments of 3D Slicer's .seg.nrrd that are lesion"
    add("--segment", nargs="+", action="extend", default=[], metavar="NAME", help=text)

    add = parser.add_argument_group("new scans").add_argument
    add("--images-only", action="store_true", help="prepare scans for nnUNetv2_predict, and make no dataset")
    add("-m", "--model", type=Path, help="the model directory or zip whose channels to match")
    add("-o", "--output", type=Path, metavar="DIR", help="a new or empty directory for the prepared scans")


def _check_option_combinations(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    """Exit with a usage error if options conflict, or if one lacks another that it requires."""
    if arguments.images_only != (arguments.output is not None):
        parser.error("--images-only and -o require each other; a training dataset is written to nnUNet_raw")
    if not arguments.images_only and arguments.id is None:
        parser.error("give a dataset ID with -d, or --images-only -o DIR")
    if arguments.kind == "dicom" and not (arguments.masks or arguments.images_only):
        parser.error("an export has no masks; give their directory with --masks, or pass --images-only -o DIR")
    if arguments.model and (arguments.id or not arguments.images_only):
        parser.error("-m requires --images-only, and cannot be combined with -d")
    for option in _TRAINING_OPTIONS if arguments.images_only else ():
        if getattr(arguments, option):
            parser.error(f"--{option.replace('_', '-')} does not apply to --images-only")


def _make_range_parser(minimum: int, maximum: int) -> Callable[[str], int]:
    """Return an argparse type for integers from `minimum` to `maximum`, inclusive."""

    def parse_integer(text: str) -> int:
        if not text.isdecimal() or not minimum <= int(text) <= maximum:
            raise argparse.ArgumentTypeError(f"expected an integer from {minimum} to {maximum}, got {text!r}")
        return int(text)

    return parse_integer


def _parse_test_fraction(text: str) -> float:
    if not re.fullmatch(r"0|0?\.\d+", text):
        raise argparse.ArgumentTypeError(f"expected a fraction below 1, such as 0.17, got {text!r}")
    return float(text)


def _parse_dataset_name(text: str) -> str:
    if not re.fullmatch(r"[\w-]+", text, re.ASCII):
        raise argparse.ArgumentTypeError(f"expected letters, digits, _ and -, got {text!r}")
    return text


def _parse_label_option(text: str) -> tuple[str, list[float | str]]:
    """Parse `NAME=V[,V...]` into the class name and its members: mask values as floats, segment names as strings."""
    if not (match := re.fullmatch(r"([^=]+)=([^,]+(,[^,]+)*)", text)):
        raise argparse.ArgumentTypeError(f"expected a name and mask values, such as lesion=1,2, got {text!r}")
    return match[1], [float(part) if re.fullmatch(r" *-?\d+(\.\d+)?", part) else part for part in match[2].split(",")]

"""Compare training and prediction speed with stock nnU-Net 2d. Linux only.

Needs a preprocessed dataset, and for prediction a trained fold 0 of each configuration. They are only read.
Prediction uses the cases of imagesTs, or the validation cases of fold 0 if there are none.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from nnunetv2.utilities.dataset_name_id_conversion import maybe_convert_to_dataset_name

from benchmarks.runner import CommandError, CommandRunner
from benchmarks.speed.comparison import PREDICT_COMMANDS, RUNTIME_VARIANTS, SPEED_HEADER, SpeedComparison
from nnunetv2_transrender.utils.parallel import count_usable_cores


def parse_comparison_options():
    """Parse the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("task", choices=["train", "predict", "network"], help="network is prediction's network stage alone")
    add("-d", required=True, metavar="DATASET")
    add("-c", nargs="+", default=["2d"], metavar="CONFIG", help="TransRender's configurations (default: 2d)")
    add("-device", choices=["cpu", "cuda"], default="cpu")
    add("--clock", choices=["wall", "cpu"], default="wall", help="cpu is user and system time, for a shared machine")
    add("--steps", type=int, default=30, help="timed training steps (default: %(default)s)")
    add("--batch-size", type=int, help="for training all models (default: their own; on a CPU, stock uses ours)")
    add("--cases", type=int, default=1, help="spread over the lesion volumes (default: the median case)")
    add("--folds", type=int, default=1, help="trained folds are repeated if there are fewer (default: %(default)s)")
    add("--processes", type=int, metavar="N", help="-npp and -nps of nnUNetv2_predict; 0 starts no workers")
    add("--commands", nargs="+", choices=PREDICT_COMMANDS, default=PREDICT_COMMANDS)
    add("--variants", nargs="*", choices=RUNTIME_VARIANTS, default=["every-slice"], help="default: every-slice")
    return parser.parse_args()


def main():
    """Print the comparison as a Markdown table."""
    options, core_count = parse_comparison_options(), count_usable_cores()
    dataset = maybe_convert_to_dataset_name(options.d)
    print(f"Pairs are stock / TransRender. Clock: {options.clock}. Cores: {core_count}.\n\n{SPEED_HEADER}", flush=True)
    with tempfile.TemporaryDirectory() as root:
        comparison = SpeedComparison(
            CommandRunner(Path(root)), options.device, dataset, options.c, options.variants, options.clock
        )
        comparison.link_dataset()
        if options.task == "train":
            rows = comparison.time_training(options.steps, core_count, options.batch_size)
        else:
            comparison.copy_models()
            if options.task == "network":
                rows = comparison.time_network_stage()
            else:
                rows = comparison.time_commands(options.cases, options.folds, options.commands, options.processes)
        for row in rows:
            print(row, flush=True)


if __name__ == "__main__":
    try:
        main()
    except CommandError as error:
        sys.exit(str(error))

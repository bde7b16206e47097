"""Measurements of TransRender and stock nnU-Net 2d on one dataset, as rows of a Markdown table."""

import json
import shutil
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.runner import CommandError, CommandRunner
from nnunetv2_transrender.folders import DEFAULT_TRAINER, get_nnunet_directory
from nnunetv2_transrender.imaging.io import read_volume
from nnunetv2_transrender.utils.files import read_json
from nnunetv2_transrender.utils.parallel import count_usable_cores

STOCK_TRAINER = "nnUNetTrainer"
SPEED_HEADER = (
    "| Measure | Dataset | Stock | TransRender | Ratio | Peak memory (GB) | Start-up (s) |\n" + "|---" * 7 + "|"
)
RUNTIME_VARIANTS = {"every-slice": {"TRANSRENDER_EVERY_SLICE": "1"}, "fp32": {"TRANSRENDER_PRECISION": "fp32"}}
PREDICT_COMMANDS = "transrender predict", "nnUNetv2_predict"
NNUNET_PREDICTION_THREADS = 8  # the default of nnUNet_def_n_proc
THREAD_VARIABLES = "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS"


@dataclass
class SpeedComparison:
    """Each `time_` method measures stock 2d once, and yields a row for each of our `configurations` and `variants`.

    `clock` is "wall" or "cpu". Prediction needs models, from `time_training` or `copy_models`.
    """

    runner: CommandRunner
    device: str
    dataset: str
    configurations: Sequence[str] = ("2d",)
    variants: Sequence[str] = ("every-slice",)
    clock: str = "wall"

    def __post_init__(self):
        # nnU-Net sets torch's threads from cpu_count, which ignores taskset. Only this variable limits its predictor.
        core_count = count_usable_cores()
        self.runner.variables["nnUNet_def_n_proc"] = str(min(NNUNET_PREDICTION_THREADS, core_count))
        if core_count == 1:
            self.runner.variables |= dict.fromkeys(THREAD_VARIABLES, "1")

    def link_dataset(self):
        """Link the user's raw and preprocessed dataset into the workspace."""
        for kind in ("raw", "preprocessed"):
            self._get_directory(kind).symlink_to(self._get_user_directory(kind))

    def copy_models(self):
        """Copy the user's trained folds, and save an untrained stock model, whose speed is independent of weights."""
        ignore = shutil.ignore_patterns("validation", "earlier_runs", "checkpoint_best.*", "checkpoint_latest.*")
        for configuration in self.configurations:
            destination = self._get_model_directory(DEFAULT_TRAINER, configuration)
            source = self._get_user_directory("results") / destination.name
            if not (source / "fold_0").is_dir():
                raise CommandError(f"{source / 'fold_0'} does not exist. Train it first.")
            shutil.copytree(source, destination, ignore=ignore)
        self.run_probe("save_untrained_model")

    def run_probe(self, function, variables=None, **arguments):
        """Call a `function` of probe.py in a new process, and return its result with the peak memory."""
        call = json.dumps({"device": self.device, "dataset": self.dataset, **arguments})
        with tempfile.NamedTemporaryFile("r") as result:
            command = sys.executable, "-m", "benchmarks.speed.probe", result.name, function, call
            return {"memory_gb": self.runner.run(*command, **(variables or {})).memory_gb} | json.load(result)

    def time_training(self, step_count, core_count, batch_size=None, with_profile=False):
        """Yield rows of training throughput. `with_profile` stores the profile of one of our steps in `profile`."""
        train = partial(self.run_probe, "time_steps", step_count=step_count, core_count=core_count, clock=self.clock)
        measure = partial(train, trainer_name=DEFAULT_TRAINER, batch_size=batch_size, with_profile=with_profile)
        results = list(self._measure_variants(measure, exclude="every-slice"))
        first_result = results[0][1]
        if with_profile:
            self.profile = first_result["profile"]
        if self.device == "cpu":  # stock's planned batch size is meant for a GPU
            batch_size = first_result["batch_size"]
        stock = train(trainer_name=STOCK_TRAINER, configuration="2d", batch_size=batch_size)
        for label, result in results:
            title = f"Training, {core_count} core(s), batch {stock['batch_size']} / {result['batch_size']}, {label}"
            yield self._format_row(title, "slices/s", stock, result)

    def time_network_stage(self):
        """Yield rows of prediction time per preprocessed case, with nnU-Net's predictor and with ours."""
        predict = partial(self.run_probe, "time_predictor", clock=self.clock)
        stock = predict(trainer_name=STOCK_TRAINER, configuration="2d", command="nnUNetv2_predict")
        for command in PREDICT_COMMANDS:
            measure = partial(predict, trainer_name=DEFAULT_TRAINER, command=command)
            for label, result in self._measure_variants(measure):
                yield self._format_row(f"`{command}`, network stage, {label}", "s", stock, result)

    def time_commands(self, case_count, fold_count, commands=PREDICT_COMMANDS, process_count=None):
        """Yield rows of whole commands' time. `process_count` is -npp and -nps of nnUNetv2_predict for all models."""
        scan_directory = self._copy_scans(case_count)
        for model_directory in self._get_directory("results").glob("*__*__*"):
            trained_folds = sorted(model_directory.glob("fold_[0-9]"))
            for fold in range(fold_count):
                if not (destination := model_directory / f"fold_{fold}").exists():
                    shutil.copytree(trained_folds[fold % len(trained_folds)], destination)

        def predict(command, trainer_name, configuration, variables):
            options = ["-d", self.dataset, "-c", configuration, "-tr", trainer_name, "-f", *range(fold_count)]
            options += ["-i", scan_directory, "-o", tempfile.mkdtemp(dir=self.runner.root), "-device", self.device]
            if command == "nnUNetv2_predict" and process_count is not None:
                options += ["-npp", process_count, "-nps", process_count]
            result = self.runner.run(*command.split(), *options, **variables)
            seconds = result.cpu_seconds if self.clock == "cpu" else result.wall_seconds
            return {"value": seconds, "memory_gb": result.memory_gb}

        stock = predict("nnUNetv2_predict", STOCK_TRAINER, "2d", {})
        for command in commands:
            for label, result in self._measure_variants(partial(predict, command, DEFAULT_TRAINER)):
                title = f"`{command}`, {case_count} case(s), {fold_count} fold(s), {label}"
                yield self._format_row(title, "s", stock, result)

    def _get_directory(self, kind):
        return self.runner.root / kind / self.dataset

    def _get_user_directory(self, kind):
        if not (root := get_nnunet_directory(kind)):
            raise CommandError(f"nnUNet_{kind} is not defined.")
        return (root / self.dataset).resolve()

    def _get_model_directory(self, trainer_name, configuration):
        return self._get_directory("results") / f"{trainer_name}__nnUNetPlans__{configuration}"

    def _copy_scans(self, case_count):
        """Copy held-out cases at evenly spaced ranks of lesion volume, on which time depends. Return the directory."""
        raw, preprocessed = self._get_directory("raw"), self._get_directory("preprocessed")
        suffix = read_json(preprocessed / "dataset.json")["file_ending"]
        split = "Ts"
        names = [file.name.removesuffix(f"_0000{suffix}") for file in raw.glob(f"imagesTs/*_0000{suffix}")]
        if not names:
            split, names = "Tr", read_json(preprocessed / "splits_final.json")[0]["val"]
        if len(names) < case_count:
            raise CommandError(f"--cases is {case_count}, but {self.dataset} has {len(names)} held-out cases.")

        def count_lesion_voxels(name):
            mask_path = raw / f"labels{split}" / f"{name}{suffix}"
            return np.count_nonzero(read_volume(mask_path).voxels) if mask_path.exists() else 0

        names = sorted(sorted(names), key=count_lesion_voxels)
        directory = Path(tempfile.mkdtemp(dir=self.runner.root))
        for index in range(case_count):
            name = names[int((index + 0.5) * len(names) / case_count)]
            if not (files := list(raw.glob(f"images{split}/{name}_[0-9][0-9][0-9][0-9]{suffix}"))):
                raise CommandError(f"{raw.resolve()}/images{split} has no scans of {name}.")
            for file in files:
                shutil.copyfile(file, directory / file.name)
        return directory

    def _measure_variants(self, measure, exclude=None):
        """Yield a label and the result of `measure` for each configuration: by default, and then in each variant."""
        for configuration in self.configurations:
            yield f"`{configuration}`", measure(configuration=configuration, variables={})
            for name in self.variants:
                if name != exclude:
                    result = measure(configuration=configuration, variables=RUNTIME_VARIANTS[name])
                    yield f"`{configuration}`, {name}", result

    def _format_row(self, title, unit, stock, transrender):
        results = stock, transrender
        speedup = (transrender["value"] / stock["value"]) ** (1 if unit == "slices/s" else -1)
        cells = [
            title,
            self.dataset.partition("_")[2],
            *(f"{result['value']:.{1 if result['value'] > 5 else 2}f} {unit}" for result in results),
            f"{speedup:.2f}×",
            " / ".join(f"{result['memory_gb']:.1f}" for result in results),
            " / ".join(f"{result['start_up']:.0f}" for result in results) if "start_up" in stock else "–",
        ]
        return f"| {' | '.join(cells)} |"

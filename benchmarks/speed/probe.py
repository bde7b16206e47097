"""The measurements that need torch and a new process. `SpeedComparison.run_probe` calls them."""

import itertools
import json
import os
import sys
import time
from pathlib import Path

_START_TIME = time.perf_counter()
# process_time is the user and system time of all threads since the process started.
CLOCKS = {"wall": lambda: time.perf_counter() - _START_TIME, "cpu": time.process_time}
WARM_UP_STEP_COUNTS = {"cuda": 20, "cpu": 2}
NNUNET_LOADER_PROCESSES = 12  # the default of nnUNet_n_proc_DA
PROFILE_ROW_COUNT = 40
TIMED_CASE_COUNT = 4


def describe_device(device, dataset):
    """Return the device's name and memory, and the package versions."""
    from importlib.metadata import version

    import torch

    gpu = torch.cuda.get_device_properties(0) if device == "cuda" else None
    return {
        "name": gpu.name if gpu else "A dry run on the CPU",
        "device_gb": gpu.total_memory / 1e9 if gpu else 0,
        "versions": ", ".join(f"{name} {version(name)}" for name in ("torch", "nnunetv2", "nnunetv2-transrender")),
    }


def time_steps(
    device, dataset, trainer_name, configuration, step_count, core_count, clock, batch_size=None, with_profile=False
):
    """Return the slices per second of `step_count` training steps, including loading. Warm-up counts as start-up."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:core_count])
    # Without worker processes, this process's CPU time includes stock's data loader.
    loader_count = 0 if clock == "cpu" else min(NNUNET_LOADER_PROCESSES, core_count)
    os.environ["nnUNet_n_proc_DA"] = str(loader_count)  # noqa: SIM112 (nnU-Net's name)
    import torch
    from nnunetv2.run.run_training import get_trainer_from_args

    torch.set_num_threads(1 if device == "cuda" else core_count)
    torch.backends.cudnn.benchmark = True
    trainer = get_trainer_from_args(dataset, configuration, 0, trainer_name, device=torch.device(device))
    last_step = WARM_UP_STEP_COUNTS[device] + step_count
    trainer.num_epochs, trainer.num_iterations_per_epoch, trainer.num_val_iterations_per_epoch = 1, last_step, 1
    if batch_size:
        trainer.configuration_manager.configuration["batch_size"] = batch_size

    train_step, step_numbers, times, result = trainer.train_step, itertools.count(1), [], {}

    def run_timed_step(batch):
        output, step = train_step(batch), next(step_numbers)
        if step in (WARM_UP_STEP_COUNTS[device], last_step):
            float(output["loss"])  # synchronises with the device
            times.append(CLOCKS[clock]())
        if step == last_step and with_profile:
            result["profile"] = profile_step(device, lambda: float(train_step(next(trainer.dataloader_train))["loss"]))
        return output

    trainer.train_step = run_timed_step
    trainer.run_training()
    throughput = step_count * trainer.batch_size / (times[1] - times[0])
    return result | {"value": throughput, "start_up": times[0], "batch_size": trainer.batch_size}


def save_untrained_model(device, dataset):
    """Save fold 0 of stock nnU-Net 2d. It predicts only background, as a mask of noise would be slow to write."""
    import torch
    from nnunetv2.run.run_training import get_trainer_from_args

    from nnunetv2_transrender.nnunet_compat import CHECKPOINT_SUFFIX

    trainer = get_trainer_from_args(dataset, "2d", 0, "nnUNetTrainer", device=torch.device(device))
    trainer.initialize()
    trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size()  # sets the mirroring axes
    trainer.network.decoder.seg_layers[-1].bias.data[0] = 100
    trainer.save_checkpoint(f"{trainer.output_folder}/checkpoint_final{CHECKPOINT_SUFFIX}")
    for name, content in (("plans", trainer.plans_manager.plans), ("dataset", trainer.dataset_json)):
        Path(trainer.output_folder_base, f"{name}.json").write_text(json.dumps(content))
    return {}


def profile_step(device, run_step):
    """Return (name, call count, milliseconds) for the whole step, and then for its slowest operations."""
    import torch

    activities = torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[activities.CUDA if device == "cuda" else activities.CPU]) as profiler:
        run_step()
    attribute = "self_device_time_total" if device == "cuda" else "self_cpu_time_total"
    rows = [(event.key, event.count, getattr(event, attribute) / 1000) for event in profiler.key_averages()]
    total = "all", sum(row[1] for row in rows if row[2]), sum(row[2] for row in rows)
    return [total, *sorted(rows, key=lambda row: -row[2])[:PROFILE_ROW_COUNT]]


def time_predictor(device, dataset, trainer_name, configuration, command, clock):
    """Return the seconds per preprocessed validation case of `command`'s predictor. One extra pass is start-up."""
    import torch
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
    from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2

    from nnunetv2_transrender.folders import get_plans_path, model_folder
    from nnunetv2_transrender.inference.predictor import Predictor
    from nnunetv2_transrender.nnunet_compat import load_preprocessed_case
    from nnunetv2_transrender.utils.files import read_json
    from nnunetv2_transrender.utils.parallel import count_usable_cores

    torch.set_num_threads(1 if device == "cuda" else count_usable_cores())
    predictor = (nnUNetPredictor if command == "nnUNetv2_predict" else Predictor)(device=torch.device(device))
    predictor.initialize_from_trained_model_folder(str(model_folder(dataset, configuration, trainer_name)), [0])
    preprocessed = get_plans_path(dataset).parent
    cases = nnUNetDatasetBlosc2(str(preprocessed / predictor.configuration_manager.data_identifier))
    names = read_json(preprocessed / "splits_final.json")[0]["val"][:TIMED_CASE_COUNT]
    volumes = [torch.from_numpy(load_preprocessed_case(cases, name)[0][:]) for name in names]
    times = []
    for volume in (volumes[0], *volumes):
        predictor.predict_logits_from_preprocessed_data(volume)
        times.append(CLOCKS[clock]())
    seconds = (times[-1] - times[0]) / len(volumes)
    return {"value": seconds, "start_up": times[0] - seconds}


if __name__ == "__main__":
    result_path, function_name, call = sys.argv[1:]
    arguments = json.loads(call)
    result = globals()[function_name](**arguments)
    if arguments["device"] == "cuda":
        result["memory_gb"] = sys.modules["torch"].cuda.max_memory_reserved() / 1e9
    Path(result_path).write_text(json.dumps(result))

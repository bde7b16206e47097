"""Shortens the start of every interpreter that the tests launch. conftest.py puts this directory on PYTHONPATH."""

import gc
import os
import sys

# nnU-Net spawns these commands' workers, which each import torch again. They run no threads, so a fork is safe.
FORK_SAFE_COMMANDS = (
    "nnUNetv2_train",
    "nnUNetv2_apply_postprocessing",
    "nnUNetv2_plan_and_preprocess",
    "nnUNetv2_preprocess",
    "nnUNetv2_find_best_configuration",
    "nnUNetv2_ensemble",
)


def fork_workers(script):
    """Make every multiprocessing context fork, if `script` is the path or name of one of FORK_SAFE_COMMANDS."""
    if os.path.basename(script) in FORK_SAFE_COMMANDS:  # noqa: PTH119
        import multiprocessing

        fork = multiprocessing.get_context("fork")
        multiprocessing.set_start_method("fork", force=True)
        multiprocessing.get_context = lambda method=None: fork


gc.set_threshold(100_000)  # importing torch triggers hundreds of collections that free nothing
fork_workers("".join(sys.orig_argv[1:2]))

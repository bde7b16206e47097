"""Runs the installed commands as a user would."""

import multiprocessing
import os
import subprocess
import sys
import sysconfig
import tempfile
from importlib.metadata import entry_points
from pathlib import Path

from tests.support.startup.sitecustomize import fork_workers

SCRIPTS = Path(sysconfig.get_path("scripts"))
_IMPORT_TIME_VARIABLES = ("HF_", "TORCH", "PYTHONPROFILE")


def create_nnunet_variables(root):
    """Create nnU-Net's three directories under `root`, and return the environment variables that name them."""
    directories = {f"nnUNet_{name}": root / name for name in ("raw", "preprocessed", "results")}
    for directory in directories.values():
        directory.mkdir(parents=True, exist_ok=True)
    return {name: str(directory) for name, directory in directories.items()}


def get_clean_environment():
    """Return this process's environment without nnU-Net's variables."""
    return {name: value for name, value in os.environ.items() if not name.startswith("nnUNet_")}


def start(command, *arguments, env=None, cwd=None):
    """Start a command in a new interpreter and return its Popen, with stdout and stderr in one text pipe."""
    return subprocess.Popen(
        [SCRIPTS / command, *map(str, arguments)],
        env=get_clean_environment() | (env or {}),
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def run(command, *arguments, env=None, cwd=None, succeeds=True):
    """Run a command to its end, check its exit status, and return all that it printed.

    The command's entry point is called in a fork of a process that has imported torch already, which saves seconds. It
    gets a new interpreter only if `env` has a variable that is read during start-up or import.
    """
    argv = [command, *map(str, arguments)]
    if any(name.startswith(_IMPORT_TIME_VARIABLES) for name in (env or {}).keys() - os.environ.keys()):
        process = start(*argv, env=env, cwd=cwd)
        output, status = process.communicate()[0], process.returncode
    else:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["tests.support.preload"])
        with tempfile.NamedTemporaryFile("r") as log:
            call = argv, Path(cwd or ".").absolute(), get_clean_environment() | (env or {}), Path(log.name)
            (process := context.Process(target=_call_entry_point, args=call)).start()
            process.join()
            output, status = log.read(), process.exitcode
    assert (status == 0) == succeeds, f"$ {' '.join(argv)}\n{output}"
    return output


def _call_entry_point(argv, directory, environment, log):
    """Call the entry point of `argv[0]` as its installed script would, with all output redirected to `log`."""
    from nnunetv2_transrender.registration import register

    with log.open("w") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    register()
    fork_workers(argv[0])
    sys.argv = argv
    script = entry_points(group="console_scripts")[argv[0]]
    sys.exit(script.load()())

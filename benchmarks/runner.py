"""Runs the installed commands in a scratch nnU-Net workspace and measures their time and memory. Linux only."""

import os
import signal
import subprocess
import tempfile
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from nnunetv2_transrender.registration import get_command_environment


class CommandError(Exception):
    """Raised when a command fails or times out, or its input is missing."""


class CommandResult(NamedTuple):
    """`cpu_seconds` is the user and system time of the process tree, and `memory_gb` its largest process's peak."""

    output: str
    wall_seconds: float
    cpu_seconds: float
    memory_gb: float


@dataclass
class CommandRunner:
    """Runs commands with nnU-Net's directories under `root`, and kills them at `deadline` (in `time.monotonic`)."""

    root: Path
    deadline: float = field(default_factory=lambda: time.monotonic() + 86_400)

    def __post_init__(self):
        self.variables = {f"nnUNet_{kind}": str(self.root / kind) for kind in ("raw", "preprocessed", "results")}
        for directory in self.variables.values():
            Path(directory).mkdir(parents=True, exist_ok=True)

    def run(self, *command, **variables):
        """Run `command` with additional environment `variables`. Raise CommandError if it fails."""
        started = time.monotonic()
        with tempfile.TemporaryFile("w+") as log:
            environment = get_command_environment() | self.variables | variables
            process = subprocess.Popen(
                list(map(str, command)), env=environment, stdout=log, stderr=log, start_new_session=True
            )
            timer = threading.Timer(self.deadline - started, os.killpg, (process.pid, signal.SIGKILL))
            timer.start()
            try:
                _, status, usage = os.wait4(process.pid, 0)  # usage includes the workers that the command has joined
            except KeyboardInterrupt:
                os.killpg(process.pid, signal.SIGKILL)
                raise
            finally:
                timer.cancel()
            log.seek(0)
            output = log.read()
        if status:
            reason = "timed out" if time.monotonic() >= self.deadline else "failed"
            raise CommandError(f"{Path(command[0]).name} {reason}:\n{output[-6000:]}")
        return CommandResult(output, time.monotonic() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6)

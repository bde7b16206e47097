"""Running commands in a working directory, isolated from the user's nnU-Net directories."""

import logging
import shlex
import subprocess
from pathlib import Path

from nnunetv2_transrender.errors import TransRenderError
from nnunetv2_transrender.registration import TRAINER_PATH_VARIABLE, get_command_environment

logger = logging.getLogger(__name__)

DATASET = "Dataset001_Simulated"
PREPROCESS_COMMAND = "nnUNetv2_plan_and_preprocess -d 1 -c 2d -npfp 1 -np 1"


class Sandbox:
    """A working directory with its own raw, preprocessed and results directories, which are created on construction."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        # The user's nnU-Net directories and options must not affect the commands.
        inherited = get_command_environment().items()
        self.environment = {
            name: value for name, value in inherited if name == TRAINER_PATH_VARIABLE or not name.startswith("nnUNet_")
        }
        logger.info(f"$ cd {shlex.quote(str(directory))}")
        for name in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"):
            (directory / name).mkdir(parents=True, exist_ok=True)
            self.environment[name] = str(directory / name)
            logger.info(f'$ export {name}="$PWD/{name}"')

    def run(self, command: str, hint: str = "") -> None:
        """Log and run `command`. If it fails, raise `TransRenderError` with `hint` appended to the message."""
        logger.info(f"\n$ {command}")
        program, *_ = arguments = shlex.split(command)
        if subprocess.run(arguments, cwd=self.directory, env=self.environment).returncode:
            raise TransRenderError(f"{program} failed; its output is above. {hint}".strip())

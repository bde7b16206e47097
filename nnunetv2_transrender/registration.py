"""Registration of the trainers with nnU-Net.

`nnunetv2_transrender.pth` calls `register` at every interpreter start, so import only `os` at module level.
"""

import os

TRAINER_PATH_VARIABLE = "nnUNet_extTrainer"


def register() -> None:
    """Append the discovery directory to `nnUNet_extTrainer`, after the user's entries, unless it is listed."""
    discovery = os.path.join(os.path.dirname(__file__), "discovery")  # noqa: PTH118, PTH120
    entries = [entry for entry in os.environ.get(TRAINER_PATH_VARIABLE, "").split(os.pathsep) if entry]
    if discovery not in entries:
        os.environ[TRAINER_PATH_VARIABLE] = os.pathsep.join([*entries, discovery])


def get_command_environment() -> dict[str, str]:
    """Return a subprocess environment that finds this installation's commands and trainers without its activation."""
    import sysconfig

    register()
    return {**os.environ, "PATH": os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])}

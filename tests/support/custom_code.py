"""A user's networks and trainer, as files that Python and nnU-Net can find."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
TRAINER_FILE = """
from torch import nn

from nnunetv2_transrender.training.trainer import nnUNetTrainerTransRender


class Bare(nn.Module):
    '''A network without batch normalisation that requires even sizes.'''

    size_multiple = 2

    def __init__(self, channels, classes):
        super().__init__()
        self.down, self.up = nn.Conv2d(channels, 8, 2, stride=2), nn.ConvTranspose2d(8, classes, 2, stride=2)

    def forward(self, slices):
        return self.up(self.down(slices).relu())


class BareTrainer(nnUNetTrainerTransRender):
    @staticmethod
    def build_network_architecture(
        plans_manager, configuration_manager, num_input_channels, num_output_channels, enable_deep_supervision=True
    ):
        return Bare(num_input_channels, num_output_channels)
"""


def write_custom_code(directory):
    """Write the manual's network to my_networks.py, and BareTrainer to trainers/, in `directory`."""
    manual = (ROOT / "docs" / "networks.md").read_text(encoding="utf-8")
    (directory / "trainers").mkdir(parents=True)
    (directory / "my_networks.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)))
    (directory / "trainers" / "bare_trainer.py").write_text(TRAINER_FILE)

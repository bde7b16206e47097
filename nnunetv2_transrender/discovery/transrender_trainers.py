"""Re-exports the trainers for nnU-Net's search of nnUNet_extTrainer, which unloads this module afterwards."""

from nnunetv2_transrender.study.baseline import nnUNetTrainerStudyBaseline
from nnunetv2_transrender.training.trainer import (
    nnUNetTrainerTransRender,
    nnUNetTrainerTransRender_5epochs,
    nnUNetTrainerTransRender_20epochs,
    nnUNetTrainerTransRender_100epochs,
)

__all__ = [
    "nnUNetTrainerStudyBaseline",
    "nnUNetTrainerTransRender",
    "nnUNetTrainerTransRender_5epochs",
    "nnUNetTrainerTransRender_20epochs",
    "nnUNetTrainerTransRender_100epochs",
]

"""Training: the nnU-Net trainers, and their settings, data loading, loss and optimiser.

Shapes: B samples, C image channels, D context slices (1 in 2d), K classes or regions, H x W pixels.
"""

from nnunetv2_transrender.utils.error_reporting import install_training_excepthook

install_training_excepthook()  # on import, as nnU-Net reads the plans before it constructs a trainer

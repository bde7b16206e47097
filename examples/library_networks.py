"""Standard networks from two libraries, for `--set network=library_networks:NAME`. All start from random weights.

Put this folder on PYTHONPATH, and install segmentation-models-pytorch and monai.
"""

import segmentation_models_pytorch as smp
from monai.networks import nets


def deeplab_v3_plus(input_channels, num_classes):
    return smp.DeepLabV3Plus(encoder_weights=None, in_channels=input_channels, classes=num_classes)


def pspnet(input_channels, num_classes):
    return smp.PSPNet(encoder_weights=None, in_channels=input_channels, classes=num_classes)


def swin_unetr(input_channels, num_classes):
    return nets.SwinUNETR(input_channels, num_classes, spatial_dims=2)


def unetr(input_channels, num_classes, slice_size):
    return nets.UNETR(input_channels, num_classes, slice_size, spatial_dims=2)

"""A loss, batches and a network for tests of single training steps."""

import torch
from nnunetv2.utilities.label_handling.label_handling import LabelManager

from nnunetv2_transrender.network.contract import Network
from nnunetv2_transrender.network.conv2d import LocalLevel
from nnunetv2_transrender.network.outputs import OutputSpace, Prediction, apply_in_fp32, to_point_prediction
from nnunetv2_transrender.training.loss import DiceLoss, TargetEncoder, TransRenderLoss

CPU = torch.device("cpu")
BINARY = OutputSpace(2, regions=False)
TARGET_ENCODER = TargetEncoder(LabelManager({"background": 0, "lesion": 1}, None), CPU)
LOSS = TransRenderLoss(DiceLoss(TARGET_ENCODER, 0.5, distributed=False), TARGET_ENCODER, 0.7)


def make_speck_batch(count):
    """Return `count` noisy 32 x 32 slices, each with one bright lesion of 2 x 2 pixels, and their labels."""
    labels = torch.zeros(count, 1, 32, 32, dtype=torch.int16)
    for plane, (row, column) in zip(labels, torch.randint(31, (count, 2)), strict=True):
        plane[0, row : row + 2, column : column + 2] = 1
    return 0.3 * torch.randn(labels.shape) + 4 * labels, labels


class TinyNetwork(Network):
    """A minimal network with weights, running statistics, dropout and a compilable block."""

    __module__ = LocalLevel.__module__  # only the package's own modules are captured in CUDA graphs
    compiled_blocks = (LocalLevel,)

    def __init__(self):
        super().__init__("tiny", (32, 32), BINARY, context=0)
        self.encoder, self.dropout, self.head = LocalLevel(1, 8, 1), torch.nn.Dropout(0.3), torch.nn.Conv2d(8, 2, 1)

    def forward(self, slices):
        logits = apply_in_fp32(self.head, self.dropout(self.encoder(slices)))
        return Prediction(logits, {1: to_point_prediction(logits)})

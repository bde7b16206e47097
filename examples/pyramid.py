"""A network with a side output, its own loss, and a pretrained encoder that learns more slowly.

Put this folder on PYTHONPATH, and `--set network=pyramid:Pyramid`.
"""

import timm
from torch import nn


class Pyramid(nn.Module):
    default_weights = "resnet18.a1_in1k"

    def __init__(self, input_channels, num_classes):
        super().__init__()
        self.options = {"features_only": True, "in_chans": input_channels, "out_indices": (0, 2)}
        self.encoder = timm.create_model("resnet18", **self.options)
        self.seg_layers = nn.ModuleList(nn.Conv2d(width, num_classes, 1) for width in (64, 128))

    def forward(self, slices):
        fine, coarse = (head(maps) for head, maps in zip(self.seg_layers, self.encoder(slices), strict=True))
        return [sum(nn.functional.interpolate(maps, slices.shape[2:]) for maps in (fine, coarse)), coarse]

    def loss(self, outputs, target):
        logits, coarse = outputs
        return 2 - target.dice(logits).mean() - target.shrunk(like=coarse).dice(coarse).mean()

    def parameter_groups(self, settings):
        return [{"params": self.encoder.parameters(), "lr": settings.transformer_learning_rate}]

    def load_pretrained(self, source):
        self.encoder.load_state_dict(timm.create_model(source, pretrained=True, **self.options).state_dict())

"""SAN-Net (Yu et al., 2023): a U-Net after a learned normalisation, trained for site-invariant features.

It is published with slices of one size, cut at the midline. A patch has no known midline, so it is segmented whole,
and nnU-Net's mirroring replaces mirroring one hemisphere.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nnunetv2_transrender.network.baselines.layers import make_conv_block, make_double_conv, run_encoder_stages
from nnunetv2_transrender.network.outputs import upsample
from nnunetv2_transrender.network.target import Target

WIDTHS = (64, 128, 256, 512, 1024)
SUMMARY_SIZE = (56, 48)  # a quarter of the published slice
CODE_SIZE = 16


def _make_max_pool() -> nn.Module:
    return nn.MaxPool2d(2, ceil_mode=True)


def _make_downsampling_layers(in_channels: int) -> list[nn.Module]:
    """Build the layers that reduce their input to one channel at a quarter of its size."""
    return [make_conv_block(in_channels, 1), _make_max_pool(), make_conv_block(1, 1), _make_max_pool()]


class AdaptiveNormalisation(nn.Module):
    """Masked adaptive instance normalisation: a gain and an offset for each slice and channel, within the head."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.summarise = nn.Sequential(*_make_downsampling_layers(channels))
        self.encode = nn.Linear(SUMMARY_SIZE[0] * SUMMARY_SIZE[1], CODE_SIZE**2)
        self.gain, self.offset = (
            nn.Sequential(*_make_downsampling_layers(1), make_conv_block(1, channels), nn.AdaptiveAvgPool2d(1))
            for _ in range(2)
        )

    def forward(self, slices: Tensor) -> Tensor:
        """Rescale (B, C, H, W) `slices`. Zeros, which mark the background, stay zero."""
        summary = F.interpolate(self.summarise(slices), SUMMARY_SIZE, mode="bilinear")
        code = self.encode(summary.flatten(1)).view(-1, 1, CODE_SIZE, CODE_SIZE)
        return (self.gain(code) * slices + self.offset(code)) * (slices != 0)


class SANNet(nn.Module):
    """The self-adaptive normalisation network. It has an adversarial site classifier if `sites` is at least 2."""

    size_multiple = 1

    def __init__(self, input_channels: int, num_classes: int, sites: int = 0) -> None:
        super().__init__()
        self.normalise = AdaptiveNormalisation(input_channels)
        self.encoder = nn.ModuleList(make_double_conv(*widths) for widths in pairwise((input_channels, *WIDTHS)))
        decoder_widths = list(pairwise(WIDTHS[::-1]))
        self.halvings = nn.ModuleList(nn.Conv2d(wide, narrow, 1) for wide, narrow in decoder_widths)
        self.decoder = nn.ModuleList(make_double_conv(wide, narrow) for wide, narrow in decoder_widths)
        self.seg_layers = nn.Conv2d(WIDTHS[0], num_classes, 1)
        self.site_classifier = _make_site_classifier(WIDTHS[-1], sites) if sites > 1 else None

    def forward(self, slices: Tensor) -> list[Tensor]:
        """Return (B, num_classes, H, W) logits, followed in training by any (B, sites) site logits."""
        *skips, bottom = run_encoder_stages(self.encoder, self.normalise(slices))
        features = bottom
        for skip, reduce, block in zip(reversed(skips), self.halvings, self.decoder, strict=True):
            features = block(torch.cat([upsample(reduce(features), like=skip), skip], dim=1))
        outputs = [self.seg_layers(features)]
        if self.site_classifier and self.training:
            outputs.append(self.site_classifier(2 * bottom.detach() - bottom))  # a gradient reversal layer
        return outputs

    def loss(self, outputs: list[Tensor], target: Target) -> Tensor:
        """Return the soft Dice loss plus the site classifier's cross-entropy."""
        logits, *site_logits = outputs
        return 1 - target.dice(logits).mean() + sum(map(target.site_cross_entropy, site_logits))


def _make_site_classifier(width: int, sites: int) -> nn.Sequential:
    layers = make_conv_block(width, width), _make_max_pool(), make_conv_block(width, width)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, sites))

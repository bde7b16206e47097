"""D-UNet (Zhou et al., 2021): a 2D U-Net whose encoder fuses the features of a small 3D one."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nnunetv2_transrender.network.baselines.layers import (
    SqueezeExcitation,
    add_same_padding,
    downsample_by_max,
    make_double_conv,
    upsample_nearest,
)
from nnunetv2_transrender.network.target import Target

WIDTHS = (32, 64, 128, 256, 512)
CONTEXT = 2
DEPTH = 4  # of the five slices that CONTEXT gives, it reads z − 2 to z + 1
DROPOUT = 0.3
FOCAL_ALPHA, FOCAL_GAMMA = 0.48, 1.1


def _make_double_conv_3d(in_channels: int, width: int) -> nn.Sequential:
    layers = nn.Sequential()
    for channels in (in_channels, width):
        layers += nn.Sequential(nn.Conv3d(channels, width, 3, padding=1, bias=False), nn.BatchNorm3d(width), nn.ReLU())
    return layers.to(memory_format=torch.channels_last_3d)


class DimensionFusion(nn.Module):
    """The dimension transform block, which fuses a 3D feature map of `depth` slices into a 2D one."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.collapse = nn.Conv3d(width, 1, 1)
        self.widen = nn.Conv2d(depth, width, 3, padding=1)
        self.excite_3d = SqueezeExcitation(width, reduction=16, bias=False)
        self.excite_2d = SqueezeExcitation(width, reduction=16, bias=False)

    def forward(self, features_2d: Tensor, features_3d: Tensor) -> Tensor:
        """Add (B, C, D, H, W) `features_3d`, projected to 2D, to (B, C, H, W) `features_2d`, both gated."""
        return self.excite_2d(features_2d) + self.excite_3d(self.widen(self.collapse(features_3d)[:, 0]).relu())


class DUNet(nn.Module):
    """The dimension-fusion U-Net. `input_channels` counts five slices per image channel."""

    size_multiple = 1
    needs_context = CONTEXT

    def __init__(self, input_channels: int, num_classes: int) -> None:
        super().__init__()
        image_channels = input_channels // (2 * CONTEXT + 1)
        self.encoder = nn.ModuleList(
            make_double_conv(*widths) for widths in pairwise((image_channels * DEPTH, *WIDTHS))
        )
        self.encoder_3d = nn.ModuleList(
            _make_double_conv_3d(*widths) for widths in pairwise((image_channels, *WIDTHS[:3]))
        )
        self.fusions = nn.ModuleList(DimensionFusion(WIDTHS[level], DEPTH >> level) for level in (1, 2))
        decoder_widths = list(pairwise(WIDTHS[::-1]))
        self.halvings = nn.ModuleList(add_same_padding(nn.Conv2d(wide, narrow, 2)) for wide, narrow in decoder_widths)
        self.decoder = nn.ModuleList(make_double_conv(wide, narrow) for wide, narrow in decoder_widths)
        self.seg_layers = nn.Conv2d(WIDTHS[0], num_classes, 1)

    def forward(self, slices: Tensor) -> Tensor:
        """Map (B, 5 * C, H, W) slices to the centre slice's (B, num_classes, H, W) logits."""
        slab = slices.unflatten(1, (-1, 2 * CONTEXT + 1))[:, :, :DEPTH]
        encoded, features_3d = [self.encoder[0](slab.flatten(1, 2))], self.encoder_3d[0](slab)
        for level, fuse in enumerate(self.fusions, start=1):
            features_3d = self.encoder_3d[level](F.max_pool3d(features_3d, 2, ceil_mode=True))
            encoded.append(fuse(self.encoder[level](downsample_by_max(encoded[-1])), features_3d))
        for level in (3, 4):
            encoded.append(F.dropout(self.encoder[level](downsample_by_max(encoded[-1])), DROPOUT, self.training))

        *skips, features = encoded
        for skip, reduce, block in zip(reversed(skips), self.halvings, self.decoder, strict=True):
            features = block(torch.cat([reduce(upsample_nearest(features, like=skip)).relu(), skip], dim=1))
        return self.seg_layers(features)

    def loss(self, logits: Tensor, target: Target) -> Tensor:
        """Return the enhanced mixing loss: focal loss minus the logarithm of Dice."""
        entropy = target.cross_entropy(logits)
        alpha = (1 - FOCAL_ALPHA) + (2 * FOCAL_ALPHA - 1) * target.foreground.amax(dim=1, keepdim=True)
        focal = alpha * (1 - (-entropy).exp()).clamp(min=0) ** FOCAL_GAMMA * entropy
        return target.mean(focal) - target.dice(logits).log().mean()

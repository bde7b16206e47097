"""STHarDNet (Gu et al., 2022): a HarDNet U-Net whose finest skip connection passes through a small Swin."""

import torch
import torch.nn.functional as F
from timm.models.swin_transformer import SwinTransformer
from torch import Tensor, nn

from nnunetv2_transrender.network.baselines.layers import make_conv_block
from nnunetv2_transrender.network.outputs import upsample
from nnunetv2_transrender.network.target import Target

STEM_WIDTHS = (24, 48)
LEVELS = ((4, 10, 64), (4, 16, 96), (8, 18, 160), (8, 24, 224), (8, 32, 320))  # units, growth rate, transition width
GROWTH_FACTOR = 1.7
TILE, TILE_CHANNELS = 16, 12  # the side in pixels and the channels that each final Swin token expands to


class HarmonicBlock(nn.Module):
    """HarDNet's block. Layer n reads outputs n − 2^j for each 2^j that divides n, and is wider the more it reads."""

    def __init__(self, in_channels: int, units: int, growth: int) -> None:
        super().__init__()
        self.links = [[n - 2**j for j in range(n.bit_length()) if n % 2**j == 0] for n in range(1, units + 1)]
        self.kept = [*range(1, units, 2), units]
        widths = [in_channels, *(int(growth * GROWTH_FACTOR ** (len(links) - 1) + 1) // 2 * 2 for links in self.links)]
        self.units = nn.ModuleList(
            make_conv_block(sum(widths[link] for link in links), width)
            for links, width in zip(self.links, widths[1:], strict=True)
        )
        self.width = sum(widths[n] for n in self.kept)

    def forward(self, features: Tensor) -> Tensor:
        """Return the concatenated outputs of the odd layers and the last, with `self.width` channels."""
        outputs = [features]
        for links, layer in zip(self.links, self.units, strict=True):
            outputs.append(layer(torch.cat([outputs[link] for link in links], dim=1)))
        return torch.cat([outputs[n] for n in self.kept], dim=1)


class SwinSkip(nn.Module):
    """A Swin on a skip connection. Each token expands to its source tile; the authors' code unrolls it in a row."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.swin = SwinTransformer(
            in_chans=channels, num_classes=0, depths=(2, 2, 2), num_heads=(3, 6, 12), strict_img_size=False
        )
        self.expand = nn.Linear(self.swin.num_features, TILE**2 * TILE_CHANNELS, bias=False)
        self.project = nn.Conv2d(TILE_CHANNELS, channels, 1, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        """Transform (B, C, H, W) `features` into a tensor of the same shape."""
        tokens = self.expand(self.swin.forward_features(features)).permute(0, 3, 1, 2)
        return self.project(F.pixel_shuffle(tokens, TILE)[..., : features.shape[2], : features.shape[3]])


class STHarDNet(nn.Module):
    """A HarDNet encoder and decoder with a Swin transformer on the finest skip connection."""

    size_multiple = 8  # the stem's stride times the Swin's patch

    def __init__(self, input_channels: int, num_classes: int) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            make_conv_block(input_channels, STEM_WIDTHS[0], stride=2), make_conv_block(*STEM_WIDTHS)
        )
        self.encoder, self.transitions, self.decoder = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        channels, skip_widths = STEM_WIDTHS[1], []
        for units, growth, width in LEVELS:
            self.encoder.append(block := HarmonicBlock(channels, units, growth))
            self.transitions.append(make_conv_block(block.width, width, kernel=1))
            skip_widths.append(block.width)
            channels = width
        self.swin_skip = SwinSkip(skip_widths[0])
        for (units, growth, _), skip_width in zip(LEVELS[-2::-1], skip_widths[-2::-1], strict=True):
            joined_width = channels + skip_width
            block = HarmonicBlock(joined_width // 2, units, growth)
            self.decoder.append(nn.Sequential(make_conv_block(joined_width, joined_width // 2, kernel=1), block))
            channels = block.width
        self.seg_layers = nn.Conv2d(channels, num_classes, 1)

    def forward(self, slices: Tensor) -> Tensor:
        """Map (B, C, H, W) slices to (B, num_classes, H, W) logits."""
        features, skips = self.stem(slices), []
        for level, (block, transition) in enumerate(zip(self.encoder, self.transitions, strict=True)):
            skips.append(block(F.avg_pool2d(features, 2, ceil_mode=True) if level else features))
            features = transition(skips[-1])
        skips[0] = self.swin_skip(skips[0])
        for stage, skip in zip(self.decoder, skips[-2::-1], strict=True):
            features = stage(torch.cat([upsample(features, like=skip), skip], dim=1))
        return upsample(self.seg_layers(features), like=slices)

    def loss(self, logits: Tensor, target: Target) -> Tensor:
        """Return the cross-entropy plus the soft Dice loss."""
        return target.mean(target.cross_entropy(logits)) + 1 - target.dice(logits).mean()

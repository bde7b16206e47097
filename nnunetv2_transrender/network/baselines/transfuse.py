"""TransFuse-S (Zhang et al., 2021): a ResNet and a vision transformer in parallel, fused at three strides."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nnunetv2_transrender.network.backbone import Backbone, apply_vision_transformer
from nnunetv2_transrender.network.baselines.layers import SqueezeExcitation, make_conv_block, make_conv_bn
from nnunetv2_transrender.network.target import Target
from nnunetv2_transrender.settings import Settings

RESNET_WIDTHS = (256, 128, 64)  # at strides 16, 8 and 4, like the next two
TOKEN_WIDTHS = (384, 128, 64)
REDUCTIONS = (4, 2, 1)
BLOCKS = 8
HEAD_WIDTH = 64
BRANCH_DROPOUT, FUSION_DROPOUT = 0.2, 0.1
LOSS_WEIGHTS = (0.5, 0.3, 0.2)  # of the decoder's head, the transformer's and the coarsest fusion's
BORDER_WINDOW, BORDER_WEIGHT = 31, 5


class ResNet(Backbone):
    """The convolutional branch: ResNet-34 without its last stage."""

    architecture = "resnet34"

    def __init__(self, input_channels: int) -> None:
        super().__init__(input_channels)
        resnet = self.create_timm_model()
        self.conv1, self.bn1, self.maxpool = resnet.conv1, resnet.bn1, resnet.maxpool
        self.layer1, self.layer2, self.layer3 = resnet.layer1, resnet.layer2, resnet.layer3
        self.to(memory_format=torch.channels_last)

    def forward(self, slices: Tensor) -> list[Tensor]:
        """Return the feature maps at strides 16, 8 and 4."""
        feature_maps = [self.maxpool(self.bn1(self.conv1(slices)).relu())]
        for stage in (self.layer1, self.layer2, self.layer3):
            feature_maps.append(F.dropout2d(stage(feature_maps[-1]), BRANCH_DROPOUT, self.training))
        return feature_maps[:0:-1]


class DeiT(Backbone):
    """The transformer branch: the first `BLOCKS` blocks of DeiT-S."""

    architecture = "deit_small_patch16_224"

    def __init__(self, input_channels: int) -> None:
        super().__init__(input_channels)
        deit = self.create_timm_model()
        self.patch_embed, self.pos_embed, self.norm = deit.patch_embed, deit.pos_embed, deit.norm
        self.blocks = deit.blocks[:BLOCKS]

    def forward(self, slices: Tensor) -> Tensor:
        """Return the tokens as a (B, 384, H / 16, W / 16) feature map."""
        return apply_vision_transformer(self, slices)


class UpsamplingBlock(nn.Module):
    """A residual upsampling block, with an attention-gated skip connection if `skip_width` is nonzero."""

    def __init__(self, in_channels: int, width: int, skip_width: int = 0) -> None:
        super().__init__()
        self.body = nn.Sequential(make_conv_block(in_channels + skip_width, width), make_conv_bn(width, width))
        self.shortcut = make_conv_bn(in_channels + skip_width, width, kernel=1)
        if skip_width:
            self.embed_coarse = make_conv_bn(in_channels, skip_width, kernel=1)
            self.embed_skip = make_conv_bn(skip_width, skip_width, kernel=1)
            self.gate = make_conv_bn(skip_width, 1, kernel=1)

    def forward(self, coarse: Tensor, skip: Tensor | None = None) -> Tensor:
        """Upsample `coarse` by 2, concatenate the gated `skip`, and return `width` channels."""
        features = F.interpolate(coarse, scale_factor=2.0, mode="bilinear")
        if skip is not None:
            gate = self.gate((self.embed_coarse(features) + self.embed_skip(skip)).relu()).sigmoid()
            features = torch.cat([features, skip * gate], dim=1)
        return (self.body(features) + self.shortcut(features)).relu()


class BiFusion(nn.Module):
    """Fuses both branches at one stride by spatial attention, channel attention and their product."""

    def __init__(self, width: int, token_width: int, reduction: int) -> None:
        super().__init__()
        self.spatial_gate = make_conv_bn(2, 1, kernel=7)
        self.channel_gate = SqueezeExcitation(token_width, reduction, bias=True)
        self.embed_local = make_conv_bn(width, width, kernel=1)
        self.embed_tokens = make_conv_bn(token_width, width, kernel=1)
        self.interaction = make_conv_block(width, width)
        joined, half = 2 * width + token_width, width // 2
        self.bottleneck = nn.Sequential(
            nn.BatchNorm2d(joined),
            nn.ReLU(),
            make_conv_block(joined, half, kernel=1),
            make_conv_block(half, half),
            nn.Conv2d(half, width, 1),
        )
        self.shortcut = nn.Conv2d(joined, width, 1)

    def forward(self, local: Tensor, tokens: Tensor) -> Tensor:
        """Fuse the ResNet's `local` and the DeiT's `tokens` feature maps into the shape of `local`."""
        summary = torch.stack([local.amax(dim=1), local.mean(dim=1)], dim=1)
        product = self.interaction(self.embed_local(local) * self.embed_tokens(tokens))
        joined = torch.cat([local * self.spatial_gate(summary).sigmoid(), self.channel_gate(tokens), product], dim=1)
        return F.dropout2d(self.bottleneck(joined) + self.shortcut(joined), FUSION_DROPOUT, self.training)


class TransFuse(nn.Module):
    """The small TransFuse, with two auxiliary heads for deep supervision."""

    size_multiple = 16
    default_weights = "resnet34.tv_in1k,deit_small_patch16_224.fb_in1k"

    def __init__(self, input_channels: int, num_classes: int) -> None:
        super().__init__()
        self.resnet, self.deit = ResNet(input_channels), DeiT(input_channels)
        self.token_ups = nn.ModuleList(UpsamplingBlock(*TOKEN_WIDTHS[level : level + 2]) for level in (0, 1))
        self.fusions = nn.ModuleList(map(BiFusion, RESNET_WIDTHS, TOKEN_WIDTHS, REDUCTIONS))
        self.decoder = nn.ModuleList(map(UpsamplingBlock, RESNET_WIDTHS, RESNET_WIDTHS[1:], RESNET_WIDTHS[1:]))
        self.narrow = make_conv_block(RESNET_WIDTHS[0], HEAD_WIDTH, kernel=1)
        self.seg_layers = nn.ModuleList(
            nn.Sequential(make_conv_block(HEAD_WIDTH, HEAD_WIDTH), nn.Conv2d(HEAD_WIDTH, num_classes, 3, padding=1))
            for _ in LOSS_WEIGHTS
        )
        self.dropout = nn.Dropout2d(BRANCH_DROPOUT)

    def forward(self, slices: Tensor) -> list[Tensor]:
        """Return (B, num_classes, H, W) logits of the main head, followed in training by the auxiliary heads'."""
        tokens = [self.dropout(self.deit(slices))]
        for up in self.token_ups:
            tokens.append(self.dropout(up(tokens[-1])))
        coarsest, *skips = (
            fuse(local, token_map)
            for fuse, local, token_map in zip(self.fusions, self.resnet(slices), tokens, strict=True)
        )
        decoded = coarsest
        for up, skip in zip(self.decoder, skips, strict=True):
            decoded = up(decoded, skip)
        head_inputs = [decoded, tokens[-1], self.narrow(coarsest)] if self.training else [decoded]
        return [
            F.interpolate(head(features), slices.shape[2:], mode="bilinear")
            for head, features in zip(self.seg_layers, head_inputs, strict=False)
        ]

    def loss(self, outputs: list[Tensor], target: Target) -> Tensor:
        """Return the structure loss: per-slice cross-entropy and IoU, with more weight on pixels near a border."""
        masks, axes = target.foreground, (2, 3)
        local_mean = F.avg_pool2d(masks, (BORDER_WINDOW, 1), 1, (BORDER_WINDOW // 2, 0))
        local_mean = F.avg_pool2d(local_mean, (1, BORDER_WINDOW), 1, (0, BORDER_WINDOW // 2))
        weights = target.annotated * (1 + BORDER_WEIGHT * (masks - local_mean).abs())
        losses = []
        for loss_weight, logits in zip(LOSS_WEIGHTS, outputs, strict=False):
            entropy = (weights * target.cross_entropy(logits)).sum(axes) / weights.sum(axes).clamp(min=1)
            predicted = target.found(logits)
            overlap, total = (weights * predicted * masks).sum(axes), (weights * (predicted + masks)).sum(axes)
            losses.append(loss_weight * (entropy + 1 - (overlap + 1) / (total - overlap + 1)).mean())
        return torch.stack(losses).sum()

    def parameter_groups(self, settings: Settings) -> list[dict[str, Any]]:
        """Return optimiser groups that give the DeiT, and a pretrained ResNet, `transformer_learning_rate`."""
        branches = [self.deit, self.resnet] if settings.is_pretrained else [self.deit]
        return [{"params": branch.parameters(), "lr": settings.transformer_learning_rate} for branch in branches]

    def load_pretrained(self, source: str) -> None:
        """Load both branches from `source`, two timm names or files as "RESNET,DEIT", or raise ValueError."""
        if source.count(",") != 1:
            raise ValueError(f"TransFuse takes two names or files as RESNET,DEIT, but got {source!r}")
        for branch, weights in zip((self.resnet, self.deit), source.split(","), strict=True):
            branch.load_pretrained(weights)

"""The global encoder: timm's Swin-T (eq. 1 to 4)."""

import math
from typing import Any, cast

import torch
import torch.nn.functional as F
from timm.models.swin_transformer import SwinTransformerBlock
from torch import Tensor, nn

from nnunetv2_transrender.network.backbone import Backbone
from nnunetv2_transrender.network.strides import GLOBAL_STRIDES

PATCH_SIZE = GLOBAL_STRIDES[0]
MAX_WINDOW_SIZE = 8
# timm masks scores with -100, and exp(-100) is a denormal float, which slows a CPU's attention up to tenfold.
MASK_SCALE = 10


class Swin(Backbone):
    """Swin-T with its windows fitted to `slice_size`. Other sizes work too, and no weight depends on the size."""

    architecture = "swin_tiny_patch4_window7_224"

    def __init__(self, input_channels: int, slice_size: tuple[int, int]) -> None:
        super().__init__(
            input_channels,
            window_size=MAX_WINDOW_SIZE,
            always_partition=True,
            strict_img_size=False,
            drop_path_rate=0.0,
        )
        swin = self.create_timm_model()
        self.patch_embed = swin.patch_embed
        self.layers = swin.layers
        self.slice_size = slice_size
        self.channels = {level["reduction"]: level["num_chs"] for level in swin.feature_info}

        for stride, stage in zip(GLOBAL_STRIDES, self.layers, strict=True):
            for block in stage.blocks:
                _fit_window(block, math.ceil(slice_size[0] / stride), math.ceil(slice_size[1] / stride))
                block.attn = WindowAttention(block.attn)

    def forward(self, slices: Tensor) -> dict[int, Tensor]:
        """Return each stage's (B, h, w, C) tokens for (B, C, H, W) `slices`, keyed by stride."""
        height, width = slices.shape[-2:]
        tokens = self.patch_embed(F.pad(slices, (0, -width % PATCH_SIZE, 0, -height % PATCH_SIZE)))
        stages = {}
        for stride, stage in zip(GLOBAL_STRIDES, self.layers, strict=True):
            for block in stage.blocks:
                block.dynamic_mask = (height, width) != self.slice_size  # cached masks fit only slice_size
            tokens = stages[stride] = stage(tokens)
        return stages


class WindowAttention(nn.Module):
    """Eq. 4, using the parameters of `timm_attention`."""

    def __init__(self, timm_attention: Any) -> None:
        super().__init__()
        self.relative_position_bias_table = timm_attention.relative_position_bias_table
        self.offsets = nn.Buffer(timm_attention.relative_position_index, persistent=False)
        self.qkv = timm_attention.qkv
        self.proj = timm_attention.proj

    def forward(self, windows: Tensor, mask: Tensor | None) -> Tensor:
        """Apply self-attention to (B * W, N, C) `windows`, of which each slice has W.

        The additive (W, N, N) `mask` separates tokens that only the cyclic shift has put into one window.
        """
        bias = self.relative_position_bias_table[self.offsets].permute(2, 0, 1)[None]
        if mask is not None:
            bias = bias.add(mask[:, None], alpha=MASK_SCALE)
        queries, keys, values = self.qkv(windows).unflatten(2, (3, bias.shape[1], -1)).permute(2, 0, 3, 1, 4)
        bias = bias.to(queries.dtype).contiguous()
        if windows.device.type == "cpu" and queries.dtype == torch.bfloat16:  # torch's kernel would upcast to fp32
            scores = (queries * queries.shape[3] ** -0.5) @ keys.mT
            attended = (scores.view(-1, *bias.shape) + bias).view_as(scores).softmax(dim=3) @ values
        else:
            bias = bias if mask is None else bias.repeat(len(windows) // len(mask), 1, 1, 1)
            attended = F.scaled_dot_product_attention(queries, keys, values, bias)
        return self.proj(attended.transpose(1, 2).flatten(2))


def _fit_window(block: SwinTransformerBlock, height: int, width: int) -> None:
    """Shrink the block's window to the one that tiles height x width tokens with the least padding.

    A smaller window's offsets are a subset of the largest one's, so it keeps reading the full bias table.
    """
    rows, columns = (math.ceil(length / math.ceil(length / MAX_WINDOW_SIZE)) for length in (height, width))
    attention = block.attn
    offsets = cast(Tensor, attention.relative_position_index).view([MAX_WINDOW_SIZE] * 4)[
        :rows, :columns, :rows, :columns
    ]
    attention.window_size, attention.window_area = (rows, columns), rows * columns  # else timm resizes the table
    attention.relative_position_index = offsets.reshape(rows * columns, rows * columns).contiguous()
    block.dynamic_mask = False  # else timm caches no mask
    block.set_input_size((height, width), (rows, columns), always_partition=False)

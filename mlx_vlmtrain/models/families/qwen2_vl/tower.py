"""The tower that the Qwen families build on: any image size, with 2-D rotary positions."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ....kernels.attention import attend
from ...layers.basic import LayerNorm, Linear, RMSNorm
from ...layers.rotary import Rotation, inverse_frequencies
from ...layers.vision import PatchEmbedding, Tower

NORM_EPS = 1e-6
Attend = Callable[[mx.array, mx.array, mx.array], mx.array]


class Block(nn.Module):
    def __init__(
        self, width: int, heads: int, mlp: nn.Module, norm: type[LayerNorm | RMSNorm] = LayerNorm, eps: float = NORM_EPS
    ) -> None:
        super().__init__()
        self.heads, self.mlp = heads, mlp
        self.norm1, self.norm2 = norm(width, eps), norm(width, eps)
        self.attn: dict[str, nn.Module] = {
            "qkv": Linear(width, 3 * width, bias=True),
            "proj": Linear(width, width, bias=True),
        }

    def __call__(self, x: mx.array, rotation: Rotation, mix: Attend = attend) -> mx.array:
        x = x + self._attention(self.norm1(x), rotation, mix)
        return x + self.mlp(self.norm2(x))

    def _attention(self, x: mx.array, rotation: Rotation, mix: Attend) -> mx.array:
        qkv = self.attn["qkv"](x).reshape(*x.shape[:2], 3 * self.heads, -1)
        qk, v = mx.split(qkv, [2 * self.heads], axis=2)
        q, k = mx.split(rotation(qk), 2, axis=2)  # each (crops, patches, heads, dim)
        return self.attn["proj"](mix(q, k, v).flatten(2))


class GridTower(Tower):
    """Each patch is turned by its row and column, so patches can lie in the order that they are merged in."""

    merge: int  # patches along a token's side
    theta = 10000.0

    def merge_order(self, down: int, across: int) -> np.ndarray:
        """(tokens down, tokens across, patches a token): the patches that are merged into each token."""
        merge = self.merge
        patches = np.arange(down * across).reshape(down // merge, merge, across // merge, merge)
        return patches.swapaxes(1, 2).reshape(down // merge, across // merge, -1)

    def arrange(self, grid: mx.array, order: np.ndarray) -> tuple[mx.array, Rotation]:
        """The grid's patches as a sequence in this order, and the rotation that says where each one was."""
        order = order.reshape(-1)
        places = np.stack(np.divmod(order, grid.shape[2]), axis=1).astype(np.float32)  # (patches, 2): y and x
        angles = places[:, :, None] * inverse_frequencies(self.width // self.heads // 2, self.theta)
        return grid.flatten(1, 2)[:, mx.array(order)], Rotation.of(angles.reshape(len(order), -1), mx.float32)


class QwenTower(GridTower):
    def __init__(self, config: Any, width: int, blocks: list[Block], patch_bias: bool = False) -> None:
        super().__init__()
        self.patch_size, self.merge, self.heads = config.patch_size, config.spatial_merge_size, config.num_heads
        self.width = self.output_width = width
        self.patch_embed = {"proj": PatchEmbedding(width, config.patch_size, patch_bias, config.temporal_patch_size)}
        self.blocks = blocks

    def active_blocks(self) -> list[nn.Module]:
        return self.blocks

    def __call__(self, pixels: mx.array) -> mx.array:
        grid = self.patch_embed["proj"](pixels)
        x, rotation = self.arrange(grid, self.merge_order(*grid.shape[1:3]))
        for block in self.blocks:
            x = self.run(block, x, rotation)
        return x

import math
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ...layers.basic import MLP, Embedding, LayerNorm, RMSNorm
from ...layers.decoder import Decoder
from ...layers.vision import resized_table
from ...network import Network
from ..qwen2_vl.tower import NORM_EPS, Block, QwenTower

_MLP_NAMES = ("linear_fc1", "linear_fc2")


class TappedTower(QwenTower):
    """Its output is the last block's, then each tapped block's, side by side."""

    def __init__(self, config: Any) -> None:
        width = config.hidden_size
        mlp = partial(MLP, width, config.intermediate_size, width, config.hidden_act, _MLP_NAMES)
        super().__init__(config, width, [Block(width, config.num_heads, mlp()) for _ in range(config.depth)], True)
        self.pos_embed = Embedding(config.num_position_embeddings, width)
        self.taps = frozenset(getattr(config, "deepstack_visual_indexes", None) or ())
        self.output_width = width * (1 + len(self.taps))

    def __call__(self, pixels: mx.array) -> mx.array:
        grid = self.patch_embed["proj"](pixels)
        down, across = grid.shape[1:3]
        grid = grid + self._positions(down, across).astype(grid.dtype)
        x, rotation = self.arrange(grid, self.merge_order(down, across))
        tapped = []
        for index, block in enumerate(self.blocks):
            x = self.run(block, x, rotation)
            if index in self.taps:
                tapped.append(x)
        return mx.concatenate([x, *tapped], axis=-1)

    def _positions(self, down: int, across: int) -> mx.array:
        """The square table, resized bilinearly from corner to corner."""
        side = math.isqrt(self.pos_embed.outputs)

        def weights(size: int) -> np.ndarray:
            return np.maximum(1 - np.abs(np.linspace(0, side - 1, size)[:, None] - np.arange(side)), 0)

        return resized_table(self.pos_embed.dense(), weights(down), weights(across))


class Merger(MLP):
    def __init__(self, config: Any, joins_first: bool) -> None:
        joined = config.hidden_size * config.spatial_merge_size**2
        super().__init__(joined, joined, config.out_hidden_size, "gelu", _MLP_NAMES)
        self.joined = joined
        self.norm = LayerNorm(joined if joins_first else config.hidden_size, NORM_EPS)

    def __call__(self, x: mx.array) -> mx.array:
        x = self.norm(x.reshape(len(x), -1, self.norm.weight.size))
        return super().__call__(x.reshape(len(x), -1, self.joined))


class Projector(nn.Module):
    def __init__(self, config: Any, taps: int) -> None:
        super().__init__()
        self.merger = Merger(config, joins_first=False)
        self.deepstack = [Merger(config, joins_first=True) for _ in range(taps)]

    def __call__(self, x: mx.array) -> mx.array:
        mergers = [self.merger, *self.deepstack]
        parts = mx.split(x, len(mergers), axis=-1)
        return mx.concatenate([merge(part) for merge, part in zip(mergers, parts)], axis=-1)


def with_vision(config: Any, decoder: Decoder) -> Network:
    # Frequencies go round time, height and width in turn; once an axis has its share, time takes its turns.
    shares = config.text_config.rope_parameters.get("mrope_section", (24, 20, 20))
    for axis in (1, 2):
        decoder.rotary.axes[axis : 3 * shares[axis] : 3] = axis
    tower = TappedTower(config.vision_config)
    return Network(tower, Projector(config.vision_config, len(tower.taps)), decoder)


def build(config: Any) -> Network:
    return with_vision(config, Decoder.llama(config.text_config, head_norm=RMSNorm))

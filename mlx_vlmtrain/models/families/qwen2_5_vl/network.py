from collections import Counter
from functools import partial
from itertools import accumulate
from typing import Any

import mlx.core as mx
import numpy as np

from ....kernels.attention import attend
from ...layers.basic import GatedMLP, RMSNorm
from ...network import Network
from ..qwen2_vl.network import Merger, build_decoder
from ..qwen2_vl.tower import Block, QwenTower


class WindowedTower(QwenTower):
    def __init__(self, config: Any) -> None:
        width = config.hidden_size
        mlp = partial(GatedMLP, width, config.intermediate_size, width, config.hidden_act, bias=True)
        super().__init__(config, width, [Block(width, config.num_heads, mlp(), RMSNorm) for _ in range(config.depth)])
        self.window = config.window_size // self.patch_size // self.merge  # tokens a side
        self.full_attention = frozenset(config.fullatt_block_indexes)

    def __call__(self, pixels: mx.array) -> mx.array:
        grid = self.patch_embed["proj"](pixels)
        tokens = self.merge_order(*grid.shape[1:3])
        windows = [
            tokens[top : top + self.window, left : left + self.window].reshape(-1)
            for top in range(0, tokens.shape[0], self.window)
            for left in range(0, tokens.shape[1], self.window)
        ]
        # Windows at the edges are smaller. Side by side, those of one size share a call.
        windows.sort(key=len)
        order = np.concatenate(windows)
        x, rotation = self.arrange(grid, order)
        in_windows = partial(_attend_in_windows, Counter(map(len, windows)))
        for index, block in enumerate(self.blocks):
            mix = attend if index in self.full_attention else in_windows
            x = self.run(block, x, rotation, mix)
        place_of_patch = np.argsort(order)
        return x[:, mx.array(place_of_patch[tokens.reshape(-1)])]  # back in the order that the merger reads


def _attend_in_windows(counts: Counter[int], q: mx.array, k: mx.array, v: mx.array) -> mx.array:
    """`counts` has the number of windows of each size, in the order that they lie in."""
    cuts = list(accumulate(size * count for size, count in counts.items()))[:-1]
    groups = [mx.split(x, cuts, axis=1) if cuts else [x] for x in (q, k, v)]
    results = []
    for size, *qkv in zip(counts, *groups):
        stacked = [x.reshape(-1, size, *x.shape[2:]) for x in qkv]  # (crops x windows, size, heads, dim)
        results.append(attend(*stacked).reshape(qkv[0].shape))
    return mx.concatenate(results, axis=1)


def build(config: Any) -> Network:
    vision = config.vision_config
    merger = Merger(vision.hidden_size, vision.spatial_merge_size, vision.out_hidden_size, RMSNorm)
    return Network(WindowedTower(vision), merger, build_decoder(config.text_config))

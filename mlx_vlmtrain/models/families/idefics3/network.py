import math
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ...layers.basic import Embedding, LayerNorm, Linear
from ...layers.vision import EncoderTower, PatchEmbedding
from ...network import Network
from ..llava.network import build_decoder


class SiglipTower(EncoderTower):
    """It stretches its position table over crops of any shape."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.embeddings: dict[str, Any] = {
            "patch_embedding": PatchEmbedding(self.width, self.patch_size, bias=True),
            "position_embedding": Embedding(self.side**2, self.width),
        }
        self.post_layernorm = LayerNorm(self.width, config.layer_norm_eps)

    def __call__(self, pixels: mx.array) -> mx.array:
        grid = self.embeddings["patch_embedding"](pixels)  # (crops, down, across, width)
        positions = self._buckets(grid.shape[1])[:, None] * self.side + self._buckets(grid.shape[2])
        grid = grid + self.embeddings["position_embedding"].lookup(mx.array(positions)).astype(grid.dtype)
        x = grid.flatten(1, 2)
        for block in self.active_blocks():
            x = self.run(block, x)
        return self.post_layernorm(x)

    def _buckets(self, patches: int) -> np.ndarray:
        # In float32, as transformers does it: rounding decides the bucket of a patch that lies on a boundary.
        boundaries = (np.arange(1, self.side) / self.side).astype(np.float32)
        fractions = np.arange(patches, dtype=np.float32) * (np.float32(1) / np.float32(patches))
        return np.searchsorted(boundaries, fractions, side="right")


class PixelShuffle(nn.Module):
    """Joins each square of patches into one token."""

    def __init__(self, width: int, factor: int, outputs: int) -> None:
        super().__init__()
        self.factor = factor
        self.modality_projection = {"proj": Linear(width * factor**2, outputs)}

    def __call__(self, x: mx.array) -> mx.array:
        """(crops, patches, width) -> (crops, patches / factor², outputs)"""
        side = math.isqrt(x.shape[1]) // self.factor
        squares = x.reshape(len(x), side, self.factor, side, -1).swapaxes(2, 3)
        return self.modality_projection["proj"](squares.reshape(len(x), side * side, -1))


def build(config: Any) -> Network:
    projector = PixelShuffle(config.vision_config.hidden_size, config.scale_factor, config.text_config.hidden_size)
    return Network(SiglipTower(config.vision_config), projector, build_decoder(config.text_config))

"""The SigLIP tower of the Idefics models, which stretches its position table over crops of any shape."""

from typing import Any

import mlx.core as mx
import numpy as np

from .basic import Embedding, LayerNorm
from .vision import EncoderTower, PatchEmbedding


class SiglipTower(EncoderTower):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.embeddings: dict[str, Any] = {
            "patch_embedding": PatchEmbedding(self.width, self.patch_size, bias=True),
            "position_embedding": Embedding(self.side**2, self.width),
        }
        self.post_layernorm = LayerNorm(self.width, config.layer_norm_eps)

    def __call__(self, pixels: mx.array) -> mx.array:
        x = self.embeddings["patch_embedding"](pixels)
        positions = self._buckets(x.shape[1])[:, None] * self.side + self._buckets(x.shape[2])
        x = (x + self.embeddings["position_embedding"].rows(mx.array(positions)).astype(x.dtype)).flatten(1, 2)
        for block in self.active_blocks():
            x = self.run(block, x)
        return self.post_layernorm(x)

    def _buckets(self, patches: int) -> np.ndarray:
        # In float32, as transformers does it: rounding decides the bucket of a patch that lies on a boundary.
        boundaries = (np.arange(1, self.side) / self.side).astype(np.float32)
        fractions = np.arange(patches, dtype=np.float32) * (np.float32(1) / np.float32(patches))
        return np.searchsorted(boundaries, fractions, side="right")

"""This module builds PaddleOCR-VL's network."""

from typing import Any

import mlx.core as mx
import numpy as np

from ....errors import InputError
from ...layers.basic import MLP, LayerNorm
from ...layers.decoder import Decoder
from ...layers.vision import SiglipTower, resized_table
from ...network import Network
from ..qwen2_vl.network import GridTower, with_mrope


class PaddleTower(SiglipTower, GridTower):
    """This is SigLIP's tower with rotary positions as well as its table."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.merge, self.theta = config.spatial_merge_size, config.rope_parameters["rope_theta"]

    def __call__(self, pixels: mx.array) -> mx.array:
        grid = self.embeddings["patch_embedding"](pixels)  # (crops, down, across, width)
        down, across = grid.shape[1:3]
        positions = resized_table(
            self.embeddings["position_embedding"].dense(), self._stretch(down), self._stretch(across)
        )
        x, rotation = self.arrange(grid + positions.astype(grid.dtype), self.merge_order(down, across))
        return self.post_layernorm(self.run_blocks(x, rotation))

    def _stretch(self, patches: int) -> np.ndarray:
        """Returns the (patches, side) weights that interpolate linearly between the centres of the table's rows."""
        centres = np.clip((np.arange(patches) + 0.5) * self.side / patches - 0.5, 0, self.side - 1)
        return np.maximum(1 - np.abs(centres[:, None] - np.arange(self.side)), 0)


class PaddleProjector(MLP):
    def __init__(self, width: int, merge: int, outputs: int) -> None:
        joined = width * merge**2
        super().__init__(joined, joined, outputs, "gelu", ("linear_1", "linear_2"))
        self.joined, self.pre_norm = joined, LayerNorm(width, 1e-5)

    def __call__(self, x: mx.array) -> mx.array:
        return super().__call__(self.pre_norm(x).reshape(len(x), -1, self.joined))


def build(config: Any) -> Network:
    text, vision = config.text_config, config.vision_config
    if text.use_bias:
        raise InputError("config.json turns on use_bias, which is not supported. Use a published PaddleOCR-VL.")
    projector = PaddleProjector(vision.hidden_size, vision.spatial_merge_size, text.hidden_size)
    return Network(PaddleTower(vision), projector, with_mrope(Decoder.llama(text), text))

import math
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ...layers.basic import Linear
from ...layers.vision import SiglipTower
from ...network import Network
from ..llava.network import build_decoder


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

import math
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ...family import Prefix
from ...layers.basic import Linear
from ...layers.decoder import Decoder
from ...layers.siglip import SiglipTower
from ...network import Network

PREFIXES = (
    Prefix("decoder", "model.text_model", "model.text_model", "language_model"),
    Prefix("lm_head", "lm_head", "lm_head", "language_model.lm_head"),
    Prefix("tower", "model.vision_model", "model.vision_model", "vision_model"),
    Prefix("projector", "model.connector", "model.connector", "connector"),
)


class PixelShuffle(nn.Module):
    """Joins each square of patches into one token."""

    def __init__(self, width: int, factor: int, outputs: int) -> None:
        super().__init__()
        self.factor = factor
        self.modality_projection = {"proj": Linear(width * factor**2, outputs)}

    def __call__(self, x: mx.array) -> mx.array:
        side = math.isqrt(x.shape[1]) // self.factor
        squares = x.reshape(len(x), side, self.factor, side, -1).swapaxes(2, 3)
        return self.modality_projection["proj"](squares.reshape(len(x), side * side, -1))


def build(config: Any) -> Network:
    projector = PixelShuffle(config.vision_config.hidden_size, config.scale_factor, config.text_config.hidden_size)
    return Network(SiglipTower(config.vision_config), projector, Decoder.llama(config.text_config))

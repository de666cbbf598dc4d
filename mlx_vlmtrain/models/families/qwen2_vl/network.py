from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ....errors import InputError
from ...layers.basic import MLP, LayerNorm, Linear, RMSNorm, activation
from ...layers.decoder import Decoder
from ...network import Network
from .tower import NORM_EPS, Block, QwenTower


class Merger(nn.Module):
    """Joins each square of patches into one token."""

    def __init__(self, width: int, merge: int, outputs: int, norm: type[LayerNorm | RMSNorm] = LayerNorm) -> None:
        super().__init__()
        self.joined = width * merge**2
        self.ln_q = norm(width, NORM_EPS)
        self.mlp: list[Any] = [
            Linear(self.joined, self.joined, bias=True),
            activation("gelu"),
            Linear(self.joined, outputs, bias=True),
        ]

    def __call__(self, x: mx.array) -> mx.array:
        first, act, second = self.mlp
        squares = self.ln_q(x).reshape(len(x), -1, self.joined)  # (crops, tokens, merge² x width)
        return second(act(first(squares)))


def with_three_axes(decoder: Decoder, text: Any, usual: tuple[int, int, int] = (16, 24, 24)) -> Decoder:
    """The first frequencies follow time, the next height and the last width."""
    shares, count = text.rope_parameters.get("mrope_section", usual), len(decoder.rotary.frequencies)
    if len(shares) != 3 or sum(shares) != count:
        raise InputError(
            f"config.json has mrope_section {list(shares)}, but a head has {count} rotary frequencies to share among "
            "three axes. Use the config that was saved with these weights."
        )
    decoder.rotary.axes = np.repeat(range(3), shares)
    return decoder


def build_decoder(text: Any) -> Decoder:
    return with_three_axes(Decoder.llama(text, qkv_bias=True), text)


def build(config: Any) -> Network:
    vision, width = config.vision_config, config.vision_config.embed_dim
    mlps = [MLP(width, int(width * vision.mlp_ratio), width, vision.hidden_act) for _ in range(vision.depth)]
    blocks = [Block(width, vision.num_heads, mlp) for mlp in mlps]
    merger = Merger(width, vision.spatial_merge_size, vision.hidden_size)
    return Network(QwenTower(vision, width, blocks), merger, build_decoder(config.text_config))

from collections.abc import Mapping
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ...family import Prefix
from ...layers.basic import MLP, LayerNorm, Linear, RMSNorm, activation
from ...layers.decoder import Decoder, DecoderLayer, Rotary, SelfAttention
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
        x = self.ln_q(x).reshape(len(x), -1, self.joined)
        for layer in self.mlp:
            x = layer(x)
        return x


def build_decoder(text: Any) -> Decoder:
    layers = [DecoderLayer(text, SelfAttention(text, qkv_bias=True)) for _ in range(text.num_hidden_layers)]
    return Decoder(
        text, layers, Rotary(text, np.repeat(range(3), text.rope_parameters.get("mrope_section", (16, 24, 24))))
    )


def build(config: Any) -> Network:
    vision, width = config.vision_config, config.vision_config.embed_dim
    blocks = [
        Block(width, vision.num_heads, MLP(width, int(width * vision.mlp_ratio), width, vision.hidden_act))
        for _ in range(vision.depth)
    ]
    merger = Merger(width, vision.spatial_merge_size, vision.hidden_size)
    return Network(QwenTower(vision, width, blocks), merger, build_decoder(config.text_config))


def prefixes(projector: Mapping[str, str], hub_decoder: str, hub_tower: str) -> tuple[Prefix, ...]:
    """Qwen's files keep the projector's parts inside the tower."""
    vision = {"tower": "", **{ours: f".{theirs}" for ours, theirs in projector.items()}}
    return (
        Prefix("decoder", hub_decoder, "model.language_model", "language_model.model"),
        Prefix("lm_head", "lm_head", "lm_head", "language_model.lm_head"),
        *(
            Prefix(ours, hub_tower + part, f"model.visual{part}", f"vision_tower{part}")
            for ours, part in vision.items()
        ),
    )

"""This module builds Gemma 3's network. Gemma 4 builds on its decoder."""

import math
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ....errors import InputError
from ....kernels.banded_attention import AttentionWindow
from ...layers.basic import CenteredNorm, GatedMLP, RMSNorm
from ...layers.decoder import Decoder, DecoderLayer, LayerContext, SelfAttention
from ...layers.rotary import Rotary, Rotation
from ...layers.vision import SiglipTower, average_squares
from ...network import Network


class GemmaLayer(DecoderLayer):
    """This is a decoder layer with a norm both before and after its attention and its MLP."""

    width_copies = 6.4

    def __init__(self, config: Any, mixer: nn.Module, hidden: int, norm: type[RMSNorm] = RMSNorm) -> None:
        width = config.hidden_size
        super().__init__(config, mixer, norm=norm, mlp=GatedMLP(width, hidden, width, config.hidden_activation))
        self.pre_feedforward_layernorm = norm(width, config.rms_norm_eps)
        self.post_feedforward_layernorm = norm(width, config.rms_norm_eps)

    def __call__(self, x: mx.array, context: LayerContext) -> mx.array:
        x = context.keep(x) + self.post_attention_layernorm(self.mixer(self.input_layernorm(x), context))
        return x + self.post_feedforward_layernorm(self.feed_forward(x))

    def feed_forward(self, x: mx.array) -> mx.array:
        return self.mlp(self.pre_feedforward_layernorm(x))


class GemmaDecoder(Decoder):
    """Scales its embeddings, and has one RoPE table for its sliding-window layers and another for the rest."""

    def __init__(self, config: Any, layers: list[Any], norm: type[RMSNorm] = RMSNorm) -> None:
        self.__dict__["kinds"] = tuple(config.layer_types)
        dims = {kind: layer.mixer.dim for kind, layer in zip(self.kinds, layers)}
        self.__dict__["rotaries"] = {kind: Rotary(config.rope_parameters[kind], dim) for kind, dim in dims.items()}
        super().__init__(config, layers, norm, self.rotaries[self.kinds[-1]])
        self.embedding_scale = config.hidden_size**0.5

    def rotations(self, positions: np.ndarray, dtype: mx.Dtype) -> list[Rotation]:
        by_kind = {kind: rotary(positions, dtype) for kind, rotary in self.rotaries.items()}
        return [by_kind[kind] for kind in self.kinds]


class Gemma3Projector(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        vision = config.vision_config
        self.mm_input_projection_weight = mx.zeros((vision.hidden_size, config.text_config.hidden_size))
        self.mm_soft_emb_norm = CenteredNorm(vision.hidden_size, vision.layer_norm_eps)
        self.side = vision.image_size // vision.patch_size
        self.pool = self.side // math.isqrt(config.mm_tokens_per_image)

    def __call__(self, x: mx.array) -> mx.array:
        tokens = average_squares(x.reshape(len(x), self.side, self.side, -1), self.pool)
        return self.mm_soft_emb_norm(tokens) @ self.mm_input_projection_weight.astype(x.dtype)


def build(config: Any) -> Network:
    text, vision = config.text_config, config.vision_config
    if text.use_bidirectional_attention or getattr(vision, "vision_use_head", True):
        raise InputError(
            "config.json describes a Gemma 3 with use_bidirectional_attention or vision_use_head, which is not "
            "supported. Use one of the instruction-tuned models."
        )
    layers = []
    for kind in text.layer_types:
        attention = SelfAttention(text, head_norm=CenteredNorm)
        attention.window = AttentionWindow(text.sliding_window if kind == "sliding_attention" else None, two_way=True)
        attention.query_scale = (attention.dim / text.query_pre_attn_scalar) ** 0.5
        layers.append(GemmaLayer(text, attention, text.intermediate_size, CenteredNorm))
    return Network(SiglipTower(vision), Gemma3Projector(config), GemmaDecoder(text, layers, CenteredNorm))

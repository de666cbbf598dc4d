"""The decoder of the Gemmas: a norm on both sides of each part, and layers that see a window or the whole."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from .basic import GatedMLP, RMSNorm
from .decoder import Decoder, DecoderLayer, LayerContext
from .rotary import Rotary, Rotation


class SandwichLayer(DecoderLayer):
    width_copies = 6.4

    def __init__(self, config: Any, mixer: nn.Module, hidden: int, norm: type[RMSNorm] = RMSNorm) -> None:
        width = config.hidden_size
        super().__init__(config, mixer, norm=norm, mlp=GatedMLP(width, hidden, width, config.hidden_activation))
        self.pre_feedforward_layernorm = norm(width, config.rms_norm_eps)
        self.post_feedforward_layernorm = norm(width, config.rms_norm_eps)

    def __call__(self, x: mx.array, step: LayerContext) -> mx.array:
        x = step.keep(x) + self.post_attention_layernorm(self.mixer(self.input_layernorm(x), step))
        return x + self.post_feedforward_layernorm(self.feed_forward(x))

    def feed_forward(self, x: mx.array) -> mx.array:
        return self.mlp(self.pre_feedforward_layernorm(x))


class WindowedDecoder(Decoder):
    """Each kind of layer turns its heads in its own way."""

    def __init__(self, config: Any, layers: list[Any], norm: type[RMSNorm] = RMSNorm) -> None:
        self.__dict__["kinds"] = tuple(config.layer_types)
        dims = {kind: layer.mixer.dim for kind, layer in zip(self.kinds, layers)}
        self.__dict__["rotaries"] = {kind: Rotary(config.rope_parameters[kind], dim) for kind, dim in dims.items()}
        super().__init__(config, layers, norm, self.rotaries[self.kinds[-1]])
        self.embedding_scale = config.hidden_size**0.5

    def rotations(self, positions: np.ndarray, dtype: mx.Dtype) -> list[Rotation]:
        by_kind = {kind: rotary(positions, dtype) for kind, rotary in self.rotaries.items()}
        return [by_kind[kind] for kind in self.kinds]

"""This module builds LFM2-VL's network."""

import copy
import math
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from PIL import Image

from ....errors import InputError
from ....media.resizing import weights
from ...layers.basic import Embedding, LayerNorm, Linear, Parts, RMSNorm, activation, convolved
from ...layers.decoder import Decoder, DecoderLayer, LayerContext, SelfAttention
from ...layers.vision import EncoderLayer, Tower, in_squares, patches_of, resized_table
from ...network import Network

State = tuple[mx.array, mx.array]  # the convolution's earlier inputs, and its latest one


class Siglip2Tower(Tower):
    """This is SigLIP 2's tower, which resizes its square table of positions to each crop."""

    def __init__(self, config: Any, merge: int) -> None:
        super().__init__()
        self.patch_size, self.heads, self.merge = config.patch_size, config.num_attention_heads, merge
        self.width = self.output_width = config.hidden_size
        self.side = math.isqrt(config.num_patches)
        self.embeddings = Parts(
            patch_embedding=Linear(3 * self.patch_size**2, self.width, bias=True),
            position_embedding=Embedding(config.num_patches, self.width),
        )
        self.encoder = {"layers": [EncoderLayer(config) for _ in range(config.num_hidden_layers)]}
        self.post_layernorm = LayerNorm(self.width, config.layer_norm_eps)

    def active_blocks(self) -> list[nn.Module]:
        return self.encoder["layers"]

    def __call__(self, pixels: mx.array) -> mx.array:
        grid = self.embeddings.patch_embedding(patches_of(pixels, self.patch_size))  # (crops, down, across, width)
        x = in_squares(grid + self._positions(*grid.shape[1:3]).astype(grid.dtype), self.merge)
        return self.post_layernorm(self.run_blocks(x))

    def _positions(self, down: int, across: int) -> mx.array:
        bilinear, known = Image.Resampling.BILINEAR, range(self.side)
        rows, columns = (weights(self.side, size, bilinear, range(size), known) for size in (down, across))
        return resized_table(self.embeddings.position_embedding.dense(), rows, columns)


class Lfm2Projector(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.joined = config.vision_config.hidden_size * config.downsample_factor**2
        hidden = config.projector_hidden_size
        if config.projector_use_layernorm:
            self.layer_norm = LayerNorm(self.joined, 1e-5)
        self.linear_1 = Linear(self.joined, hidden, config.projector_bias)
        self.linear_2 = Linear(hidden, config.text_config.hidden_size, config.projector_bias)
        self.act = activation(config.projector_hidden_act)

    def __call__(self, x: mx.array) -> mx.array:
        x = x.reshape(len(x), -1, self.joined)  # a square of patches becomes one token
        if "layer_norm" in self:
            x = self.layer_norm(x)
        return self.linear_2(self.act(self.linear_1(x)))


class ShortConvolution(nn.Module):
    """Mixes each token with the few before it, between two gates."""

    projection_copies = 2
    has_kv_cache = True

    def __init__(self, config: Any) -> None:
        super().__init__()
        width, bias = config.hidden_size, config.conv_bias
        self.in_proj, self.out_proj = Linear(width, 3 * width, bias), Linear(width, width, bias)
        self.conv = Parts(weight=mx.zeros((width, config.conv_L_cache, 1)))
        if bias:
            self.conv.bias = mx.zeros(width)

    def kv_cache_bytes(self, tokens: int, value_bytes: int) -> int:
        width, taps, _ = self.conv.weight.shape
        return width * (taps - 1) * value_bytes

    def mixing_values(self, queries: np.ndarray, keys: np.ndarray, share: float) -> tuple[float, float]:
        width = len(self.conv.weight)
        repeated = int(keys.sum() - queries.sum())  # a shared prefix is convolved again for each branch
        return 0, 3 * repeated * width

    def __call__(self, x: mx.array, context: LayerContext) -> mx.array:
        in_gate, out_gate, values = mx.split(self.in_proj(x), 3, axis=-1)
        y = context.keep(context.stream.recur(context.index, self._scan, in_gate * values))
        if "bias" in self.conv:
            y = y + self.conv.bias.astype(y.dtype)
        return self.out_proj(context.keep(out_gate) * y)

    def _scan(self, state: State | None, x: mx.array) -> tuple[mx.array, State]:
        """Convolves (tokens, width) for one sequence. For several, `x` and the state have one more axis in front."""
        *sequences, length, width = x.shape
        taps = self.conv.weight.squeeze(-1).T.astype(x.dtype)  # (taps, width)
        earlier = state or (mx.zeros((*sequences, len(taps) - 1, width), x.dtype),)
        history = mx.concatenate([*earlier, x], axis=-2)
        return convolved(history, taps), (history[..., length:-1, :], history[..., -1:, :])


def mlp_width(text: Any) -> int:
    """Returns the MLP's hidden width. Some configs give that of an MLP with no gate, and a rule that narrows it."""
    if not text.block_auto_adjust_ff_dim:
        return text.intermediate_size
    width = 2 * text.intermediate_size // 3
    if text.block_ffn_dim_multiplier is None:
        return width
    return math.ceil(int(width * text.block_ffn_dim_multiplier) / text.block_multiple_of) * text.block_multiple_of


def build(config: Any) -> Network:
    text, vision = copy.copy(config.text_config), config.vision_config
    if vision.model_type != "siglip2_vision_model" or text.conv_L_cache < 3:
        raise InputError(
            "config.json describes an LFM2-VL with another tower than SigLIP 2, or with conv_L_cache below 3, "
            "which is not supported. Use one of the published models."
        )
    # Under the names that the shared layers read.
    text.rms_norm_eps, text.hidden_act, text.intermediate_size = text.norm_eps, "silu", mlp_width(text)
    layers = [
        DecoderLayer(text, ShortConvolution(text), "conv")
        if kind == "conv"
        else DecoderLayer(text, SelfAttention(text, head_norm=RMSNorm))
        for kind in text.layer_types
    ]
    return Network(Siglip2Tower(vision, config.downsample_factor), Lfm2Projector(config), Decoder(text, layers))

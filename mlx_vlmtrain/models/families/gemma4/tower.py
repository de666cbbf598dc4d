"""Gemma 4's tower: any image size, with positions both from tables and by rotation."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ....kernels.attention import attend
from ....kernels.gated import gated
from ...layers.basic import Linear, Parts, RMSNorm, activation
from ...layers.rotary import Rotation, inverse_frequencies
from ...layers.vision import Tower, average_squares, patches_of

_BOUNDS = ("input_min", "input_max", "output_min", "output_max")


class Clipped(nn.Module):
    """The E models were trained with each product held to bounds, which the files carry."""

    constants = _BOUNDS

    def __init__(self, config: Any, inputs: int, outputs: int) -> None:
        super().__init__()
        self.product = Linear(inputs, outputs)
        for name in _BOUNDS if config.use_clipped_linears else ():
            self[name] = mx.zeros(())

    def __call__(self, x: mx.array) -> mx.array:
        if "input_min" not in self:
            return self.product(x)
        bounds = [self[name].astype(x.dtype) for name in _BOUNDS]
        return mx.clip(self.product(mx.clip(x, *bounds[:2])), *bounds[2:])


class Attention(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width, self.dim, self.eps = config.hidden_size, config.head_dim, config.rms_norm_eps
        self.q_proj = Clipped(config, width, config.num_attention_heads * self.dim)
        self.k_proj, self.v_proj = (Clipped(config, width, config.num_key_value_heads * self.dim) for _ in range(2))
        self.o_proj = Clipped(config, config.num_attention_heads * self.dim, width)
        self.q_norm, self.k_norm = RMSNorm(self.dim, self.eps), RMSNorm(self.dim, self.eps)

    def __call__(self, x: mx.array, rotation: Rotation) -> mx.array:
        q, k, v = (mx.unflatten(own(x), -1, (-1, self.dim)) for own in (self.q_proj, self.k_proj, self.v_proj))
        q, k = self.q_norm(q, self.dim**0.5), self.k_norm(k)  # the scores are not scaled down
        q, k = rotation(_halves_paired(q)), rotation(_halves_paired(k))
        return self.o_proj(attend(q, k, mx.fast.rms_norm(v, None, self.eps)).flatten(2))


def _halves_paired(x: mx.array) -> mx.array:
    """A head holds (x, x', y, y'), and a rotation wants (x, y, x', y'). Scores are the same in any order."""
    return mx.unflatten(x, -1, (2, 2, -1)).swapaxes(-2, -3).flatten(-3)


class Block(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width, hidden = config.hidden_size, config.intermediate_size
        self.self_attn, self.act = Attention(config), activation(config.hidden_activation)
        gate, up, down = Clipped(config, width, hidden), Clipped(config, width, hidden), Clipped(config, hidden, width)
        self.mlp = Parts(gate_proj=gate, up_proj=up, down_proj=down)
        for name in ("input", "post_attention", "pre_feedforward", "post_feedforward"):
            self[f"{name}_layernorm"] = RMSNorm(width, config.rms_norm_eps)

    def __call__(self, x: mx.array, rotation: Rotation) -> mx.array:
        x = x + self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), rotation))
        y = self.pre_feedforward_layernorm(x)
        y = self.mlp.down_proj(gated(self.act, self.mlp.gate_proj(y), self.mlp.up_proj(y)))
        return x + self.post_feedforward_layernorm(y)


class PoolingTower(Tower):
    constants = ("std_bias", "std_scale")

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.patch_size, self.heads = config.patch_size, config.num_attention_heads
        self.pool = config.pooling_kernel_size
        self.width = self.output_width = config.hidden_size
        self.patches_per_output = self.pool**2
        self.frequencies = inverse_frequencies(config.head_dim // 2, config.rope_parameters["rope_theta"])
        self.patch_embedder = Parts(
            input_proj=Linear(3 * self.patch_size**2, self.width),
            position_embedding_table=mx.zeros((2, config.position_embedding_size, self.width)),
        )
        self.encoder = {"layers": [Block(config) for _ in range(config.num_hidden_layers)]}
        if config.standardize:
            self.std_bias, self.std_scale = mx.zeros(self.width), mx.zeros(self.width)

    def active_blocks(self) -> list[nn.Module]:
        return self.encoder["layers"]

    def __call__(self, pixels: mx.array) -> mx.array:
        grid = self.patch_embedder.input_proj(patches_of(pixels, self.patch_size))
        down, across = grid.shape[1:3]
        table = self.patch_embedder.position_embedding_table
        x = (grid + (table[0, :across] + table[1, :down, None]).astype(grid.dtype)).flatten(1, 2)
        places = np.stack(np.divmod(np.arange(down * across), across)[::-1], axis=1)  # (patches, 2): x and y
        angles = places[:, :, None].astype(np.float32) * self.frequencies
        rotation = Rotation.of(angles.reshape(len(places), -1), mx.float32)
        for block in self.active_blocks():
            x = self.run(block, x, rotation)
        tokens = average_squares(x.reshape(grid.shape), self.pool).astype(mx.float32) * self.width**0.5
        if "std_bias" in self:
            tokens = (tokens - self.std_bias) * self.std_scale
        return tokens.astype(x.dtype)

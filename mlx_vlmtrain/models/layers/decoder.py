"""The Llama-style decoder that every family uses, on a flat stream of tokens. Positions are inputs, never state."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ...errors import InputError
from ...kernels.recompute import run_layer
from .attention import Rotation, inverse_frequencies
from .basic import Embedding, GatedMLP, Linear, RMSNorm
from .rope_scaling import ROPE_TYPES, scaled
from .stream import Stream


@dataclass(frozen=True)
class Pass:
    """What a layer needs to know besides its input."""

    stream: Stream
    rotation: Rotation
    index: int
    kept_rows: mx.array | None  # set in the last layer, where only the output rows still matter

    def keep(self, x: mx.array) -> mx.array:
        return x if self.kept_rows is None else x[self.kept_rows]

    def attend(self, q: mx.array, k: mx.array, v: mx.array) -> mx.array:
        """q holds the kept rows; k and v hold all."""
        trimmed = self.kept_rows is not None
        q = (self.rotation if self.kept_rows is None else self.rotation.at(self.kept_rows))(q)
        return self.stream.attend(self.index, q, self.rotation(k), v, trimmed).flatten(1)


def head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


class SelfAttention(nn.Module):
    def __init__(self, config: Any, qkv_bias: bool = False, head_norm: type[RMSNorm] | None = None) -> None:
        super().__init__()
        self.heads, self.key_heads, self.dim = config.num_attention_heads, config.num_key_value_heads, head_dim(config)
        width, bias = config.hidden_size, getattr(config, "attention_bias", False)
        self.q_proj = Linear(width, self.heads * self.dim, qkv_bias or bias)
        self.k_proj = Linear(width, self.key_heads * self.dim, qkv_bias or bias)
        self.v_proj = Linear(width, self.key_heads * self.dim, qkv_bias or bias)
        self.o_proj = Linear(self.heads * self.dim, width, bias)
        if head_norm:
            self.q_norm, self.k_norm = (head_norm(self.dim, config.rms_norm_eps) for _ in range(2))

    def __call__(self, x: mx.array, step: Pass) -> mx.array:
        q = self.q_proj(step.keep(x)).reshape(-1, self.heads, self.dim)
        return self.o_proj(self.mix(q, x, step))

    def mix(self, q: mx.array, x: mx.array, step: Pass) -> mx.array:
        k, v = (project(x).reshape(-1, self.key_heads, self.dim) for project in (self.k_proj, self.v_proj))
        if "q_norm" in self:
            q, k = self.q_norm(q), self.k_norm(k)
        return step.attend(q, k, v)


class DecoderLayer(nn.Module):
    def __init__(self, config: Any, mixer: nn.Module, name: str = "self_attn", norm: type[RMSNorm] = RMSNorm) -> None:
        super().__init__()
        width = config.hidden_size
        self.mixer_name = name
        self[name] = mixer
        self.mlp = GatedMLP(
            width, config.intermediate_size, width, config.hidden_act, getattr(config, "mlp_bias", False)
        )
        self.input_layernorm = norm(width, config.rms_norm_eps)
        self.post_attention_layernorm = norm(width, config.rms_norm_eps)

    @property
    def mixer(self) -> nn.Module:
        return self[self.mixer_name]

    def __call__(self, x: mx.array, step: Pass) -> mx.array:
        x = step.keep(x) + self.mixer(self.input_layernorm(x), step)
        return x + self.mlp(self.post_attention_layernorm(x))


class Rotary:
    """Each frequency follows one axis of the positions. Plain RoPE has one axis; M-RoPE has time, height and width."""

    def __init__(self, config: Any, axis_of_frequency: np.ndarray | None = None) -> None:
        rope = config.rope_parameters
        if rope.get("rope_type", "default") not in ROPE_TYPES:
            raise InputError(
                f"config.json asks for {rope['rope_type']!r} RoPE scaling, which is not supported. "
                "If it was only added for long inputs, remove it."
            )
        dims = int(head_dim(config) * rope.get("partial_rotary_factor", 1))
        self._frequencies = scaled(inverse_frequencies(dims, rope["rope_theta"]), rope)
        self._axes = np.zeros(dims // 2, int) if axis_of_frequency is None else axis_of_frequency

    def __call__(self, positions: np.ndarray, dtype: mx.Dtype) -> Rotation:
        return Rotation.of(positions[self._axes].T.astype(np.float32) * self._frequencies, dtype)


class Decoder(nn.Module):
    def __init__(self, config: Any, layers: list[DecoderLayer], rotary: Rotary, norm: type[RMSNorm] = RMSNorm) -> None:
        super().__init__()
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = layers
        self.norm = norm(config.hidden_size, config.rms_norm_eps)
        self.rotary = rotary

    @classmethod
    def llama(cls, config: Any) -> "Decoder":
        layers = [
            DecoderLayer(config, SelfAttention(config, qkv_bias=config.model_type == "qwen2"))
            for _ in range(config.num_hidden_layers)
        ]
        return cls(config, layers, Rotary(config))

    def __call__(
        self,
        x: mx.array,
        positions: np.ndarray,
        stream: Stream,
        additions: Sequence[tuple[mx.array, mx.array]] = (),
        recompute: bool = False,
    ) -> mx.array:
        """The hidden states of the stream's output rows. `additions[i]` is (rows, values) to add after layer i."""
        rotation, output_slots = self.rotary(positions, x.dtype), mx.array(stream.output_slots)
        trimmed = len(additions) < len(self.layers) and len(output_slots) < len(x)
        for index, layer in enumerate(self.layers):
            kept_rows = output_slots if trimmed and index == len(self.layers) - 1 else None
            x = run_layer(layer, x, Pass(stream, rotation, index, kept_rows), recompute=recompute)
            if index < len(additions):
                rows, values = additions[index]
                x = x.at[rows].add(values)
        return self.norm(x if len(x) == len(output_slots) else x[output_slots])

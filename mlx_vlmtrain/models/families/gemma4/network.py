from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ....errors import InputError
from ....kernels import device
from ....kernels.banded_attention import WIDEST_FUSED_HEAD, AttentionWindow
from ....kernels.checkpointing import run_with_arrays
from ....kernels.gated import gated
from ....kernels.split import split
from ...layers.basic import Embedding, Linear, RMSNorm, activation
from ...layers.decoder import LayerContext, SelfAttention
from ...layers.experts import Experts, Router, choose_experts
from ...layers.sandwich import SandwichLayer, WindowedDecoder
from ...layers.stream import Stream
from ...network import Network
from .tower import PoolingTower


class Attention(SelfAttention):
    """`source` is the layer whose keys and values it reads, which is itself or an earlier one of its kind."""

    def __init__(self, config: Any, index: int, source: int) -> None:
        super().__init__(config.per_layer_config[index], head_norm=RMSNorm)
        is_sliding = config.layer_types[index] == "sliding_attention"
        two_way = is_sliding and config.use_bidirectional_attention == "vision"
        self.reach = AttentionWindow(
            config.sliding_window if is_sliding else None, two_way, self.dim <= WIDEST_FUSED_HEAD
        )
        self.source, self.remembers, self.eps = source, source == index, config.rms_norm_eps
        if not self.remembers:
            del self["k_proj"], self["v_proj"], self["k_norm"]
        elif config.attention_k_eq_v and not is_sliding:
            del self["v_proj"]

    def keys_and_values(self, x: mx.array, step: LayerContext) -> tuple[mx.array, mx.array]:
        k = self.k_proj(x).reshape(-1, self.key_heads, self.dim)
        v = self.v_proj(x).reshape(k.shape) if "v_proj" in self else k
        return step.rotation(self.k_norm(k)), mx.fast.rms_norm(v, None, self.eps)

    def read(self, x: mx.array, k: mx.array, v: mx.array, step: LayerContext) -> mx.array:
        q = self.q_proj(step.keep(x)).reshape(-1, self.heads, self.dim)
        q = step.kept_rotation(self.q_norm(q, self.dim**0.5))  # the scores are not scaled down
        if self.remembers:
            step.stream.remember(self.source, k, v)
        return self.o_proj(step.stream.read(self.source, q, k, v, step.outputs_only, self.reach).flatten(1))


class ScaledRouter(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.proj, self.eps = Router(config.hidden_size, config.num_experts), config.rms_norm_eps
        self.scale, self.per_expert_scale = mx.zeros(config.hidden_size), mx.zeros(config.num_experts)

    def __call__(self, x: mx.array, count: int) -> tuple[mx.array, mx.array]:
        scale = (self.scale.astype(mx.float32) * x.shape[-1] ** -0.5).astype(x.dtype)
        chosen, shares = choose_experts(self.proj(mx.fast.rms_norm(x, scale, self.eps)), count)
        return chosen, shares * self.per_expert_scale[chosen]


class Layer(SandwichLayer):
    constants = ("layer_scalar",)

    def __init__(self, config: Any, index: int, source: int) -> None:
        is_wide = config.use_double_wide_mlp and source != index
        super().__init__(config, Attention(config, index, source), config.intermediate_size * (2 if is_wide else 1))
        width, narrow, act = config.hidden_size, config.hidden_size_per_layer_input, config.hidden_activation
        norm = partial(RMSNorm, width, config.rms_norm_eps)
        self.layer_scalar, self.act = mx.zeros(1), activation(act)
        if narrow:
            self.per_layer_input_gate, self.per_layer_projection = Linear(width, narrow), Linear(narrow, width)
            self.post_per_layer_input_norm = norm()
            self.width_copies += 3
        if config.enable_moe_block:
            self.router = ScaledRouter(config)
            self.experts = Experts(config.num_experts, config.top_k_experts, width, config.moe_intermediate_size, act)
            self.pre_feedforward_layernorm_2 = norm()
            self.post_feedforward_layernorm_1, self.post_feedforward_layernorm_2 = norm(), norm()
            self.width_copies += 4

    def compute(self, step: LayerContext, x: mx.array, own_input: mx.array, *shared: mx.array) -> list[mx.array]:
        """Its output, and the keys and values that it made, unless it was given some."""
        normed = self.input_layernorm(x)
        k, v = shared or self.self_attn.keys_and_values(normed, step)
        x = step.keep(x) + self.post_attention_layernorm(self.self_attn.read(normed, k, v, step))
        x = x + self.post_feedforward_layernorm(self.feed_forward(x))
        if "per_layer_projection" in self:
            mixed = gated(self.act, self.per_layer_input_gate(x), own_input)
            x = x + self.post_per_layer_input_norm(self.per_layer_projection(mixed))
        return [x * self.layer_scalar.astype(x.dtype), *([] if shared else [k, v])]

    def feed_forward(self, x: mx.array) -> mx.array:
        dense = super().feed_forward(x)
        if "experts" not in self:
            return dense
        routed = self.experts(self.pre_feedforward_layernorm_2(x), *self.router(x, self.experts.active))
        return self.post_feedforward_layernorm_1(dense) + self.post_feedforward_layernorm_2(routed)


class SharingDecoder(WindowedDecoder):
    """Layers that make no keys or values of their own affect no other token, so they run on the outputs alone."""

    def __init__(self, config: Any) -> None:
        kinds, own = config.layer_types, config.num_hidden_layers - config.num_kv_shared_layers
        last_own = {kind: index for index, kind in enumerate(kinds[:own])}
        if config.use_bidirectional_attention == "all" or last_own.keys() != set(kinds):
            raise InputError(
                "config.json describes a Gemma 4 that is not causal, or that shares keys which it does not make. Use "
                "one of the instruction-tuned models."
            )
        super().__init__(config, [Layer(config, n, n if n < own else last_own[kind]) for n, kind in enumerate(kinds)])
        self.trimmed_from, self.pad_token = own - 1, config.pad_token_id
        self.narrow = config.hidden_size_per_layer_input
        if self.narrow:
            self.embed_tokens_per_layer = Embedding(config.vocab_size_per_layer_input, len(kinds) * self.narrow)
            self.per_layer_model_projection = Linear(config.hidden_size, len(kinds) * self.narrow)
            self.per_layer_projection_norm = RMSNorm(self.narrow, config.rms_norm_eps)
            self.input_values = 5 * len(kinds) * self.narrow

    def __call__(
        self,
        x: mx.array,
        tokens: mx.array,
        positions: np.ndarray,
        stream: Stream,
        additions: Sequence[tuple[mx.array, mx.array]] = (),
        recompute: bool = False,
        lowest_trained: int = 0,
    ) -> mx.array:
        slots = mx.array(stream.output_slots) if len(stream.output_slots) < len(x) else None
        inputs, rotations = self._layer_inputs(x, tokens, stream), self.rotations(positions, x.dtype)
        made: dict[int, list[mx.array]] = {}
        for index, (layer, own_input, rotation) in enumerate(zip(self.layers, inputs, rotations)):
            step = LayerContext(stream, rotation, index, slots if index >= self.trimmed_from else None)
            own_input = step.keep(own_input) if self.narrow else own_input
            step = replace(step, is_trimmed=index > self.trimmed_from)
            arrays = [x, own_input, *made.get(layer.self_attn.source, ())]
            with device.backward_unlikely(index < lowest_trained):
                x, *made[index] = run_with_arrays(layer, partial(layer.compute, step), arrays, recompute)
        return self.norm(x)

    def _layer_inputs(self, x: mx.array, tokens: mx.array, stream: Stream) -> list[mx.array]:
        """(slots, narrow) for each layer: from the token's own table, and from its embedding or its image feature."""
        if not self.narrow:
            return [mx.zeros(0, x.dtype)] * len(self.layers)
        by_layer = (len(x), len(self.layers), self.narrow)
        is_image = mx.array(np.isin(np.arange(len(x)), stream.image_slots).tolist())
        looked_up = self.embed_tokens_per_layer.lookup(mx.where(is_image, self.pad_token, tokens))
        looked_up = mx.where(is_image[:, None], mx.stop_gradient(looked_up), looked_up)  # padding is never trained
        projected = self.per_layer_model_projection(x) * x.shape[-1] ** -0.5
        both = self.per_layer_projection_norm(projected.reshape(by_layer))
        both = (both + looked_up.astype(x.dtype).reshape(by_layer) * self.narrow**0.5) * 0.5**0.5
        return [piece.squeeze(0) for piece in split(both.swapaxes(0, 1), [1] * len(self.layers))]


class Projector(nn.Module):
    def __init__(self, vision: Any, width: int) -> None:
        super().__init__()
        self.embedding_projection, self.eps = Linear(vision.hidden_size, width), vision.rms_norm_eps

    def __call__(self, x: mx.array) -> mx.array:
        return self.embedding_projection(mx.fast.rms_norm(x, None, self.eps))


def build(config: Any) -> Network:
    text, vision = config.text_config, config.vision_config
    if vision is None:
        raise InputError("config.json describes a Gemma 4 with no vision_config. Use a model that reads images.")
    decoder = SharingDecoder(text)
    return Network(PoolingTower(vision), Projector(vision, text.hidden_size), decoder, text.final_logit_softcapping)

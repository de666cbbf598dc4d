from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ....kernels.attention import attend
from ...layers.basic import GatedMLP, Linear, Parts, RMSNorm
from ...layers.vision import SiglipTower
from ...network import Network
from ..llava.network import build_decoder


class PerceiverLayer(nn.Module):
    """The latents attend to the crop's patches and to themselves."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        width, self.dim = config.hidden_size, config.resampler_head_dim
        queries, keys = config.resampler_n_heads * self.dim, config.num_key_value_heads * self.dim
        self.self_attn = Parts(
            q_proj=Linear(width, queries),
            k_proj=Linear(width, keys),
            v_proj=Linear(width, keys),
            o_proj=Linear(queries, width),
        )
        self.mlp = GatedMLP(width, 4 * width, width, config.hidden_act)
        self.input_latents_norm = RMSNorm(width, config.rms_norm_eps)
        self.input_context_norm = RMSNorm(width, config.rms_norm_eps)
        self.post_attention_layernorm = RMSNorm(width, config.rms_norm_eps)

    def __call__(self, latents: mx.array, patches: mx.array) -> mx.array:
        asking = self.input_latents_norm(latents)
        seen = mx.concatenate([self.input_context_norm(patches), asking], axis=1)
        q = self.self_attn.q_proj(asking).reshape(*asking.shape[:2], -1, self.dim)  # (crops, latents, heads, dim)
        k = self.self_attn.k_proj(seen).reshape(*seen.shape[:2], -1, self.dim)
        v = self.self_attn.v_proj(seen).reshape(k.shape)
        latents = latents + self.self_attn.o_proj(attend(q, k, v).flatten(2))
        return latents + self.mlp(self.post_attention_layernorm(latents))


class Connector(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        text, perceiver = config.text_config, config.perceiver_config
        self.modality_projection = GatedMLP(
            config.vision_config.hidden_size, text.intermediate_size, text.hidden_size, text.hidden_act
        )
        self.perceiver_resampler = Parts(
            latents=mx.zeros((perceiver.resampler_n_latents, perceiver.hidden_size)),
            layers=[PerceiverLayer(perceiver) for _ in range(perceiver.resampler_depth)],
            norm=RMSNorm(perceiver.hidden_size, perceiver.rms_norm_eps),
        )

    def __call__(self, x: mx.array) -> mx.array:
        resampler, patches = self.perceiver_resampler, self.modality_projection(x)
        latents = mx.broadcast_to(resampler.latents.astype(x.dtype), (len(x), *resampler.latents.shape))
        for layer in resampler.layers:
            latents = layer(latents, patches)
        return resampler.norm(latents)


def build(config: Any) -> Network:
    return Network(SiglipTower(config.vision_config), Connector(config), build_decoder(config.text_config))

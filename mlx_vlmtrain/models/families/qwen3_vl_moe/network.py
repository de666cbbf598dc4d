from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ...layers.basic import RMSNorm
from ...layers.decoder import Decoder, DecoderLayer, SelfAttention
from ...layers.experts import Experts, Router, choose_experts
from ...network import Network
from ..qwen3_vl.network import with_vision


class Mixture(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        count, width = config.num_experts, config.hidden_size
        self.gate = Router(width, count)
        self.experts = Experts(
            count, config.num_experts_per_tok, width, config.moe_intermediate_size, config.hidden_act
        )

    def __call__(self, x: mx.array) -> mx.array:
        return self.experts(x, *choose_experts(self.gate(x), self.experts.active))


def build(config: Any) -> Network:
    text, layers = config.text_config, []
    for index in range(text.num_hidden_layers):
        is_dense = (
            index in (text.mlp_only_layers or ()) or (index + 1) % text.decoder_sparse_step or not text.num_experts
        )
        layers.append(
            DecoderLayer(text, SelfAttention(text, head_norm=RMSNorm), mlp=None if is_dense else Mixture(text))
        )
    return with_vision(config, Decoder(text, layers))

import math
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ....errors import InputError
from ....kernels.banded_attention import AttentionWindow
from ...layers.basic import CenteredNorm
from ...layers.decoder import SelfAttention
from ...layers.sandwich import SandwichLayer, WindowedDecoder
from ...layers.vision import SiglipTower, average_squares
from ...network import Network


class Projector(nn.Module):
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
        attention.reach = AttentionWindow(text.sliding_window if kind == "sliding_attention" else None, two_way=True)
        attention.query_scale = (attention.dim / text.query_pre_attn_scalar) ** 0.5
        layers.append(SandwichLayer(text, attention, text.intermediate_size, CenteredNorm))
    return Network(SiglipTower(vision), Projector(config), WindowedDecoder(text, layers, CenteredNorm))

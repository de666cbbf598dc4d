from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ....errors import InputError
from ...layers.basic import MLP, Embedding, LayerNorm, Parts
from ...layers.decoder import Decoder
from ...layers.vision import EncoderTower, PatchEmbedding
from ...network import Network


class ClipTower(EncoderTower):
    extra_positions = 1  # the class token

    def __init__(self, config: Any, feature_layer: int, keeps_class_token: bool) -> None:
        super().__init__(config)
        self.embeddings = Parts(
            class_embedding=mx.zeros(self.width),
            patch_embedding=PatchEmbedding(self.width, self.patch_size, bias=False),
            position_embedding=Embedding(self.side**2 + 1, self.width),
        )
        self.pre_layrnorm = LayerNorm(self.width, config.layer_norm_eps)  # CLIP's own spelling
        self.post_layernorm = LayerNorm(self.width, config.layer_norm_eps)  # in the files, but above what is read
        self.depth = feature_layer % (config.num_hidden_layers + 1)
        self.keeps_class_token = keeps_class_token

    def active_blocks(self) -> list[nn.Module]:
        return self.encoder["layers"][: self.depth]

    def __call__(self, pixels: mx.array) -> mx.array:
        patches = self.embeddings["patch_embedding"](pixels).flatten(1, 2)
        first = mx.broadcast_to(self.embeddings["class_embedding"].astype(patches.dtype), (len(patches), 1, self.width))
        table = self.embeddings["position_embedding"].dense().astype(patches.dtype)
        x = self.pre_layrnorm(mx.concatenate([first, patches], axis=1) + table)
        for block in self.active_blocks():
            x = self.run(block, x)
        return x if self.keeps_class_token else x[:, 1:]


def build(config: Any) -> Network:
    vision, text = config.vision_config, config.text_config
    found = (vision.model_type, text.model_type, config.vision_feature_layer)
    if (
        found[0] != "clip_vision_model"
        or found[1] not in ("llama", "mistral", "qwen2")
        or not isinstance(found[2], int)
    ):
        raise InputError(
            "config.json describes a LLaVA with tower {}, decoder {} and feature layer {}, which is not supported. "
            "Use one with a CLIP tower, a Llama-style decoder and one feature layer, such as LLaVA 1.5.".format(*found)
        )
    tower = ClipTower(vision, config.vision_feature_layer, config.vision_feature_select_strategy != "default")
    width = text.hidden_size
    projector = MLP(vision.hidden_size, width, width, config.projector_hidden_act, ("linear_1", "linear_2"))
    return Network(tower, projector, Decoder.llama(text))

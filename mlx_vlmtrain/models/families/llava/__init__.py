"""LLaVA 1.5 takes one square crop through CLIP and a two-layer projector."""

from typing import Any

import mlx.core as mx

from ....errors import InputError
from ...family import DebugSize, Family, WeightPrefix
from ...layers.basic import MLP, Embedding, LayerNorm, Parts
from ...layers.decoder import Decoder
from ...layers.vision import EncoderTower, PatchEmbedding
from ...network import Network
from .processing import LlavaImageProcessor

_TOWER = "vision_tower.vision_model"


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

    def __call__(self, pixels: mx.array) -> mx.array:
        patches = self.embeddings.patch_embedding(pixels).flatten(1, 2)  # (crops, patches, width)
        first = mx.broadcast_to(self.embeddings.class_embedding.astype(patches.dtype), (len(patches), 1, self.width))
        table = self.embeddings.position_embedding.dense().astype(patches.dtype)
        x = self.pre_layrnorm(mx.concatenate([first, patches], axis=1) + table)
        x = self.run_blocks(x)
        return x if self.keeps_class_token else x[:, 1:]


def build_decoder(text: Any) -> Decoder:
    """Builds a Llama, Mistral or Qwen2 decoder. The Idefics families take the same ones."""
    return Decoder.llama(text, qkv_bias=text.model_type == "qwen2")


def build(config: Any) -> Network:
    vision, text, feature_layer = config.vision_config, config.text_config, config.vision_feature_layer
    if vision.model_type != "clip_vision_model" or not isinstance(feature_layer, int):
        raise InputError(
            f"config.json describes a LLaVA with tower {vision.model_type} and feature layer {feature_layer}, which is "
            "not supported. Use one with a CLIP tower and one feature layer, such as LLaVA 1.5."
        )
    tower = ClipTower(vision, feature_layer, keeps_class_token=config.vision_feature_select_strategy != "default")
    width = text.hidden_size
    projector = MLP(vision.hidden_size, width, width, config.projector_hidden_act, ("linear_1", "linear_2"))
    return Network(tower, projector, build_decoder(text))


FAMILY = Family(
    model_types=("llava",),
    aliases={
        "llava": "llava-hf/llava-1.5-7b-hf",
        "llava-1.5": "llava-hf/llava-1.5-7b-hf",
        "llava-1.5-7b": "llava-hf/llava-1.5-7b-hf",
        "llava-1.5-13b": "llava-hf/llava-1.5-13b-hf",
    },
    image_processor=LlavaImageProcessor,
    network=build,
    prefixes=(
        WeightPrefix("decoder", "language_model.model", "model.language_model", "language_model.model"),
        WeightPrefix("lm_head", "language_model.lm_head", "lm_head", "language_model.lm_head"),
        WeightPrefix("tower", _TOWER, "model.vision_tower", _TOWER, also=("vision_tower", f"model.{_TOWER}")),
        WeightPrefix("projector", "multi_modal_projector", "model.multi_modal_projector", "multi_modal_projector"),
    ),
    projector_output="linear_2",
    list_order=130,
    debug_size=DebugSize(
        vision={
            "hidden_size": 64,
            "intermediate_size": 64,
            "num_attention_heads": 1,
            "num_hidden_layers": 2,
            "patch_size": 14,
            "image_size": 56,
        },
        images={"size": {"shortest_edge": 56}, "crop_size": {"height": 56, "width": 56}},
    ),
)

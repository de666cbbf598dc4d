"""This module describes Ministral 3 and Mistral Small to llama.cpp."""

from typing import Any

from ....data.render import Renderer
from ...gguf_recipe import GgufRecipe, Keys, Names, paired_for_rotation
from ...layers.rotary import Rotary
from ...network import Tensors
from .network import TOWER_EPS

_BLOCK = r"tower\.transformer\.layers\.(\d+)\."
_TOWER_THETA = 10_000


class Mistral3Recipe(GgufRecipe):
    projector = "pixtral"

    def __init__(self, name: str, config: Any, renderer: Renderer) -> None:
        super().__init__(name, config, renderer)
        self._is_ministral = self.text.model_type == "ministral3"
        self.architecture = "mistral3" if self._is_ministral else "llama"
        self.rope_types = ("yarn",) if self._is_ministral else ("default",)

    def vision_names(self) -> Names:
        return {
            r"tower\.patch_conv": "v.patch_embd",
            r"tower\.ln_pre": "v.pre_ln",
            _BLOCK + "attention_norm": r"v.blk.\1.ln1",
            _BLOCK + "ffn_norm": r"v.blk.\1.ln2",
            _BLOCK + r"attention\.([qkv])_proj": r"v.blk.\1.attn_\2",
            _BLOCK + r"attention\.o_proj": r"v.blk.\1.attn_out",
            _BLOCK + r"mlp\.(gate|up|down)_proj": r"v.blk.\1.ffn_\2",
            r"projector\.norm": "mm.input_norm",
            r"projector\.patch_merger\.merging_layer": "mm.patch_merger",
            r"projector\.linear_(\d)": r"mm.\1",
        }

    def decoder_keys(self) -> Keys:
        keys, rope = super().decoder_keys(), self.rope
        if not self._is_ministral:
            return keys
        if Rotary(rope, self.head_width).length != 1 or not rope.get("truncate", True):
            raise self.refusal("its YaRN has another mscale, attention_factor or truncate than published")
        return keys | {
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": float(rope["factor"]),
            "rope.scaling.original_context_length": rope["original_max_position_embeddings"],
            "rope.scaling.yarn_beta_fast": float(rope.get("beta_fast") or 32),
            "rope.scaling.yarn_beta_slow": float(rope.get("beta_slow") or 1),
            "rope.scaling.yarn_log_multiplier": 1.0,  # which cancels YaRN's lengthening
            "attention.temperature_scale": float(rope["llama_4_scaling_beta"]),
        }

    def vision_keys(self, budget: int) -> Keys:
        config, vision = self.config, self.vision
        is_usual = config.vision_feature_layer == -1 and config.projector_hidden_act == "gelu"
        if not is_usual or vision.rope_parameters["rope_theta"] != _TOWER_THETA:
            raise self.refusal(
                "llama.cpp assumes the published vision_feature_layer, projector_hidden_act and tower's rope_theta",
            )
        return super().vision_keys(budget) | {
            "image_size": vision.image_size,
            "spatial_merge_size": config.spatial_merge_size,
            "attention.layer_norm_epsilon": TOWER_EPS,
        }

    def image_flags(self, budget: int) -> str:
        """Sets both limits, since llama.cpp bounds a picture's area and by default enlarges a small one."""
        largest = self.image_processor.geometry(2**16, 2**16, None).tokens
        return f"--image-min-tokens 1 --image-max-tokens {min(budget, largest)}"

    def decoder_tensors(self, tensors: Tensors) -> Tensors:
        return paired_for_rotation(super().decoder_tensors(tensors), self.head_width)

    def vision_tensors(self, tensors: Tensors) -> Tensors:
        width = self.vision.hidden_size // self.vision.num_attention_heads
        line_break = self.renderer.vocabulary.token_id("[IMG_BREAK]")  # the projector writes it there
        result = paired_for_rotation(super().vision_tensors(tensors), width)
        return result | {"v.token_embd.img_break": tensors["decoder.embed_tokens.weight"][line_break]}

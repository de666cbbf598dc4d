"""What llama.cpp wants of most models. A family's recipe adds what is particular to it."""

import re
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from ...models.layers.rotary import head_dim
from ...models.pretrained.pretrained import Pretrained
from ...models.tensors import Tensors
from .refusal import no_gguf
from .vocabulary import byte_pair_keys, token_keys

Keys = dict[str, Any]
Names = dict[str, str]  # from our module or tensor, by pattern, to llama.cpp's. The last that matches wins

VISION_SIDE = ("tower.", "projector.")
LAYER = r"decoder\.layers\.(\d+)\."
BLOCK = r"tower\.(?:blocks|encoder\.layers)\.(\d+)\."


class Recipe:
    """Keys are named without their prefix. Tensors come with our names and PyTorch's axes, and must stay lazy."""

    architecture: str  # of the decoder
    projector: str
    # The export that Ollama runs rightly. With two files, it gives a picture's tokens no rows and columns.
    ollama_format: str | None = None
    rope_types: tuple[str, ...] = ("default", "mrope")
    warnings: tuple[str, ...] = ()  # of what llama.cpp does differently, where no file can make up for it
    around_image = ""  # text that we write on both sides of an image's marks, and llama.cpp does not

    def __init__(self, pretrained: Pretrained) -> None:
        self.pretrained = pretrained
        self.text, self.vision = pretrained.config.text_config, pretrained.config.vision_config

    def decoder_names(self) -> Names:
        return {
            r"decoder\.embed_tokens": "token_embd",
            r"decoder\.norm": "output_norm",
            "lm_head": "output",
            LAYER + "input_layernorm": r"blk.\1.attn_norm",
            LAYER + "post_attention_layernorm": r"blk.\1.ffn_norm",
            LAYER + r"self_attn\.([qkv])_proj": r"blk.\1.attn_\2",
            LAYER + r"self_attn\.([qk])_norm": r"blk.\1.attn_\2_norm",
            LAYER + r"self_attn\.o_proj": r"blk.\1.attn_output",
            LAYER + r"mlp\.(gate|up|down)_proj": r"blk.\1.ffn_\2",
        }

    def vision_names(self) -> Names:
        return {
            r"tower\.(?:patch_embed\.proj|embeddings\.patch_embedding)": "v.patch_embd",
            r"tower\.(?:pos_embed|embeddings\.position_embedding)": "v.position_embd",
            r"tower\.post_layernorm": "v.post_ln",
            BLOCK + r"(?:layer_)?norm([12])": r"v.blk.\1.ln\2",
            BLOCK + r"self_attn\.([qkv])_proj": r"v.blk.\1.attn_\2",
            BLOCK + r"attn\.qkv": r"v.blk.\1.attn_qkv",
            BLOCK + r"(?:self_attn\.out_proj|attn\.proj)": r"v.blk.\1.attn_out",
            BLOCK + r"mlp\.(?:linear_)?fc1": r"v.blk.\1.ffn_up",
            BLOCK + r"mlp\.(?:linear_)?fc2": r"v.blk.\1.ffn_down",
            BLOCK + r"mlp\.(gate|up|down)_proj": r"v.blk.\1.ffn_\2",
        }

    @property
    def rope(self) -> dict[str, Any]:
        return self.text.rope_parameters

    @property
    def head_width(self) -> int:
        return head_dim(self.text)

    @property
    def key_heads(self) -> int | list[int]:
        return self.text.num_key_value_heads

    @property
    def mlp_width(self) -> int:
        return self.text.intermediate_size

    @property
    def norm_eps(self) -> float:
        return self.text.rms_norm_eps

    def decoder_keys(self) -> Keys:
        """Under the architecture's name."""
        text, rope = self.text, self.rope
        if rope["rope_type"] not in self.rope_types:
            raise no_gguf(self.pretrained, f"its positions are scaled by {rope['rope_type']}")
        keys = {
            "block_count": text.num_hidden_layers,
            "context_length": text.max_position_embeddings,
            "embedding_length": text.hidden_size,
            "feed_forward_length": self.mlp_width,
            "attention.head_count": text.num_attention_heads,
            "attention.head_count_kv": self.key_heads,
            "attention.key_length": self.head_width,
            "attention.value_length": self.head_width,
            "attention.layer_norm_rms_epsilon": float(self.norm_eps),
            "rope.freq_base": float(rope["rope_theta"]),
            "rope.dimension_count": int(self.head_width * rope.get("partial_rotary_factor", 1)),
        }
        if "mrope_section" in rope:
            keys["rope.dimension_sections"] = [*rope["mrope_section"], 0]
        elif self.pretrained.image_processor.position_axes > 1:
            raise no_gguf(self.pretrained, "its config.json has no mrope_section")
        return keys

    def vocabulary_keys(self) -> Keys:
        """Under `tokenizer.ggml`."""
        return token_keys(self.pretrained) | byte_pair_keys(self.pretrained)

    def tower_sizes(self) -> tuple[int, int, int, int]:
        """Its width, its MLPs' width, and the number of its blocks and heads."""
        vision = self.vision
        return vision.hidden_size, vision.intermediate_size, vision.num_hidden_layers, vision.num_attention_heads

    def vision_keys(self, budget: int) -> Keys:
        """Under `clip.vision`. A recipe adds `image_size`."""
        vision, processor = self.vision, self.pretrained.image_processor.processor
        width, hidden, blocks, heads = self.tower_sizes()
        return {
            "patch_size": vision.patch_size,
            "embedding_length": width,
            "feed_forward_length": hidden,
            "projection_dim": self.pretrained.width,
            "block_count": blocks,
            "attention.head_count": heads,
            "attention.layer_norm_epsilon": float(getattr(vision, "layer_norm_eps", 1e-6)),
            "image_mean": list(map(float, processor.image_mean)),
            "image_std": list(map(float, processor.image_std)),
        }

    def clip_keys(self) -> Keys:
        """Under `clip`."""
        keys = {"has_vision_encoder": True, "projector_type": self.projector}
        activation = getattr(self.vision, "hidden_act", None) or self.vision.hidden_activation
        if activation != "quick_gelu":  # which is what llama.cpp takes when it is told nothing
            keys["use_silu" if activation == "silu" else "use_gelu"] = True
        return keys

    def image_flags(self, budget: int) -> str:
        """For llama.cpp's programs, which do not read the budget from the file."""
        return f"--image-max-tokens {budget}"

    def decoder_tensors(self, tensors: Tensors) -> Tensors:
        """From those of the whole network."""
        has_offset = self.pretrained.family.mlx_offset  # llama.cpp too stores the scale itself
        own = {
            name: plus_one(tensor) if has_offset(name) else tensor
            for name, tensor in tensors.items()
            if not name.startswith(VISION_SIDE)
        }
        return self._renamed(own, self.decoder_names())

    def vision_tensors(self, tensors: Tensors) -> Tensors:
        """From those of the whole network."""
        own = {name: tensor for name, tensor in tensors.items() if name.startswith(VISION_SIDE)}
        return self._renamed(own, self.vision_names())

    def _renamed(self, tensors: Tensors, names: Names) -> Tensors:
        return {self._their_name(name, names): tensor for name, tensor in tensors.items()}

    def _their_name(self, name: str, names: Names) -> str:
        module, _, leaf = name.rpartition(".")
        for pattern, theirs in reversed(names.items()):
            if match := re.fullmatch(pattern, name):
                return match.expand(theirs)
            if match := re.fullmatch(pattern, module):
                return f"{match.expand(theirs)}.{leaf}"
        raise no_gguf(self.pretrained, f"llama.cpp has no place for its tensor {name}")


def plus_one(tensor: mx.array) -> mx.array:
    return tensor.astype(mx.float32) + 1


def paired_for_rotation(tensors: Tensors, width: int) -> Tensors:
    """For a model in which llama.cpp turns a head's neighbouring values together, and transformers its two halves."""

    def paired(tensor: mx.array) -> mx.array:
        return tensor.reshape(-1, 2, width // 2, *tensor.shape[1:]).swapaxes(1, 2).reshape(tensor.shape)

    return with_queries_and_keys(tensors, paired)


def with_queries_and_keys(tensors: Tensors, change: Callable[[mx.array], mx.array]) -> Tensors:
    return {name: change(own) if re.search(r"\.attn_[qk]\.", name) else own for name, own in tensors.items()}


def with_patches_as_convolution(tensors: Tensors, side: int) -> Tensors:
    """For a tower that embeds its patches with a linear layer."""
    name = "v.patch_embd.weight"
    return tensors | {name: tensors[name].reshape(-1, side, side, 3).transpose(0, 3, 1, 2)}

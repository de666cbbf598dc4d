"""The `mmproj` file: the tower and the projector. Tensors come with our names and PyTorch's axes."""

import re
from collections.abc import Iterator
from typing import Any

import mlx.core as mx

from ...models.pretrained.pretrained import Pretrained
from ...models.tensors import Tensors

# From our module, by pattern, to llama.cpp's.
_BLOCK = r"tower\.(?:blocks|encoder\.layers)\.(\d+)\."
_NAMES = {
    r"tower\.(?:patch_embed\.proj|embeddings\.patch_embedding)": "v.patch_embd",
    r"tower\.(?:pos_embed|embeddings\.position_embedding)": "v.position_embd",
    r"tower\.post_layernorm|projector\.ln_q|projector\.merger\.norm": "v.post_ln",
    _BLOCK + r"(?:layer_)?norm([12])": r"v.blk.\1.ln\2",
    _BLOCK + r"self_attn\.([qkv])_proj": r"v.blk.\1.attn_\2",
    _BLOCK + r"attn\.qkv": r"v.blk.\1.attn_qkv",
    _BLOCK + r"(?:self_attn\.out_proj|attn\.proj)": r"v.blk.\1.attn_out",
    _BLOCK + r"mlp\.(?:linear_)?fc1": r"v.blk.\1.ffn_up",
    _BLOCK + r"mlp\.(?:linear_)?fc2": r"v.blk.\1.ffn_down",
    _BLOCK + r"mlp\.(gate|up|down)_proj": r"v.blk.\1.ffn_\2",
    r"projector\.modality_projection\.proj": "mm.model.fc",
    r"projector\.(?:mlp\.0|merger\.linear_fc1)": "mm.0",
    r"projector\.(?:mlp\.2|merger\.linear_fc2)": "mm.2",
}
_DEEPSTACK = re.compile(r"projector\.deepstack\.(\d+)\.(?:linear_)?(\w+)")


def vision_keys(pretrained: Pretrained, projector: str, budget: int) -> dict[str, Any]:
    vision, processor = pretrained.config.vision_config, pretrained.imaging.processor
    width = getattr(vision, "embed_dim", vision.hidden_size)
    values: dict[str, Any] = {
        "patch_size": vision.patch_size,
        "embedding_length": width,
        "feed_forward_length": getattr(vision, "intermediate_size", None) or int(width * vision.mlp_ratio),
        "projection_dim": pretrained.width,
        "block_count": getattr(vision, "depth", None) or vision.num_hidden_layers,
        "attention.head_count": getattr(vision, "num_heads", None) or vision.num_attention_heads,
        "attention.layer_norm_epsilon": float(getattr(vision, "layer_norm_eps", 1e-6)),
        "image_mean": list(map(float, processor.image_mean)),
        "image_std": list(map(float, processor.image_std)),
    }
    settings = pretrained.imaging.budget_settings(budget)
    if projector == "idefics3":
        side, is_tiled = processor.max_image_size["longest_edge"], "size" in settings and processor.do_image_splitting
        values["image_size"], values["projector.scale_factor"] = side, pretrained.config.scale_factor
        values["preproc_image_size"] = settings["size"]["longest_edge"] if is_tiled else side
    else:
        # llama.cpp only sizes its buffers by this.
        values["image_size"], values["spatial_merge_size"] = 40 * vision.patch_size, vision.spatial_merge_size
        values["image_min_pixels"], values["image_max_pixels"] = settings["min_pixels"], settings["max_pixels"]
    if projector == "qwen2.5vl_merger":
        values["n_wa_pattern"], values["window_size"] = vision.fullatt_block_indexes[0] + 1, vision.window_size
    if projector == "qwen3vl_merger":
        taps = getattr(vision, "deepstack_visual_indexes", None) or ()
        values["is_deepstack_layers"] = [layer in taps for layer in range(vision.depth)]
    keys = {"clip.has_vision_encoder": True, "clip.projector_type": projector}
    if vision.hidden_act != "quick_gelu":  # which is what llama.cpp takes when it is told nothing
        keys["clip.use_silu" if vision.hidden_act == "silu" else "clip.use_gelu"] = True
    return keys | {f"clip.vision.{name}": value for name, value in values.items()}


def vision_tensors(tensors: Tensors, pretrained: Pretrained, projector: str) -> Tensors:
    result: Tensors = {}
    for name, tensor in tensors.items():
        module, _, leaf = name.rpartition(".")
        result.update(_parts(_their_module(module, pretrained), leaf, tensor, projector))
    return result


def _their_module(module: str, pretrained: Pretrained) -> str:
    tap = _DEEPSTACK.fullmatch(module)
    if tap:  # numbered by the tower's layer that it reads
        return f"v.deepstack.{pretrained.config.vision_config.deepstack_visual_indexes[int(tap[1])]}.{tap[2]}"
    matches = ((re.fullmatch(pattern, module), theirs) for pattern, theirs in _NAMES.items())
    return next(match.expand(theirs) for match, theirs in matches if match)


def _parts(module: str, leaf: str, tensor: mx.array, projector: str) -> Iterator[tuple[str, mx.array]]:
    if tensor.ndim == 5:  # a convolution over two frames becomes one for each
        yield f"{module}.{leaf}", tensor[:, :, 0]
        yield f"{module}.{leaf}.1", tensor[:, :, 1]
    elif module.endswith("attn_qkv") and projector != "qwen3vl_merger":
        for letter, part in zip("qkv", mx.split(tensor, 3)):
            yield f"{module.removesuffix('qkv')}{letter}.{leaf}", part
    else:
        yield f"{module}.{leaf}", tensor

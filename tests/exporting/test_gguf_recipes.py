"""Each family's GGUF files are read back, and compared with the fused model tensor by tensor and key by key.

The expected files are made from the `hf` export, whose loss other tests hold to ours, and with none of the recipes'
code. Tensor names come from llama.cpp's own table in the `gguf` package, and every rearrangement is stated here.
"""

import re

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file
from support.configs import CLIP_COLOURS, HALF_COLOURS
from support.editing import copied, edit_json
from support.oracle import end_of_turn
from support.ours import tuned
from support.tiny import EVERY_FAMILY
from transformers import AutoConfig, AutoTokenizer

from mlx_vlmtrain import export_adapter
from mlx_vlmtrain.models.families.registry import FAMILIES

# llama.cpp's names for each family's decoder, projector and tokenizer.
KINDS = {
    "qwen2_vl": ("qwen2vl", "qwen2vl_merger", "gpt2"),
    "qwen2_5_vl": ("qwen2vl", "qwen2.5vl_merger", "gpt2"),
    "qwen3_vl": ("qwen3vl", "qwen3vl_merger", "gpt2"),
    "qwen3_vl_moe": ("qwen3vlmoe", "qwen3vl_merger", "gpt2"),
    "qwen3_5": ("qwen35", "qwen3vl_merger", "gpt2"),
    "qwen3_5_moe": ("qwen35moe", "qwen3vl_merger", "gpt2"),
    "gemma3": ("gemma3", "gemma3", "gemma4"),
    "gemma4": ("gemma4", "gemma4v", "gemma4"),
    "paddleocr_vl": ("paddleocr", "paddleocr", "llama"),
    "glm_ocr": ("glm4", "glm4v", "gpt2"),
    "idefics3": ("llama", "idefics3", "gpt2"),
    "lfm2_vl": ("lfm2", "lfm2", "gpt2"),
    "mistral3": ("mistral3", "pixtral", "gpt2"),
}
WITH_A_RECIPE = [family for family in EVERY_FAMILY if FAMILIES.find(family.partition("-")[0]).gguf_recipe]
TINY_OPTIONS = {"mistral3": {"tower_theta": 10_000.0}, "qwen3_vl_moe": {"dense_layers": 0}}  # as llama.cpp needs them
BUDGET = 70  # image tokens

# Published names, rewritten in this order to the forms that llama.cpp's table knows.
TABLE_FORMS = {
    r"language_model\.|text_model\.": "",
    r"^model\.(visual|vision_tower(?=\.vision_model)|multi_modal_projector)": r"\1",
    r"^visual\.vision_model": "vision_tower.vision_model",
    r"^model\.vision_tower\.encoder(.*?)(\.linear)?(\.\w+)$": r"vision_model.model\1\3",
    r"(vision_model\.model.*attn\.._proj)(\.\w+)$": r"\1.linear\2",
    r"(layer_scalar|position_embedding_table|experts\.down_proj)$": r"\1.weight",
    r"_projection_weight$": "_projection.weight",
    r"dt_bias$": "dt_proj.bias",
}
# The tensors that the table lacks, by family. `{deepstack}` is the tower's layer that a DeepStack merger reads.
OTHER_NAMES = {
    "qwen3": {
        r"visual\.merger\.norm": "v.post_ln",
        r"visual\.merger\.linear_fc1": "mm.0",
        r"visual\.merger\.linear_fc2": "mm.2",
        r"visual\.deepstack_merger_list\.(?P<index>\d)\.(?:linear_)?(\w+)": r"v.deepstack.{deepstack}.\2",
    },
    "gemma4": {
        r"model\.layers\.(\d)\.router\.scale": r"blk.\1.ffn_gate_inp.scale",
        r"model\.layers\.(\d)\.router\.per_expert_scale": r"blk.\1.ffn_down_exps.scale",
        r"vision_model\.model\.layers\.(\d)\.input_layernorm": r"v.blk.\1.ln1",
        r"vision_model\.model\.layers\.(\d)\.post_attention_layernorm": r"v.blk.\1.attn_post_norm",
        r"vision_model\.model\.layers\.(\d)\.pre_feedforward_layernorm": r"v.blk.\1.ln2",
    },
    "lfm2_vl": {r"multi_modal_projector\.layer_norm": "mm.input_norm"},
}
LEAVES = (".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max")


def renamed(tensors, config):
    """Returns the published tensors under llama.cpp's names."""
    family = config.model_type
    (decoder,) = (kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == KINDS[family][0])
    tables = [gguf.get_tensor_name_map(kind, 4) for kind in (decoder, gguf.MODEL_ARCH.MMPROJ)]
    others = next((names for start, names in OTHER_NAMES.items() if family.startswith(start)), {})

    def name_of(name):
        for old, new in TABLE_FORMS.items():
            name = re.sub(old, new, name)
        for pattern, theirs in others.items():
            if match := re.match(pattern, name):
                index = match.groupdict().get("index")
                deepstack = index and config.vision_config.deepstack_visual_indexes[int(index)]
                return match.expand(theirs).format(deepstack=deepstack) + name[match.end() :]
        if match := re.fullmatch(r"model\.layers\.(\d)\..*experts\.gate_up_proj", name):
            return f"blk.{match[1]}.ffn_gate_up_exps.weight"
        return next(filter(None, (table.get_name(name, LEAVES) for table in tables)), name)

    result = {name_of(name): np.atleast_1d(tensor) for name, tensor in tensors.items()}
    assert len(result) == len(tensors)
    return result


def in_each_head(rows, order):
    """Reorders the rows of every head, whose width is that of `order`."""
    return rows[[start + row for start in range(0, len(rows), len(order)) for row in order]]


def halves_to_neighbours(width):
    return [pair + half for pair in range(width // 2) for half in (0, width // 2)]


def value_rows_by_key_head(text, width):
    """Returns the order in which llama.cpp has Qwen3.5's value heads: the first of each key head's, then the second."""
    each = text.linear_num_value_heads // text.linear_num_key_heads
    heads = [key * each + member for member in range(each) for key in range(text.linear_num_key_heads)]
    return [head * width + row for head in heads for row in range(width)]


def expected_tensors(published, config, tokenizer):
    family, text, vision = config.model_type, config.text_config, config.vision_config
    tensors = renamed(published, config)

    def change(pattern, function):
        names = [name for name in tensors if re.search(pattern, name)]
        assert names, pattern
        tensors.update({name: function(tensors[name]) for name in names})

    def split(whole, parts, axis):
        for name in [name for name in tensors if whole in name]:
            pieces = np.split(tensors.pop(name), len(parts), axis)
            tensors.update({name.replace(whole, part): piece for part, piece in zip(parts, pieces)})

    patches = tensors["v.patch_embd.weight"]
    if patches.ndim == 5:  # one convolution for each of two frames
        tensors["v.patch_embd.weight"], tensors["v.patch_embd.weight.1"] = np.moveaxis(patches, 2, 0)
    elif patches.ndim == 2:  # a linear layer over (rows, columns, colours) becomes a convolution
        tensors["v.patch_embd.weight"] = np.moveaxis(patches.reshape(len(patches), vision.patch_size, -1, 3), 3, 1)
    if family == "qwen3_vl_moe":  # its experts are published transposed
        change("_exps", lambda experts: experts.swapaxes(1, 2))
    split("ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"], axis=1)
    if family.startswith("qwen2"):
        split("attn_qkv", ["attn_q", "attn_k", "attn_v"], axis=0)
    if family in ("idefics3", "mistral3"):
        change(r"^blk.*attn_[qk]\.", lambda rows: in_each_head(rows, halves_to_neighbours(text.head_dim)))
    if family == "mistral3":
        change(r"^v\..*attn_[qk]\.", lambda rows: in_each_head(rows, halves_to_neighbours(vision.head_dim)))
        tensors["v.token_embd.img_break"] = tensors["token_embd.weight"][tokenizer.vocab["[IMG_BREAK]"]]
    if family == "glm_ocr":
        evens_first = [*range(0, text.head_dim, 2), *range(1, text.head_dim, 2)]
        change(r"^blk.*attn_[qk]\.", lambda rows: in_each_head(rows, evens_first))
    if family == "lfm2_vl":
        change(r"shortconv\.conv\.", lambda taps: taps[:, 0])
    if family == "gemma3":
        change(r"^(?!v\.).*norm\.weight", lambda weight: weight + 1)
        change("attn_q_norm", lambda weight: weight * np.float32((text.head_dim / text.query_pre_attn_scalar) ** 0.5))
    if family == "gemma4":  # a quarter of a full layer's pairs turn
        pairs = text.per_layer_config[text.num_hidden_layers - 1].head_dim // 2
        tensors["rope_freqs.weight"] = np.where(np.arange(pairs) < pairs // 4, 1, 1e30).astype(np.float32)
    if family.startswith("qwen3_5"):
        heads, values = (value_rows_by_key_head(text, width) for width in (1, text.linear_value_head_dim))
        first = 2 * text.linear_num_key_heads * text.linear_key_head_dim  # the values follow the queries and keys
        change(r"^(?!v\.).*(?<!ssm_)norm\.weight", lambda weight: weight + 1)
        change(r"ssm_a$", lambda logarithm: -np.exp(logarithm))
        change(r"ssm_(a$|alpha|beta|dt)", lambda rows: rows[heads])
        change("ssm_conv1d", lambda taps: taps[:, 0])
        change(r"^blk.*(attn_qkv|ssm_conv1d)", lambda rows: np.concatenate([rows[:first], rows[first:][values]]))
        change("attn_gate", lambda rows: rows[values])
        change("ssm_out", lambda rows: rows[:, values])
    return tensors


def expected_decoder_keys(config):
    family, text = config.model_type, config.text_config
    layers = [text.per_layer_config[n] for n in range(text.num_hidden_layers)] if family == "gemma4" else [text]
    rope, last = text.rope_parameters.get("full_attention", text.rope_parameters), layers[-1]
    head = getattr(last, "head_dim", None) or text.hidden_size // text.num_attention_heads
    keys = {
        "block_count": text.num_hidden_layers,
        "context_length": text.max_position_embeddings,
        "embedding_length": text.hidden_size,
        "feed_forward_length": getattr(text, "shared_expert_intermediate_size", None) or text.intermediate_size,
        "attention.head_count": text.num_attention_heads,
        "attention.head_count_kv": last.num_key_value_heads,
        "attention.key_length": head,
        "attention.value_length": head,
        "attention.layer_norm_rms_epsilon": text.norm_eps if family == "lfm2_vl" else text.rms_norm_eps,
        "rope.freq_base": rope["rope_theta"],
        "rope.dimension_count": head // 4 if family.startswith("qwen3_5") else head,
    }
    if "mrope_section" in rope:
        keys["rope.dimension_sections"] = [*rope["mrope_section"], 0]
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if getattr(text, "num_experts", None):
        keys["expert_count"], keys["expert_feed_forward_length"] = text.num_experts, text.moe_intermediate_size
        keys["expert_used_count"] = text.top_k_experts if family == "gemma4" else text.num_experts_per_tok
    if family.startswith("qwen3_vl"):
        keys["n_deepstack_layers"] = len(config.vision_config.deepstack_visual_indexes)
    if family.startswith("qwen3_5"):
        keys |= {
            "ssm.conv_kernel": text.linear_conv_kernel_dim,
            "ssm.state_size": text.linear_key_head_dim,
            "ssm.group_count": text.linear_num_key_heads,
            "ssm.time_step_rank": text.linear_num_value_heads,
            "ssm.inner_size": text.linear_num_value_heads * text.linear_value_head_dim,
            "full_attention_interval": 2,
        }
    if family == "qwen3_5_moe":
        keys["expert_shared_feed_forward_length"] = text.shared_expert_intermediate_size
    if family.startswith("gemma"):
        keys["attention.sliding_window"], keys["attention.sliding_window_pattern"] = text.sliding_window, 2
        keys["rope.freq_base_swa"] = text.rope_parameters["sliding_attention"]["rope_theta"]
    if family == "gemma4":
        widths = [1, 1, 2, 2] if text.use_double_wide_mlp else [1] * len(layers)
        swa = ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa")
        keys |= dict.fromkeys(swa, layers[-2].head_dim) | {
            "feed_forward_length": [width * text.intermediate_size for width in widths],
            "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
            "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in text.layer_types],
            "attention.shared_kv_layers": text.num_kv_shared_layers,
            "embedding_length_per_layer_input": text.hidden_size_per_layer_input,
            "final_logit_softcapping": text.final_logit_softcapping,
        }
    if family == "lfm2_vl":  # only its second layer attends, and its config's rule narrows the MLP
        keys |= {"attention.head_count_kv": [0, 2, 0], "feed_forward_length": 128, "shortconv.l_cache": 3}
    if family == "mistral3":
        keys |= {
            "rope.scaling.original_context_length": rope["original_max_position_embeddings"],
            "rope.scaling.yarn_beta_fast": rope["beta_fast"],
            "rope.scaling.yarn_beta_slow": rope["beta_slow"],
            "rope.scaling.yarn_log_multiplier": rope["mscale_all_dim"],
            "attention.temperature_scale": rope["llama_4_scaling_beta"],
        }
    return keys


def expected_vision_keys(config):
    """Returns the keys under `clip.vision`. Every tiny tower is 64 wide, with MLPs of 128 and 4 heads."""
    family, vision = config.model_type, config.vision_config
    colours = HALF_COLOURS if re.match("qwen3|gemma3|paddle|idefics|lfm", family) else CLIP_COLOURS
    keys = {
        "patch_size": vision.patch_size,
        "embedding_length": 64,
        "feed_forward_length": 128,
        "attention.head_count": 4,
        "block_count": getattr(vision, "depth", None) or vision.num_hidden_layers,
        "projection_dim": config.text_config.hidden_size,
        "attention.layer_norm_epsilon": 1e-5 if family in ("glm_ocr", "mistral3") else 1e-6,
        **({"image_mean": [0] * 3, "image_std": [1] * 3} if family == "gemma4" else colours),
    }
    if re.match("qwen|paddle|glm", family):
        token = (2 * vision.patch_size) ** 2  # pixels
        keys |= {"spatial_merge_size": 2, "image_min_pixels": 4 * token, "image_max_pixels": BUDGET * token}
        keys["image_size"] = 40 * vision.patch_size
    if family.startswith("qwen3"):
        deepstack = getattr(vision, "deepstack_visual_indexes", None) or ()
        keys["is_deepstack_layers"] = [layer in deepstack for layer in range(vision.depth)]
    return keys | {
        "qwen2_5_vl": {"n_wa_pattern": 2, "window_size": 56},
        "gemma3": {"image_size": 64, "projector.scale_factor": 2},
        "gemma4": {"image_size": 112, "projector.scale_factor": 2},
        "idefics3": {"image_size": 32, "projector.scale_factor": 2, "preproc_image_size": 96},
        "lfm2_vl": {"image_size": 128, "projector.scale_factor": 2},
        "mistral3": {"image_size": 112, "spatial_merge_size": 2},
    }.get(family, {})


def assert_keys(file, prefix, expected):
    found = {name.removeprefix(prefix): field for name, field in file.fields.items() if name.startswith(prefix)}
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert found[name].contents() == pytest.approx(value), name


def test_every_family_with_a_recipe_is_covered():
    with_a_recipe = {family.model_types[0] for family in FAMILIES if family.gguf_recipe}
    assert with_a_recipe == KINDS.keys() == {family.partition("-")[0] for family in WITH_A_RECIPE}


@pytest.mark.parametrize("family", WITH_A_RECIPE)
def test_the_files_hold_the_fused_model(on_cpu, tiny, family):
    base = copied(tiny(family, **TINY_OPTIONS.get(family, {})))
    if family == "qwen3_vl":  # so that a merger's number differs from that of the layer that it reads
        edit_json(base / "config.json", "vision_config", deepstack_visual_indexes=[1, 2])
    tuned(base, train_vision=True, train_projector=True, max_image_tokens=BUDGET).save_adapter("adapter")
    for format in ("gguf", "hf"):
        export_adapter("adapter", format, format)
    config, tokenizer = AutoConfig.from_pretrained(base), AutoTokenizer.from_pretrained(base)
    decoder, vision = gguf.GGUFReader("gguf/model.gguf"), gguf.GGUFReader("gguf/mmproj.gguf")

    expected = expected_tensors(load_file("hf/model.safetensors"), config, tokenizer)
    for file in (decoder, vision):
        own = {name for name in expected if name.startswith(("v.", "mm.")) == (file is vision)}
        assert {tensor.name for tensor in file.tensors} == own
        for tensor in file.tensors:
            np.testing.assert_allclose(tensor.data, expected[tensor.name], 1e-6, err_msg=tensor.name, strict=True)

    architecture, projector, tokenizer_kind = KINDS[config.model_type]
    assert decoder.fields["general.architecture"].contents() == architecture
    assert vision.fields["clip.projector_type"].contents() == projector
    assert_keys(decoder, f"{architecture}.", expected_decoder_keys(config))
    assert_keys(vision, "clip.vision.", expected_vision_keys(config))
    activation = {"silu": {"clip.use_silu"}, "quick_gelu": set()}.get(
        getattr(config.vision_config, "hidden_act", None), {"clip.use_gelu"}
    )
    assert {name for name in vision.fields if name.startswith("clip.use_")} == activation

    tokens = decoder.fields["tokenizer.ggml.tokens"].contents()
    assert decoder.fields["tokenizer.ggml.model"].contents() == tokenizer_kind
    assert len(tokens) == config.text_config.vocab_size
    assert tokens[: len(tokenizer)] == tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    assert tokens[decoder.fields["tokenizer.ggml.eos_token_id"].contents()] == end_of_turn(family)

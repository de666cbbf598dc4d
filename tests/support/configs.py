"""This module gives each tiny model's JSON files, as its publisher wrote them and not as transformers saves them."""

from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

CLIP_COLOURS = {"image_mean": OPENAI_CLIP_MEAN, "image_std": OPENAI_CLIP_STD}
HALF_COLOURS = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_STEPS = {"do_convert_rgb": True, "do_resize": True, "do_rescale": True, "do_normalize": True}
TOWER = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_hidden_layers": 2}


def decoder(tokenizer, **changes):
    return {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 4096,
        # Small, so that every rotary frequency matters within a few dozen positions.
        "rope_theta": 100.0,
        # Published embeddings have spare rows too.
        "vocab_size": (len(tokenizer) // 64 + 1) * 64,
        **changes,
    }


def _qwen_ids(tokenizer):
    names = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    return {f"{key}_token_id": tokenizer.convert_tokens_to_ids(f"<|{name}|>") for key, name in names.items()}


def _qwen_files(tokenizer, config, processor, **preprocessor):
    pad, end = tokenizer.pad_token_id, tokenizer.eos_token_id
    return {
        "config": config | _qwen_ids(tokenizer),
        "preprocessor_config": {"temporal_patch_size": 2, "merge_size": 2, "processor_class": processor} | preprocessor,
        "generation_config": {"bos_token_id": pad, "pad_token_id": pad, "eos_token_id": [end, pad]},
    }


def _qwen2(tokenizer, tied, name, **vision):
    patches = {"in_chans": 3, "patch_size": 14, "spatial_merge_size": 2, "temporal_patch_size": 2}
    config = decoder(
        tokenizer,
        architectures=[f"{name}ForConditionalGeneration"],
        bos_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
        tie_word_embeddings=tied,
        rope_scaling={"type": "mrope", "mrope_section": [2, 3, 3]},
        vision_config={"num_heads": 4, **patches, **vision},
    )
    pixels = {"min_pixels": 56 * 56, "max_pixels": 16384 * 28 * 28, "patch_size": 14, **CLIP_COLOURS}
    return _qwen_files(tokenizer, config, f"{name}Processor", image_processor_type="Qwen2VLImageProcessor", **pixels)


def qwen2_vl(tokenizer, tied=True):
    return _qwen2(tokenizer, tied, "Qwen2VL", depth=2, embed_dim=64, mlp_ratio=2, hidden_size=64)


def qwen2_5_vl(tokenizer, tied=False, window=56, published_head=False):
    sizes = {"depth": 3, "hidden_size": 64, "intermediate_size": 128, "out_hidden_size": 64, "hidden_act": "silu"}
    windows = {"window_size": window, "fullatt_block_indexes": [1], "tokens_per_second": 2}
    files = _qwen2(tokenizer, tied, "Qwen2_5_VL", **sizes, **windows)
    if published_head:
        files["config"] |= {"hidden_size": 128, "num_attention_heads": 1, "num_key_value_heads": 1}
        files["config"]["rope_scaling"]["mrope_section"] = [16, 24, 24]
        files["config"]["vision_config"]["out_hidden_size"] = 128
    return files


def _qwen3(tokenizer, family, name, text, depth, taps, positions):
    vision = {
        "model_type": family,
        "depth": depth,
        "deepstack_visual_indexes": taps,
        "hidden_size": 64,
        "intermediate_size": 128,
        "out_hidden_size": 64,
        "hidden_act": "gelu_pytorch_tanh",
        "num_heads": 4,
        "num_position_embeddings": positions,
        "in_channels": 3,
        "patch_size": 16,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
    }
    config = {
        "architectures": [f"{name}ForConditionalGeneration"],
        "tie_word_embeddings": text["tie_word_embeddings"],
        "text_config": {"model_type": f"{family}_text", "attention_bias": False, **text},
        "vision_config": vision,
    }
    # Areas, despite the names. The published minimum would blow every test picture up to 64 tokens.
    pixels = {"size": {"shortest_edge": 64 * 64, "longest_edge": 4096 * 4096}, "patch_size": 16, **HALF_COLOURS}
    files = _qwen_files(
        tokenizer, config, "Qwen3VLProcessor", image_processor_type="Qwen2VLImageProcessorFast", **pixels
    )
    videos = {
        "video_processor_type": "Qwen3VLVideoProcessor",
        "size": {"shortest_edge": 4096, "longest_edge": 25165824},
    }
    return files | {"video_preprocessor_config": videos}


def qwen3_vl(tokenizer, tied=True, positions=25, published_head=False):
    text = decoder(
        tokenizer,
        num_hidden_layers=3,
        head_dim=32,  # Not hidden size / heads, as in the published models.
        rope_scaling={"rope_type": "default", "mrope_interleaved": True, "mrope_section": [6, 5, 5]},
        bos_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
        tie_word_embeddings=tied,
    )
    if published_head:
        text["head_dim"], text["rope_scaling"]["mrope_section"] = 128, [24, 20, 20]
    return _qwen3(tokenizer, "qwen3_vl", "Qwen3VL", text, depth=3, taps=[0, 1], positions=positions)


def qwen3_5(tokenizer, tied=True, positions=25):
    text = decoder(
        tokenizer,
        num_hidden_layers=4,
        full_attention_interval=2,
        layer_types=["linear_attention", "full_attention"] * 2,
        head_dim=64,
        attn_output_gate=True,
        linear_conv_kernel_dim=4,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=32,  # Metal's kernels need a multiple of 32.
        linear_value_head_dim=32,
        eos_token_id=tokenizer.pad_token_id,
        tie_word_embeddings=tied,
    )
    text["rope_parameters"] = {
        "rope_type": "default",
        "rope_theta": text.pop("rope_theta"),
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [3, 3, 2],
    }
    files = _qwen3(tokenizer, "qwen3_5", "Qwen3_5", text, depth=2, taps=[], positions=positions)
    # The published model has none, so only its tokenizer knows that <|im_end|> ends a turn.
    del files["generation_config"]
    return files


def _nested(tokenizer, name, tied, text_type, config, preprocessor, processor, ends=None):
    ids = {key: getattr(tokenizer, key) for key in ["bos_token_id", "eos_token_id", "pad_token_id"]}
    text = decoder(tokenizer, model_type=text_type, rms_norm_eps=1e-5, tie_word_embeddings=tied, **ids)
    common = {"architectures": [f"{name}ForConditionalGeneration"], "tie_word_embeddings": tied, "text_config": text}
    processor_class = {"processor_class": f"{name}Processor"}
    return {
        "config": common | {"vocab_size": text["vocab_size"]} | config,
        "preprocessor_config": _STEPS | {"rescale_factor": 1 / 255} | preprocessor | processor_class,
        "processor_config": processor | processor_class,
        "generation_config": ids | {"eos_token_id": ends or tokenizer.eos_token_id},
    }


def idefics3(tokenizer, tied=False):
    vision = {"model_type": "idefics3", "image_size": 32, "patch_size": 8, **TOWER}
    config = {
        "image_token_id": tokenizer.convert_tokens_to_ids("<image>"),
        "pad_token_id": tokenizer.pad_token_id,
        "scale_factor": 2,
        "vision_config": vision,
    }
    preprocessor = {
        "image_processor_type": "Idefics3ImageProcessor",
        "do_image_splitting": True,
        "do_pad": True,
        "max_image_size": {"longest_edge": 32},
        "size": {"longest_edge": 96},
        "resample": 1,
        **HALF_COLOURS,
    }
    return _nested(tokenizer, "Idefics3", tied, "llama", config, preprocessor, {"image_seq_len": 4})


def idefics2(tokenizer, tied=False, split=False):
    vision = {"model_type": "idefics2", "image_size": 98, "patch_size": 14, "hidden_act": "gelu_pytorch_tanh", **TOWER}
    perceiver = {
        "model_type": "idefics2",
        "hidden_size": 64,
        "rms_norm_eps": 1e-5,
        "resampler_depth": 2,
        "resampler_n_latents": 4,
        "resampler_n_heads": 4,
        "resampler_head_dim": 32,
        "num_key_value_heads": 2,
    }
    config = {
        "image_token_id": tokenizer.convert_tokens_to_ids("<image>"),
        "vision_config": vision,
        "perceiver_config": perceiver,
    }
    preprocessor = {
        "image_processor_type": "Idefics2ImageProcessor",
        "do_image_splitting": split,
        "do_pad": True,
        "size": {"shortest_edge": 42, "longest_edge": 98},
        "resample": 2,
        **HALF_COLOURS,
    }
    ends = tokenizer.convert_tokens_to_ids(["</s>", "<end_of_utterance>"])
    return _nested(tokenizer, "Idefics2", tied, "mistral", config, preprocessor, {"image_seq_len": 4}, ends)


def llava(tokenizer, tied=False, image_size=56):
    vision = TOWER | {"model_type": "clip_vision_model", "image_size": image_size, "patch_size": 14}
    select = {"vision_feature_select_strategy": "default"}
    config = {
        "image_token_index": tokenizer.convert_tokens_to_ids("<image>"),
        "pad_token_id": tokenizer.pad_token_id,
        "projector_hidden_act": "gelu",
        "vision_config": vision | {"num_hidden_layers": 3},
        "vision_feature_layer": -2,
        **select,
    }
    preprocessor = {
        "image_processor_type": "CLIPImageProcessor",
        "do_center_crop": True,
        "crop_size": {"height": image_size, "width": image_size},
        "size": {"shortest_edge": image_size},
        "resample": 3,
        **CLIP_COLOURS,
    }
    processor = {"image_token": "<image>", "num_additional_image_tokens": 1, "patch_size": 14, **select}
    return _nested(tokenizer, "Llava", tied, "llama", config, preprocessor, processor)

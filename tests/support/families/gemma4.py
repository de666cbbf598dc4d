"""Gemma 4 in its three kinds: an E model, the dense one and the mixture."""

import torch
from transformers import AutoTokenizer
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil

from support import configs, oracle
from support.families.gemma3 import gemma_tokenizer
from support.templates import body

VARIANTS = ("dense", "moe")

_TURNS = (
    body("<|image|>", trim=True, video="<|video|>")
    + r"""
{{- bos_token }}
{%- set system = messages[0].role == 'system' %}
{%- if system or enable_thinking %}
    {{- '<|turn>system\n' ~ ('<|think|>\n' if enable_thinking) ~ (body(messages[0]) if system) ~ '<turn|>\n' }}
{%- endif %}
{%- for turn in messages[system | int:] %}
    {{- '<|turn>' ~ ('model' if turn.role == 'assistant' else turn.role) ~ '\n' }}
    {{- body(turn).split('<channel|>')[-1] ~ '<turn|>\n' }}
{%- endfor %}
{{- '<|turn>model\n' if add_generation_prompt }}"""
)
# The larger models' prompt closes an empty thought, which no finished turn has.
_EMPTY_THOUGHT = r"{{- '<|channel>thought\n<channel|>' if add_generation_prompt and not enable_thinking }}"
TEMPLATE = {None: _TURNS, "dense": _TURNS + _EMPTY_THOUGHT, "moe": _TURNS + _EMPTY_THOUGHT}

_MARKS = {"boi": "<|image>", "eoi": "<image|>", "image": "<|image|>", "boa": "<|audio>", "eoa": "<audio|>"}
_MARKS |= {"audio": "<|audio|>", "video": "<|video|>"}


def tokenizer():
    others = ["<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|think|>"]
    return gemma_tokenizer(others, **{f"{name}_token": mark for name, mark in _MARKS.items()})


def files(tokenizer, tied=True, variant=None):
    ends = tokenizer.convert_tokens_to_ids(["<eos>", "<turn|>"])
    text = configs.decoder(
        tokenizer,
        model_type="gemma4_text",
        head_dim=32,
        global_head_dim=64,
        sliding_window=24,
        final_logit_softcapping=8.0,  # low enough to bend the logits
        rope_parameters={
            "full_attention": {"rope_type": "proportional", "rope_theta": 100.0, "partial_rotary_factor": 0.25},
            "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
        },
        tie_word_embeddings=tied,
    )
    del text["hidden_act"], text["rope_theta"]
    if variant is None:
        text |= {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        text |= {"hidden_size_per_layer_input": 64, "vocab_size_per_layer_input": text["vocab_size"]}
        text["layer_types"] = ["sliding_attention", "full_attention"] * 2
    else:
        text |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}
        text |= {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0, "use_double_wide_mlp": False}
        text |= {"num_hidden_layers": 3, "layer_types": ["full_attention", "sliding_attention", "full_attention"]}
    if variant == "moe":
        text |= {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 192}
    patches = {"patch_size": 8, "pooling_kernel_size": 2}
    vision = {"model_type": "gemma4_vision", "num_key_value_heads": 4, "head_dim": 16, "position_embedding_size": 2240}
    vision |= {"use_clipped_linears": variant is None, "standardize": variant is not None}
    images = {"image_processor_type": "Gemma4ImageProcessor", "max_soft_tokens": 70, "resample": 3, **patches}
    return {
        "config": {
            "architectures": ["Gemma4ForConditionalGeneration"],
            **{f"{name}_token_id": tokenizer.convert_tokens_to_ids(mark) for name, mark in _MARKS.items()},
            "eos_token_id": ends,
            "tie_word_embeddings": tied,
            "audio_config": None,
            "text_config": text,
            "vision_config": configs.TOWER | vision | patches,
        },
        "video_preprocessor_config": {"video_processor_type": "Gemma4VideoProcessor", "num_frames": 3, **patches},
        "processor_config": {"image_processor": images, "image_seq_length": 70, "processor_class": "Gemma4Processor"},
        "generation_config": {"bos_token_id": 2, "pad_token_id": 0, "eos_token_id": ends},
    }


def adjust(model):
    for name, value in [*model.named_parameters(), *model.named_buffers()]:
        if name.endswith(("embed_tokens.weight", "embed_tokens_per_layer.weight")):
            value.normal_(0, 0.125)  # they are multiplied by the square root of their width
            value[model.config.video_token_id + 6 :] *= 0.01
        elif name.endswith("language_model.norm.weight"):
            value *= 2
        elif name.endswith(("q_norm.weight", "k_norm.weight")):
            value *= 0.4  # attention has no scale of its own
        elif name.endswith("position_embedding_table"):
            value.normal_(0, 0.5)
        elif name.endswith(("layer_scalar", "std_scale")):
            value.uniform_(0.7, 1.2)
        elif name.endswith("std_bias"):
            value.normal_(0, 0.5)
        elif name.endswith(("put_min", "put_max")):
            value.uniform_(1.5, 2.5).mul_(-1 if name.endswith("min") else 1)


class Oracle(oracle.Oracle):
    turn_end = "<turn|>"

    def load_processors(self, folder, **changes):
        # Its processor cannot be built without torchvision.
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.image_processor = Gemma4ImageProcessorPil.from_pretrained(folder, **changes)

    def render(self, messages, add_generation_prompt=False):
        if add_generation_prompt or messages[-1]["role"] != "assistant":
            return super().render(messages, add_generation_prompt)
        (answer,) = messages[-1]["content"]
        return super().render(messages[:-1], True) + answer["text"].strip() + "<turn|>\n"

    def process(self, text, images):
        pixels = dict(self.image_processor(images=images, return_tensors="pt")) if images else {}
        marked = [f"<|image>{'<|image|>' * int(n)}<image|>" for n in pixels.pop("num_soft_tokens_per_image", [])]
        text = "".join(piece + image for piece, image in zip(text.split("<|image|>"), [*marked, ""], strict=True))
        inputs = dict(self.tokenizer([text], add_special_tokens=False, return_tensors="pt"))
        is_image = inputs["input_ids"] == self.model.config.image_token_id
        return inputs | pixels | {"mm_token_type_ids": is_image.to(torch.long)}

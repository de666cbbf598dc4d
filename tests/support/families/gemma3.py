"""Gemma 3, with a window shorter than an image and its markup."""

import transformers
from tokenizers import pre_tokenizers

from support import configs, oracle
from support.templates import body
from support.tokenizer import train_bpe

TEMPLATE = (
    body("<start_of_image>", trim=True)
    + r"""
{{- bos_token }}
{%- set system = messages[0].role == 'system' %}
{%- for turn in messages[system | int:] %}
    {{- '<start_of_turn>' ~ ('model' if turn.role == 'assistant' else turn.role) ~ '\n' }}
    {{- body(messages[0]) ~ '\n\n' if system and loop.first }}
    {{- body(turn) ~ '<end_of_turn>\n' }}
{%- endfor %}
{{- '<start_of_turn>model\n' if add_generation_prompt }}"""
)


def gemma_tokenizer(others, **named):
    first = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *(f"<0x{byte:02X}>" for byte in range(256))]
    steps = [pre_tokenizers.Split("\n+", "isolated"), pre_tokenizers.Metaspace(prepend_scheme="never")]
    steps.append(pre_tokenizers.Punctuation())
    pieces = train_bpe(pre_tokenizers.Sequence(steps), ["\n", *map(chr, range(33, 127))], first)
    made = transformers.GemmaTokenizer(**pieces, extra_special_tokens=named)
    made.add_tokens(others, special_tokens=True)
    return made


def tokenizer():
    marks = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    return gemma_tokenizer(["<start_of_turn>", "<end_of_turn>"], **marks)


def files(tokenizer, tied=True):
    ends = tokenizer.convert_tokens_to_ids(["<eos>", "<end_of_turn>"])
    text = configs.decoder(
        tokenizer,
        model_type="gemma3_text",
        num_hidden_layers=3,
        sliding_window_pattern=2,
        sliding_window=12,
        head_dim=32,
        query_pre_attn_scalar=24,
        rope_local_base_freq=30.0,
        rope_scaling={"rope_type": "linear", "factor": 2.0},
        tie_word_embeddings=tied,
    )
    del text["hidden_act"]
    text |= {"mm_tokens_per_image": 16, "rope_global_base_freq": text["rope_theta"]}  # where mlx-vlm looks
    vision = {"model_type": "siglip_vision_model", "image_size": 64, "patch_size": 8, "vision_use_head": False}
    processor = {"image_seq_length": 16, "processor_class": "Gemma3Processor"}
    return {
        "config": {
            "architectures": ["Gemma3ForConditionalGeneration"],
            **{f"{name}_token_index": getattr(tokenizer, f"{name}_token_id") for name in ("boi", "eoi", "image")},
            "eos_token_id": ends,
            "mm_tokens_per_image": 16,
            "tie_word_embeddings": tied,
            "text_config": text,
            "vision_config": configs.TOWER | vision,
        },
        "preprocessor_config": {
            "image_processor_type": "Gemma3ImageProcessor",
            "size": {"height": 64, "width": 64},
            "resample": 2,
            **configs.HALF_COLOURS,
            **processor,
        },
        "processor_config": processor,
        "generation_config": {"bos_token_id": 2, "pad_token_id": 0, "eos_token_id": ends},
    }


def adjust(model):
    # Embeddings are multiplied by the square root of their width, and would drown every layer.
    for name, weight in model.named_parameters():
        if name.endswith("embed_tokens.weight"):
            weight *= 0.5
        elif name.endswith("mm_input_projection_weight"):
            weight *= 3
        elif name.endswith("language_model.norm.weight"):
            weight.add_(1).mul_(2).sub_(1)
            weight[::2] = -2 - weight[::2]  # the sign of 1 + w, so that the tied head does not repeat the last token


class Oracle(oracle.Oracle):
    processor_name = "Gemma3Processor"
    turn_end = "<end_of_turn>"

    def process(self, text, images):
        images = [images] if images else None
        return dict(self.processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt"))

"""Ministral 3, whose original context is shorter than a test's rows. With `small`, Mistral Small."""

import transformers

from support import configs, oracle
from support.families.lfm2_vl import byte_tokenizer, without_torchvision
from support.templates import body

TEMPLATE = (
    body("[IMG]")
    + r"""
{{- bos_token }}
{%- for turn in messages %}
    {%- set tag = 'SYSTEM_PROMPT' if turn.role == 'system' else 'INST' %}
    {{- body(turn) ~ eos_token if turn.role == 'assistant' else '[' ~ tag ~ ']' ~ body(turn) ~ '[/' ~ tag ~ ']' }}
{%- endfor %}"""
)
YARN = {
    "rope_type": "yarn",
    "type": "yarn",
    "rope_theta": 100.0,
    "factor": 256.0,
    "original_max_position_embeddings": 16,
    "beta_fast": 2.0,
    "beta_slow": 0.25,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.3,
}


def tokenizer():
    names = ["INST", "/INST", "IMG", "IMG_BREAK", "IMG_END", "SYSTEM_PROMPT", "/SYSTEM_PROMPT", "THINK", "/THINK"]
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    pattern = (
        rf"[^\r\n\p{{L}}\p{{N}}]?{upper}*{lower}+|[^\r\n\p{{L}}\p{{N}}]?{upper}+{lower}*"
        r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    named = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    return byte_tokenizer([*named.values(), *(f"[{name}]" for name in names)], pattern, **named)


def files(tokenizer, tied=None, small=False, tower_theta=100.0):
    tied = not small if tied is None else tied
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    text = configs.decoder(
        tokenizer, model_type="mistral", head_dim=32, sliding_window=None, tie_word_embeddings=tied, **ids
    )
    if not small:
        del text["rope_theta"]
        text |= {"model_type": "ministral3", "rope_parameters": YARN}
    vision = {"model_type": "pixtral", "image_size": 112, "patch_size": 14, "head_dim": 16, "rope_theta": tower_theta}
    processor = {"patch_size": 14, "processor_class": "PixtralProcessor"}
    return {
        "config": {
            "architectures": ["Mistral3ForConditionalGeneration"],
            "image_token_index": tokenizer.convert_tokens_to_ids("[IMG]"),
            "spatial_merge_size": 2,
            "tie_word_embeddings": tied,
            "text_config": text,
            "vision_config": configs.TOWER | vision | {"hidden_act": "silu"},
        },
        "preprocessor_config": {
            "image_processor_type": "PixtralImageProcessor",
            "size": {"longest_edge": 112},
            "resample": 3,
            **configs.CLIP_COLOURS,
            **processor,
        },
        "processor_config": processor | {"spatial_merge_size": 2},
        "generation_config": ids,
    }


class Oracle(oracle.Oracle):
    turn_end = "</s>"

    def load_processors(self, folder, **changes):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.image_processor = transformers.PixtralImageProcessorPil.from_pretrained(folder, **changes)
        whole = without_torchvision("pixtral.processing_pixtral", "PixtralProcessor")
        self.processor = whole(self.image_processor, self.tokenizer, 14, 2, self.tokenizer.chat_template)

    def process(self, text, images):
        return dict(self.processor(text=[text], images=images or None, add_special_tokens=False, return_tensors="pt"))

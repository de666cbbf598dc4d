"""PaddleOCR-VL, with a flat config. Its decoder has the published width, the only one that mlx-vlm can load."""

import json
from pathlib import Path

import torch
import transformers
from tokenizers import pre_tokenizers

from support import configs, oracle
from support.tokenizer import train_bpe

TEMPLATE = r"""
{{- '<|begin_of_sentence|>' }}
{%- for turn in messages %}
    {%- set parts = [{'type': 'text', 'text': turn.content}] if turn.content is string else turn.content %}
    {%- set text = parts | selectattr('type', 'eq', 'text') | map(attribute='text') | join %}
    {%- if turn.role == 'user' %}
        {%- set images = parts | selectattr('type', 'eq', 'image') | list | length %}
        {{- 'User: ' ~ '<|IMAGE_START|><|IMAGE_PLACEHOLDER|><|IMAGE_END|>' * images ~ text ~ '\n' }}
    {%- else %}
        {{- 'Assistant:\n' ~ text ~ eos_token if turn.role == 'assistant' else text ~ '\n' }}
    {%- endif %}
{%- endfor %}
{{- 'Assistant:\n' if add_generation_prompt }}"""
_IDS = {"image": "IMAGE_PLACEHOLDER", "video": "video_pad", "vision_start": "IMAGE_START", "vision_end": "IMAGE_END"}


def tokenizer():
    first = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    steps = [pre_tokenizers.Split("\n", "removed"), pre_tokenizers.Metaspace(prepend_scheme="never")]
    steps.append(pre_tokenizers.Punctuation())
    pieces = train_bpe(pre_tokenizers.Sequence(steps), list(map(chr, range(33, 127))), first)
    named = {"image_token": "<|IMAGE_PLACEHOLDER|>"}
    made = transformers.LlamaTokenizer(**pieces, add_prefix_space=False, pad_token="<unk>", extra_special_tokens=named)
    made.add_tokens([f"<|{name}|>" for name in ("begin_of_sentence", *_IDS.values())], special_tokens=True)
    return made


def files(tokenizer, tied=False):
    vision = {"model_type": "paddleocr_vl", "image_size": 75, "patch_size": 14, "spatial_merge_size": 2}
    config = configs.decoder(
        tokenizer,
        architectures=["PaddleOCRVLForConditionalGeneration"],
        auto_map={"AutoConfig": "configuration_paddleocr_vl.PaddleOCRVLConfig"},
        hidden_size=1024,
        intermediate_size=64,
        head_dim=16,
        use_bias=False,
        rope_scaling={"type": "default", "rope_type": "default", "mrope_section": [2, 3, 3]},
        tie_word_embeddings=tied,
        vision_config=configs.TOWER | vision,
        **{f"{key}_token_id": tokenizer.convert_tokens_to_ids(f"<|{name}|>") for key, name in _IDS.items()},
    )
    return {
        "config": config,
        "preprocessor_config": {
            "auto_map": {"AutoImageProcessor": "image_processing_paddleocr_vl.PaddleOCRVLImageProcessor"},
            "image_processor_type": "PaddleOCRVLImageProcessor",
            "processor_class": "PaddleOCRVLProcessor",
            **{"min_pixels": 56 * 56, "max_pixels": 1280 * 28 * 28},
            **{"patch_size": 14, "merge_size": 2, "temporal_patch_size": 1},
            **configs.HALF_COLOURS,
        },
        "generation_config": {"pad_token_id": 0, "eos_token_id": 2},
    }


def adjust(model):
    # transformers ties the head of a flat config whatever that says, unless the weights hold another.
    if not json.loads((Path(model.config.name_or_path) / "config.json").read_text())["tie_word_embeddings"]:
        table = model.lm_head.weight
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(table) * table.std(dim=1, keepdim=True))
    model.model.language_model.norm.weight *= 0.25  # logits spread as they do at a width of 64


class Oracle(oracle.Oracle):
    processor_name = "PaddleOCRVLProcessor"
    turn_end = "</s>"

    def load_processors(self, folder, **changes):
        if size := changes.pop("size", None):  # the checkpoint's own limits would win over it
            changes |= {"min_pixels": size["shortest_edge"], "max_pixels": size["longest_edge"]}
        super().load_processors(folder, **changes)

"""GLM-OCR, whose template ends no turn, and writes a finished answer otherwise than the model does."""

import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from support import configs, oracle
from support.templates import body
from support.tokenizer import byte_level

TEMPLATE = (
    body("<|begin_of_image|><|image|><|end_of_image|>")
    + r"""
{%- set told_not_to_think = enable_thinking is false %}
{{- '[gMASK]<sop>' }}
{%- for turn in messages %}
    {{- {'system': '<|system|>', 'user': '<|user|>', 'assistant': '<|assistant|>'}[turn.role] ~ '\n' }}
    {%- if turn.role == 'assistant' %}
        {{- '<think></think>\n' ~ body(turn).split('</think>')[-1] | trim }}
    {%- else %}
        {{- body(turn) ~ ('/nothink' if told_not_to_think and turn.role == 'user' else '') }}
    {%- endif %}
{%- endfor %}
{{- '<|assistant|>\n' ~ ('<think></think>\n' if told_not_to_think else '') if add_generation_prompt }}"""
)
_IDS = {
    **{kind: f"<|{kind}|>" for kind in ("image", "video")},
    **{f"{kind}_start": f"<|begin_of_{kind}|>" for kind in ("image", "video")},
    **{f"{kind}_end": f"<|end_of_{kind}|>" for kind in ("image", "video")},
}

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def tokenizer():
    backend = Tokenizer(models.BPE(**byte_level(), ignore_merges=True))
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(_WORDS), "isolated"), as_bytes])
    backend.decoder = decoders.ByteLevel()
    made = transformers.TokenizersBackend(
        tokenizer_object=backend, eos_token="<|endoftext|>", pad_token="<|endoftext|>"
    )
    plain = ["<think>", "</think>", "<|image|>", "<|video|>"]
    marks = [token for token in _IDS.values() if token not in plain]
    made.add_tokens(["[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", *marks], special_tokens=True)
    made.add_tokens([AddedToken(token, special=False, normalized=False) for token in plain])
    return made


def files(tokenizer, tied=False):
    ends = tokenizer.convert_tokens_to_ids(["<|endoftext|>", "<|user|>"])
    text = configs.decoder(
        tokenizer,
        model_type="glm_ocr_text",
        head_dim=32,
        num_nextn_predict_layers=1,
        pad_token_id=ends[0],
        eos_token_id=ends,
        tie_word_embeddings=tied,
    )
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": text.pop("rope_theta"), "mrope_section": [4, 6, 6]}
    patches = {"patch_size": 14, "temporal_patch_size": 2}
    vision = {"depth": 2, "hidden_size": 64, "intermediate_size": 128, "num_heads": 4, "out_hidden_size": 64}
    return {
        "config": {
            "architectures": ["GlmOcrForConditionalGeneration"],
            **{f"{key}_token_id": tokenizer.convert_tokens_to_ids(token) for key, token in _IDS.items()},
            "text_config": text,
            "vision_config": {"model_type": "glm_ocr_vision", "spatial_merge_size": 2, **vision, **patches},
        },
        "preprocessor_config": {
            "image_processor_type": "Glm46VImageProcessor",
            "processor_class": "Glm46VProcessor",
            "size": {"shortest_edge": 2 * 56 * 56, "longest_edge": 2 * 6144 * 28 * 28},
            "merge_size": 2,
            **patches,
            **configs.CLIP_COLOURS,
        },
        "generation_config": {"pad_token_id": ends[0], "eos_token_id": ends},
    }


class Oracle(oracle.Oracle):
    turn_end = "<|user|>"

    def load_processors(self, folder, **changes):
        # Its processor cannot be built without torchvision.
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.image_processor = transformers.Glm46VImageProcessorPil.from_pretrained(folder, **changes)

    def render(self, messages, add_generation_prompt=False):
        """A last answer is written as it is generated."""
        if messages[-1]["role"] != "assistant":
            return super().render(messages, add_generation_prompt)
        reply = "".join(part["text"] for part in messages[-1]["content"])
        return super().render(messages[:-1], add_generation_prompt=True) + reply + self.turn_end

    def process(self, text, images):
        pixels = dict(self.image_processor(images=images, return_tensors="pt")) if images else {}
        counts = [int(grid.prod()) // self.image_processor.merge_size**2 for grid in pixels.get("image_grid_thw", [])]
        pieces = zip(text.split("<|image|>"), [*counts, 0], strict=True)
        inputs = dict(self.tokenizer(["".join(piece + "<|image|>" * n for piece, n in pieces)], return_tensors="pt"))
        is_image = inputs["input_ids"] == self.model.config.image_token_id
        return inputs | pixels | {"mm_token_type_ids": is_image.long()}

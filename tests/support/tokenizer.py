"""This module trains small BPE tokenizers, with each family's own class and special tokens."""

import json

from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers, trainers
from transformers import GPT2Tokenizer, LlamaTokenizer, Qwen2Tokenizer

_COLOURS = "red green blue yellow black white cat dog yes no one two three left right"
_CORPUS = [
    "You are a helpful assistant. Answer in one word.",
    "What colour is this picture? What is in the image? Describe it. Compare these, and say which is first.",
    "Are you? How many are there? It is a photo of the total price.",
    " User Assistant System USER ASSISTANT",
    *["system", "user", "assistant", "User", "Assistant", "System", "USER", "ASSISTANT", "What", "\n\n"],
    _COLOURS,
    *_COLOURS.split(),
]

_QWEN_SPECIALS = [
    "<|endoftext|>",
    *(f"<|{name}_{side}|>" for name in ["im", "object_ref", "box", "quad", "vision"] for side in ["start", "end"]),
    *(f"<|{name}_pad|>" for name in ["vision", "image", "video"]),
]
_IDEFICS_SPECIALS = ["<fake_token_around_image>", "<image>", "<end_of_utterance>"]


def train_bpe(pre_tokenizer, alphabet, first=()):
    """Returns the vocabulary and merges of a BPE in which every word of the corpus is one token."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    trainer = trainers.BpeTrainer(initial_alphabet=alphabet, special_tokens=list(first), show_progress=False)
    tokenizer.train_from_iterator(_CORPUS, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return {"vocab": model["vocab"], "merges": [tuple(pair) for pair in model["merges"]]}


def byte_level(first=()):
    return train_bpe(pre_tokenizers.ByteLevel(add_prefix_space=False), pre_tokenizers.ByteLevel.alphabet(), first)


def _llama(specials, pad):
    first = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    # As in Llama's vocabulary, a newline has no piece of its own and falls back to its byte.
    steps = [pre_tokenizers.Split("\n", "removed"), pre_tokenizers.Metaspace(), pre_tokenizers.Punctuation()]
    pieces = train_bpe(pre_tokenizers.Sequence(steps), [chr(code) for code in range(33, 127)], first)
    tokenizer = LlamaTokenizer(**pieces, legacy=False, add_bos_token=True, add_eos_token=False)
    tokenizer.add_tokens(specials, special_tokens=True)
    tokenizer.pad_token = pad
    return tokenizer


def make_tokenizer(family):
    if family == "llava":
        return _llama(["<image>", "<pad>"], pad="<pad>")
    if family == "idefics2":
        return _llama(_IDEFICS_SPECIALS, pad="<unk>")
    if family == "idefics3":
        pieces = byte_level(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
        tokenizer = GPT2Tokenizer(**pieces, bos_token="<|im_start|>", pad_token="<|im_end|>")
        tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
        tokenizer.add_tokens(["<global-img>", *tiles, *_IDEFICS_SPECIALS], special_tokens=True)
        tokenizer.eos_token = "<end_of_utterance>"
        return tokenizer
    tokenizer = Qwen2Tokenizer(**byte_level(), unk_token=None)
    tokenizer.add_tokens(_QWEN_SPECIALS, special_tokens=True)
    tokenizer.eos_token = "<|im_end|>"
    if family in ("qwen3_vl", "qwen3_5"):
        tokenizer.add_tokens([AddedToken(tag, special=False, normalized=False) for tag in ["<think>", "</think>"]])
    return tokenizer

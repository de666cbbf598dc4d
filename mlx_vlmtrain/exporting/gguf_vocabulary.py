"""This module describes a tokenizer in GGUF's metadata, and refuses one that llama.cpp would not reproduce."""

import json
import re
from typing import Any

import gguf

from ..models.gguf_recipe import no_gguf
from ..models.pretrained.pretrained import Pretrained
from .settings import stop_tokens

OTHER_TOKENS = "llama.cpp would split its text into other tokens"
_MARKS_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_ONLY_MARKS_SPACES = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "never", "split": False}
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def tokenizer_json(pretrained: Pretrained) -> dict[str, Any]:
    return json.loads(pretrained.tokenizer.backend_tokenizer.to_str())


def token_keys(pretrained: Pretrained) -> dict[str, Any]:
    """Returns the keys that every kind of tokenizer has."""
    tokenizer, described = pretrained.tokenizer, tokenizer_json(pretrained)
    if described["model"]["type"] != "BPE":
        raise no_gguf(pretrained.name, OTHER_TOKENS)
    known = {index: (token, gguf.TokenType.NORMAL) for token, index in described["model"]["vocab"].items()}
    for token in described["added_tokens"]:
        # llama.cpp leaves control tokens out of an answer, and box markers are part of one.
        is_control = token["id"] in pretrained.renderer.vocabulary.control_ids
        known[token["id"]] = token["content"], gguf.TokenType.CONTROL if is_control else gguf.TokenType.USER_DEFINED
    rows = range(pretrained.config.text_config.vocab_size)
    tokens, kinds = zip(*(known.get(row, (f"[PAD{row}]", gguf.TokenType.UNUSED)) for row in rows))
    end, *other_ends = stop_tokens(pretrained)
    return {
        "tokens": list(tokens),
        "token_type": list(map(int, kinds)),
        "eos_token_id": end,
        "eot_token_id": next(iter(other_ends), end),
        "bos_token_id": end if tokenizer.bos_token_id is None else tokenizer.bos_token_id,
        "padding_token_id": end if tokenizer.pad_token_id is None else tokenizer.pad_token_id,
        "add_bos_token": bool(pretrained.renderer.vocabulary.opening("")),
    }


def byte_pair_keys(pretrained: Pretrained) -> dict[str, Any]:
    """Returns the keys of a byte-level BPE tokenizer, such as GPT-2's."""
    described, keys = tokenizer_json(pretrained), token_keys(pretrained)
    splitter = _splitter(described["pre_tokenizer"] or {})
    if splitter is None:
        raise no_gguf(pretrained.name, OTHER_TOKENS)
    merges = [" ".join(pair) for pair in described["model"]["merges"]]
    return keys | {"model": "gpt2", "pre": splitter, "merges": merges}


def character_pair_keys(pretrained: Pretrained) -> dict[str, Any]:
    """Returns the keys of a BPE tokenizer that merges characters, and does not cut the text into words first."""
    described, keys = tokenizer_json(pretrained), token_keys(pretrained)
    if described["normalizer"] != _MARKS_SPACES or not described["model"]["byte_fallback"]:
        raise no_gguf(pretrained.name, OTHER_TOKENS)
    for index, token in enumerate(keys["tokens"]):
        if _BYTE.fullmatch(token):
            keys["token_type"][index] = int(gguf.TokenType.BYTE)
        elif set(token) == {"▁"}:  # runs of spaces are among the added tokens, which llama.cpp would print as they are
            keys["token_type"][index] = int(gguf.TokenType.NORMAL)
    merges = [" ".join(pair) for pair in described["model"]["merges"]]
    # llama.cpp adds BOS for this kind whatever the file says, and takes the template's away.
    return keys | {"model": "gemma4", "merges": merges, "add_space_prefix": False, "add_bos_token": True}


def scored_piece_keys(pretrained: Pretrained) -> dict[str, Any]:
    """Returns the keys of a SentencePiece tokenizer, for which llama.cpp merges the best-scored token first."""
    described, keys = tokenizer_json(pretrained), token_keys(pretrained)
    steps = [step for step in (described["normalizer"], described["pre_tokenizer"]) if step]
    if steps not in ([_MARKS_SPACES], [_ONLY_MARKS_SPACES]) or not described["model"]["byte_fallback"]:
        raise no_gguf(pretrained.name, OTHER_TOKENS)
    merges = described["model"]["merges"]
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    for index, token in enumerate(keys["tokens"]):
        if _BYTE.fullmatch(token):
            keys["token_type"][index] = int(gguf.TokenType.BYTE)
    scores = [-float(ranks.get(token, len(merges))) for token in keys["tokens"]]
    return keys | {"model": "llama", "scores": scores, "add_space_prefix": False}


VOCABULARY_KEYS = {
    "byte_pairs": byte_pair_keys,
    "character_pairs": character_pair_keys,
    "scored_pieces": scored_piece_keys,
}


def _splitter(described: dict[str, Any]) -> str | None:
    """Returns llama.cpp's name for the pre-tokenizer, or None if it has none.

    A wrong one would silently change tokens.
    """
    *cuts, last = described.get("pretokenizers") or [described]
    if last.get("type") != "ByteLevel" or last.get("add_prefix_space") or len(cuts) > 1:
        return None
    if last.get("use_regex", True):
        return "gpt-2" if not cuts else "smollm" if cuts[0].get("individual_digits") else None
    return _PATTERNS.get(cuts[0].get("pattern", {}).get("Regex")) if cuts else None


def _pattern(letters: str, digits: str) -> str:
    words = r"[\p{L}\p{M}]" if r"\p{M}" in letters else letters
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?{words}+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*"
        r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_PATTERNS = {
    _TEKKEN: "tekken",
    _pattern(r"\p{L}", r"\p{N}"): "qwen2",
    _pattern(r"\p{L}\p{M}", r"\p{N}"): "qwen35",
    _pattern(r"\p{L}", r"\p{N}{1,3}"): "llama-bpe",
}

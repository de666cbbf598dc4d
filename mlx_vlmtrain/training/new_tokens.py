"""Stop a run whose rows use a token that was added to the tokenizer and never trained.

An adapter leaves the embedding frozen. Such a token's row in it is blank, so the model could not learn to write it.
"""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from ..data.example import Example
from ..loader import ModelSpec
from ..models.pretrained.weights import attach_weights
from ..unused_inputs import UnusedInputs

_ALIKE = 0.1  # of the usual distance between a row and the mean


def require_trained_tokens(spec: ModelSpec, examples: Sequence[Example], ignore: Sequence[str]) -> None:
    """Reads the embedding only if the rows use an added token that the family does not know."""
    pretrained, vocabulary = spec.pretrained, spec.example_builder.renderer.vocabulary
    assert spec.tuning
    if any(path == "decoder" or path.startswith("decoder.embed_tokens") for path in spec.tuning.whole):
        return
    added = {
        token_id: token
        for token, token_id in pretrained.tokenizer.get_added_vocab().items()
        if token not in pretrained.image_processor.content_tokens and token not in pretrained.template and token.strip()
    }
    candidates = np.array(sorted(added.keys() - vocabulary.control_ids), int)
    if not len(candidates):
        return
    used = np.concatenate([sequence.ids for example in examples for sequence in example.sequences])
    suspects = np.unique(used[np.isin(used, candidates)]).tolist()
    if not suspects:
        return
    table = attach_weights(pretrained).decoder.embed_tokens.dense()
    for token_id in _blank_rows(table, suspects):
        UnusedInputs(ignore).stop(
            added[token_id],
            f"The rows use {added[token_id]!r}, which was added to the tokenizer of {pretrained.name} and has never "
            "been trained. This run would leave its embedding as it is",
            "take the token out of the tokenizer, so that it is spelled with ordinary ones; or train the embedding "
            "with --train-type full and no --num-layers",
        )


def _blank_rows(table: mx.array, rows: Sequence[int]) -> list[int]:
    """Returns those that are zero, or the mean as transformers starts them, or like the table's spare last row."""
    sample = table[:: len(table) // 4096 + 1].astype(mx.float32)
    blanks = [mx.zeros_like(sample[0]), sample.mean(axis=0), table[-1].astype(mx.float32)]
    usual = mx.linalg.norm(sample - blanks[1], axis=1).mean()

    def is_blank(row: int) -> bool:
        others = mx.stack(blanks[:2] if row == len(table) - 1 else blanks)
        return bool(mx.linalg.norm(others - table[row], axis=1).min() < _ALIKE * usual)

    return list(filter(is_blank, rows))

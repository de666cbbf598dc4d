"""Reduces a distribution over the vocabulary to a few of its tokens, and one more outcome for all the others."""

import mlx.core as mx

_NONE = -1e30  # the logit of a token that is not to count. A kernel that sums in blocks would take -inf from -inf


def top_logprobs(logits: mx.array, count: int) -> tuple[mx.array, mx.array]:
    """Returns the likeliest tokens of each row of logits as (rows, count), and their `logprobs_with_rest`."""
    tokens = mx.argpartition(-logits, count - 1, axis=-1)[:, :count]
    logprobs = logprobs_with_rest(logits, tokens)
    return tokens.astype(mx.int32), mx.where(logprobs < _NONE / 2, -mx.inf, logprobs)


def logprobs_with_rest(logits: mx.array, tokens: mx.array, empty: float = -mx.inf) -> mx.array:
    """Returns the log-probabilities of `tokens` (rows, count) and then that of all other tokens, as (rows, count + 1).

    A token of -1 is an empty place, whose log-probability is given as `empty`.
    """
    logits, is_empty = logits.astype(mx.float32), tokens < 0
    tokens = mx.where(is_empty, tokens.max(axis=-1, keepdims=True), tokens)
    chosen = mx.where(is_empty, -mx.inf, mx.take_along_axis(logits, tokens, axis=-1))
    # The rest is summed, since 1 less the chosen would round to 0 as soon as a model is sure.
    others = mx.put_along_axis(logits, tokens, mx.array(_NONE), axis=-1)
    outcomes = mx.concatenate([chosen, mx.logsumexp(others, axis=-1, keepdims=True)], axis=-1)
    return mx.where(outcomes == -mx.inf, empty, outcomes - mx.logsumexp(outcomes, axis=-1, keepdims=True))

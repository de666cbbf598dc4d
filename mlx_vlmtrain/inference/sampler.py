"""Samples many answers at once, by continuous batching.

Each answer in progress has a `seq_id`, which is its index in the KV cache. A decode step gives every one of them its
next token. When an answer ends, a waiting prompt is prefilled into its place.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import mlx.core as mx
import numpy as np

from ..data.example import TOP_TOKENS, TokenSequence, TopLogprobs
from ..data.image_processor import ImageProcessor
from ..errors import TrainingError
from ..kernels import device
from ..kernels.filters import NO_FILTERS, PENALTY_WINDOW, Filters
from ..kernels.top_logprobs import top_logprobs
from ..models.features import Features
from ..models.network import Network
from .constraints import Grammar, GrammarState
from .decode_step import DecodeStep
from .kv_cache import BatchKVCache
from .prefill import Prefill, PromptQueue

FinishReason = Literal["stop", "max_tokens", "context"]


class SamplingParams(NamedTuple):
    """Says how answers are drawn, and how many are computed together."""

    max_tokens: int
    temperature: float = 0.0  # 0 is greedy
    seed: int = 0
    # These two set the speed and the memory, and not the answers.
    max_num_seqs: int = 16  # the most answers in progress
    max_prefill_tokens: int = 4096  # the most tokens of prompts in one pass, unless one prompt is longer
    grammar: Grammar | None = None
    thinks: Callable[[TokenSequence], bool] = lambda prompt: False  # then the grammar waits for the reasoning to end
    allowed: np.ndarray | None = None  # (vocabulary,) booleans, for answers with no grammar
    seeds: Sequence[int] = ()  # one for each prompt, in place of `seed`, so that its place among them is free
    plain_steps: int = 32  # before a GPU compiles the decode step. A trace costs about what so many replays save
    filters: Filters = NO_FILTERS
    # If the filters truncate, this is told each token's prompt and its support, as `np.packbits` of the vocabulary.
    on_support: Callable[[int, np.ndarray], None] | None = None
    # This is told each token's prompt, and the model's own distribution before it, within any grammar.
    on_top: Callable[[int, TopLogprobs], None] | None = None


class StoppingCriteria(NamedTuple):
    """Says where a model's answers end."""

    stop_ids: frozenset[int]
    context: int  # the most tokens in a prompt and its answer


class SampledToken(NamedTuple):
    prompt: int  # its index
    token: int
    finish_reason: FinishReason | None  # with "stop", the token is the end of the turn, and is not text
    log_probability: float = 0.0


class SamplerOutput(NamedTuple):
    """Holds one drawn token for each answer in progress. Its arrays may not have been computed yet."""

    tokens: mx.array  # (seqs,)
    log_probabilities: mx.array  # (seqs,) of those tokens, among the allowed ones, at temperature 1 and unfiltered
    largest: mx.array  # (seqs,) the size of the largest logit, which is finite only if all are
    keys: mx.array  # (seqs, 2) for the next draw
    support: mx.array | None = None  # (seqs, vocabulary) whether each token could be drawn, if the filters truncate
    top_tokens: mx.array | None = None  # these two are the fields of a TopLogprobs, with a row for each answer
    top_logprobs: mx.array | None = None


@dataclass
class _Answer:
    """Tracks one answer. The device is a step ahead of the host, so more tokens may be drawn than are read."""

    prompt: int
    prompt_length: int
    prompt_end: np.ndarray  # (axes,) the position of the prompt's last token
    limit: int
    grammar_state: GrammarState | None
    drawn: int = 0
    read: int = 0
    stopped: bool = False

    @property
    def needs_step(self) -> bool:
        return not self.stopped and self.drawn < self.limit


class Sampler:
    """Yields each answer's tokens in order, mixed with those of the others. It is iterated once."""

    def __init__(
        self,
        network: Network,
        image_processor: ImageProcessor,
        features: Features,
        stopping: StoppingCriteria,
        prompts: Iterable[TokenSequence],
        params: SamplingParams,
    ) -> None:
        self._network, self._stopping, self._params = network, stopping, params
        self._waiting, self._cache = PromptQueue(prompts, features.decode_ahead), BatchKVCache()
        self._prefill = Prefill(network, image_processor, features, self._cache)
        self._decode_step = DecodeStep(network, self._cache, params.plain_steps)
        self._always_allowed = None if params.allowed is None else mx.array(params.allowed)
        # Each of these is indexed by seq_id: the answer, its last token, its random key, and what a penalty covers.
        self._answers: list[_Answer] = []
        self._tokens, self._keys = mx.zeros(0, mx.uint32), mx.zeros((0, 2), mx.uint32)
        self._recent = mx.zeros((0, PENALTY_WINDOW), mx.int32) if params.filters.penalizes else None

    def __iter__(self) -> Iterator[SampledToken]:
        unread: list[tuple[list[_Answer], SamplerOutput]] = []
        while unread or self._waiting:
            free = [seq_id for seq_id, answer in enumerate(self._answers) if not answer.needs_step]
            free += range(len(self._answers), self._params.max_num_seqs)
            while free and self._waiting:
                admitted, output = self._admit(free)
                unread.append((admitted, output))
                free = free[len(admitted) :]
            self._drop_finished()
            # The next step is queued before the last one's tokens are read, so the device never waits for the host.
            queued = [self._step()] if self._answers else []
            for answers, output in unread:
                yield from self._read(answers, output)
            unread = queued

    def _admit(self, free: list[int]) -> tuple[list[_Answer], SamplerOutput]:
        """Prefills one pass of waiting prompts into the first of the `free` places, and draws their first tokens."""
        taken = self._waiting.take(len(free), self._params.max_prefill_tokens, self._prefill.cached_prefix)
        prompts, seq_ids = list(taken.values()), free[: len(taken)]
        self._cache.make_room(seq_ids[-1] + 1, max(prompt.length for prompt in prompts))
        hidden, ends = self._prefill(prompts, seq_ids, self._waiting.prefix_shared_with(prompts[-1]))
        answers, grammar = [], self._params.grammar
        for (index, prompt), end, seq_id in zip(taken.items(), ends.T, seq_ids):
            limit = min(self._params.max_tokens, self._stopping.context - prompt.length + 1)
            grammar_state = grammar.grammar_state(self._params.thinks(prompt)) if grammar else None
            answers.append(_Answer(index, prompt.length, end, limit, grammar_state))
            self._answers[seq_id : seq_id + 1] = answers[-1:]  # replaces a finished answer, or appends
        seed, seeds = self._params.seed, self._params.seeds
        keys = [mx.random.key(seeds[index]) if seeds else first_key(seed, index) for index in taken]
        output = self._draw(answers, hidden, mx.stack(keys))
        self._tokens = _written(self._tokens, seq_ids, output.tokens)
        self._keys = _written(self._keys, seq_ids, output.keys)
        mx.async_eval(self._tokens, self._keys)  # greedy decoding reads no key, and the writes would pile up
        if self._recent is not None:
            self._recent = _written(self._recent, seq_ids, mx.full((len(seq_ids), PENALTY_WINDOW), -1, mx.int32))
            mx.async_eval(self._recent)
        return answers, output

    def _drop_finished(self) -> None:
        seq_ids = [seq_id for seq_id, answer in enumerate(self._answers) if answer.needs_step]
        if len(seq_ids) < len(self._answers):
            self._cache.keep(seq_ids)
            self._answers, kept = [self._answers[seq_id] for seq_id in seq_ids], mx.array(seq_ids, mx.int32)
            self._tokens, self._keys = self._tokens[kept], self._keys[kept]
            self._recent = None if self._recent is None else self._recent[kept]

    def _step(self) -> tuple[list[_Answer], SamplerOutput]:
        """Runs one decode step. It feeds each answer its last token, which need not have been computed yet."""
        answers = list(self._answers)
        lengths = np.array([answer.prompt_length + answer.drawn - 1 for answer in answers])
        positions = np.stack([answer.prompt_end + answer.drawn for answer in answers], axis=1)  # (axes, seqs)
        if self._recent is not None:  # kept on the device, since the host has not read the last token yet
            self._recent = mx.concatenate([self._recent[:, 1:], self._tokens[:, None].astype(mx.int32)], axis=1)
        output = self._draw(answers, self._decode_step(self._tokens, lengths, positions), self._keys, self._recent)
        self._tokens, self._keys = output.tokens, output.keys
        return answers, output

    def _draw(
        self, answers: list[_Answer], hidden: mx.array, keys: mx.array, recent: mx.array | None = None
    ) -> SamplerOutput:
        params = self._params
        with device.gradient_free():
            logits = self._network.head(hidden)
            allowed = self._allowed(answers, logits)
            output = sample_tokens(logits, keys, params.temperature, allowed, params.filters, recent)
        if params.on_top:
            own = mx.where(allowed, logits, -mx.inf) if params.grammar and allowed is not None else logits
            tokens, logprobs = top_logprobs(own, TOP_TOKENS)
            output = output._replace(top_tokens=tokens, top_logprobs=logprobs)
        output = output if params.on_support else output._replace(support=None)
        mx.async_eval(*(values for values in output if values is not None))
        for answer in answers:
            answer.drawn += 1
        return output

    def _allowed(self, answers: list[_Answer], logits: mx.array) -> mx.array | None:
        grammar = self._params.grammar
        if grammar is None:
            return self._always_allowed
        mx.async_eval(logits)  # the device works on these while the host works on the grammar
        grammar_states = [answer.grammar_state for answer in answers if answer.grammar_state]
        if answers[0].drawn:  # a decode step, which has just fed each answer its last token
            for grammar_state, token in zip(grammar_states, np.array(self._tokens).tolist()):
                grammar_state.advance(token)
        return mx.array(grammar.allowed(grammar_states))

    def _read(self, answers: list[_Answer], output: SamplerOutput) -> Iterator[SampledToken]:
        tokens, log_probabilities, sizes = (np.array(values).tolist() for values in output[:3])
        supports = None if output.support is None else np.asarray(output.support)
        top = [np.array(output.top_tokens), np.array(output.top_logprobs)] if self._params.on_top else []
        for row, (answer, token, log_probability, largest) in enumerate(zip(answers, tokens, log_probabilities, sizes)):
            if answer.stopped:  # this step was queued before its stop token was read
                continue
            require_finite(largest, self._network)
            if supports is not None and self._params.on_support:
                self._params.on_support(answer.prompt, np.packbits(supports[row]))
            if self._params.on_top:
                self._params.on_top(answer.prompt, TopLogprobs(*(values[row : row + 1] for values in top)))
            answer.read += 1
            answer.stopped = token in self._stopping.stop_ids
            yield SampledToken(answer.prompt, token, self._finish_reason(answer), log_probability)

    def _finish_reason(self, answer: _Answer) -> FinishReason | None:
        if answer.stopped:
            return "stop"
        if answer.read < answer.limit:
            return None
        return "max_tokens" if answer.read == self._params.max_tokens else "context"


def require_finite(values: Any, network: Network) -> None:
    if not np.isfinite(values).all():
        advice = device.overflow_advice(network.dtype)
        raise TrainingError(f"The model's logits are not finite, so it cannot answer. {advice}")


def _written(array: mx.array, seq_ids: list[int], values: mx.array) -> mx.array:
    """Returns the array with `values` at these indices, which may lie past its end."""
    added = mx.zeros((max(seq_ids[-1] + 1 - len(array), 0), *array.shape[1:]), array.dtype)
    array = mx.concatenate([array, added])
    array[mx.array(seq_ids)] = values
    return array


def first_key(seed: int, index: int) -> mx.array:
    """Returns a prompt's own random key, so that its answer does not depend on the other prompts."""
    return mx.random.key(seed) ^ mx.array([index, 0], mx.uint32)


def sample_tokens(
    logits: mx.array,
    keys: mx.array,
    temperature: float,
    allowed: mx.array | None = None,
    filters: Filters = NO_FILTERS,
    recent: mx.array | None = None,
) -> SamplerOutput:
    """Draws a token from each row of `logits` (seqs, vocabulary). It does not wait for the device.

    `recent` has the tokens that the penalty covers. The filters choose among the `allowed` tokens, so one is left.
    """
    logits = logits.astype(mx.float32)
    largest, support = logits.abs().max(axis=-1), None
    penalized = None if recent is None else filters.penalized(logits, recent)
    if allowed is not None:
        logits = mx.where(allowed, logits, -mx.inf)
        penalized = None if penalized is None else mx.where(allowed, penalized, -mx.inf)
    scores = logits if penalized is None else penalized
    if temperature:
        keys, draws = mx.vmap(mx.random.split, out_axes=1)(keys)
        uniform = mx.vmap(lambda key: mx.random.uniform(shape=(1,), key=key))(draws)  # (seqs, 1)
        scores = filters.truncated(scores / temperature) if filters.truncates else scores / temperature
        tokens = _at_quantile(scores, uniform)
        if filters.truncates:
            # A GPU's running sum can round upward at a token with no weight, which must never be the one drawn.
            support = scores > -mx.inf
            tokens = mx.where(_at(support, tokens), tokens, scores.argmax(axis=-1))
    else:
        tokens = scores.argmax(axis=-1)
    return SamplerOutput(tokens, _at(logits, tokens) - mx.logsumexp(logits, axis=-1), largest, keys, support)


def _at(values: mx.array, tokens: mx.array) -> mx.array:
    return mx.take_along_axis(values, tokens[:, None], axis=-1)[:, 0]


def _at_quantile(logits: mx.array, quantile: mx.array) -> mx.array:
    """Does what `mx.random.categorical` does, which cannot be given a separate key for each row."""
    weights = mx.exp(logits - logits.max(axis=-1, keepdims=True))
    running = weights.cumsum(axis=-1)
    passed = running <= quantile * weights.sum(axis=-1, keepdims=True)
    # The two sums round differently, which must not carry a draw past the last token that has any weight.
    return (passed & (running < running[:, -1:])).sum(axis=-1).astype(mx.uint32)

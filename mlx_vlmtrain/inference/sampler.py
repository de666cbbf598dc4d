"""Generate many answers at once. A step gives each lane its next token, and a waiting prompt takes a lane that ends."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import mlx.core as mx
import numpy as np

from ..data.example import TokenSequence
from ..data.image_processor import ImageProcessor
from ..errors import TrainingError
from ..kernels import device
from ..models.features import Features
from ..models.network import Network
from .constraints import Grammar, GrammarState
from .kv_cache import BatchKVCache, StepStream
from .prefill import Prefill, PromptQueue

End = Literal["stop", "max_tokens", "context"]


class SamplingParams(NamedTuple):
    max_tokens: int
    temperature: float = 0.0  # 0 is greedy
    seed: int = 0
    # These two set the speed and the memory, and not the answers.
    lanes: int = 16  # the most answers in progress
    prompt_slots: int = 4096  # the most tokens of prompts in one pass, unless one prompt is longer
    grammar: Grammar | None = None
    thinks: Callable[[TokenSequence], bool] = lambda prompt: False  # then the grammar waits for the reasoning to end
    allowed: np.ndarray | None = None  # (vocabulary,) booleans, for answers with no grammar
    seeds: Sequence[int] = ()  # one for each prompt, in place of `seed`, so that its place among them is free


class StoppingCriteria(NamedTuple):
    """Where a model's answers end."""

    stop_ids: frozenset[int]
    context: int  # the most tokens in a prompt and its answer


class SampledToken(NamedTuple):
    prompt: int  # its index
    token: int
    end: End | None  # why the answer ends here. With "stop", the token is the end of the turn, and not text
    log_probability: float = 0.0


class Choice(NamedTuple):
    tokens: mx.array  # (lanes,)
    log_probabilities: mx.array  # (lanes,) of those tokens, among the allowed ones and at temperature 1
    largest: mx.array  # (lanes,) the size of the largest logit, which is finite only if all are
    keys: mx.array  # (lanes, 2) for the next choice


@dataclass
class _Answer:
    """The device is a step ahead of the host, so more of its tokens may be drawn than are read."""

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
        ending: StoppingCriteria,
        prompts: Iterable[TokenSequence],
        sampling: SamplingParams,
    ) -> None:
        self._network, self._ending, self._sampling = network, ending, sampling
        self._waiting, self._cache = PromptQueue(prompts, features.decode_ahead), BatchKVCache()
        self._prefill = Prefill(network, image_processor, features, self._cache)
        self._always_allowed = None if sampling.allowed is None else mx.array(sampling.allowed)
        # For each lane: its answer, its last token and its random key.
        self._answers: list[_Answer] = []
        self._tokens, self._keys = mx.zeros(0, mx.uint32), mx.zeros((0, 2), mx.uint32)

    def __iter__(self) -> Iterator[SampledToken]:
        unread: list[tuple[list[_Answer], Choice]] = []
        while unread or self._waiting:
            free = [lane for lane, answer in enumerate(self._answers) if not answer.needs_step]
            free += range(len(self._answers), self._sampling.lanes)
            while free and self._waiting:
                admitted, choice = self._admit(free)
                unread.append((admitted, choice))
                free = free[len(admitted) :]
            self._drop_finished()
            # The next step is queued before the last one's tokens are read, so the device never waits for the host.
            queued = [self._step()] if self._answers else []
            for answers, choice in unread:
                yield from self._read(answers, choice)
            unread = queued

    def _admit(self, free: list[int]) -> tuple[list[_Answer], Choice]:
        """Computes one pass of prompts into the first of the `free` lanes, and draws their first tokens."""
        taken = self._waiting.take(len(free), self._sampling.prompt_slots, self._prefill.opening)
        prompts, lanes = list(taken.values()), free[: len(taken)]
        self._cache.make_room(lanes[-1] + 1, max(prompt.length for prompt in prompts))
        hidden, ends = self._prefill(prompts, lanes, self._waiting.opening_shared_with(prompts[-1]))
        answers, grammar = [], self._sampling.grammar
        for (index, prompt), end, lane in zip(taken.items(), ends.T, lanes):
            limit = min(self._sampling.max_tokens, self._ending.context - prompt.length + 1)
            grammar_state = grammar.grammar_state(self._sampling.thinks(prompt)) if grammar else None
            answers.append(_Answer(index, prompt.length, end, limit, grammar_state))
            self._answers[lane : lane + 1] = answers[-1:]  # replaces a lane, or adds one
        seed, seeds = self._sampling.seed, self._sampling.seeds
        keys = [mx.random.key(seeds[index]) if seeds else first_key(seed, index) for index in taken]
        choice = self._draw(answers, hidden, mx.stack(keys))
        self._tokens = _written(self._tokens, lanes, choice.tokens)
        self._keys = _written(self._keys, lanes, choice.keys)
        mx.async_eval(self._tokens, self._keys)  # greedy choices read no key, and the writes would pile up
        return answers, choice

    def _drop_finished(self) -> None:
        lanes = [lane for lane, answer in enumerate(self._answers) if answer.needs_step]
        if len(lanes) < len(self._answers):
            self._cache.keep(lanes)
            self._answers, kept = [self._answers[lane] for lane in lanes], mx.array(lanes, mx.int32)
            self._tokens, self._keys = self._tokens[kept], self._keys[kept]

    def _step(self) -> tuple[list[_Answer], Choice]:
        """Feeds each lane its last token, which need not have been computed yet."""
        answers = list(self._answers)
        lengths = np.array([answer.prompt_length + answer.drawn - 1 for answer in answers])
        positions = np.stack([answer.prompt_end + answer.drawn for answer in answers], axis=1)  # (axes, lanes)
        self._cache.make_room(len(answers), int(lengths.max()) + 1)
        with device.gradient_free():
            x = self._network.embed(self._tokens)  # (lanes, width)
            hidden = self._network.decoder(x, self._tokens, positions, StepStream(self._cache, lengths))
        choice = self._draw(answers, hidden, self._keys)
        self._tokens, self._keys = choice.tokens, choice.keys
        return answers, choice

    def _draw(self, answers: list[_Answer], hidden: mx.array, keys: mx.array) -> Choice:
        with device.gradient_free():
            logits = self._network.head(hidden)
            choice = choose(logits, keys, self._sampling.temperature, self._allowed(answers, logits))
        mx.async_eval(*choice)
        for answer in answers:
            answer.drawn += 1
        return choice

    def _allowed(self, answers: list[_Answer], logits: mx.array) -> mx.array | None:
        grammar = self._sampling.grammar
        if grammar is None:
            return self._always_allowed
        mx.async_eval(logits)  # the device works on these while the host works on the grammar
        grammar_states = [answer.grammar_state for answer in answers if answer.grammar_state]
        if answers[0].drawn:  # a step, whose lanes have just been fed their last tokens
            for grammar_state, token in zip(grammar_states, np.array(self._tokens).tolist()):
                grammar_state.advance(token)
        return mx.array(grammar.allowed(grammar_states))

    def _read(self, answers: list[_Answer], choice: Choice) -> Iterator[SampledToken]:
        tokens, log_probabilities, sizes = (np.array(values).tolist() for values in choice[:3])
        for answer, token, log_probability, largest in zip(answers, tokens, log_probabilities, sizes):
            if answer.stopped:  # this step was queued before its stop token was read
                continue
            require_finite(largest, self._network)
            answer.read += 1
            answer.stopped = token in self._ending.stop_ids
            yield SampledToken(answer.prompt, token, self._end_of(answer), log_probability)

    def _end_of(self, answer: _Answer) -> End | None:
        if answer.stopped:
            return "stop"
        if answer.read < answer.limit:
            return None
        return "max_tokens" if answer.read == self._sampling.max_tokens else "context"


def require_finite(values: Any, network: Network) -> None:
    if not np.isfinite(values).all():
        advice = device.overflow_advice(network.dtype)
        raise TrainingError(f"The model's logits are not finite, so it cannot answer. {advice}")


def _written(array: mx.array, lanes: list[int], values: mx.array) -> mx.array:
    """With `values` in these lanes, which may lie past its end."""
    added = mx.zeros((max(lanes[-1] + 1 - len(array), 0), *array.shape[1:]), array.dtype)
    array = mx.concatenate([array, added])
    array[mx.array(lanes)] = values
    return array


# JOINED: From logits to one token for each lane. Nothing here waits for the device.


def first_key(seed: int, index: int) -> mx.array:
    """Each prompt has its own random numbers, so that its answer does not depend on its neighbours."""
    return mx.random.key(seed) ^ mx.array([index, 0], mx.uint32)


def choose(logits: mx.array, keys: mx.array, temperature: float, allowed: mx.array | None = None) -> Choice:
    """`logits` and `allowed` are (lanes, vocabulary)."""
    logits = logits.astype(mx.float32)
    largest = logits.abs().max(axis=-1)
    if allowed is not None:
        logits = mx.where(allowed, logits, -mx.inf)
    if temperature:
        keys, draws = mx.vmap(mx.random.split, out_axes=1)(keys)
        uniform = mx.vmap(lambda key: mx.random.uniform(shape=(1,), key=key))(draws)  # (lanes, 1)
        tokens = _at_quantile(logits / temperature, uniform)
    else:
        tokens = logits.argmax(axis=-1)
    chosen = mx.take_along_axis(logits, tokens[:, None], axis=-1)[:, 0]
    return Choice(tokens, chosen - mx.logsumexp(logits, axis=-1), largest, keys)


def _at_quantile(logits: mx.array, quantile: mx.array) -> mx.array:
    """What `mx.random.categorical` does for one lane. It cannot be given a key for each."""
    weights = mx.exp(logits - logits.max(axis=-1, keepdims=True))
    running = weights.cumsum(axis=-1)
    passed = running <= quantile * weights.sum(axis=-1, keepdims=True)
    # The two sums round differently, which must not carry a draw past the last token that has any weight.
    return (passed & (running < running[:, -1:])).sum(axis=-1).astype(mx.uint32)

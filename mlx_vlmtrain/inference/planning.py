"""Decides how many rows are scored or answered at once within the memory limit. That never changes a result."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import mlx.core as mx
import numpy as np

from ..data.batch_sampler import split_to_fit
from ..data.conversation import Place
from ..data.example import Example, TokenSequence
from ..errors import InputError
from ..kernels import device
from ..kernels.filters import NO_FILTERS, Filters
from ..memory.footprint import Footprint
from ..memory.planning import enough_gb
from ..models.network import Network
from .engine import Engine
from .kv_cache import capacity_for
from .sampler import SamplingParams

ROWS_AT_ONCE, TOKENS_AT_ONCE = 16, 4096  # more would take more memory and be little faster


class Request(Protocol):
    @property
    def where(self) -> Place: ...

    @property
    def prompt(self) -> TokenSequence: ...


class InferencePlan:
    """Plans work with no gradient. Ask it for `split` or `sampling_params`, and do that work inside `enforced`."""

    def __init__(
        self, network: Network, context: int, held: int, max_memory_gb: float | None, shares_prompts: bool = False
    ) -> None:
        """`held` bytes are in use already. With `shares_prompts`, an example's sequences differ in their answers."""
        self._footprint, self._context = InferenceFootprint(network), context
        self._budget = device.memory_budget(max_memory_gb)
        self._shares_prompts, self._held, self.room = shares_prompts, held, self._budget - held
        self._cache_bytes = self._pass_bytes = 0  # the bytes of the work that is planned

    @classmethod
    def now(cls, engine: Engine, max_memory_gb: float | None, shares_prompts: bool = False) -> "InferencePlan":
        """Plans beside what is in memory, which it measures, since an optimizer or a second model may be there."""
        mx.eval(engine.network.parameters())
        mx.synchronize()
        return cls(engine.network, engine.stopping.context, mx.get_active_memory(), max_memory_gb, shares_prompts)

    @property
    def peak(self) -> int:
        """Is the predicted peak, in bytes, of the work that was planned last."""
        return self._held + self._cache_bytes + self._pass_bytes

    def split(self, examples: Sequence[Example]) -> list[list[Example]]:
        """Splits the examples into forward passes, or refuses if one does not fit even alone."""
        costliest = max(examples, key=lambda example: self._scoring_bytes([example]))
        self._require(
            self._scoring_bytes([costliest]), f"Scoring {costliest.conversation.where} ({costliest.length:,} tokens)"
        )

        def fits(run: list[Example]) -> bool:
            is_small = len(run) <= ROWS_AT_ONCE and sum(example.length for example in run) <= TOKENS_AT_ONCE
            return is_small and self._scoring_bytes(run) <= self.room

        passes = split_to_fit(examples, fits)
        self._cache_bytes, self._pass_bytes = 0, max(map(self._scoring_bytes, passes))
        return passes

    def sampling_params(
        self,
        questions: Sequence[Request],
        max_tokens: int,
        max_num_seqs: int = 0,
        other_fix: str = "a lower --max-tokens",
        temperature: float = 0.0,
        filters: Filters = NO_FILTERS,
    ) -> SamplingParams:
        """Returns the largest batch sizes that fit. A refusal suggests `other_fix`, beside more memory."""
        prompts = [question.prompt for question in questions]
        costliest = max(questions, key=lambda question: question.prompt.length)
        longest = costliest.prompt.length
        tokens = min(longest + max_tokens, self._context)
        encoding = self._footprint.encoding_bytes(image for prompt in prompts for image in prompt.images)
        copies = _logit_copies(temperature, filters)

        def needs(num_seqs: int, prefilled: int) -> tuple[int, int]:
            cache = self._footprint.cache_bytes(longest, num_seqs, tokens)
            return cache, self._footprint.sampling_bytes(longest, encoding, prefilled, num_seqs, tokens, copies)

        work = f"Answering {costliest.where} ({tokens:,} tokens with the longest answer)"
        self._require(sum(needs(1, 1)), work, f", or {other_fix}")
        distinct = len(set(prompts))  # the repeats of a prompt are computed with it
        # Decoding comes first: a step of few sequences leaves the device idle, and a prefill of one seldom does.
        num_seqs, prefilled = next(
            (num_seqs, prefilled)
            for num_seqs in range(min(max_num_seqs or ROWS_AT_ONCE, len(prompts)), 0, -1)
            for prefilled in range(max(min(num_seqs, distinct, TOKENS_AT_ONCE // longest), 1), 0, -1)
            if sum(needs(num_seqs, prefilled)) <= self.room
        )
        self._cache_bytes, self._pass_bytes = needs(num_seqs, prefilled)
        return SamplingParams(
            max_tokens, temperature, max_num_seqs=num_seqs, max_prefill_tokens=prefilled * longest, filters=filters
        )

    def require_room_for(self, examples: Sequence[Example], questions: Sequence[Request], max_tokens: int) -> None:
        """Refuses now what would be refused later, and names a limit that is enough for both kinds of work."""
        refusals = []
        for plan in (lambda: self.split(examples), lambda: self.sampling_params(questions, max_tokens)):
            try:
                plan()
            except _NoRoom as refusal:
                refusals.append(refusal)
        if refusals:
            raise max(refusals, key=lambda refusal: refusal.needed)

    @contextmanager
    def enforced(self) -> Iterator[None]:
        """Keeps the work that MLX queues, and the buffers that it has freed, within what the plan leaves."""
        spare = self.room - self._cache_bytes - self._pass_bytes
        with device.memory_limits(spare), device.paced(self.room - self._pass_bytes // 2):
            yield

    def _scoring_bytes(self, examples: Sequence[Example]) -> int:
        if self._shares_prompts:
            return self._footprint.choices_bytes([example.sequences for example in examples])
        return self._footprint.scoring_bytes([sequence for example in examples for sequence in example.sequences])

    def _require(self, size: int, work: str, other_fix: str = "") -> None:
        if size <= self.room:
            return
        least = enough_gb(self._held + size)
        refusal = _NoRoom(
            f"{work} does not fit even alone. Scoring needs about {least:g} GB, of which {self._held / device.GB:.3g} "
            f"GB is weights and other arrays in use; the limit is {self._budget / device.GB:.4g} GB. "
            f"Try --max-memory-gb {least:g} (if the machine has it){other_fix}."
        )
        refusal.needed = size
        raise refusal


def _logit_copies(temperature: float, filters: Filters) -> int:
    """Counts the arrays the size of a step's logits that `sample_tokens` holds at once, as measured on a CPU."""
    truncating = 4 * (filters.top_p < 1) + 3 * (filters.top_k > 0) + 2 * (filters.min_p > 0)
    return (7 if temperature else 3) + truncating + 2 * filters.penalizes


class _NoRoom(InputError):
    needed: int


class InferenceFootprint(Footprint):
    """Predicts the bytes, above the weights, that scoring and generating need."""

    def scoring_bytes(self, sequences: Sequence[TokenSequence]) -> int:
        """Predicts one pass for the losses of these sequences. Nothing is taken off for what they share."""
        lengths = np.array([sequence.length for sequence in sequences])
        encoding = self.encoding_bytes(image for sequence in sequences for image in sequence.images)
        head = self.losses_bytes(sum(sequence.targets for sequence in sequences))
        return self.forward_bytes(lengths, lengths, encoding, head)

    def choices_bytes(self, questions: Sequence[Sequence[TokenSequence]]) -> int:
        """Predicts the same for sequences that differ only in their answers, whose prompts are computed once."""
        queries, keys = [], []
        for sequences in questions:
            prompt = min(sequence.length - sequence.targets for sequence in sequences)
            queries += [prompt, *(sequence.length - prompt for sequence in sequences)]
            keys += [prompt, *(sequence.length for sequence in sequences)]
        encoding = self.encoding_bytes(image for sequences in questions for image in sequences[0].images)
        head = self.losses_bytes(sum(sequence.targets for sequences in questions for sequence in sequences))
        return self.forward_bytes(np.array(queries), np.array(keys), encoding, head)

    def sampling_bytes(
        self, longest: int, encoding: float, prefilled: int, num_seqs: int, tokens: int, copies: int
    ) -> int:
        """Predicts a decode step, or a prefill of `prefilled` prompts of the `longest` length, without the KV cache."""
        # One layer of the cache exists twice as it grows, and a pass lays out what it writes before it does.
        layer = num_seqs * max(self.kv_cache_bytes(capacity_for(tokens)))
        lengths, head = np.full(prefilled, longest), num_seqs * self.logit_bytes * copies
        return self.forward_bytes(lengths, lengths, encoding, head) + int(3 * layer * device.memory_margin())

    def cache_bytes(self, longest: int, num_seqs: int, tokens: int) -> int:
        """Predicts the KV cache of answers that reach `tokens`, and of the prefixes that a prefill reads and writes."""
        return num_seqs * sum(self.kv_cache_bytes(capacity_for(tokens))) + 2 * sum(self.kv_cache_bytes(longest))

"""How many rows are scored or answered at once within the memory limit. The sizes never change a result."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import mlx.core as mx
import numpy as np

from ..data.conversation import Place
from ..data.example import Example, TokenSequence
from ..errors import InputError
from ..kernels import device
from ..memory.footprint import Footprint
from ..memory.planning import enough_gb, split_to_fit
from ..models.network import Network
from .engine import Engine
from .kv_cache import capacity_for
from .sampler import SamplingParams

ROWS_AT_ONCE, TOKENS_AT_ONCE = 16, 4096  # more would take more memory and be little faster


class Asked(Protocol):
    @property
    def where(self) -> Place: ...

    @property
    def prompt(self) -> TokenSequence: ...


class InferencePlan:
    """Ask it for `split` or for `sampling`, and then do that work where it is `enforced`."""

    def __init__(
        self, network: Network, context: int, held: int, max_memory_gb: float | None, shares_prompts: bool = False
    ) -> None:
        """`held` bytes are in use already. With `shares_prompts`, an example's sequences differ in their answers."""
        self._footprint, self._context = InferenceFootprint(network), context
        self._budget = device.memory_budget(max_memory_gb)
        self._shares_prompts, self._held, self.room = shares_prompts, held, self._budget - held
        self._staying = self._passing = 0  # the bytes of the work that is planned

    @classmethod
    def now(cls, engine: Engine, max_memory_gb: float | None, shares_prompts: bool = False) -> "InferencePlan":
        """Beside what is in memory, which is measured, since an optimizer or a second model may be there too."""
        mx.eval(engine.network.parameters())
        mx.synchronize()
        return cls(engine.network, engine.stopping.context, mx.get_active_memory(), max_memory_gb, shares_prompts)

    @property
    def peak(self) -> int:
        """Of the work that was planned last."""
        return self._held + self._staying + self._passing

    def split(self, examples: Sequence[Example]) -> list[list[Example]]:
        """Splits the examples into forward passes, or refuses if one does not fit even alone."""
        costliest = max(examples, key=lambda example: self._losses([example]))
        self._require(
            self._losses([costliest]), f"Scoring {costliest.conversation.where} ({costliest.length:,} tokens)"
        )

        def fits(run: list[Example]) -> bool:
            is_small = len(run) <= ROWS_AT_ONCE and sum(example.length for example in run) <= TOKENS_AT_ONCE
            return is_small and self._losses(run) <= self.room

        passes = split_to_fit(examples, fits)
        self._staying, self._passing = 0, max(map(self._losses, passes))
        return passes

    def sampling(
        self, questions: Sequence[Asked], max_tokens: int, most_lanes: int = 0, flag: str = "--max-tokens"
    ) -> SamplingParams:
        """`most_lanes` replaces the usual limit on the answers in progress. `flag` is what set `max_tokens`."""
        prompts = [question.prompt for question in questions]
        costliest = max(questions, key=lambda question: question.prompt.length)
        longest = costliest.prompt.length
        tokens = min(longest + max_tokens, self._context)
        encoding = self._footprint.encoding(image for prompt in prompts for image in prompt.images)

        def needs(lanes: int, at_once: int) -> tuple[int, int]:
            cache = self._footprint.cache(longest, lanes, tokens)
            return cache, self._footprint.answering(longest, encoding, at_once, lanes, tokens)

        work = f"Answering {costliest.where} ({tokens:,} tokens with the longest answer)"
        self._require(sum(needs(1, 1)), work, f", or a lower {flag}")
        distinct = len(set(prompts))  # the repeats of a prompt are computed with it
        # Lanes come first: a step of few lanes leaves the device idle, and a pass of one prompt seldom does.
        lanes, at_once = next(
            (lanes, at_once)
            for lanes in range(min(most_lanes or ROWS_AT_ONCE, len(prompts)), 0, -1)
            for at_once in range(max(min(lanes, distinct, TOKENS_AT_ONCE // longest), 1), 0, -1)
            if sum(needs(lanes, at_once)) <= self.room
        )
        self._staying, self._passing = needs(lanes, at_once)
        return SamplingParams(max_tokens, lanes=lanes, prompt_slots=at_once * longest)

    def require_room_for(self, examples: Sequence[Example], questions: Sequence[Asked], max_tokens: int) -> None:
        """Refuses now what would be refused later, and names a limit that is enough for both kinds of work."""
        refusals = []
        for plan in (lambda: self.split(examples), lambda: self.sampling(questions, max_tokens)):
            try:
                plan()
            except _NoRoom as refusal:
                refusals.append(refusal)
        if refusals:
            raise max(refusals, key=lambda refusal: refusal.needed)

    @contextmanager
    def enforced(self) -> Iterator[None]:
        """Keeps the work that MLX queues, and the buffers that it has freed, within what the plan leaves."""
        spare = self.room - self._staying - self._passing
        with device.memory_limits(spare, wire=False), device.paced(self.room - self._passing // 2):
            yield

    def _losses(self, examples: Sequence[Example]) -> int:
        if self._shares_prompts:
            return self._footprint.choices([example.sequences for example in examples])
        return self._footprint.losses([sequence for example in examples for sequence in example.sequences])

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


class _NoRoom(InputError):
    needed: int


# JOINED: Predict the memory of scoring and generating.


class InferenceFootprint(Footprint):
    """All are bytes above the weights."""

    def losses(self, sequences: Sequence[TokenSequence]) -> int:
        """For the losses of these sequences, in one pass. Nothing is taken off for what they share."""
        lengths = np.array([sequence.length for sequence in sequences])
        encoding = self.encoding(image for sequence in sequences for image in sequence.images)
        head = self.losses_bytes(sum(sequence.targets for sequence in sequences))
        return self.forward_only(lengths, lengths, encoding, head)

    def choices(self, questions: Sequence[Sequence[TokenSequence]]) -> int:
        """The same for sequences that differ in their answers alone, whose prompts are computed once."""
        queries, keys = [], []
        for sequences in questions:
            prompt = min(sequence.length - sequence.targets for sequence in sequences)
            queries += [prompt, *(sequence.length - prompt for sequence in sequences)]
            keys += [prompt, *(sequence.length for sequence in sequences)]
        encoding = self.encoding(image for sequences in questions for image in sequences[0].images)
        head = self.losses_bytes(sum(sequence.targets for sequences in questions for sequence in sequences))
        return self.forward_only(np.array(queries), np.array(keys), encoding, head)

    def answering(self, longest: int, encoding: float, at_once: int, lanes: int, tokens: int) -> int:
        """Beside the `cache`, for a pass of `at_once` prompts of the `longest` length, or for a step."""
        # One layer of the cache exists twice as it grows, and a pass lays out what it writes before it does.
        layer = lanes * max(self.kv_cache_bytes(capacity_for(tokens)))
        lengths, head = np.full(at_once, longest), lanes * self.logit_bytes * 3
        return self.forward_only(lengths, lengths, encoding, head) + int(3 * layer * device.memory_margin())

    def cache(self, longest: int, lanes: int, tokens: int) -> int:
        """For answers that reach `tokens` with their prompts, and for the openings that a pass reads and writes."""
        return lanes * sum(self.kv_cache_bytes(capacity_for(tokens))) + 2 * sum(self.kv_cache_bytes(longest))

"""How many rows are scored or answered at once within the memory limit. The sizes never change a result."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import mlx.core as mx

from ..data.conversation import Place
from ..data.example import Example, TokenSequence
from ..errors import InputError
from ..inference.engine import Engine
from ..inference.sampler import Sampling
from ..kernels import device
from ..models.network import Network
from .inference import InferenceFootprint
from .planning import enough_gb

ROWS_AT_ONCE, TOKENS_AT_ONCE = 16, 4096  # more would take more memory and be little faster


class Asked(Protocol):
    @property
    def where(self) -> Place: ...

    @property
    def prompt(self) -> TokenSequence: ...


class ScoringPlan:
    """Ask it for `groups` or for `sampling`, and then do that work where it is `enforced`."""

    def __init__(
        self, network: Network, context: int, held: int, max_memory_gb: float | None, shares_prompts: bool = False
    ) -> None:
        """`held` bytes are in use already. With `shares_prompts`, an example's sequences differ in their answers."""
        self._footprint, self._context = InferenceFootprint(network), context
        self._budget = device.memory_budget(max_memory_gb)
        self._shares_prompts, self._held, self.room = shares_prompts, held, self._budget - held
        self._staying = self._passing = 0  # the bytes of the work that is planned

    @classmethod
    def now(cls, engine: Engine, max_memory_gb: float | None, shares_prompts: bool = False) -> "ScoringPlan":
        """Beside what is in memory, which is measured, since an optimizer or a second model may be there too."""
        mx.eval(engine.network.parameters())
        mx.synchronize()
        return cls(engine.network, engine.ending.context, mx.get_active_memory(), max_memory_gb, shares_prompts)

    @property
    def peak(self) -> int:
        """Of the work that was planned last."""
        return self._held + self._staying + self._passing

    def groups(self, examples: Sequence[Example]) -> list[list[Example]]:
        """The rows of each pass for the losses."""
        costliest = max(examples, key=lambda example: self._losses([example]))
        work = f"Scoring {costliest.conversation.where} ({costliest.length:,} tokens)"
        self._require(self._losses([costliest]), work)
        groups = [[examples[0]]]
        for example in examples[1:]:
            grown = [*groups[-1], example]
            is_small = len(grown) <= ROWS_AT_ONCE and sum(item.length for item in grown) <= TOKENS_AT_ONCE
            if is_small and self._losses(grown) <= self.room:
                groups[-1] = grown
            else:
                groups.append([example])
        self._staying, self._passing = 0, max(map(self._losses, groups))
        return groups

    def sampling(
        self, questions: Sequence[Asked], max_tokens: int, most_lanes: int = 0, flag: str = "--max-tokens"
    ) -> Sampling:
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
        return Sampling(max_tokens, lanes=lanes, prompt_slots=at_once * longest)

    def require_room_for(self, examples: Sequence[Example], questions: Sequence[Asked], max_tokens: int) -> None:
        """Refuses now what would be refused later, and names a limit that is enough for both kinds of work."""
        refusals = []
        for plan in (lambda: self.groups(examples), lambda: self.sampling(questions, max_tokens)):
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

"""How many rows are scored at once within the memory limit. The sizes never change a loss or an answer."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import mlx.core as mx

from ..data.example import Example, TokenSequence
from ..engine import Engine
from ..errors import InputError
from ..generation.sampler import Sampling
from ..kernels import device
from ..training.memory.inference import InferenceFootprint

ROWS_AT_ONCE, TOKENS_AT_ONCE = 16, 4096  # more would take more memory and be little faster


class ScoringPlan:
    """`groups` are the rows of each pass for the losses, and `sampling` is for the answers to `prompts`."""

    def __init__(
        self,
        engine: Engine,
        examples: Sequence[Example],
        prompts: Sequence[TokenSequence],
        max_tokens: int,
        max_memory_gb: float | None,
    ) -> None:
        self._footprint = InferenceFootprint(engine.network)
        self._budget = int(max_memory_gb * device.GB) if max_memory_gb else device.memory_budget()
        mx.eval(engine.network.parameters())
        mx.synchronize()
        self._held = mx.get_active_memory()  # measured, since an optimizer or a second model may be there too
        self._room = self._budget - self._held

        self._longest = max(prompt.length for prompt in prompts)
        self._tokens = min(self._longest + max_tokens, engine.ending.context)
        self._encoding = self._footprint.encoding(image for prompt in prompts for image in prompt.images)
        costliest = max(examples, key=lambda example: self._losses([example]))
        if max(self._losses([costliest]), sum(self._answers(1, 1))) > self._room:
            raise self._refusal(costliest)

        self.groups = self._grouped(examples)
        most_lanes = min(ROWS_AT_ONCE, len(prompts))
        # Lanes come first: a step of few lanes leaves the device idle, and a pass of one prompt seldom does.
        lanes, at_once = next(
            (lanes, at_once)
            for lanes in range(most_lanes, 0, -1)
            for at_once in range(max(min(lanes, TOKENS_AT_ONCE // self._longest), 1), 0, -1)
            if sum(self._answers(lanes, at_once)) <= self._room
        )
        self.sampling = Sampling(max_tokens, lanes=lanes, prompt_slots=at_once * self._longest)
        cache, passing = self._answers(lanes, at_once)
        losses = max(map(self._losses, self.groups))
        self._passing, self.peak = max(losses, passing), self._held + max(losses, cache + passing)

    @contextmanager
    def enforced(self) -> Iterator[None]:
        """Keeps the work that MLX queues, and the buffers that it has freed, within what the plan leaves."""
        with device.memory_limits(self._budget - self.peak, wire=False), device.paced(self._room - self._passing // 2):
            yield

    def _losses(self, examples: Sequence[Example]) -> int:
        return self._footprint.losses([sequence for example in examples for sequence in example.sequences])

    def _answers(self, lanes: int, at_once: int) -> tuple[int, int]:
        """The bytes that stay, and those that pass."""
        cache = self._footprint.cache(self._longest, lanes, self._tokens)
        return cache, self._footprint.answering(self._longest, self._encoding, at_once, lanes, self._tokens)

    def _grouped(self, examples: Sequence[Example]) -> list[list[Example]]:
        groups = [[examples[0]]]
        for example in examples[1:]:
            grown = [*groups[-1], example]
            is_small = len(grown) <= ROWS_AT_ONCE and sum(item.length for item in grown) <= TOKENS_AT_ONCE
            if is_small and self._losses(grown) <= self._room:
                groups[-1] = grown
            else:
                groups.append([example])
        return groups

    def _refusal(self, example: Example) -> InputError:
        loss, answer = self._losses([example]), sum(self._answers(1, 1))
        needed = (self._held + max(loss, answer)) / device.GB
        digits = 2 if needed > 1 else 4
        least = math.ceil(needed * 10**digits) / 10**digits
        if loss > self._room:
            work, other_fix = f"Scoring {example.conversation.where} ({example.length:,} tokens)", ""
        else:
            work, other_fix = f"An answer of {self._tokens:,} tokens with its prompt", ", or a lower --max-tokens"
        return InputError(
            f"{work} does not fit even alone. Scoring needs about {least:g} GB, of which {self._held / device.GB:.3g} "
            f"GB is weights and other arrays in use; the limit is {self._budget / device.GB:.4g} GB. "
            f"Try --max-memory-gb {least:g} (if the machine has it){other_fix}."
        )

"""Keeps --auto's trials cheaper than the run that they choose, and all of it within --max-minutes."""

import math
from dataclasses import replace
from typing import NamedTuple

from ..training.setup import Run
from ..training.timing import Timing

TRIAL_SHARE = 0.85  # of a plain run's estimate that the trials may take, since estimates err
RUN_SHARE_OF_LIMIT, TRIAL_SHARE_OF_LIMIT = 0.6, 0.25  # the rest is for loading, the report and error


class Cost(NamedTuple):
    """Holds estimated seconds. `encoding` is what the cache spares all later work at the same picture size."""

    computing: float
    encoding: float

    @classmethod
    def of(cls, timing: Timing, steps: int) -> "Cost":
        timing = replace(timing, data=replace(timing.data, steps=steps))
        computing = replace(timing, first_look=0).remaining()
        return cls(computing, timing.remaining() - computing).unless_uncached(timing)

    def unless_uncached(self, timing: Timing) -> "Cost":
        return self if timing.is_cached else Cost(sum(self), 0)


class Budget:
    """Counts in estimated seconds, not on the clock, so that the same command makes the same choices again.

    Only with a time limit does the clock count too. `pace` is then how much slower than estimated trials have been.
    """

    def __init__(self, max_minutes: float | None) -> None:
        self.limit, self.pace = (max_minutes or math.inf) * 60, 1.0
        self.spent: dict[str, tuple[int, Cost]] = {}  # each trial's picture size and cost, by its name

    def allows(self, run: Run, *further: tuple[int, Cost]) -> bool:
        """Tells whether `run` is worth the trials so far and any further ones, with a full cache and an empty one."""
        trials, plain = [*self.spent.values(), *further], Cost.of(run.timing, self.steps_in_time(run))
        computing = sum(cost.computing for _, cost in trials)
        sizes = {size for size, _ in trials} - {run.spec.max_image_tokens}  # the run has to encode its own anyway
        total = computing + sum(max(cost.encoding for own, cost in trials if own == size) for size in sizes)
        is_in_time = total * self.pace <= TRIAL_SHARE_OF_LIMIT * self.limit
        return is_in_time and computing <= TRIAL_SHARE * plain.computing and total <= TRIAL_SHARE * sum(plain)

    def steps_in_time(self, run: Run) -> int:
        """Returns how many of a run's updates fit in the time limit, which is at least one."""
        steps = run.data.steps
        while steps > 1 and sum(Cost.of(run.timing, steps)) * self.pace > RUN_SHARE_OF_LIMIT * self.limit:
            steps = int(steps * 0.95)
        return steps

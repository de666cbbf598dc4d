"""Finds where a run's loss blew up, and says so as it happens. A loss that is not finite is the loop's own concern."""

from collections.abc import Mapping, Sequence
from statistics import fmean, median
from typing import Any

from ..system.console import warn
from ..training.callbacks import Callback
from ..training.defaults import MOST_RATE

WINDOW = 5  # updates. Most of them have to be high, since one hard batch is not divergence
ABOVE_START, ABOVE_BEST = 3.0, 5.0  # in nats a token


class DivergenceMonitor(Callback):
    """Warns once, when the loss is far above where it began, or further above the best that it has been."""

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._recent: list[float] = []
        self._limit, self._has_warned = float("inf"), False

    def has_diverged(self, loss: float) -> bool:
        """Takes the next update's loss."""
        self._limit = self._limit if self._recent else 1.25 * loss + ABOVE_START
        self._recent = [*self._recent[1 - WINDOW :], loss]
        if len(self._recent) == WINDOW:
            self._limit = min(self._limit, 1.25 * fmean(self._recent) + ABOVE_BEST)
        return len(self._recent) > WINDOW // 2 and median(self._recent) > self._limit

    def on_start(self, run: Mapping[str, Any]) -> None:
        self._reset()
        self._rate = run["config"]["learning_rate"]

    def on_update(self, metrics: Mapping[str, Any]) -> None:
        if not self._has_warned and "skipped_rows" not in metrics and self.has_diverged(metrics["loss"]):
            self._has_warned = True
            warn(divergence_warning(metrics["step"], self._rate))


def diverged_at(losses: Sequence[float]) -> int | None:
    """Returns the update at which a run with these losses was found to diverge, if it was."""
    monitor = DivergenceMonitor()
    return next((step for step, loss in enumerate(losses, 1) if monitor.has_diverged(loss)), None)


def divergence_warning(step: int, rate: float) -> str:
    return (
        f"The run diverged at update {step:,}: its loss shot up. Even if that falls again, the model has lost much of "
        f"what it knew. Start again with --learning-rate {min(rate / 4, MOST_RATE):.2g} or less."
    )

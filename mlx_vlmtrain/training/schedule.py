"""The learning rate of each update."""

import math

from ..config import ADAPTER_RATE, FULL_RATE, TrainConfig
from ..errors import InputError

# For adapters, and for full tuning. None of these has a term that holds a right answer up, so each takes small steps.
_RATES = {
    "dpo": (ADAPTER_RATE * 0.1, FULL_RATE * 0.1),
    "reward": (1e-4, 1e-5),
    "grpo": (1e-5, 1e-6),
    "ppo": (3e-5, 1e-6),
}


class Schedule:
    def __init__(self, config: TrainConfig, kind: str, total: int) -> None:
        full = kind == "full"
        adapter_rate, full_rate = _RATES.get(config.algorithm, (ADAPTER_RATE, FULL_RATE))
        peak = _given_or(config.learning_rate, full_rate if full else adapter_rate)
        self._peaks = {
            "main": peak,
            "projector": _given_or(config.projector_learning_rate, peak if full else peak / 10),
            "tower": _given_or(config.vision_learning_rate, peak / 5),
        }
        if (config.min_learning_rate or 0) > peak:
            raise InputError(f"--min-learning-rate is above the peak rate of {peak:g}. Lower it.")
        self._floor = 0.1 if config.min_learning_rate is None or not peak else config.min_learning_rate / peak
        self._warmup = min(math.ceil(total / 20), 100) if config.warmup_steps is None else config.warmup_steps
        self._total, self._shape = total, config.lr_schedule

    def rates(self, step: int) -> dict[str, float]:
        """By group of parameters. Steps count from 1, so the first update is not wasted on a rate of zero."""
        return {group: peak * self._factor(step) for group, peak in self._peaks.items()}

    def _factor(self, step: int) -> float:
        peak_step = max(self._warmup, 1)
        if step <= peak_step:
            return step / peak_step
        if self._shape == "constant":
            return 1.0
        done = (step - peak_step) / (self._total - peak_step)
        left = (1 + math.cos(math.pi * done)) / 2 if self._shape.startswith("cosine") else 1 - done
        return self._floor + (1 - self._floor) * left


def _given_or(value: float | None, default: float) -> float:
    return default if value is None else value

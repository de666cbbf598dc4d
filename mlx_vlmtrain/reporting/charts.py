"""Reads a run's metrics.jsonl, and computes the coordinates of its charts.

Plotting libraries draw at one size and in fixed colours. These coordinates are percentages, so a chart fits any width
and theme.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..runs.folder import MetricsFile
from ..training.learner import has_fast_gap

MOST_POINTS, MOST_DOTS = 240, 30  # of a line
_SYSTEM_CHARTS = {
    "Learning rate": {"learning_rate": ""},
    "Gradient norm": {"grad_norm": ""},
    "Tokens a second": {"tokens_per_second": ""},
    "Memory, GB": {"peak_memory_gb": "MLX peak", "process_memory_gb": "process"},
}
_TITLES = {
    "score": "Validation score",
    "agreement": "Agreement with the teacher",
    "kl": "KL from the start, a token",
    "completion_length": "Tokens in an answer",
    "truncated_share": "Share of answers cut at the limit",
    "equal_groups": "Share of groups with equal rewards",
    "identical_groups": "Share of groups with identical answers",
}
_COUNTS = ("step", "epoch", "rows", "tokens", "seconds", "frozen_seconds")


class Line(NamedTuple):
    label: str
    color: int  # its place in the style sheet's palette
    points: str
    band: str  # from the least to the most, where a point is the mean of several updates
    dots: list[tuple[float, float]]


@dataclass(frozen=True)
class Chart:
    title: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


class History:
    """Holds each metric that a run has logged, by name, as a list of (step, value)."""

    def __init__(self, folder: Path) -> None:
        self._series: dict[str, list[tuple[int, float]]] = defaultdict(list)
        self.skipped = 0
        self.fast_gap: str | None = None  # the warning of the last validation, if it has one
        self.samples: list[tuple[int, dict[str, Any]]] = []  # sampled answers, each with its update's number
        self.groups: list[Mapping[str, Any]] = []  # the metrics of each update that sampled groups of answers
        for metrics in MetricsFile(folder):
            self.add(metrics)

    def add(self, metrics: Mapping[str, Any]) -> None:
        self.skipped += "skipped_rows" in metrics
        if "sample" in metrics:
            self.samples.append((metrics["step"], metrics["sample"]))
        if "equal_groups" in metrics:
            self.groups.append({name: value for name, value in metrics.items() if name != "sample"})
        if "val_loss" in metrics:
            self.fast_gap = fast_gap_warning(metrics)
        for name, value in metrics.items():
            if isinstance(value, int | float) and math.isfinite(value):
                self._series[name].append((metrics["step"], value))

    def values(self, name: str) -> list[float]:
        return [value for _, value in self._series.get(name, ())]

    @property
    def is_sampled(self) -> bool:
        return "completion_length" in self._series or "val_completion_length" in self._series

    def loss_chart(self) -> Chart | None:
        """Returns the chart of the loss, or in RL of the reward, since there the loss stays near 0."""
        if self.is_sampled:
            return self._chart("Reward", {"reward": "training", "val_reward": "validation"})
        return self._chart(
            "Loss", {"loss": "training", "val_loss": "validation", "val_frozen_prefix_loss": "frozen prefix"}
        )

    def other_charts(self) -> list[Chart]:
        """Returns charts of what the objective and the loss terms logged, then of the optimizer and the machine."""
        known = {"loss", "reward", "frozen_prefix_loss", *_COUNTS}.union(*_SYSTEM_CHARTS.values())
        names = dict.fromkeys(name.removeprefix("val_") for name in self._series)
        parts = [name for name in names if name.startswith("rewards/")]
        known.update(parts if len(parts) == 1 else ())  # a lone reward is the main chart
        extra = {
            _title(name): {name: "training", f"val_{name}": "validation"}
            for name in sorted(names, key=lambda name: (name not in ("completion_length", "kl"), "/" in name))
            if name not in known and ("/" in name or not name.endswith(("_tokens", "_memory_gb")))
        }
        charts = [self._chart(title, names) for title, names in (extra | _SYSTEM_CHARTS).items()]
        return [chart for chart in charts if chart]

    def _chart(self, title: str, labels: Mapping[str, str]) -> Chart | None:
        found = [
            (color, labels[name], _downsampled(self._series[name]))
            for color, name in enumerate(labels)
            if name in self._series
        ]
        if not found:
            return None
        last = max(self._series["step"])[0] or 1
        everything = np.concatenate([columns[1:].ravel() for _, _, columns in found])
        least, most = min(everything.min(), 0), max(everything.max(), 0)
        stride = _tick_step(most - least or 1)
        ticks = range(math.floor(least / stride), max(math.ceil(most / stride - 1e-9), int(least == 0)) + 1)
        bottom, top = ticks[0] * stride, ticks[-1] * stride

        def x_of(step: float) -> float:
            return round(100 * step / last, 2)

        def y_of(value: float) -> float:
            return round(100 * (top - value) / (top - bottom), 1)

        def path(steps: np.ndarray, values: np.ndarray) -> str:
            return " ".join(f"{x_of(step):g},{y_of(value):g}" for step, value in zip(steps, values))

        lines = []
        for color, label, (steps, means, lows, highs) in found:
            band = f"{path(steps, highs)} {path(steps[::-1], lows[::-1])}" if (lows != highs).any() else ""
            dots = [(x_of(x), y_of(y)) for x, y in zip(steps, means)] if len(steps) <= MOST_DOTS else []
            lines.append(Line(label, color, path(steps, means), band, dots))
        x_ticks = [(x_of(step), _tick_label(step)) for step in range(0, last + 1, max(round(_tick_step(last)), 1))]
        return Chart(title, lines, x_ticks, [(y_of(tick * stride), _tick_label(tick * stride)) for tick in ticks])


def fast_gap_warning(validation: Mapping[str, Any]) -> str | None:
    """Returns a warning if an adapter does much worse as it is served than on the frozen prefix of --fast."""
    served, frozen = validation.get("val_loss"), validation.get("val_frozen_prefix_loss")
    if served is None or frozen is None or not has_fast_gap(served, frozen):
        return None
    return (
        f"At update {validation['step']} the adapter has a validation loss of {served:.4f} as it is served, but "
        f"{frozen:.4f} on the frozen prefix that --fast trains it on. Lower --learning-rate, or go on from this "
        "adapter without --fast."
    )


def _title(name: str) -> str:
    kind, _, part = name.partition("/")
    if part:
        return {"loss": "Loss on {}", "reward": "Reward on {}", "rewards": "Reward: {}"}.get(kind, "{}").format(part)
    return _TITLES.get(name) or name.replace("_", " ").capitalize()


def _downsampled(series: list[tuple[int, float]]) -> np.ndarray:
    """Returns (4, points): the mean step, and the mean, least and most value, of each bin of consecutive updates."""
    runs = np.array_split(np.array(series, float), min(len(series), MOST_POINTS))
    return np.array([(*run.mean(axis=0), run[:, 1].min(), run[:, 1].max()) for run in runs]).T


def _tick_step(span: float) -> float:
    """Returns a round distance between ticks that cuts `span` into five parts at most."""
    unit = 10.0 ** math.floor(math.log10(span / 5))
    return next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor * 5 >= span)


def _tick_label(value: float) -> str:
    if 1000 <= abs(value) < 1e6:
        return f"{value / 1000:g}k"
    if value and not 0.001 <= abs(value) < 1000:
        mantissa, exponent = f"{value:.1e}".split("e")
        return f"{float(mantissa):g}e{int(exponent)}"
    return f"{value:g}"

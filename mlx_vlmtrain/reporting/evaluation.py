"""Shows an evaluation as text, in a notebook and in a file, and gives the verdict that it opens with.

The verdict says whether the tuning helped, the likeliest cause if it did not, and what to try next.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from typing import Literal, NamedTuple

from ..arguments import checked_call
from ..config import StrPath
from ..data.image_processor import ImageProcessor
from ..evaluation.scores import VARIANTS, Prediction, Scores, paired_differences
from ..spelling import respelled
from ..system.console import counted
from .rendering import aligned, fragment, save_lines

FIELDS_SHOWN, CLASSES_SHOWN = 12, 30
NEGLIGIBLE = 0.05  # an interval within this much of zero shows that nothing changed, and not that rows are lacking
LONG_ANSWER = 60  # characters; a longer answer seldom matches exactly, however good it is
METRIC_LABELS = {
    "f1": "box F1",
    "field_accuracy": "field accuracy",
    "json_valid": "valid JSON",
    "exact_match": "exact match",
    "cer": "character errors",
}


class Verdict(NamedTuple):
    outcome: Literal["better", "worse", "same", "unknown"]
    finding: str
    advice: str
    tone: Literal["good", "bad", ""] = ""

    def __str__(self) -> str:
        return respelled(f"{self.finding} {self.advice}".strip())


@dataclass(frozen=True, repr=False)
class Evaluation(Scores):
    """Holds the result of `evaluate`: the scores of the base model, the tuned model, and swapped images."""

    caveats: list[str]  # on rows that were left out, and on why the scores may not hold for new pictures
    _verdict: Verdict
    _image_processor: ImageProcessor  # to show the images as the model saw them
    _inputs: Sequence[Path]

    @property
    def verdict(self) -> str:
        """Says whether the tuned model is better than its base, the likeliest cause, and what to try next."""
        return str(self._verdict)

    @property
    def swap_finding(self) -> str:
        if self.uses_images is None:
            return "These rows have fewer than two different images, so none could be swapped."
        if self.uses_images:
            return "Swapping the images hurts, so the model is using the picture."
        return "Swapping the images barely hurts: the model is not using the picture."

    def table(self) -> list[tuple[str, list[tuple[str, str]]]]:
        """Returns each variant's value and interval as text, for each metric and then for the worst JSON fields."""
        variants = [getattr(self, variant) or {} for variant in VARIANTS]

        def cell(value: float | None, interval: list[float] | None = None) -> tuple[str, str]:
            return "-" if value is None else f"{value:.3f}", "{:.3f} to {:.3f}".format(*interval) if interval else ""

        lines = [
            (name, [cell(scores.get(name), scores.get("intervals", {}).get(name)) for scores in variants])
            for name in self.tuned["intervals"]
        ]
        # Each variant is scored against the reference that suits it, so their fields can differ.
        fields = self.tuned.get("fields", {})
        for name in sorted(fields, key=fields.get)[:FIELDS_SHOWN]:
            lines.append((f"field {name}", [cell(scores.get("fields", {}).get(name)) for scores in variants]))
        return lines

    def class_table(self) -> list[tuple[str, ...]]:
        """Returns each class's name, precision, recall, rows and commonest confusions, the worst class first."""
        classes = self.tuned.get("per_class") if "confusion" in self.tuned else None
        lines = []
        for name, own in sorted(
            (classes or {}).items(), key=lambda item: (not item[1]["rows"], item[1]["recall"] or 0)
        ):
            mistakes = Counter({answer: n for answer, n in self.tuned["confusion"][name].items() if answer != name})
            shares = ("-" if own[key] is None else f"{own[key]:.3f}" for key in ("precision", "recall"))
            taken_for = ", ".join(f"{answer} ({count:,})" for answer, count in mistakes.most_common(3))
            lines.append((name, *shares, f"{own['rows']:,}", taken_for))
        return lines

    def confidence_table(self) -> list[tuple[str, ...]]:
        """Returns, for each confidence threshold, the rows below it and the accuracy of the others."""
        lines, rows = self.tuned.get("by_confidence"), len(self.predictions)
        if not isinstance(lines, list) or len(lines) < 2:
            return []
        return [
            (
                _rounded_down(line["least_confidence"]),
                f"{rows - line['rows']:,} ({1 - line['rows'] / rows:.0%})",
                f"{line['accuracy']:.3f}",
            )
            for line in lines
        ]

    @property
    def truncation(self) -> str:
        count = sum("tuned" in row.truncated for row in self.predictions)
        return f"{counted(count, 'tuned answer')} stopped at the limit. Raise --max-tokens." if count else ""

    @checked_call
    def save_predictions(self, path: StrPath) -> None:
        """Writes every row's answers and scores, as JSONL."""
        save_lines(path, self._inputs, (prediction.to_dict() for prediction in self.predictions))

    def __repr__(self) -> str:
        scores: list[tuple[str, ...]] = [(f"{counted(len(self.predictions), 'row')}, 95% intervals", *VARIANTS)]
        for name, cells in self.table():
            scores.append((name, *(f"{value} ({interval})" if interval else value for value, interval in cells)))
        classes, kept = self.class_table(), self.confidence_table()
        parts = [aligned(scores)]
        if classes:
            parts.append(aligned([("class", "precision", "recall", "rows", "taken for"), *classes[:CLASSES_SHOWN]]))
        if kept:
            parts.append(aligned([("confidence from", "rows set aside", "accuracy of the rest"), *kept]))
        closing = "\n".join(filter(None, (self.truncation, self.swap_finding)))
        return "\n\n".join(["\n".join([self.verdict, *self.caveats]), *parts, closing])

    def _repr_html_(self) -> str:
        return fragment("scores.jinja", "evaluation_cell", self, self._image_processor)


def _rounded_down(confidence: float) -> str:
    """Formats a confidence without rounding it up, so that its own row passes a filter on what is shown."""
    digits = 2 - math.floor(math.log10(max(min(confidence, 1 - confidence), 1e-300))) - 1
    return f"{math.floor(confidence * 10 ** min(digits, 12)) / 10 ** min(digits, 12):.6g}"


def main_metric(rows: Sequence[Prediction]) -> str:
    """Names the metric that says most about answers like these."""
    if any(row.boxes.get("reference") for row in rows):
        return "f1"
    if 2 * sum("field_accuracy" in row.scores["tuned"] for row in rows) >= len(rows):
        return "field_accuracy"
    return "cer" if median(len(row.references[0]) for row in rows) > LONG_ANSWER else "exact_match"


def gain(name: str, interval: tuple[float, float]) -> tuple[float, float]:
    """Turns the interval of a difference so that above zero is better."""
    return (-interval[1], -interval[0]) if name == "cer" else interval


def verdict_on(scores: Scores, unscored: int, losses: Sequence[float]) -> Verdict:
    """Judges the tuned model against its base, by the interval of their difference in the main metric.

    `unscored` counts the held-out rows that were not scored, and `losses` are those of the run's updates.
    """
    rows, name = scores.predictions, main_metric(scores.predictions)
    differences = paired_differences(rows, rows, ("tuned", "base"))
    low, high = gain(name, differences[name].interval)
    if low <= 0 <= high and "json_valid" in differences and differences["json_valid"].interval[1] < 0:
        name, (low, high) = "json_valid", differences["json_valid"].interval
    least, most = scores.tuned["intervals"][name]
    change = (
        f"{METRIC_LABELS[name]} went from {scores.base[name]:.0%} to {scores.tuned[name]:.0%} "
        f"(95% interval {least:.0%} to {most:.0%}) on {counted(len(rows), 'row')}"
    )
    cause = _likely_cause(scores, name, losses)
    if high < 0:
        advice = cause or "The learning rate may be too high: train again with a lower --learning-rate."
        return Verdict("worse", f"Worse than the base model: {change}.", advice, "bad")
    if low > 0:
        advice = cause or _next_step(scores, name, losses)
        return Verdict("better", f"Better than the base model: {change}.", advice, "" if cause else "good")
    if max(-low, high) < NEGLIGIBLE:
        advice = cause or _next_step(scores, name, losses)
        return Verdict("same", f"No better than the base model: {change}.", advice)
    more = (
        f"`mlx-vlmtrain evaluate` scores all {len(rows) + unscored:,} held-out rows."
        if unscored
        else "To tell, label more pictures, and score them with `mlx-vlmtrain evaluate --data`."
    )
    finding = f"Too few rows to tell whether it is better or worse than the base model: {change}."
    return Verdict("unknown", finding, f"{cause} {more}" if cause else more)


def _likely_cause(scores: Scores, name: str, losses: Sequence[float]) -> str | None:
    """Gives the first cause that the scores and the losses show, with what to try."""
    rows, tuned, base = scores.predictions, scores.tuned, scores.base
    first, last = _first_and_last(losses)
    if last > first:
        return "The training loss rose, so the rate is likely too high: train again with a lower --learning-rate."
    if tuned["loss"] > base["loss"] and _error_rate(scores, name) >= _error_rate(scores, name, "base"):
        if last < first / 2:
            return "It learned its training rows, but not these: label more pictures like them, or use fewer --epochs."
        return "The held-out loss rose, so the rate is likely too high: train again with a lower --learning-rate."
    if 4 * sum("tuned" in row.truncated for row in rows) > len(rows):
        return "Many answers run on to the limit, so it has likely not trained enough: give more --epochs."
    if tuned.get("json_valid", 1) < max(base.get("json_valid", 0), 0.75):
        return "Many answers are not valid JSON, so it has likely not learned their form: give more --epochs."
    answers, references = Counter(row.answers["tuned"] for row in rows), {row.references[0] for row in rows}
    if len(answers) == 1 and len(references) > 2:
        return "It gives every row the same answer, so it has likely not trained enough: give more --epochs."
    if scores.uses_images is False and len(references) > 1 and _error_rate(scores, name) > NEGLIGIBLE:
        return (
            "Other pictures get much the same scores, so it is likely not using the picture: give more --epochs, or a "
            "larger --max-image-tokens if the details are small."
        )
    return None


def _next_step(scores: Scores, name: str, losses: Sequence[float]) -> str:
    if _error_rate(scores, name) <= NEGLIGIBLE:
        return "Few errors are left: try it on new pictures with `mlx-vlmtrain predict`."
    if losses and _first_and_last(losses)[1] > scores.tuned["loss"] / 2:
        return "It does not fit even its training rows yet: try more --epochs, or a higher --learning-rate."
    return "The errors that are left likely need more labelled pictures; `mlx-vlmtrain audit` finds wrong labels."


def _error_rate(scores: Scores, name: str, variant: str = "tuned") -> float:
    value = float(getattr(scores, variant)[name])
    return value if name == "cer" else 1 - value


def _first_and_last(losses: Sequence[float]) -> tuple[float, float]:
    """Returns the mean loss of the first updates and of the last. One update's loss says little."""
    if len(losses) < 8:
        return 0.0, 0.0
    count = len(losses) // 4
    return fmean(losses[: min(count, 4)]), fmean(losses[-count:])

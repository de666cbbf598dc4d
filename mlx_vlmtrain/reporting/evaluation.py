"""Shows an evaluation as text, in a notebook and in a file."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..arguments import checked_call
from ..config import StrPath
from ..data.image_processor import ImageProcessor
from ..evaluation.scores import VARIANTS, Scores, main_metric_of
from ..spelling import respelled
from ..system.console import counted
from ..system.files import finite
from .rendering import aligned, fragment, save_lines
from .verdict import BASELINE_LABELS, Verdict, agreement_finding, agreement_of

FIELDS_SHOWN, CLASSES_SHOWN = 12, 30
_AS_AGREEMENT = {"field_accuracy": "field_agreement", "empty_accuracy": "empty_agreement", "accuracy": "agreement"}


@dataclass(frozen=True, repr=False)
class Evaluation(Scores):
    """Holds the result of `evaluate`: the scores of the base model, the tuned model, and swapped images."""

    caveats: list[str]  # on rows that were left out, and on why the scores may not hold for new pictures
    _verdict: Verdict
    _image_processor: ImageProcessor  # to show the images as the model saw them
    _inputs: Sequence[Path]
    _has_adapter: bool = True
    _kept_to: str = ""  # names the run's own constraint, if the answers were kept to it
    is_agreement: bool = False  # the references are a teacher's answers, so no score here is an accuracy
    agreement: "Evaluation | None" = None  # with its teacher, of a distilled run whose rows have answers too

    @property
    def variants(self) -> dict[str, str]:
        """Maps each variant that is shown to its title."""
        return dict(zip(VARIANTS, VARIANTS)) if self._has_adapter else {"tuned": "model", "swapped": "swapped"}

    def headline(self) -> dict[str, Any]:
        """Returns the main score with its interval, as a run's record keeps it."""
        if self.is_agreement:
            share, *interval = agreement_of(self)
            return finite({"agreement": {"score": share, "interval": interval, "rows": len(self.predictions)}})
        name, tuned = main_metric_of(self.predictions), self.tuned
        found = {"metric": name, "score": tuned[name], "interval": tuned["intervals"][name], "base": self.base[name]}
        found |= self.agreement.headline() if self.agreement else {}
        return finite(found | {"rows": tuned["rows"], "fields": tuned.get("fields", {}), "caveats": self.caveats})

    @property
    def verdict(self) -> str:
        """Says whether the tuned model is better than its base, the likeliest cause, and what to try next."""
        return f"{self._verdict} {agreement_finding(self.agreement)}" if self.agreement else str(self._verdict)

    def to_dict(self) -> dict[str, Any]:
        if self.is_agreement:
            return {"agreement": _as_agreement(super().to_dict())}
        return super().to_dict() | (self.agreement.to_dict() if self.agreement else {})

    @property
    def swap_finding(self) -> str:
        if self.uses_images is None:
            return "These rows have fewer than two different images, so none could be swapped."
        if self.uses_images:
            return "Swapping the images hurts, so the model is using the picture."
        return "Swapping the images barely hurts: the model is not using the picture."

    def table(self) -> list[tuple[str, list[tuple[str, str]]]]:
        """Returns each variant's value and interval as text, for each metric and then for the worst JSON fields."""
        variants = [getattr(self, variant) or {} for variant in self.variants]

        def cell(value: float | None, interval: list[float] | None = None) -> tuple[str, str]:
            return "-" if value is None else f"{value:.3f}", "{:.3f} to {:.3f}".format(*interval) if interval else ""

        lines = [
            (
                _AS_AGREEMENT.get(name, name) if self.is_agreement else name,
                [cell(scores.get(name), scores.get("intervals", {}).get(name)) for scores in variants],
            )
            for name in self.tuned["intervals"]
        ]
        # Each variant is scored against the reference that suits it, so their fields can differ.
        fields = self.tuned.get("fields", {})
        for name in sorted(fields, key=fields.get)[:FIELDS_SHOWN]:
            cells = [cell(*(own.get(key, {}).get(name) for key in ("fields", "field_intervals"))) for own in variants]
            lines.append((f"field {name}", cells))
        return lines

    def baseline_table(self) -> list[tuple[str, str]]:
        """Returns the exact match of the tuned model and of each baseline, with its interval, if there are any."""
        named = {"tuned": self.tuned} | {BASELINE_LABELS[name]: own for name, own in self.baselines.items()}
        return [
            (name, "{:.3f} ({:.3f} to {:.3f})".format(own["exact_match"], *own["intervals"]["exact_match"]))
            for name, own in named.items()
            if self.baselines
        ]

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

    def confidence_table(self, unit: str = "rows") -> list[tuple[str, ...]]:
        """Returns, for each confidence threshold, the rows or the fields below it and the accuracy of the others."""
        lines = self.tuned.get("by_confidence" if unit == "rows" else "by_field_confidence")
        if self.is_agreement or not isinstance(lines, list) or len(lines) < 2:
            return []
        count = lines[0][unit]
        return [
            (
                _rounded_down(line["least_confidence"]),
                f"{count - line[unit]:,} ({1 - line[unit] / count:.0%})",
                f"{line['accuracy']:.3f}",
            )
            for line in lines
        ]

    @property
    def truncation(self) -> str:
        count = sum("tuned" in row.truncated for row in self.predictions)
        return f"{counted(count, 'tuned answer')} stopped at the limit. Raise --max-tokens." if count else ""

    @property
    def constraint_note(self) -> str:
        note = f"Every variant's answers were kept to the run's {self._kept_to}. To free them, give --unconstrained."
        return respelled(note) if self._kept_to else ""

    @checked_call
    def save_predictions(self, path: StrPath) -> None:
        """Writes every row's answers and scores, as JSONL."""
        lines = (prediction.to_dict() for prediction in self.predictions)
        if self.is_agreement:
            lines = (line | {"scores": _as_agreement(line["scores"]), "model_labelled": True} for line in lines)
        save_lines(path, self._inputs, lines)

    def __repr__(self) -> str:
        title = "agreement on " * self.is_agreement + f"{counted(len(self.predictions), 'row')}, 95% intervals"
        scores: list[tuple[str, ...]] = [(title, *self.variants.values())]
        for name, cells in self.table():
            scores.append((name, *(f"{value} ({interval})" if interval else value for value, interval in cells)))
        classes = self.class_table()
        parts = [aligned(scores)]
        if self.baselines:
            parts.append(aligned([("beside baselines", "exact_match"), *self.baseline_table()]))
        if classes:
            parts.append(aligned([("class", "precision", "recall", "rows", "taken for"), *classes[:CLASSES_SHOWN]]))
        for unit in ("rows", "fields"):
            if kept := self.confidence_table(unit):
                parts.append(aligned([("confidence from", f"{unit} set aside", "accuracy of the rest"), *kept]))
        closing = "\n".join(filter(None, (self.truncation, self.constraint_note, self.swap_finding)))
        return "\n\n".join(["\n".join([self.verdict, *self.caveats]), *parts, closing])

    def _repr_html_(self) -> str:
        return fragment("scores.jinja", "evaluation_cell", self, self._image_processor)


def _as_agreement(scores: Any) -> Any:
    """Renames the scores that are called an accuracy. The names of a user's fields and classes stay."""
    if isinstance(scores, list):
        return list(map(_as_agreement, scores))
    if not isinstance(scores, dict):
        return scores
    users = ("fields", "field_intervals", "per_class", "confusion")
    return {_AS_AGREEMENT.get(name, name): own if name in users else _as_agreement(own) for name, own in scores.items()}


def _rounded_down(confidence: float) -> str:
    """Formats a confidence without rounding it up, so that its own row passes a filter on what is shown."""
    digits = 2 - math.floor(math.log10(max(min(confidence, 1 - confidence), 1e-300))) - 1
    return f"{math.floor(confidence * 10 ** min(digits, 12)) / 10 ** min(digits, 12):.6g}"

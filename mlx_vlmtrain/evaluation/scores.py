"""The scores of the base model, the tuned model, and the tuned model shown the wrong pictures."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..config import StrPath
from ..data.boxes.annotation import Box
from ..data.example import PlacedImage
from ..data.imaging import Imaging
from ..reporting.html import fragment
from ..system.console import counted
from ..system.files import replacing
from .metrics import Ratio

VARIANTS = ("base", "tuned", "swapped")
# A swap hurts if it costs this much exact match, or adds this much loss, absolutely and as a share.
HURTFUL_MATCH, HURTFUL_LOSS, HURTFUL_SHARE = 0.1, 0.02, 0.1
FIELDS_SHOWN = 12


@dataclass(frozen=True)
class Prediction:
    where: str
    question: str
    references: tuple[str, ...]
    images: tuple[PlacedImage, ...]
    answers: dict[str, str]  # by variant
    scores: dict[str, dict[str, Ratio]]
    # Of a detection row, under "reference" and each variant, as fractions of the upright image.
    boxes: dict[str, list[Box]] = field(default_factory=dict)

    @property
    def rightness(self) -> float:
        """The tuned answer's exact match, or the F1 of its boxes, which is 1 for rightly finding none."""
        part, whole = self.scores["tuned"]["f1" if self.boxes else "exact_match"]
        return part / whole if whole else 1.0

    def score(self, variant: str, name: str) -> float:
        part, whole = self.scores[variant][name]
        return part / whole if whole else 0.0

    def to_dict(self) -> dict[str, Any]:
        names = [image.source.name for image in self.images]
        row: dict[str, Any] = {"where": self.where, "images": names, "question": self.question}
        scores = {variant: {name: self.score(variant, name) for name in own} for variant, own in self.scores.items()}
        boxes = {kind: [box._asdict() for box in own] for kind, own in self.boxes.items()}
        row |= {"boxes": boxes} if boxes else {}
        return _finite({**row, "references": list(self.references), **self.answers, "scores": scores})


@dataclass(frozen=True, repr=False)
class Evaluation:
    """Each of the three maps a measure's name to its value. `swapped` is None with fewer than two images."""

    base: dict[str, Any]
    tuned: dict[str, Any]
    swapped: dict[str, Any] | None
    predictions: list[Prediction]
    _imaging: Imaging  # to show the images as the model saw them

    @property
    def uses_images(self) -> bool | None:
        """Judged on the rows that have images."""
        if self.swapped is None:
            return None
        rows = [prediction for prediction in self.predictions if prediction.images]

        def mean(variant: str, name: str) -> float:
            return sum(row.score(variant, name) for row in rows) / len(rows)

        added_loss = mean("swapped", "loss") - mean("tuned", "loss")
        lost_match = round(mean("tuned", "exact_match") - mean("swapped", "exact_match"), 9)  # 0.3 - 0.2 < 0.1
        return lost_match >= HURTFUL_MATCH or added_loss > max(HURTFUL_LOSS, HURTFUL_SHARE * mean("tuned", "loss"))

    @property
    def verdict(self) -> str:
        if self.uses_images is None:
            return "These rows have fewer than two different images, so none could be swapped."
        if self.uses_images:
            return "Swapping the images hurts, so the model is using the picture."
        return "Swapping the images barely hurts: the model is not using the picture."

    def table(self) -> list[tuple[str, list[tuple[str, str]]]]:
        """For each measure, then the worst fields, each variant's value and interval as text."""
        variants = [getattr(self, variant) or {} for variant in VARIANTS]

        def cell(value: float | None, interval: list[float] | None = None) -> tuple[str, str]:
            return "-" if value is None else f"{value:.3f}", "{:.3f} to {:.3f}".format(*interval) if interval else ""

        rows = [
            (name, [cell(scores.get(name), scores.get("intervals", {}).get(name)) for scores in variants])
            for name in self.tuned["intervals"]
        ]
        # Each variant is scored against the reference that suits it, so their fields can differ.
        fields = self.tuned.get("fields", {})
        for name in sorted(fields, key=fields.get)[:FIELDS_SHOWN]:
            rows.append((f"field {name}", [cell(scores.get("fields", {}).get(name)) for scores in variants]))
        return rows

    def worst_first(self) -> list[Prediction]:
        """Wrong answers, the furthest from their reference first. Ties go by loss."""

        def badness(row: Prediction) -> tuple[float, ...]:
            wrong = 1 - row.rightness
            return wrong, wrong * row.score("tuned", "cer"), row.score("tuned", "loss")

        return sorted(self.predictions, key=badness, reverse=True)

    def to_dict(self) -> dict[str, Any]:
        return _finite({variant: getattr(self, variant) for variant in VARIANTS})

    def save_predictions(self, path: StrPath) -> None:
        """As JSONL."""
        with replacing(Path(path)) as scratch, scratch.open("w", encoding="utf-8", errors="backslashreplace") as file:
            for prediction in self.predictions:
                print(json.dumps(prediction.to_dict(), ensure_ascii=False), file=file)

    def __repr__(self) -> str:
        rows = [(f"{counted(len(self.predictions), 'row')}, 95% intervals", list(VARIANTS))]
        for name, cells in self.table():
            rows.append((name, [f"{value} ({interval})" if interval else value for value, interval in cells]))
        width = max(len(name) for name, _ in rows)
        lines = [f"{name:<{width}}  {'  '.join(f'{cell:<25}' for cell in cells)}".rstrip() for name, cells in rows]
        return "\n".join([*lines, self.verdict])

    def _repr_html_(self) -> str:
        return fragment("scores.jinja", "evaluation_cell", self, self._imaging)


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value

"""The scores of the base model, the tuned model, and the tuned model shown the wrong pictures."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..config import StrPath
from ..data.example import PlacedImage
from ..files import replacing
from .metrics import Ratio

VARIANTS = ("base", "tuned", "swapped")
# A swap hurts if it costs this much exact match, or adds this much loss, absolutely and as a share.
HURTFUL_MATCH, HURTFUL_LOSS, HURTFUL_SHARE = 0.1, 0.02, 0.1


@dataclass(frozen=True)
class Prediction:
    where: str
    question: str
    references: tuple[str, ...]
    images: tuple[PlacedImage, ...]
    answers: dict[str, str]  # by variant
    scores: dict[str, dict[str, Ratio]]

    def score(self, variant: str, name: str) -> float:
        part, whole = self.scores[variant][name]
        return part / whole if whole else 0.0

    def to_dict(self) -> dict[str, Any]:
        row = {"where": self.where, "images": [image.source.name for image in self.images], "question": self.question}
        scores = {variant: {name: self.score(variant, name) for name in own} for variant, own in self.scores.items()}
        return _finite({**row, "references": list(self.references), **self.answers, "scores": scores})


@dataclass(frozen=True, repr=False)
class Evaluation:
    """Each of the three maps a measure's name to its value. `swapped` is None with fewer than two images."""

    base: dict[str, Any]
    tuned: dict[str, Any]
    swapped: dict[str, Any] | None
    predictions: list[Prediction]

    @property
    def uses_images(self) -> bool | None:
        """Judged on the rows that have images."""
        if self.swapped is None:
            return None
        rows = [prediction for prediction in self.predictions if prediction.images]

        def mean(variant: str, name: str) -> float:
            return sum(row.score(variant, name) for row in rows) / len(rows)

        added_loss = mean("swapped", "loss") - mean("tuned", "loss")
        lost_match = mean("tuned", "exact_match") - mean("swapped", "exact_match")
        return lost_match >= HURTFUL_MATCH or added_loss > max(HURTFUL_LOSS, HURTFUL_SHARE * mean("tuned", "loss"))

    @property
    def verdict(self) -> str:
        if self.uses_images is None:
            return "These rows have fewer than two different images, so none could be swapped."
        if self.uses_images:
            return "Swapping the images hurts, so the model is using the picture."
        return "Swapping the images barely hurts: the model is not using the picture."

    def table(self) -> list[tuple[str, list[str]]]:
        """For each measure, a cell for each variant."""
        variants = [getattr(self, variant) or {} for variant in VARIANTS]

        def cell(scores: dict[str, Any], name: str) -> str:
            return "{:.3f} ({:.3f} to {:.3f})".format(scores[name], *scores["intervals"][name]) if scores else "-"

        rows = [(name, [cell(scores, name) for scores in variants]) for name in self.tuned["intervals"]]
        fields = sorted(self.tuned.get("fields", {}), key=lambda name: self.tuned["fields"][name])[:12]
        return rows + [
            (f"field {name}", [f"{s['fields'][name]:.3f}" if s else "-" for s in variants]) for name in fields
        ]

    def to_dict(self) -> dict[str, Any]:
        return _finite({variant: getattr(self, variant) for variant in VARIANTS})

    def save_predictions(self, path: StrPath) -> None:
        """As JSONL."""
        with replacing(Path(path)) as scratch, scratch.open("w", encoding="utf-8", errors="backslashreplace") as file:
            for prediction in self.predictions:
                print(json.dumps(prediction.to_dict(), ensure_ascii=False), file=file)

    def __repr__(self) -> str:
        rows = [(f"{len(self.predictions)} rows, 95% intervals", list(VARIANTS)), *self.table()]
        width = max(len(name) for name, _ in rows)
        lines = [f"{name:<{width}}  {'  '.join(f'{cell:<25}' for cell in cells)}".rstrip() for name, cells in rows]
        return "\n".join([*lines, self.verdict])


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value

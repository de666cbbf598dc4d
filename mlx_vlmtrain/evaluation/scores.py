"""The scores of the base model, the tuned model, and the tuned model shown the wrong pictures."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..data.boxes import Box
from ..data.example import PlacedImage
from ..inference.generator import Answer
from ..metrics.answers import FIELD, Ratio, summed
from ..metrics.intervals import difference_interval, ratio
from ..preprocessing.digests import files_in, linked
from ..system.files import finite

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
    # Of a detection row, under "reference" and each variant, as fractions of the upright image.
    boxes: dict[str, list[Box]] = field(default_factory=dict)
    confidences: dict[str, float] = field(default_factory=dict)
    surprises: dict[str, float] = field(default_factory=dict)  # the loss of the least likely target
    truncated: list[str] = field(default_factory=list)  # the variants whose answers stopped at the limit

    def add(self, variant: str, answer: Answer) -> None:
        self.answers[variant], self.confidences[variant] = answer.text, answer.confidence
        self.truncated.extend([variant] * answer.truncated)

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
        row |= {"references": list(self.references), **self.answers, "scores": scores}
        return finite(row | {"confidences": self.confidences, "truncated": self.truncated})


@dataclass(frozen=True, repr=False)
class Scores:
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
        lost_match = round(mean("tuned", "exact_match") - mean("swapped", "exact_match"), 9)  # 0.3 - 0.2 < 0.1
        return lost_match >= HURTFUL_MATCH or added_loss > max(HURTFUL_LOSS, HURTFUL_SHARE * mean("tuned", "loss"))

    def worst_first(self) -> list[Prediction]:
        """Wrong answers, the furthest from their reference first. Ties go by loss."""

        def badness(row: Prediction) -> tuple[float, ...]:
            wrong = 1 - row.rightness
            return wrong, wrong * row.score("tuned", "cer"), row.score("tuned", "loss")

        return sorted(self.predictions, key=badness, reverse=True)

    def to_dict(self) -> dict[str, Any]:
        return finite({variant: getattr(self, variant) for variant in VARIANTS})


class Difference(NamedTuple):
    first: float
    second: float
    interval: tuple[float, float]  # of the first less the second, at 95%


def groups_of(rows: Sequence[Prediction]) -> list[list[int]]:
    """Groups the rows that share a picture, a document or a clip, since they are not independent trials."""
    return linked([[file for image in row.images for file in files_in(image)] or [row.question] for row in rows])


def paired_differences(
    first: Sequence[Prediction], second: Sequence[Prediction], variants: tuple[str, str] = ("tuned", "tuned")
) -> dict[str, Difference]:
    """Compares two models' answers to the same rows, in each score that both have."""
    pairs = [(one.scores[variants[0]], other.scores[variants[1]]) for one, other in zip(first, second)]
    names = [name for name in dict.fromkeys(name for one, _ in pairs for name in one) if not name.startswith(FIELD)]
    groups, found = groups_of(first), {}
    for name in names:
        shared = {
            row: (one[name], other[name]) for row, (one, other) in enumerate(pairs) if name in one and name in other
        }
        if not shared or (name == "loss" and any(one[1] != other[1] for one, other in shared.values())):
            continue  # losses over other tokens are in other units
        ours, theirs = (summed({row: both[side] for row, both in shared.items()}, groups) for side in (0, 1))
        found[name] = Difference(ratio(*ours.T), ratio(*theirs.T), difference_interval(ours, theirs, name != "loss"))
    return found

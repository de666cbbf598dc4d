"""Holds each row's answers and scores, and aggregates them: between two models, by class and by confidence.

There are three variants: the base model, the tuned model, and the tuned model shown another row's images.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..data.batch_sampler import linked
from ..data.boxes import Box
from ..data.example import Example, PlacedImage
from ..data.grounding import read_boxes
from ..data.image_processor import ImageProcessor
from ..errors import InputError
from ..inference.generator import Answer
from ..metrics.answers import FIELD, Metric, Ratio, composed, main_metric, score_answer, summed
from ..metrics.boxes import score_boxes
from ..metrics.intervals import difference_interval, ratio
from ..preprocessing.digests import files_in
from ..preprocessing.findings import look_like_classes
from ..system.files import finite

VARIANTS, BASELINES = ("base", "tuned", "swapped"), ("probe", "commonest")
# A swap hurts if it costs this much exact match, or adds this much loss, absolutely and as a share.
HURTFUL_MATCH, HURTFUL_LOSS, HURTFUL_SHARE = 0.1, 0.02, 0.1
OTHER = "(other)"  # the column of answers that are no class
KEPT_SHARES = (1.0, 0.95, 0.9, 0.8, 0.7, 0.6, 0.5, 0.25)


@dataclass(frozen=True)
class Prediction:
    """Holds one row, with each variant's answer to it and that answer's scores."""

    where: str
    question: str
    references: tuple[str, ...]
    images: tuple[PlacedImage, ...]
    answers: dict[str, str]  # by variant
    scores: dict[str, dict[str, Ratio]]
    # Of a detection row, under "reference" and each variant, as fractions of the upright image.
    boxes: dict[str, list[Box]] = field(default_factory=dict)
    confidences: dict[str, float] = field(default_factory=dict)
    truncated: list[str] = field(default_factory=list)  # the variants whose answers stopped at the limit
    field_confidence: dict[str, float] = field(default_factory=dict)  # of the tuned model's JSON answer, by path
    # Under the tuned model, those of the targets of each of the row's sequences.
    log_probabilities: list[np.ndarray] = field(default_factory=list, repr=False, compare=False)

    def add(self, variant: str, answer: Answer) -> None:
        if variant == "tuned" and answer.field_confidence:
            self.field_confidence.update(answer.field_confidence)
        self.answers[variant], self.confidences[variant] = answer.text, answer.confidence
        self.truncated[:] = sorted([*self.truncated, *[variant] * answer.truncated], key=VARIANTS.index)

    @property
    def rightness(self) -> float:
        """Is the tuned answer's exact match, or the F1 of its boxes, which is 1 for rightly finding none."""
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
        row |= {"field_confidence": self.field_confidence} if self.field_confidence else {}
        return finite(row | {"confidences": self.confidences, "truncated": self.truncated})


@dataclass(frozen=True, repr=False)
class Scores:
    """Maps each metric's name to its value, for each variant. `swapped` is None with fewer than two images."""

    base: dict[str, Any]
    tuned: dict[str, Any]
    swapped: dict[str, Any] | None
    predictions: list[Prediction]
    # For classes, the exact match of a linear `probe` on the base's image features, and of the `commonest` class.
    baselines: dict[str, dict[str, Any]] = field(default_factory=dict, kw_only=True)
    teacher: dict[str, Any] | None = field(default=None, kw_only=True)  # on a distilled run's own held-out rows

    @property
    def uses_images(self) -> bool | None:
        """Tells whether swapping the images hurts, on the rows that have any. It is None if none could be swapped."""
        if self.swapped is None:
            return None
        rows = [prediction for prediction in self.predictions if prediction.images]

        def mean(variant: str, name: str) -> float:
            return sum(row.score(variant, name) for row in rows) / len(rows)

        added_loss = mean("swapped", "loss") - mean("tuned", "loss")
        lost_match = round(mean("tuned", "exact_match") - mean("swapped", "exact_match"), 9)  # 0.3 - 0.2 < 0.1
        return lost_match >= HURTFUL_MATCH or added_loss > max(HURTFUL_LOSS, HURTFUL_SHARE * mean("tuned", "loss"))

    def worst_first(self) -> list[Prediction]:
        """Returns the predictions, the furthest from their reference first. Ties go by loss."""

        def badness(row: Prediction) -> tuple[float, ...]:
            wrong = 1 - row.rightness
            return wrong, wrong * row.score("tuned", "cer"), row.score("tuned", "loss")

        return sorted(self.predictions, key=badness, reverse=True)

    def to_dict(self) -> dict[str, Any]:
        return finite(
            {variant: getattr(self, variant) for variant in VARIANTS}
            | self.baselines
            | ({"teacher": self.teacher} if self.teacher else {})
        )


class Difference(NamedTuple):
    first: float
    second: float
    interval: tuple[float, float]  # of the first less the second, at 95%


def main_metric_of(rows: Sequence[Prediction]) -> str:
    return main_metric([row.references[0] for row in rows], any(row.boxes.get("reference") for row in rows))


def score_prediction(
    prediction: Prediction,
    variant: str,
    example: Example,
    image_processor: ImageProcessor,
    metrics: Mapping[str, Metric],
) -> dict[str, Ratio]:
    """Scores one variant's answer, be it text or boxes.

    Boxes are read in the geometry of the image that was shown, and are kept in `prediction`.
    """
    answer, truth = prediction.answers[variant], example.conversation.annotation
    if truth is None or truth.inline:
        return score_answer(answer, prediction.references, metrics)
    found = read_boxes(answer, example.images[0], image_processor)
    prediction.boxes.update({"reference": list(truth.boxes), variant: found})
    scores = score_boxes(found, truth)
    taken = [name for name in metrics if name in scores]
    if taken:
        raise InputError(f"The name {taken[0]!r} in metrics belongs to a score of detection rows. Choose another.")
    return scores | score_answer(answer, prediction.references, metrics, by_field=False)


def groups_of(rows: Sequence[Prediction]) -> list[list[int]]:
    """Groups the rows that share a picture, a document or a clip, since they are not independent trials."""
    return linked([[file for image in row.images for file in files_in(image)] or [row.question] for row in rows])


def paired_differences(
    first: Sequence[Prediction], second: Sequence[Prediction], variants: tuple[str, str] = ("tuned", "tuned")
) -> dict[str, Difference]:
    """Compares two models' answers to the same rows, in each score that both have."""
    pairs = [(one.scores[variants[0]], other.scores[variants[1]]) for one, other in zip(first, second)]
    names = dict.fromkeys(name for one, _ in pairs for name in one)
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


def class_names(rows: Sequence[Prediction], known: Sequence[str]) -> list[str]:
    """Returns the classes, or [] if the references are not labels. `known` are the choices, or those trained on."""
    labels, names = Counter(composed(row.references[0]) for row in rows), set(map(composed, known))
    if any(row.boxes for row in rows):
        return []
    if look_like_classes(labels):
        return sorted({*labels, *names})
    return [] if names.isdisjoint(labels) else sorted(names)


def by_class(rows: Sequence[Prediction], variant: str, names: Sequence[str]) -> dict[str, Any]:
    """Returns each class's precision and recall, or None for no rows, and the counts `confusion[true][answer]`."""
    confusion: dict[str, Counter[str]] = {name: Counter() for name in names}
    for row in rows:
        answer, references = composed(row.answers[variant]), [composed(text) for text in row.references]
        is_right = answer in references and answer in confusion  # any of a row's references is its class
        true = answer if is_right else references[0]
        if true in confusion:  # a mix may hold captions too
            confusion[true][answer if answer in confusion else OTHER] += 1
    per_class, answered = {}, Counter(answer for own in confusion.values() for answer in own.elements())
    for name, answers in confusion.items():
        claimed, wanted = answered[name], answers.total()
        per_class[name] = {
            "precision": answers[name] / claimed if claimed else None,
            "recall": answers[name] / wanted if wanted else None,
            "rows": wanted,
        }
    return {"per_class": per_class, "confusion": {name: dict(answers) for name, answers in confusion.items()}}


def by_confidence(rows: Sequence[Prediction]) -> list[dict[str, float]]:
    """Returns, for several confidence thresholds, the accuracy of the tuned answers that reach it."""
    return _by_threshold([(row.confidences["tuned"], row.rightness) for row in rows], "rows")


def field_outcomes(rows: Sequence[Prediction]) -> list[tuple[float, float]]:
    """Returns each field's confidence, and 1 if it is right. One that the tuned answer lacks has no confidence."""
    return [
        (row.field_confidence.get(name.removeprefix(FIELD), 0.0), row.score("tuned", name))
        for row in rows
        for name in row.scores["tuned"]
        if name.startswith(FIELD)
    ]


def by_field_confidence(rows: Sequence[Prediction]) -> list[dict[str, float]]:
    """Does what `by_confidence` does, for single fields."""
    return _by_threshold(field_outcomes(rows), "fields")


def _by_threshold(outcomes: Sequence[tuple[float, float]], unit: str) -> list[dict[str, float]]:
    ranked = sorted(outcomes, reverse=True)
    lines: dict[int, dict[str, float]] = {}
    for share in KEPT_SHARES:
        least, _ = ranked[max(round(share * len(ranked)), 1) - 1]
        kept = [rightness for confidence, rightness in ranked if confidence >= least]  # a threshold keeps all ties
        lines[len(kept)] = {"least_confidence": least, unit: len(kept), "accuracy": sum(kept) / len(kept)}
    return list(lines.values())

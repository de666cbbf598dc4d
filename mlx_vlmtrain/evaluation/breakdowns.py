"""Scores taken apart: by class, and by how sure the model was."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from ..metrics.answers import composed
from ..preprocessing.findings import look_like_classes
from .scores import Prediction

OTHER = "(other)"  # the column of answers that are no class
KEPT_SHARES = (1.0, 0.95, 0.9, 0.8, 0.7, 0.6, 0.5, 0.25)


def class_names(rows: Sequence[Prediction], known: Sequence[str]) -> list[str]:
    """Empty unless the references are class labels. `known` are the choices, or the classes of training."""
    labels, names = Counter(composed(row.references[0]) for row in rows), set(map(composed, known))
    if any(row.boxes for row in rows):
        return []
    if look_like_classes(labels):
        return sorted({*labels, *names})
    return [] if names.isdisjoint(labels) else sorted(names)


def by_class(rows: Sequence[Prediction], variant: str, names: Sequence[str]) -> dict[str, Any]:
    """`confusion[true][answer]` counts rows. A share of no rows is None."""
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
    """How right the tuned answers are that are left, when those below some confidence are set aside."""
    ranked = sorted(rows, key=lambda row: row.confidences["tuned"], reverse=True)
    lines: dict[int, dict[str, float]] = {}
    for share in KEPT_SHARES:
        least = ranked[max(round(share * len(ranked)), 1) - 1].confidences["tuned"]
        kept = [row for row in ranked if row.confidences["tuned"] >= least]  # a threshold cannot part equals
        accuracy = sum(row.rightness for row in kept) / len(kept)
        lines[len(kept)] = {"least_confidence": least, "rows": len(kept), "accuracy": accuracy}
    return list(lines.values())

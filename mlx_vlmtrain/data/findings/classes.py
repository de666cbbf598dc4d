"""The classes of data whose answers are a few labels, or boxes."""

from collections import Counter
from collections.abc import Sequence

from ..example import Example
from ..readers.columns import listed
from ..splits import Part, Splits

_LONGEST_NAME = 60
_ROWS_A_CLASS = 3  # on average; with fewer, the answers are free text


def survey(splits: Splits) -> tuple[dict[str, int], list[str]]:
    """How many training rows or boxes each class has, the commonest first, and warnings."""
    counts: Counter[str] = Counter()
    warnings = []
    for part in splits.parts:
        rows = splits.validation if len(splits.parts) == 1 else [splits.validation[row] for row in part.validation]
        examples = [splits.train[row] for row in part.train.rows]
        trained, held = _labels(examples), _labels(rows)
        if not _are_classes(part, examples, trained + held):
            continue
        counts += trained
        unchecked = [name for name, _ in reversed(trained.most_common()) if name not in held]
        if unchecked and rows:
            warnings.append(
                f"No validation row for {_some(unchecked)}, so nothing will show whether that was learned: "
                f"{listed(unchecked[:5])}. Give --val-data, or a larger --val-fraction."
            )
        unlearned = [name for name in held if name not in trained]
        if unlearned:
            warnings.append(f"No training row for {_some(unlearned)} that validation has: {listed(unlearned[:5])}.")
    return dict(counts.most_common()), warnings


def _labels(examples: Sequence[Example]) -> Counter[str]:
    labels: Counter[str] = Counter()
    for example in examples:
        row = example.conversation
        if row.annotation:
            labels.update(box.label for box in row.annotation.boxes)
        elif row.is_answered:
            labels[row.turns[-1].text.strip()] += 1
    return labels


def _are_classes(part: Part, examples: Sequence[Example], labels: Counter[str]) -> bool:
    has_boxes = all(
        row.annotation and not row.annotation.refs for row in (example.conversation for example in examples)
    )
    return part.is_classes or has_boxes or look_like_classes(labels)


def look_like_classes(answers: Counter[str]) -> bool:
    are_names = all(len(name) <= _LONGEST_NAME and "\n" not in name and name[:1] not in "[{" for name in answers)
    return are_names and 1 < len(answers) <= answers.total() / _ROWS_A_CLASS


def _some(names: Sequence[str]) -> str:
    return f"{len(names):,} class{'es' * (len(names) > 1)}"

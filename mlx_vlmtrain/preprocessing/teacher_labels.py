"""This module gives a row a teacher's answer as its own, and keeps those of a run's held-out rows in its folder.

Such a row is model-labelled. It counts as unchecked, so that no accuracy is ever taken on it.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import xxhash

from ..data.boxes import Annotation, Box
from ..data.conversation import Conversation, Turn
from ..data.example import Example
from ..data.example_builder import ExampleBuilder
from ..data.grounding import with_boxes
from ..errors import InputError
from ..system.files import TEACHER_FILE, read_json, require_version, write_json

FORMAT_VERSION = 1


class Label(NamedTuple):
    """Holds a teacher's answer in a form that suits any student."""

    text: str
    reasoning: str = ""
    boxes: Sequence[Box] | None = None  # as fractions of the picture, if they are the answer


def with_label(example: Example, label: Label, builder: ExampleBuilder) -> Conversation:
    """Returns the example's row with this answer. Boxes are written as the builder's model writes them."""
    row = example.conversation
    annotation = None if label.boxes is None else Annotation(tuple(label.boxes), scale=1, frame="upright")
    turns = (*row.turns[:-1], Turn("assistant", (label.text,), reasoning=label.reasoning))
    row = replace(row, turns=turns, other_answers=(), annotation=annotation, is_unchecked=True)
    return with_boxes(row, example.images, builder.image_processor)


def save_labels(folder: Path, examples: Sequence[Example]) -> None:
    """Writes the answers of these rows, which are a teacher's."""
    labels = {}
    for example in examples:
        row, answer = example.conversation, example.conversation.turns[-1]
        boxes = row.annotation.boxes if row.annotation else None
        labels[_key(example)] = Label(answer.text, answer.reasoning, boxes)._asdict()
    write_json(folder / TEACHER_FILE, {"format_version": FORMAT_VERSION, "answers": labels})


def labelled_by_teacher(folder: Path, examples: Sequence[Example], builder: ExampleBuilder) -> dict[Example, Example]:
    """Maps each of these rows that the teacher of the run in `folder` answered to the same row with that answer."""
    file = folder / TEACHER_FILE
    if not file.exists():
        return {}
    stored = read_json(file)
    require_version(stored.get("format_version"), FORMAT_VERSION, file)
    try:
        labels = {key: _label_of(**own) for key, own in stored["answers"].items()}
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InputError(f"{file} is damaged. Restore it, or remove it to do without the agreement.") from None
    return {
        example: builder.with_row(example, with_label(example, labels[_key(example)], builder))
        for example in examples
        if _key(example) in labels
    }


def _label_of(text: str, reasoning: str, boxes: list | None) -> Label:
    return Label(text, reasoning, boxes and [Box(name, tuple(corners)) for name, corners in boxes])


def _key(example: Example) -> str:
    asked = [turn.text for turn in example.conversation.turns[:-1]], [image.info.digest for image in example.images]
    return xxhash.xxh3_128_hexdigest(ascii(asked).encode())

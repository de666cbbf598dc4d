"""Offers the scores of `evaluate` as rewards from 0 to 1, and chooses those that suit a run's rows."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from ...config import FORM_REWARDS
from ...data.conversation import Conversation
from ...data.example import Example
from ...data.grounding import NO_OBJECTS, read_boxes
from ...data.image_processor import ImageProcessor
from ...data.tokens import references_of
from ...errors import InputError
from ...inference.constraints import Schema
from ...metrics.answers import FENCED, folded, json_fields, score_answer
from ...metrics.boxes import overlap
from ...preprocessing.findings import look_like_classes
from .base import Answers

# The kinds of row that each can score. A row with no reference is of the kind "none".
_KINDS = {
    "exact_match": ("text", "json"),
    "anls": ("text", "json"),
    "field_accuracy": ("json",),
    **dict.fromkeys(FORM_REWARDS, ("text", "json", "boxes", "none")),
    "box_overlap": ("boxes",),
}
# Each has a part that pays for coming near, and a part that pays only for an answer with nothing extra.
_SUITED = {"text": ("exact_match", "anls"), "json": ("exact_match", "field_accuracy", "json_valid")}


def kind_of(row: Conversation) -> str:
    if row.answer_is_boxes:
        return "boxes"
    if not row.is_answered:
        return "none"
    return "text" if json_fields(references_of(row)[0]) is None else "json"


def suited_to(examples: Sequence[Example]) -> list[str]:
    kinds = [kind_of(example.conversation) for example in examples]
    texts = Counter(references_of(example.conversation)[0] for example, kind in zip(examples, kinds) if kind == "text")
    # One class's name is no nearer to the truth for being spelled like it.
    suited = {**_SUITED, "boxes": ("box_overlap",)} | ({"text": ("exact_match",)} if look_like_classes(texts) else {})
    return list(dict.fromkeys(name for kind in dict.fromkeys(kinds) for name in suited.get(kind, ())))


class BuiltInReward:
    """Scores the part of each answer that follows any reasoning."""

    def __init__(self, name: str, image_processor: ImageProcessor, schema: Schema | None, is_named: bool) -> None:
        """`is_named` is false for a reward that the user did not ask for, but that suits some rows' references."""
        self.name, self._image_processor = name, image_processor
        # JSON references are no reason to pay for JSON in the rows that want text.
        self._kinds = ("json", "none") if name == "json_valid" and not is_named else _KINDS[name]
        if name == "json_schema":
            self._is_valid = _validator(schema).is_valid

    def applies_to(self, kind: str) -> bool:
        return kind in self._kinds

    def __call__(self, answers: Answers) -> list[float | None]:
        if not self.applies_to(kind_of(answers.example.conversation)):
            return [None] * len(answers.texts)
        return [float(self._score(reply, answers.example)) for reply in answers.replies]

    def _score(self, text: str, example: Example) -> float:
        row = example.conversation
        if self.name == "box_overlap":
            assert row.annotation
            found = read_boxes(text, example.images[0], self._image_processor)
            return overlap(found, row.annotation) if found or _says_none(text) else 0
        if self.name == "json_valid":
            return json_fields(text) is not None
        if self.name == "json_schema":
            return json_fields(text) is not None and self._is_valid(json.loads(FENCED.sub(r"\1", text)))
        part, whole = score_answer(text, references_of(row), {})[self.name]
        return part / whole


def _says_none(text: str) -> bool:
    """Tells whether the answer says that there is no object. Gibberish has no box either, and must not tie."""
    said = folded(FENCED.sub(r"\1", text)).rstrip(".")
    return said in (folded(NO_OBJECTS).rstrip("."), "[]", "[ ]")


def _validator(schema: Schema | None) -> Any:
    from jsonschema import SchemaError, validators

    if schema is None:
        raise InputError("The reward json_schema has no schema to check against. Give its file as --reward-schema.")
    kind = validators.validator_for(schema)
    try:
        kind.check_schema(schema)
    except SchemaError as error:
        raise InputError(f"--reward-schema is not a valid schema: {error.message}. Correct it.") from None
    validator, refs = kind(schema), list(_refs_in(schema))
    if not all(ref.startswith("#") for _, ref in refs):
        raise InputError("--reward-schema has a $ref to another file, which is not fetched. Copy that into $defs.")
    for keyword, ref in refs:  # each is otherwise followed only once an answer reaches it
        try:
            validator.evolve(schema={keyword: ref}).is_valid(None)
        except Exception:  # of many kinds, and jsonschema keeps the usual one private
            raise InputError(
                f"--reward-schema has the {keyword} {ref!r}, which leads to no schema. Correct it, or define that."
            ) from None
    return validator


def _refs_in(part: Any) -> Iterator[tuple[str, str]]:
    for key, value in part.items() if isinstance(part, dict) else enumerate(part) if isinstance(part, list) else ():
        if key in ("$ref", "$dynamicRef") and isinstance(value, str):
            yield str(key), value
        yield from _refs_in(value)

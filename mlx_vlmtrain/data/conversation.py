"""This module defines `Conversation`, the one form that every reader gives a row: typed turns of text and images."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any, Literal, NamedTuple

from ..media.image_sources import ImageSource
from .boxes import Annotation

Role = Literal["system", "user", "assistant"]
Part = str | ImageSource
THINK, END_THINK = "<think>", "</think>"  # the marks around reasoning in users' data


@dataclass(frozen=True, order=True, slots=True)
class Place:
    """Says where a row is in the user's data. Places sort in the order of their rows."""

    file: str = ""  # for rows in memory, the name of their split
    line: int = 0
    row: int = 0  # counts from 1; set where there are no lines, or a line holds several rows
    image_id: str | None = None  # in a COCO file

    def within(self, name: str) -> "Place":
        """Returns the place with a source's name before its file, since two sources may have files of one name."""
        return replace(self, file=f"{name}/{self.file}" if self.file else name)

    def __str__(self) -> str:
        if self.image_id is not None:
            return f"{self.file} image {self.image_id}"
        if self.line:
            return f"{self.file}:{self.line}" + (f" (row {self.row})" if self.row else "")
        if self.row:
            return f"{self.file} row {self.row}".lstrip()
        return self.file


class Resize(NamedTuple):
    """Holds the size, in pixels, that a row asks for one of its images."""

    width: int | None
    height: int | None
    min_pixels: int | None
    max_pixels: int | None


@dataclass(frozen=True, slots=True)
class Turn:
    """A turn is one message of a conversation. Its parts are text and images, in their order."""

    role: Role
    parts: tuple[Part, ...]
    context_only: bool = False  # an answer that is shown to the model but not trained
    reasoning: str = ""
    sizes: tuple[Resize | None, ...] = ()  # one for each image, or none at all
    is_stand_in: bool = False  # it holds the place of the answer, in a row that has none

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))

    @property
    def images(self) -> list[ImageSource]:
        return [part for part in self.parts if not isinstance(part, str)]

    @property
    def sized_images(self) -> list[tuple[ImageSource, Resize | None]]:
        return list(zip_longest(self.images, self.sizes))

    def with_images(self, replacements: Iterator[Sequence[ImageSource]]) -> "Turn":
        """Returns the turn with each image replaced by the next list from `replacements`."""
        parts: list[Part] = []
        sizes: list[Resize | None] = []
        own_sizes = iter(self.sizes)
        for part in self.parts:
            if isinstance(part, str):
                parts.append(part)
            else:
                images = next(replacements)
                parts += images
                sizes += [next(own_sizes, None)] * len(images)
        return replace(self, parts=tuple(parts), sizes=tuple(sizes) if self.sizes else ())

    @property
    def thinks(self) -> bool:
        return bool(self.reasoning.strip()) or END_THINK in self.text

    @property
    def is_target(self) -> bool:
        return self.role == "assistant" and not self.context_only


NO_ANSWER = Turn("assistant", ("(no answer)",), is_stand_in=True)


@dataclass(frozen=True, slots=True)
class Conversation:
    """A conversation is one row of data, before any model has seen it. Its images are named, and not yet opened."""

    where: Place
    turns: tuple[Turn, ...]
    other_answers: tuple[str, ...] = ()  # also right for the last turn: scored, never trained
    fields: Mapping[str, Any] = field(default_factory=dict)  # columns that the layout did not use
    rejected: Turn | None = None  # the worse last turn of a preference pair, whose earlier answers are context only
    annotation: Annotation | None = None  # structured boxes, which `ExampleBuilder` writes into the turns
    is_chat: bool = False  # its prompt was written as messages. Only known of rows whose answers are sampled
    prompt_columns: tuple[str, ...] = ()  # those of `fields` that the turns were made of
    is_unchecked: bool = False  # its answer is a model's guess, which no person has confirmed or corrected

    @property
    def answer_is_boxes(self) -> bool:
        return self.annotation is not None and not self.annotation.inline

    @property
    def is_answered(self) -> bool:
        return not self.turns[-1].is_stand_in

    @property
    def labels(self) -> list[str]:
        """Returns the label of each of its boxes or, if it has no annotation, its last answer."""
        if self.annotation:
            return [box.label for box in self.annotation.boxes]
        return [self.turns[-1].text.strip()] if self.is_answered else []

    @property
    def images(self) -> list[ImageSource]:
        return [image for turn in self.turns for image in turn.images]

    def with_images(self, replacements: Iterable[Sequence[ImageSource]]) -> "Conversation":
        """Returns the row with each image replaced by the next list, as a document is replaced by its pages."""
        remaining = iter(replacements)
        return replace(self, turns=tuple(turn.with_images(remaining) for turn in self.turns))

    def last_question(self) -> "Conversation":
        """Returns the row with its last answer as the only one that is trained."""
        *_, last = self.each_answer()
        return replace(last, annotation=self.annotation)

    def each_answer(self) -> "Iterator[Conversation]":
        """Yields a conversation for each trained answer, in which the earlier turns are context only."""
        for index, turn in enumerate(self.turns):
            if turn.is_target:
                history = (replace(earlier, context_only=True) for earlier in self.turns[:index])
                row = self if turn is self.turns[-1] else replace(self, other_answers=(), annotation=None)
                yield replace(row, turns=(*history, turn))


@dataclass(frozen=True, slots=True)
class BadRow:
    """Records why a row cannot be used. Reports group bad rows by `kind`."""

    where: Place
    kind: str
    cause: str
    fix: str

    def __str__(self) -> str:
        return f"{self.where}: {self.cause}. Fix: {self.fix}."

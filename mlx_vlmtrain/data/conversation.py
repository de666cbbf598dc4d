"""A row as every reader delivers it: typed turns of text and images."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from .boxes.annotation import Annotation
from .media.images import ImageSource

Role = Literal["system", "user", "assistant"]
Part = str | ImageSource


@dataclass(frozen=True, slots=True)
class Turn:
    role: Role
    parts: tuple[Part, ...]
    context_only: bool = False  # an answer that is shown to the model but not trained
    reasoning: str = ""

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))

    @property
    def images(self) -> list[ImageSource]:
        return [part for part in self.parts if not isinstance(part, str)]

    @property
    def thinks(self) -> bool:
        return bool(self.reasoning.strip()) or "</think>" in self.text

    @property
    def is_target(self) -> bool:
        return self.role == "assistant" and not self.context_only


@dataclass(frozen=True, slots=True)
class Conversation:
    where: str  # "train.jsonl:12"
    turns: tuple[Turn, ...]
    other_answers: tuple[str, ...] = ()  # also right for the last turn: scored, never trained
    fields: Mapping[str, Any] = field(default_factory=dict)  # columns that the layout did not use
    rejected: Turn | None = None  # of a preference pair: a worse last turn. Earlier answers are then context only
    annotation: Annotation | None = None  # structured boxes, which the Encoder writes into the turns

    @property
    def images(self) -> list[ImageSource]:
        return [image for turn in self.turns for image in turn.images]


@dataclass(frozen=True, slots=True)
class BadRow:
    where: str
    kind: str
    cause: str
    fix: str

    def __str__(self) -> str:
        return f"{self.where}: {self.cause}. Fix: {self.fix}."

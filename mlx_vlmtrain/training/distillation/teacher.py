"""Describes the model to distil from, and how it is shown a student's rows. It needs no weights."""

import re
from dataclasses import replace
from pathlib import Path

from ...config import TrainConfig
from ...data.conversation import NO_ANSWER, Turn
from ...data.example import Example
from ...data.example_builder import ExampleBuilder
from ...errors import InputError, RowError
from ...inference.generator import Question
from ...loader import ModelSpec, build_lazy, describe
from ...runs.adapters import open_adapter, with_run_settings
from ...runs.identity import teacher_digest
from ...system.files import CONFIG_FILE, RECORD_FILE
from .store import TeacherAnswer


class Teacher:
    """Holds the teacher's description, and the answers that are in hand. Runs that are built from it share those."""

    def __init__(self, config: TrainConfig) -> None:
        if not config.teacher:
            raise InputError(
                f"--algorithm {config.algorithm} needs a model to learn from. Give --teacher a model or a run."
            )
        self.name, self._config = str(config.teacher), config
        try:
            self.spec = _described(self.name, config)
            self.builder = self.spec.example_builder
            self.network = build_lazy(self.spec)  # with nothing evaluated, to count bytes and operations
        except InputError as error:
            cause = re.sub("--(max-image-tokens|quantization-bits)", r"--teacher-\1", str(error))
            cause = re.sub("--(model|adapter-path)", "--teacher", cause)
            raise InputError(f"The teacher {self.name} cannot be used. {cause}") from None
        self.digest = teacher_digest(self.spec)
        self.thinks = config.thinking or self.spec.metadata.answers_think
        self.answers: dict[str, TeacherAnswer] = {}  # by the key of a request

    @property
    def usual_question(self) -> str | None:
        return self.spec.metadata.prompt or self.spec.metadata.question

    def shown(self, example: Example) -> Example:
        """Returns a student's row in the teacher's own template and picture size, with its usual system message."""
        row, system = example.conversation, self.spec.metadata.usual_system
        if system and row.turns[0].role != "system":
            row = replace(row, turns=(Turn("system", (system,)), *row.turns))
        infos = {image.source: image.info for image in example.images}
        try:
            built = self.builder.encode(row, infos, self._config.max_completion_length, self.thinks)
        except RowError as error:
            raise InputError(f"{row.where}, as the teacher {self.name} sees it: {error}") from None
        return built.example.with_views([image.view for image in example.images])

    def question(self, example: Example, thinks: bool) -> Question:
        """Returns what the teacher is asked for a student's row, whatever answer that has."""
        row = example.conversation
        shown = self.shown(
            replace(example, conversation=replace(row, turns=(*row.turns[:-1], NO_ANSWER), annotation=None))
        )
        turns = shown.conversation.turns[:-1]
        return Question(row.where, turns, shown.images, self.builder.prompt(turns, shown.images, thinks))

    def mismatch(self, student: ModelSpec, example: Example, answer: Turn) -> str | None:
        """Returns why the teacher's probabilities say nothing about the student's tokens, if they do not.

        Two vocabularies of one size may number their tokens otherwise, and two of different sizes may only be padded.
        """
        ours, theirs = (spec.pretrained.tokenizer.get_vocab() for spec in (student, self.spec))
        if ours != theirs:
            count = len({token for token, _ in ours.items() ^ theirs.items()})
            return f"their vocabularies differ in {count:,} of {len(ours.keys() | theirs.keys()):,} tokens"
        if answer_tokens(student.example_builder, example, answer) != answer_tokens(
            self.builder, self.shown(example), answer
        ):
            return "their chat templates write an answer with different tokens"
        return None


def answer_tokens(builder: ExampleBuilder, example: Example, answer: Turn) -> list[int]:
    """Returns the tokens with which a model would give this answer to the example's question."""
    turns = (*example.conversation.turns[:-1], answer)
    return builder.with_row(example, replace(example.conversation, turns=turns)).sequences[0].target_ids


def _described(name: str, config: TrainConfig) -> ModelSpec:
    path = Path(name).expanduser()
    is_tuned = path.is_file() or (path / CONFIG_FILE).exists() or (path / RECORD_FILE).exists()
    adapter = with_run_settings(open_adapter(path, "--teacher")) if is_tuned else None
    settings = {
        "max_image_tokens": config.teacher_max_image_tokens,
        "quantization_bits": config.teacher_quantization_bits,
    }
    spec = describe(None if adapter else name, adapter, config.ignore, **settings)
    spec.require_answers()
    return spec.with_settings(max_seq_length=max(spec.metadata.max_seq_length or 0, config.max_seq_length or 0))

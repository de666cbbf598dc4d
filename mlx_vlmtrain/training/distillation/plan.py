"""Settles what a run asks of its teacher before any weights load: the questions, their form, and that all fits."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
from jsonschema import Draft202012Validator

from ...config import TrainConfig, cache_folder
from ...data.conversation import Conversation, Turn
from ...data.example import Example
from ...data.example_builder import ExampleBuilder
from ...data.tokens import references_of
from ...errors import InputError
from ...inference.constraints import OutputConstraint
from ...inference.generator import Generator, Question
from ...inference.planning import InferencePlan
from ...ingest.columns import listed
from ...loader import ModelSpec
from ...memory.footprint import Footprint
from ...memory.planning import largest_rows
from ...preprocessing.splits import Splits
from ...runs.identity import TEACHER, digest_values
from ...system.journal import Journal
from .store import TeacherAnswer, read_store, store_file
from .teacher import Teacher

SAME_PLACES = (
    "Use a teacher of the student's family, and give --max-image-tokens and --teacher-max-image-tokens one value."
)


class Request(NamedTuple):
    """Holds what the teacher is asked about one row."""

    key: str
    question: Question
    given: Sequence[int] = ()  # the tokens of the row's own answer, which it scores instead of writing one


class TeacherPlan:
    """Holds a run's requests. The teacher answers every held-out row, and every training row that has no answer."""

    def __init__(self, teacher: Teacher, student: ModelSpec, splits: Splits, config: TrainConfig) -> None:
        self.teacher, self.student, self.splits, self.config = teacher, student, splits, config
        self.constraint = _constraint(teacher, splits, config)
        _require_choices_for_folders(self.constraint, splits)
        self.generator = Generator(teacher.builder, self.constraint, config.max_completion_length, config.max_memory_gb)
        self.thinks = teacher.thinks and not self.constraint.choices
        self.store_name = digest_values(teacher.digest, json.dumps(self.constraint.schema), self.constraint.choices)
        any_answer = Turn("assistant", ("Yes.",), reasoning="So it is." if self.thinks else "")
        self.mismatch = teacher.mismatch(student, splits.train[0], any_answer)  # if so, only its text is learned

        self.requests: dict[Example, Request] = {}
        for example in splits.train:
            if not example.conversation.is_answered:
                self.requests[example] = self.request(example)
                continue
            _require_within(self.constraint, example)
            _require_room(example, student.example_builder.max_seq_length)
            if not self.mismatch:
                self.requests[example] = self.request(example, is_scored=not self.constraint.choices)
        self.requests |= {example: self.request(example) for example in splits.validation}

        cache = cache_folder(config)
        if cache and self.missing():
            self.take_from(read_store(store_file(cache, self.store_name)))
        self.peak = self._peak(self.missing())  # of the teacher's own pass

    def store_file(self, run_folder: Path) -> Path:
        return store_file(cache_folder(self.config) or run_folder, self.store_name)

    def answer_to(self, request: Request) -> TeacherAnswer | None:
        """Returns the answer that is in hand, unless a lower limit than this run's has cut it short."""
        answer = self.teacher.answers.get(request.key)
        is_cut = answer and not request.given and self.is_truncated(answer.tokens)
        return None if answer and is_cut and len(answer.tokens) < self.config.max_completion_length else answer

    def is_truncated(self, tokens: Sequence[int]) -> bool:
        return bool(tokens) and tokens[-1] not in self.teacher.builder.renderer.stop_ids

    def missing(self) -> list[Request]:
        """Returns the distinct requests that the teacher has still to answer."""
        return list({own.key: own for own in self.requests.values() if self.answer_to(own) is None}.values())

    def take_from(self, journal: Journal) -> None:
        for request in self.missing():
            if entry := journal.get(request.key):
                self.teacher.answers[request.key] = TeacherAnswer.of_entry(entry)

    def identity(self) -> dict[str, str]:
        """Returns what tells this run from one with another teacher, or with one that is asked otherwise."""
        spec, form = self.teacher.spec, (json.dumps(self.constraint.schema), self.constraint.choices, self.thinks)
        task = digest_values(form, spec.max_image_tokens, spec.metadata.usual_system)
        return {TEACHER: self.teacher.digest, "teacher's choices, schema, picture size or thinking": task}

    def request(self, example: Example, is_scored: bool = False) -> Request:
        """Asks for an answer to the row or, if it `is_scored`, for the probabilities along its own."""
        question = self.teacher.question(example, example.conversation.turns[-1].thinks if is_scored else self.thinks)
        given = self.teacher.shown(example).sequences[0].target_ids if is_scored else []
        _require_same_places(example, self.student.example_builder, question, self.teacher.builder)
        return Request(digest_values(self.store_name, question.key, given), question, given)

    def _peak(self, requests: Sequence[Request]) -> int:
        """Returns the bytes that the teacher needs for these, or refuses a row that it cannot answer in the limit."""
        if not requests:
            return 0
        network, generator, choices = self.teacher.network, self.generator, bool(self.constraint.choices)
        footprint, context = Footprint(network), self.teacher.builder.capacity.context
        held = footprint.weights + mx.get_active_memory()  # such as a student that the user has loaded
        plan = InferencePlan(network, context, held, self.config.max_memory_gb, shares_prompts=choices)
        longest = max((request.question for request in requests), key=lambda question: question.prompt.length)
        scored = (
            [generator.with_each_choice(longest)] if choices else [scored_example(own) for own in requests if own.given]
        )
        peaks = []
        try:
            if scored:
                plan.split([scored[row] for row in largest_rows(scored)])
                peaks.append(plan.peak)
            if not choices and (written := [request.question for request in requests if not request.given]):
                plan.sampling_params(written, generator.max_tokens, other_fix="a lower --max-completion-length")
                peaks.append(plan.peak)
        except InputError as error:
            fixes = (
                "--teacher-quantization-bits 4, or " * (not footprint.quantized) + "a lower --teacher-max-image-tokens"
            )
            raise InputError(f"The teacher {self.teacher.name} is too large. {error} Or give {fixes}.") from None
        return max(peaks)


def scored_example(request: Request) -> Example:
    """Returns the teacher's prompt followed by the given answer."""
    question = request.question
    return Example(Conversation(question.where, tuple(question.turns)), (question.prompt.continued(request.given),))


def _constraint(teacher: Teacher, splits: Splits, config: TrainConfig) -> OutputConstraint:
    """Returns the schema or the choices that were given, or else those of the teacher's own run."""
    if config.json_schema or config.choices:
        return OutputConstraint.of(config.json_schema, config.choices or None, config.thinking)
    rows = (example.conversation for example in (*splits.train, *splits.validation))
    return OutputConstraint.remembered(teacher.spec.metadata, rows)


def _require_choices_for_folders(constraint: OutputConstraint, splits: Splits) -> None:
    """Refuses subfolders whose names may be classes, or may as well be years or places."""
    for part in (part for part in splits.parts if part.is_classes):
        names = {name for row in part.train.rows for name in splits.train[row].conversation.labels}
        if strange := sorted(names.difference(constraint.choices)):
            raise InputError(
                f"{part.name} has the subfolders {listed(strange[:5])}, whose names would be taken for answers. If "
                "they are, give every class as --choices. If the pictures have no labels, give --ignore answers."
            )


def _require_room(example: Example, max_seq_length: int) -> None:
    """Refuses a row whose own answer is longer than the room that was kept for the teacher's."""
    if example.length > max_seq_length:
        raise InputError(
            f"{example.conversation.where} has {example.length:,} tokens with its answer, and --max-seq-length is "
            f"{max_seq_length:,}. Raise that, or give --max-completion-length {example.targets} to shrink its pictures."
        )


def _require_same_places(
    example: Example, student: ExampleBuilder, question: Question, teacher: ExampleBuilder
) -> None:
    """Refuses a row whose text has boxes in it, written for the student, that the teacher would read elsewhere."""
    annotation = example.conversation.annotation
    if not (annotation and annotation.inline):
        return
    ours, theirs = (
        (
            builder.image_processor.box_style.write(annotation.boxes, image.geometry),
            builder.image_processor.window(image.info.width, image.info.height),
        )
        for builder, (image,) in ((student, example.images), (teacher, question.images))
    )
    if ours != theirs:
        raise InputError(
            f"{example.conversation.where} has boxes within its text, and the teacher counts places otherwise than the "
            f"student. {SAME_PLACES}"
        )


def _require_within(constraint: OutputConstraint, example: Example) -> None:
    """Refuses a row's own answer that the teacher could never give, and that the student would be kept from giving."""
    answer, where = references_of(example.conversation)[0], example.conversation.where
    if constraint.choices and answer not in constraint.choices:
        raise InputError(
            f"{where} has the answer {answer[:60]!r}, which is not among the teacher's {constraint}. Correct it, or "
            "give --choices that have it. To have the teacher answer every row, give --ignore answers."
        )
    if constraint.schema:
        try:
            fault = next(
                (own.message for own in Draft202012Validator(constraint.schema).iter_errors(json.loads(answer))), None
            )
        except ValueError:
            fault = "it is not JSON"
        if fault:
            raise InputError(
                f"The answer of {where} does not keep to the teacher's schema: {fault[:200]}. Correct it, or give a "
                "--json-schema that accepts it."
            )

"""Turns a teacher's answers into the student's examples.

    the row                  the student's targets      what it learns at each
    has no answer            the teacher's answer       the teacher's probabilities
    has an answer            its own                    the same, but its own choice where the teacher chose another
    either, in other tokens  as above                   the text alone

Held-out rows all get the teacher's answer, since they measure how near the student has come to it.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from ...data.batch_sampler import Share
from ...data.boxes import Box, clipped
from ...data.conversation import Place, Turn
from ...data.example import TOP_TOKENS, Example, TopLogprobs
from ...data.grounding import read_boxes
from ...data.tokens import references_of
from ...errors import InputError, RowError
from ...preprocessing.splits import Splits
from ...preprocessing.teacher_labels import Label, with_label
from ...system.console import counted
from .plan import SAME_PLACES, Request, TeacherPlan
from .store import TeacherAnswer
from .teacher import answer_tokens

_NOTES = {
    "empty": "Left out {rows}, for which the teacher has no answer. If it was still thinking, raise "
    "--max-completion-length.",
    "unusable": "Left out {rows}, whose answer by the teacher does not suit the student: {cause}",
    "truncated": "The teacher reached --max-completion-length in {rows}. What it wrote is learned, with no end. Raise "
    "the limit, and it answers only those again.",
    "boxes": "The two models count places otherwise, so the teacher's boxes in {rows} are written anew for the "
    "student, without any words around them, and are learned as text.",
    "overruled": "In {rows}, the teacher would choose otherwise than the row's own answer, which is what is learned.",
    "contradicted": "In {rows}, the teacher would not write the row's own answer, and its probabilities are what is "
    "learned. To learn those answers themselves, follow this run with sft on them.",
}


class Targets:
    """Holds a run's rows as the student trains on them. An answer that is still to come has a stand-in."""

    def __init__(self, plan: TeacherPlan) -> None:
        self.plan, self._builder = plan, plan.student.example_builder
        self._noted: defaultdict[str, list[Place]] = defaultdict(list)
        self._cause = ""
        given, held_out = plan.splits, set(plan.splits.validation)
        taught = {row: self._example(row, row in held_out) for row in (*given.train, *given.validation)}
        self.splits = self._splits_of({row: example for row, example in taught.items() if example})

    @property
    def whole_answers(self) -> list[Example]:
        """Returns the held-out rows whose answers the student's can be compared with."""
        cut = set(self._noted["truncated"])
        return [example for example in self.splits.validation if example.conversation.where not in cut]

    @property
    def most_tokens(self) -> int:
        """Returns the length of the longest answer that either model can give."""
        return self._choice_tokens.shape[1] if self.plan.constraint.choices else self.plan.config.max_completion_length

    def with_choice(self, example: Example, choice: int, logprobs: Sequence[float]) -> Example:
        """Returns the example with this choice as its answer. `logprobs` are the teacher's, of every choice."""
        row = with_label(example, Label(self.plan.constraint.choices[choice]), self._builder)
        top = None if self.plan.mismatch else along_choice(self._choice_tokens, np.array(logprobs), choice)
        return replace(self._builder.with_row(example, row), teacher_logprobs=top)

    def _example(self, example: Example, is_held_out: bool) -> Example | None:
        plan, row = self.plan, example.conversation
        answer = plan.answer_to(plan.requests[example]) if example in plan.requests else None
        if answer is None:
            return example if row.is_answered else self._with_stand_in(example)
        if row.is_answered and not is_held_out:
            return self._with_own_answer(example, answer)
        try:
            if answer.choices:
                return self.with_choice(example, int(np.argmax(answer.choices)), answer.choices)
            return self._with_written_answer(example, plan.requests[example], answer)
        except RowError as error:
            self._noted["unusable"].append(row.where)
            self._cause = self._cause or str(error)
            return None

    def _with_stand_in(self, example: Example) -> Example:
        """Gives it the longest answer that may come, so that the run's memory is known before the teacher begins."""
        prompt = self._builder.prompt(example.conversation.turns[:-1], example.images, self.plan.thinks)
        return replace(example, sequences=prompt.dummy_completions(1, self.most_tokens))

    def _with_own_answer(self, example: Example, answer: TeacherAnswer) -> Example:
        row, own = example.conversation, example.sequences[0].target_ids
        if answer.choices:
            choice = self.plan.constraint.choices.index(references_of(row)[0])
            if choice != np.argmax(answer.choices):
                self._noted["overruled"].append(row.where)
                return example
            return replace(self.with_choice(example, choice, answer.choices), conversation=row)
        assert answer.top
        if own != answer.tokens:  # as when each model counts a box in its own pixels
            return example
        if answer.top.likeliest() != own:
            self._noted["contradicted"].append(row.where)
        return replace(example, teacher_logprobs=answer.top.within(self._builder.capacity.vocabulary))

    def _with_written_answer(self, example: Example, request: Request, answer: TeacherAnswer) -> Example | None:
        plan, builder, where = self.plan, self._builder, example.conversation.where
        tokens = answer.tokens[: plan.config.max_completion_length]
        is_truncated = plan.is_truncated(tokens)
        text, reasoning = plan.generator.reply_and_reasoning(request.question, tokens, is_truncated)
        if not text:
            self._noted["empty"].append(where)
            return None
        if is_truncated:
            self._noted["truncated"].append(where)
        boxes, are_moved = self._boxes_in(text, example, request)
        row = with_label(example, Label(text, reasoning if plan.thinks or not plan.mismatch else "", boxes), builder)
        if plan.mismatch or are_moved or max(tokens) >= builder.capacity.vocabulary:
            (sequence,) = builder.with_row(example, row).sequences
            return Example(row, (sequence.prompt.continued(sequence.target_ids[:-1]) if is_truncated else sequence,))
        # The teacher's own tokens are the targets. Its text, tokenized again, might give others.
        assert answer.top
        top = TopLogprobs(*(column[: len(tokens)] for column in answer.top)).within(builder.capacity.vocabulary)
        return Example(row, (builder.prompt(row.turns[:-1], example.images, plan.thinks).continued(tokens),), top)

    def _boxes_in(self, text: str, example: Example, request: Request) -> tuple[list[Box] | None, bool]:
        """Returns an answer's boxes if they are what it is, and whether the student would read them in other places."""
        plan, row = self.plan, example.conversation
        if len(example.images) != 1 or example.images[0].is_video:
            return None, False
        meant = read_boxes(text, request.question.images[0], plan.teacher.builder.image_processor)
        are_moved = bool(meant) and meant != read_boxes(text, example.images[0], self._builder.image_processor)
        if are_moved and plan.constraint.schema:
            raise InputError(
                f"The teacher's answer to {row.where} holds a box, which the student would count otherwise, and to "
                f"write it anew would break the schema. {SAME_PLACES}"
            )
        if are_moved:
            self._noted["boxes"].append(row.where)
        if not (are_moved or plan.teacher.spec.metadata.answers_are_boxes or row.answer_is_boxes):
            return None, False
        return [Box(label, inside) for label, corners in meant if (inside := clipped(corners))], are_moved

    @cached_property
    def _choice_tokens(self) -> np.ndarray:
        """Is the student's tokens of each choice, as (choices, the most tokens), filled with -1."""
        first, choices = self.plan.splits.train[0], self.plan.constraint.choices
        each = [answer_tokens(self._builder, first, Turn("assistant", (choice,))) for choice in choices]
        return np.array([own + [-1] * (max(map(len, each)) - len(own)) for own in each])

    def _splits_of(self, taught: dict[Example, Example]) -> Splits:
        given = self.plan.splits
        notes = [
            _NOTES[kind].format(rows=f"{counted(len(places), 'row')}, such as {places[0]}", cause=self._cause)
            for kind, places in self._noted.items()
        ]
        # A source's rows move up by as many as were left out before them.
        in_train, in_validation = (
            np.cumsum([0, *(row in taught for row in side)]).tolist() for side in (given.train, given.validation)
        )
        parts = []
        for part in given.parts:
            rows = range(in_train[part.train.rows.start], in_train[part.train.rows.stop])
            if not rows:
                raise InputError(f"No row of {part.name} is left to train on. {' '.join(notes)}")
            validation = range(in_validation[part.validation.start], in_validation[part.validation.stop])
            is_classes = part.is_classes or bool(self.plan.constraint.choices)
            parts.append(
                replace(part, train=Share(rows, part.train.weight), validation=validation, is_classes=is_classes)
            )
        train, held_out = ([taught[row] for row in side if row in taught] for side in (given.train, given.validation))
        return replace(given, parts=parts, train=train, validation=held_out, notes=[*given.notes, *notes])


def along_choice(tokens: np.ndarray, logprobs: np.ndarray, choice: int) -> TopLogprobs:
    """Spreads a distribution over whole choices along the tokens of one. `tokens` are (choices, the most tokens).

    A token's probability is that of the choices that go on with it, among those that have come as far.
    """
    length, alike = int((tokens[choice] >= 0).sum()), np.ones(len(tokens), bool)
    top = TopLogprobs.sure_of(tokens[choice, :length].tolist())
    for place in range(length):
        following, branch = np.unique(tokens[alike, place], return_inverse=True)
        totals = np.full(len(following), -np.inf)
        np.logaddexp.at(totals, branch, logprobs[alike] - np.logaddexp.reduce(logprobs[alike]))
        kept, others = np.split(np.argsort(-totals), [TOP_TOKENS])
        top.tokens[place, : len(kept)], top.logprobs[place, : len(kept)] = following[kept], totals[kept]
        top.logprobs[place, -1] = np.logaddexp.reduce(totals[others])
        alike &= tokens[:, place] == tokens[choice, place]
    return top

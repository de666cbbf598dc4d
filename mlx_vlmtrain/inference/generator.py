"""Turns questions into answers with a confidence, for `generate`, `predict`, `evaluate` and `audit`."""

import math
from collections import abc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ..data.batch_sampler import split_to_fit
from ..data.collate import pack
from ..data.conversation import Conversation, Place, Turn
from ..data.example import Example, PlacedImage, TokenSequence
from ..data.example_builder import ExampleBuilder
from ..data.tokens import REASONING_MARKS, final_answer, without_reasoning
from ..errors import InputError
from ..memory.footprint import Footprint
from ..metrics.answers import json_fields
from ..metrics.fields import by_field
from ..system.console import warn
from .constraints import Grammar, OutputConstraint
from .decoding import GREEDY, Decoding
from .engine import Completion, Engine
from .planning import ROWS_AT_ONCE, InferencePlan
from .sampler import SamplingParams, require_finite


class Question(NamedTuple):
    where: Place
    turns: Sequence[Turn]
    images: Sequence[PlacedImage]
    prompt: TokenSequence

    @property
    def key(self) -> str:
        """Is equal for questions that a model cannot tell apart."""
        return self.prompt.digest


class Answer(NamedTuple):
    text: str  # without any reasoning
    confidence: float  # the probability of the whole answer, among those that were allowed, however it was drawn
    truncated: bool = False
    field_confidence: dict[str, float] | None = None  # of a JSON answer, the probability of each value, by its path


@dataclass
class Generator:
    """Asks a model questions, within a limit on tokens, a limit on memory and any constraint on the answers."""

    example_builder: ExampleBuilder
    constraint: OutputConstraint
    max_tokens: int
    max_memory_gb: float | None = None
    shrinks: bool = False  # whether the pages and videos of a long question are made to fit, as in training
    decoding: Decoding = GREEDY
    _has_shrunk = False

    def __post_init__(self) -> None:
        if self.max_tokens < 1:
            raise InputError("--max-tokens must be at least 1.")
        if self.constraint.choices and self.decoding.filters.penalizes:
            raise InputError(
                "--repetition-penalty acts token by token, but each of --choices, or of a run's classes, is scored "
                "whole. Drop the penalty."
            )
        self.grammar  # noqa: B018 (so that a schema is refused before the weights load)

    @cached_property
    def grammar(self) -> Grammar | None:
        renderer, logits = self.example_builder.renderer, self.example_builder.capacity.vocabulary
        return (
            Grammar(self.constraint.schema, renderer.vocabulary, logits, renderer.stop_ids)
            if self.constraint.schema
            else None
        )

    def question(self, where: Place, turns: Sequence[Turn], images: Sequence[PlacedImage], thinking: bool) -> Question:
        example_builder, thinking = self.example_builder, thinking and not self.constraint.choices
        if self.shrinks and any(image.is_page or image.is_video for image in images):
            whole, images = images, example_builder.fitted_to(example_builder.renderer.prompt(turns, thinking), images)
            if images != whole and not self._has_shrunk:
                self._has_shrunk = True
                warn(
                    f"The pages or video of {where}, and of any other as long, shrink to the "
                    f"{example_builder.max_seq_length:,} tokens that a row had in training. Another "
                    "--max-image-tokens or --max-video-tokens turns that off."
                )
        return Question(where, turns, images, example_builder.prompt(turns, images, thinking))

    def require_room_for(self, engine: Engine, question: Question) -> None:
        """Refuses a question that does not fit within the memory limit even alone."""
        plan = InferencePlan.now(engine, self.max_memory_gb, shares_prompts=True)
        if self.constraint.choices:
            plan.split([self.with_each_choice(question)])
        else:
            self._planned(plan, [question])

    def _planned(self, plan: InferencePlan, questions: Sequence[Question]) -> SamplingParams:
        temperature, _, filters = self.decoding
        return plan.sampling_params(questions, self.max_tokens, temperature=temperature, filters=filters)

    def answers(
        self, engine: Engine, questions: Sequence[Question], on_token: Callable[[bool], None] = lambda is_first: None
    ) -> abc.Generator[tuple[int, Answer], None, None]:
        """Yields each answer with its question's index, as it ends. `on_token` is told of progress on the way."""
        if not questions:
            return
        if self.constraint.choices:
            for start in range(0, len(questions), ROWS_AT_ONCE):
                asked = questions[start : start + ROWS_AT_ONCE]
                found = list(self.choice_probabilities(engine, asked))
                for _ in found:  # all of them first, or a pass's whole time would count for its first row
                    on_token(True)
                yield from enumerate(map(self._drawn_choice, asked, found), start)
            return
        for completion in self.completions(engine, questions, on_token):
            yield completion.prompt, self.answer_of(questions[completion.prompt], completion)

    def completions(
        self,
        engine: Engine,
        questions: Sequence[Question],
        on_token: Callable[[bool], None] = lambda is_first: None,
        **changes: Any,
    ) -> Iterator[Completion]:
        """Yields the tokens of each question's answer as it ends, within any schema. `changes` are SamplingParams."""
        plan = InferencePlan.now(engine, self.max_memory_gb)
        seeds = [self.decoding.seed_for(question.key) for question in questions] if self.decoding.temperature else []
        params = self._planned(plan, questions)._replace(seeds=seeds, grammar=self.grammar, thinks=self.thinks)
        with plan.enforced():
            yield from engine.complete(
                [question.prompt for question in questions], params._replace(**changes), on_token
            )

    def answer_of(self, question: Question, completion: Completion) -> Answer:
        _, _, log_probabilities, is_truncated = completion
        text = self.example_builder.renderer.vocabulary.decode(completion.text_tokens)
        text = self._answer_in(text, question.prompt, is_cut=is_truncated)
        fields = self.by_field(text, completion.text_tokens, log_probabilities)
        field_confidence = {name: _probability(own.tolist()) for name, own in fields.items()}
        return Answer(text, _probability(log_probabilities), is_truncated, field_confidence or None)

    def reply_and_reasoning(self, question: Question, tokens: list[int], is_truncated: bool) -> tuple[str, str]:
        """Returns the text of an answer's tokens, and that of any reasoning before it, without its marks."""
        processor = self.example_builder.image_processor
        text = self.example_builder.renderer.vocabulary.decode(tokens if is_truncated else tokens[:-1])
        reply = self._answer_in(text, question.prompt, is_truncated)
        before = text.rpartition(reply)[0] if reply else text
        return reply, before.replace(processor.start_of_reasoning, "").replace(processor.end_of_reasoning, "").strip()

    def likeliest_choice(self, probabilities: np.ndarray) -> Answer:
        return Answer(self.constraint.choices[probabilities.argmax()], float(probabilities.max()))

    def _drawn_choice(self, question: Question, probabilities: np.ndarray) -> Answer:
        index = self.decoding.choice(probabilities, self.decoding.seed_for(question.key))
        return Answer(self.constraint.choices[index], float(probabilities[index]))

    def by_field(self, answer: str, tokens: list[int], log_probabilities: Sequence[float]) -> dict[str, np.ndarray]:
        """Divides the log-probabilities of tokens that end with a JSON answer among its fields."""
        if not json_fields(answer):
            return {}
        return by_field(answer, list(self.example_builder.renderer.vocabulary.pieces(tokens)), log_probabilities)

    def tokens(self, engine: Engine, question: Question) -> Iterator[int]:
        """Yields the tokens of one answer as they come."""
        vocabulary, (temperature, seed, filters) = self.example_builder.renderer.vocabulary, self.decoding
        if self.constraint.choices:
            (probabilities,) = self.choice_probabilities(engine, [question])
            choice = self.constraint.choices[self.decoding.choice(probabilities, seed)]
            yield from vocabulary.encode(vocabulary.guard(choice)).ids
            return
        params = SamplingParams(
            self.max_tokens, temperature, seed, grammar=self.grammar, thinks=self.thinks, filters=filters
        )
        # With a schema, the whole answer has to validate, so the reasoning is left out.
        end_of_reasoning = vocabulary.token_id(self.example_builder.image_processor.end_of_reasoning)
        is_hidden = bool(self.grammar) and end_of_reasoning is not None and self.thinks(question.prompt)
        for _, token, finish_reason, _ in engine.sample([question.prompt], params):
            if is_hidden:
                is_hidden = token != end_of_reasoning
            elif finish_reason != "stop":
                yield token
            if finish_reason == "max_tokens":
                warn(f"The answer stopped at the limit of {self.max_tokens} tokens. Raise it with --max-tokens.")
            elif finish_reason == "context":
                warn(
                    f"The answer stopped at the end of the model's context, "
                    f"{self.example_builder.capacity.context} tokens."
                )

    def log_probabilities(
        self, engine: Engine, examples: Sequence[Example], shares_prompts: bool = False
    ) -> Iterator[list[np.ndarray]]:
        """Yields, for each example, the log-probabilities of the targets of each of its sequences."""
        plan = InferencePlan.now(engine, self.max_memory_gb, shares_prompts)
        by_sequence = engine.log_probabilities(map(engine.pack, plan.split(examples)))
        with plan.enforced():
            for example in examples:
                yield [np.array(values) for values in islice(by_sequence, len(example.sequences))]

    def choice_probabilities(self, engine: Engine, questions: Sequence[Question]) -> Iterator[np.ndarray]:
        """Yields, for each question, the probability of each choice among them all.

        Every choice is scored whole. Decoding under a grammar would let a first token decide between `car` and
        `carpet`, and between all that start alike.
        """
        for sequences in self.choice_log_probabilities(engine, questions):
            yield probabilities_among(sequences)

    def choice_log_probabilities(self, engine: Engine, questions: Sequence[Question]) -> Iterator[list[np.ndarray]]:
        """Yields, for each question, the log-probabilities of the tokens of each choice."""
        examples = [self.with_each_choice(question) for question in questions]
        for sequences in self.log_probabilities(engine, examples, shares_prompts=True):
            require_finite(np.concatenate(sequences), engine.network)
            yield sequences

    def thinks(self, prompt: TokenSequence) -> bool:
        decode, ids = self.example_builder.renderer.vocabulary.decode, prompt.ids
        return self.example_builder.image_processor.asks_to_think(decode(ids[:12].tolist()), decode(ids[-4:].tolist()))

    def _answer_in(self, text: str, prompt: TokenSequence, is_cut: bool) -> str:
        """Returns the text without its reasoning, which leaves nothing if the reasoning never ended."""
        image_processor, thinks = self.example_builder.image_processor, self.thinks(prompt)
        if self.grammar:  # a JSON string may hold any tag
            return (text.partition(image_processor.end_of_reasoning)[2] if thinks else text).strip()
        if is_cut:
            return final_answer(image_processor.start_of_reasoning + text if thinks else text)
        reply = without_reasoning(text)
        return "" if reply.startswith(tuple(REASONING_MARKS)) else reply

    def with_each_choice(self, question: Question, choices: Sequence[str] = ()) -> Example:
        """Returns an example with a sequence for each of these choices, or else for each of the constraint's."""
        renderer = self.example_builder.renderer
        history = tuple(replace(turn, context_only=True) for turn in question.turns)
        transcripts = [
            renderer.transcripts((*history, Turn("assistant", (text,))))[0]
            for text in choices or self.constraint.choices
        ]
        sequences = tuple(renderer.tokenize(transcript, question.images) for transcript in transcripts)
        return Example(Conversation(question.where, history), sequences)


def probabilities_among(sequences: Sequence[np.ndarray]) -> np.ndarray:
    """Returns the probability of each of some answers among them all, from their tokens' log-probabilities."""
    totals = np.array([values.sum(dtype=float) for values in sequences])
    return np.exp(totals - np.logaddexp.reduce(totals))


def _probability(log_probabilities: Sequence[float]) -> float:
    return min(math.exp(sum(log_probabilities)), 1.0)


def reward_scores(engine: Engine, footprint: Footprint, room: int, sequences: Sequence[TokenSequence]) -> list[float]:
    """Returns a reward model's score of each whole sequence, from passes that need no more than `room` bytes."""
    packed = partial(pack, image_processor=engine.image_processor, share_prefixes=True)
    scored = [sequence.for_scoring() for sequence in sequences]
    runs = split_to_fit(scored, lambda run: footprint.inference_bytes(packed(run)) <= room)
    scores = np.concatenate([np.array(output.scores) for output in engine.infer(map(packed, runs))])
    require_finite(scores, engine.network)
    return scores.tolist()

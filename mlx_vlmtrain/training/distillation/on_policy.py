"""Trains a share of the updates on the student's own samples, so that the teacher corrects the mistakes that it makes.

No gradient passes through the sampling. The temperature and the filters only decide which answers are looked at, and
the loss compares the two models' own distributions along them.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...data.batch_sampler import BatchSampler
from ...data.example import Example
from ...errors import InputError
from ...inference.decoding import Decoding
from ...inference.generator import Generator, Question
from ...inference.planning import InferenceFootprint, InferencePlan
from ...kernels.filters import Filters, support_bytes
from ...loader import load_model
from ...memory.footprint import Footprint
from ...memory.planning import MemoryPlan, largest_rows
from ...models.network import Network
from ...objectives.base import Datum, Objective
from ...system.signals import stoppable
from ..batch_source import DatasetSource, GlobalBatch, TrainingData
from ..distributed import ProcessGroup
from ..learner import Learner
from ..probe import ProbeWriter
from .scoring import teacher_outputs
from .targets import Targets


class OnPolicyPlan:
    """Fits the student, its samples and the teacher into memory together, or refuses.

    With choices, the stored probabilities cover every answer that can be sampled, so the teacher is not loaded again.
    """

    def __init__(
        self,
        targets: Targets,
        objective: Objective,
        network: Network,
        train: Sequence[Example],
        validation: Sequence[Example],
        batch_size: int,
    ) -> None:
        plan, config, builder = targets.plan, targets.plan.config, targets.plan.student.example_builder
        self.targets, self.keeps_teacher, most = targets, not plan.constraint.choices, targets.most_tokens
        filters = Filters(config.top_p, config.top_k, config.min_p, config.repetition_penalty)
        decoding = Decoding(config.temperature, filters=filters)
        self.student = Generator(
            builder, plan.constraint, config.max_completion_length, config.max_memory_gb, decoding=decoding
        )
        self._longest = [replace(row, sequences=row.sequences[0].prompt.dummy_completions(1, most)) for row in train]
        heaviest = [self._longest[row] for row in largest_rows(self._longest)]

        copies = objective.logit_copies + 2 * bool(plan.constraint.schema)  # for its masks
        footprint = Footprint(network, dropout=bool(config.lora_dropout), loss_copies=copies)
        footprint.resident += batch_size * max(
            sum(map(footprint.held_bytes, row.sequences[0].crops)) for row in heaviest
        )
        self._teacher_bytes = 0
        if self.keeps_teacher:
            teacher, table = InferenceFootprint(plan.teacher.network), plan.teacher.network.decoder.embed_tokens
            per_token = 4 * table.inputs + support_bytes(table.outputs) * bool(plan.constraint.schema)
            footprint.resident += teacher.weights + 2 * batch_size * most * per_token  # apart, and laid end to end
            asked = (plan.teacher.question(row, plan.thinks).prompt.dummy_completions(1, most) for row in heaviest)
            self._teacher_bytes = max(map(teacher.scoring_bytes, asked))
        self._inference = InferencePlan(network, builder.capacity.context, footprint.resident, config.max_memory_gb)
        try:
            rows = [*train, *validation, *heaviest]
            self.memory = MemoryPlan(footprint, builder.image_processor, rows, config, other_work=self._teacher_bytes)
            questions = [question_of(row) for row in heaviest[:1] * batch_size]
            self._inference.sampling_params(
                questions, most, 0, "a lower --max-completion-length", config.temperature, filters
            )
        except InputError as error:
            raise InputError(f"{error} Without --lmbda, the teacher runs first and alone.") from None

    def peak(self, sampler: BatchSampler, steps: int) -> int:
        """Returns the predicted peak of a sampled update, supposing that every answer reaches the limit."""
        training, _ = self.memory.peak(self._longest, sampler, steps)
        return max(training, self._inference.peak, self.memory.footprint.resident + self._teacher_bytes)


class OnPolicySource(DatasetSource):
    """Makes --lmbda of the batches from samples. A rank samples, and trains on, its own share of the rows."""

    def __init__(
        self,
        plan: OnPolicyPlan,
        data: TrainingData,
        probe_writer: ProbeWriter | None,
        learner: Learner,
        group: ProcessGroup,
    ) -> None:
        super().__init__(data, None, probe_writer, learner, group, plan.targets.plan.config)
        self._plan, self._teaching, self._engine = plan, plan.targets.plan, learner.engine
        teacher = load_model(self._teaching.teacher.spec).engine if plan.keeps_teacher else None
        self._teacher = teacher and teacher.for_inference(self._engine.store)

    def batch(self, step: int) -> GlobalBatch:
        batch, random = super().batch(step), np.random.default_rng([self._config.seed, step])
        # Where a row is learned as text, as a box in other pixels is, the teacher could not judge a sample either.
        can_judge = not self._teacher or all(row.teacher_logprobs for row in batch.examples)
        if random.random() >= self._config.lmbda or not can_judge:
            return replace(batch, metrics=batch.metrics | {"on_policy": 0})

        # A sample's random numbers depend on its place in the update, and so not on the rank that draws it.
        seeds, share = random.integers(2**63, size=len(batch.datums)).tolist(), self._group.share_of(batch.examples)
        datums, sample = [batch.datums[place] for place in share], self._written if self._teacher else self._chosen
        with stoppable():
            self._engine.hold([image for datum in datums for image in datum.example.images])
            datums = sample(datums, [seeds[place] for place in share]) if datums else []
        self._group.stop_if_requested()

        own = [sum(datum.example.targets for datum in datums), sum(datum.example.length for datum in datums)]
        tokens, input_tokens = map(int, self._group.sum_values(own))
        metrics = {"tokens": tokens, "input_tokens": input_tokens, "on_policy": 1}
        return GlobalBatch(batch.examples, datums, metrics, count=tokens)

    def close(self) -> None:
        self._teacher = None
        self._engine.hold([])

    def _written(self, datums: Sequence[Datum], seeds: Sequence[int]) -> list[Datum]:
        """Samples an answer to each row, and runs the teacher along it."""
        assert self._teacher
        student, teacher = self._plan.student, self._teaching.teacher
        questions = [question_of(datum.example) for datum in datums]
        allowed = student.example_builder.renderer.sampled_tokens(student.example_builder.capacity.vocabulary)
        allowed[teacher.builder.capacity.vocabulary :] = False
        samples = sorted(student.completions(self._engine, questions, seeds=seeds, allowed=allowed))

        ours, theirs = [], []  # the same answers, after each model's own prompt
        for datum, question, sample in zip(datums, questions, samples, strict=True):
            row, asked = datum.example.conversation, teacher.question(datum.example, student.thinks(question.prompt))
            ours.append(Example(row, (question.prompt.continued(sample.tokens),)))
            theirs.append(Example(row, (asked.prompt.continued(sample.tokens),)))
        outputs = list(teacher_outputs(self._teacher, self._teaching.generator, theirs))
        return [Datum(row, datum.seed, teacher_output=output) for datum, row, output in zip(datums, ours, outputs)]

    def _chosen(self, datums: Sequence[Datum], seeds: Sequence[int]) -> list[Datum]:
        """Samples a choice for each row. One whose own answer overruled the teacher's keeps that."""
        student, teaching, sampled = self._plan.student, self._teaching, []
        each = list(student.choice_probabilities(self._engine, [question_of(datum.example) for datum in datums]))
        for datum, probabilities, seed in zip(datums, each, seeds):
            row = datum.example
            if row.teacher_logprobs:
                answer = teaching.answer_to(teaching.request(row.with_views([None] * len(row.images))))
                assert answer and answer.choices
                row = self._plan.targets.with_choice(row, student.decoding.choice(probabilities, seed), answer.choices)
            sampled.append(Datum(row, datum.seed))
        return sampled


def question_of(example: Example) -> Question:
    row = example.conversation
    return Question(row.where, row.turns[:-1], example.images, example.sequences[0].prompt)

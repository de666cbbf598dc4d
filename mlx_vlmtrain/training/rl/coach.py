"""The teacher of GRPO and PPO. Each rank samples, scores and trains on its own share of the prompts."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice, pairwise
from typing import Any

import mlx.core as mx
import numpy as np

from ...adapters.tuning import set_tensors, trained_tensors
from ...data.batch_sampler import chunks, rank_share
from ...inference.engine import Engine
from ...models.head import ScoreHead
from ...system.console import progress
from ..course import TrainingData
from ..learner import Interrupted
from ..objectives.objective import Datum, Rollout
from ..objectives.policy import Group, divergence
from ..progress import CONTINUE
from ..ranks import ProcessGroup
from ..rewards.reward import Answers, RewardFault, Stage
from ..teacher import BatchSource, GlobalBatch, TeachingError
from .outcome import GroupStats, figures_of, mean_reward, outcome_of, tokens_of
from .plan import PracticePlan

VALIDATION = 0  # in a seed, where an update has its step: every validation draws the same random numbers


def practising(engine: Engine, plan: PracticePlan) -> Engine:
    """The engine to train with: its losses are of the distribution that is sampled."""
    width = engine.network.decoder.embed_tokens.inputs
    return replace(
        engine, distribution=plan.distribution, score_head=ScoreHead(width) if plan.objective.has_values else None
    )


class RolloutSource(BatchSource):
    validates_first = True

    def __init__(self, course: TrainingData, plan: PracticePlan, engine: Engine, ranks: ProcessGroup) -> None:
        """Make it before any weights move: the reference is the model as it is now."""
        self._course, self._plan, self._engine, self._ranks = course, plan, engine, ranks
        self._start = trained_tensors(engine.network) if plan.has_reference else {}
        self._frozen_seconds = 0.0
        if plan.panel.model:
            plan.panel.model.load(engine, plan.memory.room)

    def close(self) -> None:
        self._start = {}
        self._engine.hold([])
        if self._plan.panel.model:
            self._plan.panel.model.unload()

    def assign(self, step: int, interrupted: Interrupted) -> GlobalBatch | None:
        plan, objective, rows = self._plan, self._plan.objective, self._course.plan.update(step)
        groups: dict[int, Group] = {}
        outcomes: list[GroupStats] = []
        self._frozen_seconds = 0.0
        with self._gathering(outcomes):
            for group, outcome in self._attempts(rows, self._share(rows), step, step - 1, interrupted):
                groups[outcome["place"]] = group
                outcomes.append(outcome)
        if self._ranks.any(interrupted()):
            return None

        lessons = self._lessons({place: objective.worth_learning(group) for place, group in groups.items()}, rows)
        if objective.needs_sampled:
            self._read_sampled(lessons)
        if objective.beta:
            self._read_reference(lessons)
        objective.set_advantages(list(groups.values()), self._ranks.gather)
        tokens, examples = tokens_of(outcomes), [plan.examples[row] for row in rows]
        prompts = plan.config.group_size * sum(plan.prompts[row].prompt.length for row in rows)
        figures = figures_of(outcomes) | {"tokens": tokens, "input_tokens": prompts + tokens}
        if step < self._course.steps:
            upcoming = self._course.plan.update(step + 1)
            self._engine.prefetch(plan.examples[upcoming[place]] for place in self._share(upcoming))
        return GlobalBatch(examples, lessons, figures, tokens, objective.uses, frozen_seconds=self._frozen_seconds)

    def validate(self, step: int, interrupted: Interrupted) -> dict[str, Any] | None:
        """Its `loss` is the reward negated, so that the best adapter is that of the highest reward."""
        rows, outcomes = list(self._course.validation_rows), list[GroupStats]()
        share, is_quiet = self._share(rows), not self._ranks.is_leader
        bar = progress(total=len(share), desc="Validating", unit="prompt", leave=False, delay=1, disable=is_quiet)
        with self._gathering(outcomes), bar:
            for places in chunks(share, self._plan.config.batch_size):
                for group, outcome in self._attempts(rows, places, VALIDATION, step, interrupted):
                    if self._plan.has_reference and step:
                        outcome["kl"] = self._summed_divergence(self._lessons({outcome["place"]: group}, rows))
                    outcomes.append(outcome)
                    bar.update()
        if self._ranks.any(interrupted()):
            return None
        figures = {"loss": -mean_reward(outcomes), **figures_of(outcomes)}
        if self._plan.has_reference:
            figures["kl"] = sum(outcome["kl"] for outcome in outcomes) / tokens_of(outcomes)
        return figures | {
            f"reward/{name}": mean_reward(outcomes[part.start : part.stop])
            for name, part in self._course.sources.items()
        }

    def _share(self, rows: Sequence[int]) -> list[int]:
        """This rank's places in `rows`."""
        examples = [self._plan.examples[row] for row in rows]
        return rank_share(examples, range(len(rows)), self._ranks.rank, self._ranks.size)

    @contextmanager
    def _gathering(self, outcomes: list[GroupStats]) -> Iterator[None]:
        """Afterwards `outcomes` holds every rank's, in order. If a reward failed on any rank, all of them stop."""
        fault, cause = None, None
        try:
            yield
        except RewardFault as error:
            fault, cause = str(error), error.__cause__
        everyone = self._ranks.gather([fault, outcomes])
        for fault, _ in everyone:
            if fault:
                raise TeachingError(f"{fault} Correct the function. {CONTINUE}") from cause
        outcomes[:] = sorted((outcome for _, own in everyone for outcome in own), key=lambda outcome: outcome["place"])

    def _attempts(
        self, rows: Sequence[int], places: Sequence[int], draw: int, step: int, interrupted: Interrupted
    ) -> Iterator[tuple[Group, GroupStats]]:
        """A scored group for each of these places in `rows`, or none if interrupted. `step` updates are done."""
        plan, course = self._plan, self._course
        stage = Stage(step, course.steps, step / course.plan.updates_per_epoch)
        for place, group in zip(places, self._sample(rows, places, draw, interrupted)):
            tokens = [attempt.sequence.ids[attempt.sequence.is_target].tolist() for attempt in group]
            written = (own if attempt.is_truncated else own[:-1] for own, attempt in zip(tokens, group))
            opening = plan.prompts[rows[place]].opening
            texts = [(opening + plan.vocabulary.decode(own)).strip() for own in written]
            answers = Answers(plan.examples[rows[place]], texts, tokens, stage)
            scores = plan.panel.scores(answers)
            for attempt, own in zip(group, scores):
                attempt.reward = plan.panel.total(own)
            yield group, outcome_of(place, rows[place], group, answers, scores)

    def _sample(self, rows: Sequence[int], places: Sequence[int], draw: int, interrupted: Interrupted) -> list[Group]:
        if not places or interrupted():
            return []
        plan, size, own = self._plan, self._plan.config.group_size, [rows[place] for place in places]
        started = time.monotonic()
        self._engine.hold([image for row in own for image in plan.examples[row].images])
        self._frozen_seconds += time.monotonic() - started

        prompts = [plan.prompts[row].prompt for row in own for _ in range(size)]
        # An answer's random numbers depend on its place in the update, and so not on the rank that samples it.
        sources = (np.random.SeedSequence([plan.config.seed, draw, place]) for place in places)
        seeds = [seed for source in sources for seed in source.generate_state(size, np.uint64).tolist()]
        sampling, memory = plan.sampling(own)
        tokens: list[list[int]] = [[] for _ in prompts]
        stopped = set()
        with memory.enforced():
            for drawn in self._engine.sample(prompts, sampling._replace(seeds=seeds)):
                if interrupted():
                    return []
                tokens[drawn.prompt].append(drawn.token)
                if drawn.end == "stop":
                    stopped.add(drawn.prompt)
        attempts = [Rollout(prompt.continued(tokens[n]), n not in stopped) for n, prompt in enumerate(prompts)]
        return [attempts[start : start + size] for start in range(0, len(attempts), size)]

    def _lessons(self, groups: dict[int, Group], rows: Sequence[int]) -> list[Datum]:
        """A group is one lesson, whose prompt is computed once, unless it does not fit."""
        lessons = []
        for place, group in groups.items():
            attempts = iter(group)
            for run in self._plan.memory.runs([attempt.sequence for attempt in group]):
                example = replace(self._plan.examples[rows[place]], sequences=tuple(run))
                lessons.append(Datum(example, attempts=tuple(islice(attempts, len(run)))))
        return lessons

    def _read_sampled(self, lessons: Sequence[Datum]) -> None:
        for attempt, log_probabilities, values in self._read(lessons):
            attempt.per_token["sampled"] = log_probabilities
            if values is not None:
                attempt.per_token["values"] = values

    def _read_reference(self, lessons: Sequence[Datum]) -> None:
        """The same network with the tensors that it started from: the frozen weights are not copied."""
        network, now = self._engine.network, trained_tensors(self._engine.network)
        set_tensors(network, self._start)
        try:
            for attempt, log_probabilities, _ in self._read(lessons):
                attempt.per_token["reference"] = log_probabilities
        finally:
            set_tensors(network, now)

    def _read(self, lessons: Sequence[Datum]) -> Iterator[tuple[Rollout, np.ndarray, np.ndarray | None]]:
        """Each attempt with its tokens' log-probabilities, and their values if there is a head."""
        for part in self._plan.memory.split([lesson.example for lesson in lessons], range(len(lessons))):
            output = self._engine.read(part.packing)
            log_probabilities = -np.array(output.losses).astype(float)
            values = None if output.scores is None else np.array(output.scores).astype(float)
            attempts = (attempt for index in part.indices for attempt in lessons[index].attempts)
            for attempt, (start, end) in zip(attempts, pairwise(part.packing.target_offsets), strict=True):
                yield attempt, log_probabilities[start:end], None if values is None else values[start:end]

    def _summed_divergence(self, lessons: Sequence[Datum]) -> float:
        self._read_sampled(lessons)
        self._read_reference(lessons)
        tables = [attempt.per_token for lesson in lessons for attempt in lesson.attempts]
        return sum(float(divergence(mx.array(own["sampled"]), mx.array(own["reference"])).sum()) for own in tables)

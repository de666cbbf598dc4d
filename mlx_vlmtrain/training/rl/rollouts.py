"""Makes each update's rollouts. A rank samples, scores and trains on its own share of the prompts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any

import mlx.core as mx
import numpy as np

from ...adapters.tuning import set_tensors, trained_tensors
from ...data.batch_sampler import chunks
from ...inference.engine import Engine
from ...models.head import Output
from ...objectives.base import Datum, Group, Rollout, kl_estimate, rollouts_of
from ...runs.record import CONTINUE
from ...system.console import progress
from ...system.signals import stop_point, stoppable
from ..batch_source import BatchError, BatchSource, GlobalBatch, Lookahead, TrainingData
from ..distributed import ProcessGroup
from ..rewards.base import Answers, RewardError, TrainerState
from .group_stats import GroupStats, completion_tokens, group_stats, mean_reward, reward_metrics
from .plan import RolloutPlan

VALIDATION = 0  # stands in a seed where an update has its step, so that every validation draws the same numbers


class RolloutSource(BatchSource):
    """Makes batches of the model's own answers. A prompt's `position` is its place among those of an update."""

    def __init__(self, data: TrainingData, plan: RolloutPlan, engine: Engine, ranks: ProcessGroup) -> None:
        """Takes the model as it is now for the reference, so make it before any weights move."""
        self._data, self._plan, self._engine, self._ranks = data, plan, engine, ranks
        self._lookahead = Lookahead(data, engine, ranks)
        self._reference = trained_tensors(engine.network) if plan.has_reference else {}
        if plan.reward.model:
            plan.reward.model.load(engine, plan.memory.room)

    def batch(self, step: int) -> GlobalBatch:
        plan, objective, indices = self._plan, self._plan.objective, self._data.sampler.update(step)
        self._lookahead.advance_to(step)

        # Sample a group of answers to each prompt, and score them.
        groups: dict[int, Group] = {}
        with self._gathered() as stats:
            for group, own in self._scored_groups(indices, self._share(indices), step, steps_done=step - 1):
                groups[own["position"]] = group
                stats.append(own)

        # Find what the objective needs to know of each sampled token.
        datums = self._datums({place: objective.trainable_rollouts(group) for place, group in groups.items()}, indices)
        if objective.needs_old_logprobs:
            self._set_old_logprobs(datums)
        if objective.beta:
            self._set_ref_logprobs(datums)
        objective.set_advantages(list(groups.values()), self._ranks.gather)

        tokens = completion_tokens(stats)
        prompt_tokens = plan.config.group_size * sum(plan.prompts[index].prompt.length for index in indices)
        metrics = reward_metrics(stats) | {"tokens": tokens, "input_tokens": prompt_tokens + tokens}
        count = objective.count_rollouts([length for own in stats for length in own["lengths"]])
        return GlobalBatch([plan.examples[index] for index in indices], datums, metrics, count)

    def begin(self) -> dict[str, Any] | None:
        """Validates the untuned model, so that the reward's curve starts from it."""
        self._lookahead.advance_to(0)
        return self.validate(0) if self._data.validation else None

    def validate(self, step: int) -> dict[str, Any]:
        """Gives the reward, negated, as its `loss`, so that the best adapter is that of the highest reward."""
        indices = list(self._data.validation_indices)
        share, is_quiet = self._share(indices), not self._ranks.is_leader
        bar = progress(total=len(share), desc="Validating", unit="prompt", leave=False, delay=1, disable=is_quiet)
        with self._gathered() as stats, bar:
            for positions in chunks(share, self._data.sampler.batch_size):
                for group, own in self._scored_groups(indices, positions, VALIDATION, steps_done=step):
                    if self._plan.has_reference and step:
                        own["kl"] = self._summed_kl(self._datums({own["position"]: group}, indices))
                    stats.append(own)
                    bar.update()
        metrics = {"loss": -mean_reward(stats), **reward_metrics(stats)}
        if self._plan.has_reference:
            metrics["kl"] = sum(own["kl"] for own in stats) / completion_tokens(stats)
        sources = self._data.sources.items()
        return metrics | {f"reward/{name}": mean_reward(stats[part.start : part.stop]) for name, part in sources}

    def close(self) -> None:
        self._reference = {}
        self._engine.hold([])
        if self._plan.reward.model:
            self._plan.reward.model.unload()

    def _sample(self, indices: Sequence[int], positions: Sequence[int], draw: int) -> list[Group]:
        """Samples a group of rollouts for each of these positions in `indices`."""
        stop_point()
        if not positions:
            return []
        plan, size, own = self._plan, self._plan.config.group_size, [indices[position] for position in positions]
        self._engine.hold([image for index in own for image in plan.examples[index].images])
        prompts = [plan.prompts[index].prompt for index in own for _ in range(size)]
        # An answer's random numbers depend on its place in the update, and so not on the rank that samples it.
        sources = (np.random.SeedSequence([plan.config.seed, draw, position]) for position in positions)
        seeds = [seed for source in sources for seed in source.generate_state(size, np.uint64).tolist()]
        params, memory = plan.sampling_params(own)
        supports: list[list[np.ndarray]] = [[] for _ in prompts]
        params = params._replace(seeds=seeds, on_support=lambda index, support: supports[index].append(support))
        with memory.enforced():
            completions = sorted(self._engine.complete(prompts, params))
        rollouts = [Rollout(prompts[done.prompt].continued(done.tokens), done.is_truncated) for done in completions]
        if params.filters.truncates:
            for rollout in rollouts:
                rollout.sequence = replace(rollout.sequence, support=np.stack(supports.pop(0)))
        return [rollouts[start : start + size] for start in range(0, len(rollouts), size)]

    def _scored_groups(
        self, indices: Sequence[int], positions: Sequence[int], draw: int, steps_done: int
    ) -> Iterator[tuple[Group, GroupStats]]:
        """Yields each of `_sample`'s groups with its rewards filled in, and its statistics."""
        plan, data = self._plan, self._data
        state = TrainerState(steps_done, data.steps, steps_done / data.sampler.updates_per_epoch)
        for position, group in zip(positions, self._sample(indices, positions, draw)):
            index = indices[position]
            tokens = [rollout.sequence.ids[rollout.sequence.is_target].tolist() for rollout in group]
            written = (own if rollout.is_truncated else own[:-1] for own, rollout in zip(tokens, group))
            texts = [(plan.prompts[index].answer_prefix + plan.vocabulary.decode(own)).strip() for own in written]
            answers = Answers(plan.examples[index], texts, tokens, state)
            scores = plan.reward.scores(answers)
            for rollout, own in zip(group, scores):
                rollout.reward = plan.reward.total(own)
            yield group, group_stats(position, index, group, answers, scores)

    def _share(self, indices: Sequence[int]) -> list[int]:
        """Returns this rank's positions in `indices`."""
        return self._ranks.share_of([self._plan.examples[index] for index in indices])

    @contextmanager
    def _gathered(self) -> Iterator[list[GroupStats]]:
        """Yields a list to fill, which afterwards holds every rank's statistics in order.

        If a reward failed on any rank, or any was told to stop, then all of them raise.
        """
        stats: list[GroupStats] = []
        failure, cause = None, None
        try:
            with stoppable():
                yield stats
        except RewardError as error:
            failure, cause = str(error), error.__cause__
        everyone = self._ranks.gather([failure, stats])
        for failure, _ in everyone:
            if failure:
                raise BatchError(f"{failure} Correct the function. {CONTINUE}") from cause
        self._ranks.stop_if_requested()
        stats[:] = sorted((own for _, theirs in everyone for own in theirs), key=lambda own: own["position"])

    def _datums(self, groups: dict[int, Group], indices: Sequence[int]) -> list[Datum]:
        """Makes one datum of each group, so that its prompt is computed once, or several if it does not fit."""
        datums = []
        for position, group in groups.items():
            rollouts = iter(group)
            for run in self._plan.memory.split_group([rollout.sequence for rollout in group]):
                example = replace(self._plan.examples[indices[position]], sequences=tuple(run))
                datums.append(Datum(example, rollouts=tuple(islice(rollouts, len(run)))))
        return datums

    def _set_old_logprobs(self, datums: Sequence[Datum]) -> None:
        for rollouts, output in self._infer(datums):
            for rollout, losses in zip(rollouts, _per_rollout(output, output.losses), strict=True):
                rollout.old_logprobs = -losses
            if self._plan.objective.needs_values:
                for rollout, values in zip(rollouts, _per_rollout(output, output.scores)):
                    rollout.values = values

    def _set_ref_logprobs(self, datums: Sequence[Datum]) -> None:
        """Runs the same network with the tensors that it started from, so the frozen weights are not copied."""
        network, current = self._engine.network, trained_tensors(self._engine.network)
        set_tensors(network, self._reference)
        try:
            for rollouts, output in self._infer(datums):
                for rollout, losses in zip(rollouts, _per_rollout(output, output.losses), strict=True):
                    rollout.ref_logprobs = -losses
        finally:
            set_tensors(network, current)

    def _infer(self, datums: Sequence[Datum]) -> Iterator[tuple[list[Rollout], Output]]:
        micro_batches = self._plan.memory.split([datum.example for datum in datums], range(len(datums)))
        for micro_batch, output in self._engine.infer_each(micro_batches):
            yield rollouts_of([datums[index] for index in micro_batch.indices]), output

    def _summed_kl(self, datums: Sequence[Datum]) -> float:
        self._set_old_logprobs(datums)
        self._set_ref_logprobs(datums)
        pairs = ((mx.array(own.old_logprobs), mx.array(own.ref_logprobs)) for own in rollouts_of(datums))
        return sum(float(kl_estimate(*pair).sum()) for pair in pairs)


def _per_rollout(output: Output, values: mx.array) -> list[np.ndarray]:
    return np.split(np.array(values).astype(float), output.packing.target_offsets[1:-1])

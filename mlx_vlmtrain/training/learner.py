"""One update: the gradients of each micro-batch, summed over them and over the ranks, divided once, and applied."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_unflatten

from ..adapters.tuning import attach_dropout
from ..data.collate import Batch
from ..data.plan import chunks, rank_share
from ..kernels import device
from ..models.features import Features
from ..models.head import target_losses
from ..models.layers.basic import Parts
from ..models.network import Network
from ..models.tensors import Tensors
from .job import Setup
from .memory.planning import MicroBatch
from .objectives import reference
from .optimizer import Optimizer, gradient_norm
from .ranks import Ranks

VALIDATION_ROWS = 16  # laid out at a time
Interrupted = Callable[[], bool]


@dataclass(frozen=True)
class Outcome:
    means: dict[str, float]
    gradient_norm: float
    applied: bool
    computed_tokens: int


class Step:
    """Every rank makes the same collective calls on the same tensors, whatever rows it has, or none."""

    def __init__(self, setup: Setup, network: Network, features: Features, ranks: Ranks) -> None:
        self._setup, self._features, self._ranks = setup, features, ranks
        self._examples = [*setup.train, *setup.validation]  # a row is an index into this
        self._learner = Parts(network=network, terms=setup.terms)
        self._optimizer = Optimizer(self._parameters(), setup.config.weight_decay)
        self._dropout = attach_dropout(network, setup.config.lora_dropout) if setup.config.lora_dropout else None
        self._loss_and_gradients = nn.value_and_grad(self._learner, self._loss)
        self._work = lru_cache(maxsize=2)(lambda step: self._lay_out(self._share(setup.plan.update(step))))
        self._names = (*setup.objective.names, *(f"{name}_loss" for name in setup.terms))
        self._reference = mx.zeros((len(self._examples), 2)) if setup.objective.needs_reference else None
        network.set_recompute(setup.memory.recompute)

    def update(self, step: int, interrupted: Interrupted) -> Outcome | None:
        """None, with nothing changed, if any rank was interrupted."""
        setup = self._setup
        if step == 1 and self._reference is not None and not self._fill_reference(interrupted):
            return None
        counts, work = self._counts(setup.plan.update(step)), self._work(step)
        gradients = {name: mx.zeros_like(parameter) for name, parameter in self._parameters().items()}
        sums = mx.zeros(len(self._names))
        self._learner.train()
        for part, batch in self._batches(work, interrupted):
            if self._dropout:
                self._dropout.prepare(part.packing, self._dropout_seeds(step, part))
            (_, part_sums), part_gradients = self._loss_and_gradients(part, batch, counts)
            gradients = {name: gradients[name] + gradient for name, gradient in tree_flatten(part_gradients)}
            sums += part_sums
            del part_gradients  # so that each is freed as it is added
            mx.async_eval(sums, gradients)
            if part is work[-1] and step < setup.total_steps:  # the host gets ahead while the device works
                self._features.decode_ahead(image for ahead in self._work(step + 1) for image in ahead.packing.images)
            mx.eval(sums, gradients)
        self._learner.eval()

        computed = sum(len(part.packing.tokens) for part in work)
        *totals, computed_by_all, stops = self._ranks.sum_values([*map(float, sums), computed, interrupted()])
        if stops:
            return None
        gradients = self._ranks.sum_tensors(gradients)
        norm = gradient_norm(gradients) / counts[0]
        applied = math.isfinite(norm) and math.isfinite(totals[0])
        if applied:
            clip = setup.config.grad_clip
            scale = (clip / norm if clip and norm > clip else 1) / counts[0]
            for updated in self._optimizer.update(self._parameters(), gradients, scale, setup.schedule.rates(step)):
                self._set_parameters(updated)
        return Outcome(self._means(totals, counts), norm, applied, int(computed_by_all))

    def validate(self, interrupted: Interrupted) -> dict[str, float] | None:
        rows = range(len(self._setup.train), len(self._examples))
        counts, sums = self._counts(rows), mx.zeros(len(self._names))
        self._learner.eval()
        for group in chunks(self._share(rows), VALIDATION_ROWS):
            for part, batch in self._batches(self._lay_out(group), interrupted):
                with device.gradient_free():
                    sums += self._loss(part, batch, counts)[1]
                mx.eval(sums)
        *totals, stops = self._ranks.sum_values([*map(float, sums), interrupted()])
        return None if stops else self._means(totals, counts)

    def state(self) -> Tensors:
        extra = {} if self._reference is None else {"reference": self._reference}
        return self._parameters() | self._optimizer.state() | extra

    def restore(self, tensors: Tensors) -> None:
        self._set_parameters({name: tensors[name] for name in self._parameters()})
        self._optimizer.restore(tensors)
        self._reference = tensors.get("reference")
        mx.eval(self.state())

    def _loss(self, part: MicroBatch, batch: Batch, counts: list[int]) -> tuple[mx.array, mx.array]:
        network, terms = self._learner.network, self._setup.terms
        features = network.image_features(batch)
        hidden = network(batch, features=features)
        reference = None if self._reference is None else self._reference[mx.array(part.rows)]
        losses = target_losses(network.head, hidden, batch)
        loss, *others = self._setup.objective.sums(losses, batch.packing.target_offsets, reference)
        term_sums = terms.sums(part.examples, batch, hidden, features)
        for term, total, count in zip(terms.values(), term_sums, counts[1 + len(others) :]):
            loss += total * (term.loss_weight * counts[0] / max(count, 1))  # the step divides by counts[0]
        return loss, mx.stack([loss, *others, *term_sums])

    def _counts(self, rows: Sequence[int]) -> list[int]:
        """What each sum is divided by. The plan gives these, so all ranks agree without a message."""
        objective, examples = self._setup.objective, [self._examples[row] for row in rows]
        return [sum(map(objective.count, examples))] * len(objective.names) + self._setup.terms.counts(examples)

    def _means(self, totals: Sequence[float], counts: Sequence[int]) -> dict[str, float]:
        return {name: total / max(count, 1) for name, total, count in zip(self._names, totals, counts, strict=True)}

    def _fill_reference(self, interrupted: Interrupted) -> bool:
        """Before the first update, the model in hand is the reference: no copy of it is needed."""
        setup = self._setup
        first_epoch = range(1, min(setup.total_steps, setup.plan.updates_per_epoch) + 1)
        planned = [row for step in first_epoch for row in setup.plan.update(step)]
        rows = self._share([*planned, *range(len(setup.train), len(self._examples))])
        if setup.other_reference:
            table = setup.other_reference.log_probabilities(rows, interrupted)
        else:
            network = self._learner.network
            table = reference.log_probabilities(
                network, self._features, setup.memory, self._examples, rows, interrupted
            )
        self._reference = self._ranks.sum_tensors({"reference": table})["reference"]
        return not self._ranks.sum_values([interrupted()])[0]

    def _share(self, rows: Sequence[int]) -> list[int]:
        return rank_share(self._examples, rows, self._ranks.rank, self._ranks.size)

    def _lay_out(self, rows: Sequence[int]) -> list[MicroBatch]:
        return self._setup.memory.split(self._examples, rows)

    def _batches(self, work: list[MicroBatch], interrupted: Interrupted) -> Iterator[tuple[MicroBatch, Batch]]:
        for index, part in enumerate(work):
            if interrupted():
                return
            self._features.decode_ahead(image for ahead in work[index:] for image in ahead.packing.images)
            yield part, self._features.batch(part.packing)

    def _dropout_seeds(self, step: int, part: MicroBatch) -> list[tuple[int, ...]]:
        seed = self._setup.config.seed
        return [(seed, step, row, n) for row, e in zip(part.rows, part.examples) for n in range(len(e.sequences))]

    def _parameters(self) -> Tensors:
        return dict(tree_flatten(self._learner.trainable_parameters()))

    def _set_parameters(self, tensors: Tensors) -> None:
        self._learner.update(tree_unflatten(list(tensors.items())))

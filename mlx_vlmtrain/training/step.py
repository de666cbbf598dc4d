"""One update: the gradients of each micro-batch, summed over them and over the ranks, divided once, and applied."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_unflatten

from .. import device
from ..adapters.tuning import attach_dropout
from ..data.collate import Batch
from ..data.example import Example
from ..data.plan import chunks, rank_share
from ..models.features import Features
from ..models.head import target_losses
from ..models.network import Network
from ..models.tensors import Tensors
from .memory import MicroBatch
from .optimizer import Optimizer, gradient_norm
from .ranks import Ranks
from .setup import Setup

VALIDATION_ROWS = 16  # laid out at a time


@dataclass(frozen=True)
class Outcome:
    means: dict[str, float]
    gradient_norm: float
    applied: bool
    computed_tokens: int


class Learner(nn.Module):
    """Everything that has parameters."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network


class Step:
    """Every rank makes the same collective calls on the same tensors, whatever rows it has, or none."""

    def __init__(self, setup: Setup, network: Network, features: Features, ranks: Ranks) -> None:
        self._setup, self._features, self._ranks = setup, features, ranks
        self._learner = Learner(network)
        self._optimizer = Optimizer(self._parameters(), setup.config.weight_decay)
        self._dropout = attach_dropout(network, setup.config.lora_dropout) if setup.config.lora_dropout else None
        self._loss_and_gradients = nn.value_and_grad(self._learner, self._loss)
        self._work = lru_cache(maxsize=2)(self._lay_out)
        self._names = setup.objective.names
        network.set_recompute(setup.memory.recompute)

    def update(self, step: int, interrupted: Callable[[], bool]) -> Outcome | None:
        """None, with nothing changed, if any rank was interrupted."""
        setup = self._setup
        count = sum(setup.objective.count(setup.train[row]) for row in setup.plan.update(step))
        gradients = {name: mx.zeros_like(parameter) for name, parameter in self._parameters().items()}
        sums, work = mx.zeros(len(self._names)), self._work(step)
        self._learner.train()
        for part, batch in self._batches(work, interrupted):
            if self._dropout:
                self._dropout.prepare(part.packing, self._dropout_seeds(step, part))
            (_, part_sums), part_gradients = self._loss_and_gradients(batch, part.examples)
            gradients = {name: gradients[name] + gradient for name, gradient in tree_flatten(part_gradients)}
            sums += part_sums
            del part_gradients  # so that each is freed as it is added
            mx.async_eval(sums, gradients)
            if part is work[-1] and step < setup.total_steps:  # the host gets ahead while the device works
                self._features.decode_ahead(image for ahead in self._work(step + 1) for image in ahead.packing.images)
            mx.eval(sums, gradients)
        self._learner.eval()

        *totals, tokens, stops = self._ranks.sum_values(
            [*_floats(sums), sum(len(part.packing.tokens) for part in work), interrupted()]
        )
        if stops:
            return None
        gradients = self._ranks.sum_tensors(gradients)
        norm = gradient_norm(gradients) / count
        applied = math.isfinite(norm) and math.isfinite(totals[0])
        if applied:
            clip = setup.config.grad_clip
            scale = (clip / norm if clip and norm > clip else 1) / count
            for updated in self._optimizer.update(self._parameters(), gradients, scale, setup.schedule.rates(step)):
                self._set_parameters(updated)
        return Outcome({name: total / count for name, total in zip(self._names, totals)}, norm, applied, int(tokens))

    def validate(self, interrupted: Callable[[], bool]) -> dict[str, float] | None:
        setup, sums = self._setup, mx.zeros(len(self._names))
        self._learner.eval()
        for rows in chunks(self._share(setup.validation, range(len(setup.validation))), VALIDATION_ROWS):
            for part, batch in self._batches(setup.memory.split(setup.validation, rows), interrupted):
                with device.gradient_free():
                    sums += self._loss(batch, part.examples)[1]
                mx.eval(sums)
        *totals, stops = self._ranks.sum_values([*_floats(sums), interrupted()])
        count = sum(map(setup.objective.count, setup.validation))
        return None if stops else {name: total / count for name, total in zip(self._names, totals)}

    def state(self) -> Tensors:
        return self._parameters() | self._optimizer.state()

    def restore(self, tensors: Tensors) -> None:
        self._set_parameters({name: tensors[name] for name in self._parameters()})
        self._optimizer.restore(tensors)
        mx.eval(self.state())

    def _loss(self, batch: Batch, examples: Sequence[Example]) -> tuple[mx.array, mx.array]:
        network = self._learner.network
        losses = target_losses(network.head, network(batch), batch)
        sums = self._setup.objective.sums(losses, examples, batch.packing)
        return sums[0], mx.stack(sums)

    def _lay_out(self, step: int) -> list[MicroBatch]:
        setup = self._setup
        return setup.memory.split(setup.train, self._share(setup.train, setup.plan.update(step)))

    def _share(self, examples: Sequence[Example], rows: Sequence[int]) -> list[int]:
        return rank_share(examples, rows, self._ranks.rank, self._ranks.size)

    def _batches(self, work: list[MicroBatch], interrupted: Callable[[], bool]) -> Iterator[tuple[MicroBatch, Batch]]:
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


def _floats(array: mx.array) -> list[float]:
    return [float(value) for value in array]

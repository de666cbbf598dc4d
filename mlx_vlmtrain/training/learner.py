"""Learns from any examples in two calls: take their gradients, and apply them."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten, tree_unflatten

from ..adapters.tuning import attach_dropout
from ..config import TrainConfig
from ..data.batch_sampler import chunks, rank_share
from ..data.collate import Batch
from ..data.example import Example
from ..inference.engine import Engine
from ..kernels import device
from ..memory.planning import MemoryPlan, MicroBatch
from ..models.layers.basic import Parts
from ..models.tensors import Tensors
from .objectives.loss import Loss
from .objectives.objective import Datum
from .optimizer import Optimizer, gradient_norm
from .ranks import ProcessGroup

MEASURED_AT_ONCE = 16  # examples
FLOAT16_LOSS_SCALE = 2**-8  # for a second try. Always on, it would flush small gradients to zero
Interrupted = Callable[[], bool]


@dataclass(frozen=True)
class Gradients:
    sums: Tensors  # over all micro-batches and ranks
    count: float  # what they are to be divided by
    norm: float  # after that division
    means: dict[str, float]  # of the loss, and of whatever else is reported
    computed_tokens: int
    frozen_seconds: float  # spent on images and prefixes, before the part that trains

    @property
    def are_finite(self) -> bool:
        return math.isfinite(self.norm) and math.isfinite(self.means["loss"])


class Learner:
    """Every rank makes the same collective calls whatever its share of the lessons, or none."""

    def __init__(
        self, engine: Engine, loss: Loss, memory: MemoryPlan, ranks: ProcessGroup, config: TrainConfig
    ) -> None:
        self.engine, self._loss, self._memory, self._ranks = engine, loss, memory, ranks
        self._trained = Parts(network=engine.network, terms=loss.terms)
        if engine.score_head:
            self._trained.score_head = engine.score_head
        self._optimizer, self._clip = Optimizer(self.parameters(), config.weight_decay), config.grad_clip
        self._dropout = attach_dropout(engine.network, config.lora_dropout) if config.lora_dropout else None
        self._frozen_seconds = 0.0
        engine.network.set_gradient_checkpointing(memory.recompute)

    def gradients(
        self,
        lessons: Sequence[Datum],
        interrupted: Interrupted = lambda: False,
        upcoming: Sequence[Example] = (),
        count: int | None = None,
    ) -> Gradients | None:
        """None if any rank was interrupted. The images of `upcoming` are decoded while the device works.

        Every rank is given all the lessons. Or else each is given its own, and the `count` that divides all their sums.
        """
        found = self._gradients(lessons, interrupted, upcoming, count, scale=1)
        is_float16 = self.engine.network.dtype == mx.float16
        if found is None or found.are_finite or not (is_float16 and math.isfinite(found.means["loss"])):
            return found
        # A gradient is a sum over tokens, which can pass 65504 where no activation does.
        found.sums.clear()
        scale = FLOAT16_LOSS_SCALE
        found = self._gradients(lessons, interrupted, upcoming, count, scale)
        return found and replace(found, count=found.count * scale, norm=found.norm / scale)

    def _gradients(
        self,
        lessons: Sequence[Datum],
        interrupted: Interrupted,
        upcoming: Sequence[Example],
        count: int | None,
        scale: float,
    ) -> Gradients | None:
        examples = [lesson.example for lesson in lessons]
        counts = [count] * len(self._loss.names) if count else self._loss.counts(lessons)
        parts = self._memory.split(examples, range(len(examples)) if count else self._share(examples))
        gradients: Tensors = {}
        sums = mx.zeros(len(counts))

        def loss_of(own: list[Datum], batch: Batch) -> tuple[mx.array, mx.array]:
            own_sums = self._loss.sums(own, batch, self.engine.forward(batch), counts)
            return own_sums[0] * scale, own_sums

        self._frozen_seconds = 0.0
        for part, batch in self._batches(parts, interrupted):
            self._trained.train()
            own = [lessons[index] for index in part.indices]
            if self._dropout:
                seeds = [(*lesson.seed, n) for lesson in own for n in range(len(lesson.example.sequences))]
                self._dropout.prepare(part.packing, seeds)
            (_, own_sums), own_gradients = nn.value_and_grad(self._trained, loss_of)(own, batch)
            gradients = {name: gradients[name] + x if gradients else x for name, x in tree_flatten(own_gradients)}
            sums += own_sums
            del own_gradients  # so that each is freed as it is added
            with self._memory.paced(part):
                mx.async_eval(sums, gradients)
            if part is parts[-1]:
                self.engine.prefetch(upcoming[index] for index in self._share(upcoming))
            mx.eval(sums, gradients)
        self._trained.eval()

        computed = sum(len(part.packing.tokens) for part in parts)
        *totals, computed_by_all, stops = self._ranks.sum_values([*map(float, sums), computed, interrupted()])
        if stops:
            return None
        gradients = gradients or {name: mx.zeros_like(x) for name, x in self.parameters().items()}  # with no share
        gradients = self._ranks.sum_tensors(gradients)
        norm = gradient_norm(gradients) / counts[0]
        return Gradients(
            gradients, counts[0], norm, self._means(totals, counts), int(computed_by_all), self._frozen_seconds
        )

    def apply(self, gradients: Gradients, rates: Mapping[str, float]) -> None:
        """Empties `gradients.sums`, to free them as it goes. Gradients that are not finite change nothing."""
        if gradients.are_finite:
            clipping = self._clip / gradients.norm if 0 < self._clip < gradients.norm else 1
            for updated in self._optimizer.update(self.parameters(), gradients.sums, clipping / gradients.count, rates):
                self._set_parameters(updated)
        gradients.sums.clear()

    def measure(
        self,
        lessons: Sequence[Datum],
        interrupted: Interrupted,
        as_served: bool = True,
        parts: Mapping[str, range] | None = None,
    ) -> dict[str, float] | None:
        """The means that `gradients` reports, with no gradient or dropout. As served, no prefix is frozen either.

        Each of `parts`, which are runs of the lessons, also gets a `loss/NAME`.
        """
        memory, parts = self._memory.as_served() if as_served else self._memory, parts or {}
        examples, counts = [lesson.example for lesson in lessons], self._loss.counts(lessons)
        share = self._share(examples)
        groups = [[index for index in share if index in part] for part in parts.values()]
        groups.append([index for index in share if not any(index in part for part in parts.values())])
        sums = [mx.zeros(len(counts)) for _ in groups]
        self._trained.eval()
        for number, group in enumerate(groups):
            for chunk in chunks(group, MEASURED_AT_ONCE):
                for part, batch in self._batches(memory.split(examples, chunk), interrupted):
                    own = [lessons[index] for index in part.indices]
                    with device.gradient_free():
                        sums[number] += self._loss.sums(own, batch, self.engine.forward(batch), counts)
                    mx.eval(sums)
        *totals, stops = self._ranks.sum_values([*map(float, mx.concatenate(sums)), interrupted()])
        if stops:
            return None
        by_group = np.reshape(totals, (len(groups), -1))
        means = self._means(by_group.sum(axis=0).tolist(), counts)
        for (name, rows), (loss, *_) in zip(parts.items(), by_group.tolist()):
            means[f"loss/{name}"] = loss / self._loss.counts(lessons[rows.start : rows.stop])[0]
        return means

    def parameters(self) -> Tensors:
        return dict(tree_flatten(self._trained.trainable_parameters()))

    def state(self) -> Tensors:
        return self.parameters() | self._optimizer.state()

    def restore(self, tensors: Tensors) -> None:
        self._set_parameters({name: tensors[name] for name in self.parameters()})
        self._optimizer.restore(tensors)

    def _set_parameters(self, tensors: Tensors) -> None:
        self._trained.update(tree_unflatten(list(tensors.items())))

    def _share(self, examples: Sequence[Example]) -> list[int]:
        return rank_share(examples, range(len(examples)), self._ranks.rank, self._ranks.size)

    def _batches(self, parts: list[MicroBatch], interrupted: Interrupted) -> Iterator[tuple[MicroBatch, Batch]]:
        for index, part in enumerate(parts):
            if interrupted():
                return
            self.engine.prefetch(example for ahead in parts[index:] for example in ahead.examples)
            started = time.monotonic()
            batch = self.engine.batch(part.packing)
            self._frozen_seconds += time.monotonic() - started
            yield part, batch

    def _means(self, totals: Sequence[float], counts: Sequence[int]) -> dict[str, float]:
        return {name: total / max(count, 1) for name, total, count in zip(self._loss.names, totals, counts)}

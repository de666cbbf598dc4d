"""Makes the short trials of --auto. A trial trains on most of the training rows, and is scored on the others.

The validation rows take no part. A score on the rows that made a choice flatters it, and theirs has to be true.
"""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean
from typing import Any

import mlx.core as mx
import numpy as np

from ..config import cache_folder
from ..data.batch_sampler import BatchSampler, Share, chunks, linked
from ..data.example import Example
from ..evaluation.linear_probe import LinearProbe, label_of
from ..evaluation.task_score import TaskScorer
from ..inference.engine import Engine
from ..kernels import device
from ..loader import LoadedModel, ModelSpec, build_lazy
from ..metrics.intervals import paired_t, ratio
from ..models.feature_store import open_store
from ..objectives.base import Datum
from ..preprocessing.digests import files_of
from ..preprocessing.splits import hold_out
from ..preprocessing.trained_on import TrainedOn
from ..system.console import counted, progress
from ..training.batch_source import TrainingData, on_all_ranks
from ..training.lifecycle import source_and_learner
from ..training.optimizer import Schedule
from ..training.probe import features_on_all_ranks
from ..training.setup import Run
from ..training.timing import Timing, estimate

SET_ASIDE_SHARE, MOST_SET_ASIDE = 0.25, 48
FEWEST_SCORED = 4  # pictures, below which no difference can be told from noise
FOLDS = 4
CLEAR, LIKELY = 2.0, 1.3  # standard errors. The second is for where to miss a gain costs more than a false one
LEAST_GAIN = 0.1  # the share by which a loss has to fall


@dataclass
class Trial:
    """Holds what a trial found, as run.json stores it. Scores and losses are a part and a whole for each picture."""

    name: str
    image_tokens: int
    training_losses: list[float] = field(default_factory=list)  # of each update
    losses: list[list[float]] = field(default_factory=list)
    scores: list[list[float]] = field(default_factory=list)  # empty if answers like these cannot be scored
    frozen_prefix_loss: float | None = None  # with --fast
    is_dropped: bool = False  # it was losing, and was stopped before it was scored
    seconds: float = 0.0
    encoding_seconds: float = 0.0  # the part of `seconds` whose results went into the cache

    @property
    def score(self) -> float | None:
        return ratio(*np.transpose(self.scores)) if self.scores else None

    @property
    def loss(self) -> float | None:
        return ratio(*np.transpose(self.losses)) if self.losses else None

    @property
    def rows(self) -> int:
        """Counts the rows that a probe was scored on."""
        return sum(int(rows) for _, rows in self.scores)

    @property
    def final_training_loss(self) -> float:
        return fmean(self.training_losses[-max(len(self.training_losses) // 4, 1) :])

    @property
    def outcome(self) -> str:
        if self.is_dropped:
            return f"dropped after {counted(len(self.training_losses), 'update')}"
        found = {"score": self.score, "loss": self.loss}
        figures = ", ".join(f"{name} {value:.3f}" for name, value in found.items() if value is not None)
        return f"{figures} on {counted(len(self.scores or self.losses), 'picture')}"

    def compared(self, other: "Trial") -> str:
        """Words its results beside those of `other`, on the pictures that both were scored on."""
        found = []
        for name, own, theirs in (("score", self.scores, other.scores), ("loss", self.losses, other.losses)):
            if count := min(len(own), len(theirs)):
                first, second = (ratio(*np.transpose(side[:count])) for side in (own, theirs))
                found.append(f"a {name} of {first:.2f} against {second:.2f}")
        count = min(len(trial.scores or trial.losses) for trial in (self, other))
        return f"{' and '.join(found)}, on {counted(count, 'picture')}"

    def beats(self, other: "Trial", errors: float = CLEAR) -> bool:
        """Tells whether it is better by so many standard errors: in score, or else in loss with no lower score."""
        if self.is_dropped or other.is_dropped:
            return not self.is_dropped
        count = min(len(self.losses), len(other.losses))
        own, theirs = (sum(loss for loss, _ in trial.losses[:count]) for trial in (self, other))
        has_lower_loss = self.loss_gain(other) > errors and own < (1 - LEAST_GAIN) * theirs
        return self.score_gain(other) > errors or (has_lower_loss and self.score_gain(other) >= 0)

    def score_gain(self, other: "Trial") -> float:
        """Returns by how many standard errors it scores above `other`, on the pictures that both were scored on."""
        return paired_t(*(_values(own.scores) for own in (self, other)))

    def loss_gain(self, other: "Trial") -> float:
        return paired_t(*(_values(own.losses) for own in (other, self)))


class Trials:
    """Makes each trial once. `stored` has those of an earlier process, and `on_result` is told of each new one."""

    def __init__(
        self,
        first: Run,
        load: Callable[[ModelSpec], LoadedModel],
        stored: Sequence[dict[str, Any]] = (),
        on_result: Callable[[Trial], None] = lambda trial: None,
    ) -> None:
        self._group, self._load, self._on_result = first.group, load, on_result
        self.results = {trial["name"]: Trial(**trial) for trial in stored}
        self.set_aside = _set_aside(first)  # indices of training rows, with those of one picture together
        self._trained: tuple[str, Engine] | None = None  # the last trial's model

    def to_list(self) -> list[dict[str, Any]]:
        return [asdict(trial) for trial in self.results.values()]

    def timing(self, run: Run, steps: int, pictures: int | None = None) -> Timing:
        """Estimates a trial of so many updates, which is scored on so many of the pictures that are set aside."""
        data, config = self._data(run, steps, pictures), run.config
        network, processor = build_lazy(run.spec), run.spec.pretrained.image_processor
        return estimate(network, processor, data, None, bool(config.fast), config.cache, self._group.size)

    def train(self, run: Run, steps: int, rival: Trial | None = None) -> Trial:
        """Trains for `steps` updates, or for half of them if it is by then behind `rival` on the same batches."""

        def make(trial: Trial) -> None:
            engine = self._train(run, steps, trial, rival)
            if not trial.is_dropped:
                self._score(trial, run, engine, self.set_aside)

        return self._once(trial_name(run, steps), run, make)

    def rescore(self, run: Run, steps: int, larger: Run, pictures: int, rival: Trial) -> Trial:
        """Shows a trial's model larger pictures, a few at a time, for as long as its loss is below that of `rival`.

        That costs far less than training on them, and a model that has learned the task at one size reads another.
        """
        smaller = self.train(run, steps)

        def make(trial: Trial) -> None:
            if not self._trained or self._trained[0] != smaller.name:
                self._train(run, steps, Trial(smaller.name, smaller.image_tokens))
            assert self._trained
            for chunk in chunks(range(pictures), FEWEST_SCORED):
                self._score(trial, larger, self._trained[1], [self.set_aside[index] for index in chunk])
                if trial.loss_gain(rival) <= 0:
                    break

        return self._once(f"{smaller.name}, shown {larger.spec.max_image_tokens} tokens", larger, make)

    def probe(self, run: Run, rows: int, on_views: bool = False) -> Trial:
        """Cross-validates a linear probe on so many rows. Its first scores are of those that are set aside.

        With `on_views`, only those rows are scored, in a view of the run's that no probe was fitted on.
        """
        train, aside = run.splits.train, [row for group in self.set_aside for row in group]
        others = [row for row in np.random.default_rng(0).permutation(len(train)).tolist() if row not in aside]
        examples = [train[row] for row in [*aside, *others][:rows]]
        views = [run.data.train[len(train) + row] for row in aside[:rows]] if on_views else []

        def make(trial: Trial) -> None:
            self._trained = None
            engine = self._load(run.spec).engine.for_inference(open_store(run.config))
            started = time.monotonic()
            samples = features_on_all_ranks(engine, examples, self._group)
            shown = features_on_all_ranks(engine, views, self._group) if views else samples
            trial.encoding_seconds = time.monotonic() - started
            trial.scores = self._group.gather(_cross_validated(samples, examples, shown[:, 0]))[0]

        name = f"{run.spec.max_image_tokens} tokens, linear probe of {len(examples)} rows{', on views' * bool(views)}"
        return self._once(name, run, make)

    def close(self) -> None:
        self._trained = None
        mx.clear_cache()

    def _once(self, name: str, run: Run, make: Callable[[Trial], None]) -> Trial:
        if name not in self.results:
            trial, started = Trial(name, run.spec.max_image_tokens), time.monotonic()
            with device.memory_limits(run.memory.budget - run.peak()[0]):
                make(trial)
            # Every rank has to reach the same choices, so all go by the first one's clock.
            trial.seconds, trial.encoding_seconds = self._group.gather(
                [time.monotonic() - started, trial.encoding_seconds]
            )[0]
            self.results[name] = trial
            self._on_result(trial)
        return self.results[name]

    def _data(self, run: Run, steps: int, pictures: int | None = None) -> TrainingData:
        config, rows, aside = run.config, run.splits.train, {row for group in self.set_aside for row in group}
        train, shares = list[Example](), []
        for part in run.splits.parts:
            own = [rows[row] for row in part.train.rows if row not in aside]
            shares.append(Share(range(len(train), len(train) + len(own)), part.train.weight))
            train += own
        scored = [rows[row] for group in self.set_aside[:pictures] for row in group]
        sampler = BatchSampler(train, run.data.sampler.batch_size, config.seed, config.group_by_image, shares)
        scorer = _scorer(run, scored) if config.metric_for_best_model == "score" else None
        return TrainingData(train, scored, sampler, steps, steps, {}, scorer)

    def _train(self, run: Run, steps: int, trial: Trial, rival: Trial | None = None) -> Engine:
        spec, data, self._trained = run.spec, self._data(run, steps), None
        assert spec.tuning
        schedule = Schedule(replace(run.config, warmup_steps=None), spec.tuning.kind, steps)
        run.loss.terms.start(spec, spec.adapter.folder if spec.adapter else None)
        source, learner = source_and_learner(replace(run, data=data), self._load(spec))
        source.begin()
        for step in progress(range(1, steps + 1), desc="Trial", unit="update", leave=False, delay=1):
            batch = source.batch(step)
            gradients = learner.gradients(batch.datums, batch.count)
            learner.apply(gradients, schedule.rates(step))
            trial.is_dropped = not gradients.are_finite
            trial.training_losses += [] if trial.is_dropped else [gradients.means["loss"]]
            if rival and step == steps // 2:  # the first updates say only which of the two starts faster
                trial.is_dropped |= sum(trial.training_losses[step // 2 :]) > sum(
                    rival.training_losses[step // 2 : step]
                )
            if trial.is_dropped:
                break
        if run.config.fast and not trial.is_dropped:
            trial.frozen_prefix_loss = learner.evaluate(list(map(Datum, data.validation)), as_served=False)["loss"]
        trial.encoding_seconds += learner.engine.frozen_seconds
        self._trained = trial.name, learner.engine
        return learner.engine

    def _score(self, trial: Trial, run: Run, engine: Engine, groups: Sequence[Sequence[int]]) -> None:
        scorer = _scorer(run, [run.splits.train[row] for group in groups for row in group])
        engine.frozen_seconds = 0.0
        trial.losses += scorer.by_group(on_all_ranks(scorer.losses, engine, scorer.examples, self._group)).tolist()
        trial.encoding_seconds += engine.frozen_seconds
        if run.config.metric_for_best_model == "score":
            trial.scores += scorer.by_group(on_all_ranks(scorer.scores, engine, scorer.examples, self._group)).tolist()


def trial_name(run: Run, steps: int) -> str:
    config = run.config
    method = ("fast" if config.fast else "exact") + ", probe" * bool(config.probe)
    return f"{run.spec.max_image_tokens} tokens, {method}, rate {config.learning_rate:g}, {steps} updates"


def _scorer(run: Run, examples: Sequence[Example]) -> TaskScorer:
    form = run.teacher.constraint if run.teacher else None
    return TaskScorer(examples, run.spec.example_builder, run.config.max_memory_gb, form)


def _set_aside(run: Run) -> list[list[int]]:
    """Chooses the rows that score the trials as validation rows are chosen, and returns them picture by picture."""
    train = run.splits.train
    sources = [[train[row] for row in part.train.rows] for part in run.splits.parts]
    share, seed = min(SET_ASIDE_SHARE, MOST_SET_ASIDE / len(train)), run.config.seed + 1
    for drawn in np.linspace(share, 2 * share, 6):  # a draw meets its share only on average, and may fall far short
        are_classes = any(part.is_classes for part in run.splits.parts)
        held = hold_out(sources, drawn, seed, TrainedOn(), are_classes, cache_folder(run.config))
        if len(held) >= 0.9 * share * len(train):
            break
    rows = [row for row in np.random.default_rng(seed).permutation(len(train)).tolist() if train[row] in held]
    groups = [[rows[index] for index in group] for group in linked([files_of(train[row]) for row in rows])]
    return groups if len(groups) >= FEWEST_SCORED else []


def _cross_validated(samples: np.ndarray, examples: Sequence[Example], shown: np.ndarray) -> list[list[float]]:
    """Returns each picture's right answers and rows, from probes that were fitted on the other folds.

    `shown` has the mean features that are classified, of all the rows or of the first few.
    """
    labels, groups = np.array([label_of(row) for row in examples]), linked([files_of(row) for row in examples])
    is_right = np.zeros(len(shown))
    for fold in range(FOLDS):
        is_held = np.isin(np.arange(len(examples)), [row for group in groups[fold::FOLDS] for row in group])
        fitted, scored = labels[~is_held].tolist(), np.flatnonzero(is_held[: len(shown)])
        if fitted:
            probe = LinearProbe.fit(samples[~is_held], fitted, Counter(fitted))
            is_right[scored] = np.array(probe.answers(shown[scored]), str) == labels[scored]
    return [[float(is_right[group].sum()), len(group)] for group in groups if max(group) < len(shown)]


def _values(ratios: Sequence[Sequence[float]]) -> list[float]:
    return [part / whole if whole else 1.0 for part, whole in ratios]  # rightly finding no box has no whole

"""Estimates the time from a run's summary to its report, on this machine and with what its cache holds now.

timing.py gives the device's part of the loop. This adds the host's, and all that comes before and after. Every part is
a count over a speed that is measured here.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple, TypeVar

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from ..data.collate import Packing, pack, picture_prefix
from ..data.example import Example, PlacedImage, TokenSequence
from ..data.video_processor import VideoGeometry
from ..errors import InputError
from ..evaluation.answer_store import AnswerStore, base_store
from ..evaluation.cached_generator import CachedGenerator, Work
from ..evaluation.linear_probe import MOST_TOKENS, TOKENS_PER_ROW, obstacle_to_probe, rows_to_fit
from ..evaluation.scores import VARIANTS
from ..evaluation.scoring import EvalOptions, room_for_answers, shown_to
from ..inference.constraints import OutputConstraint
from ..inference.generator import Generator
from ..inference.planning import ROWS_AT_ONCE
from ..kernels import device
from ..media.threads import THREADS
from ..models.pretrained.pretrained import Pretrained
from ..models.pretrained.weights import linears
from ..system import speeds
from .cache_contents import CacheContents
from .setup import Run
from .timing import Operations, Timing

SAMPLED_ROWS, SAMPLED_SCORED_ROWS = 100, ROWS_AT_ONCE
# The host's work for each linear layer of the decoder, in calls of a bare linear layer. It is all Python and the
# building of graphs, so these ratios hold from one machine to the next.
UPDATE_CALLS, PASS_CALLS = 100, 20
# What a pixel costs to decode and resize, over the resizing alone. A video's frames cost what HEIC does.
DECODING_COST, HEVC_DECODING_COST = 2, 4
SAVED_COPIES = 6  # of the trained tensors: the adapter in three places, and in the state beside AdamW's two moments

Item = TypeVar("Item")


class Look(NamedTuple):
    """Holds the mean seconds that a row's pictures take, outside any gradient."""

    first: float = 0.0  # the first time that this command meets them
    later: float = 0.0


class Room(NamedTuple):
    """Holds the shares of a run's features and of its prefixes that the cache can keep."""

    features: float
    prefixes: float


@dataclass(frozen=True)
class CommandTime:
    """Holds the seconds of each part of a command."""

    timing: Timing  # which says how often each comes
    before: float  # loading the weights, and any reference's pass or written probe
    update: float
    validation: float
    saving: float  # a checkpoint
    steps_per_save: int
    training_look: Look
    validation_look: Look
    after: float  # the linear probe, the report, and the comparison with an earlier round

    @property
    def total(self) -> float:
        return self.before + self.remaining()

    def remaining(self, step: int = 0) -> float:
        """Returns the seconds that are left after this step."""
        return self.in_loop(step) + self.after

    def in_loop(self, step: int = 0) -> float:
        left, data = self.timing.counts(step), self.timing.data
        saves = max(left.validations, math.ceil(left.updates / self.steps_per_save))  # any validation may be the best
        seconds = left.updates * self.update + left.validations * self.validation + saves * self.saving
        for look, rows, first_rows in (
            (self.training_look, left.rows, left.unseen_rows),
            (self.validation_look, left.validations * len(data.validation), left.unseen_held_out),
        ):
            seconds += first_rows * look.first + (rows - first_rows) * look.later
        return seconds

    def with_steps(self, steps: int) -> "CommandTime":
        return replace(self, timing=self.timing.with_steps(steps))


def command_time(run: Run, timing: Timing | None = None) -> CommandTime:
    """Estimates a run's command. `timing` is its `other_timing`, to estimate it with --fast switched."""
    return _Estimator(run, timing or run.timing).whole()


class _Estimator:
    def __init__(self, run: Run, timing: Timing) -> None:
        self._run, self._timing, self._operations = run, timing, timing.operations
        self._network, self._footprint = timing.operations.network, run.memory.footprint
        self._base_answers = base_store(run.spec, run.config)
        self._cached = CacheContents(run, self._network, self._base_answers)
        self._hashing = _bytes(self._network.tower) / speeds.copying_speed() * run.config.cache  # for each engine
        self._speed = timing.speed / run.group.size  # of one device, since the first rank alone makes the report
        self._host_call = len(linears(self._network.decoder)) * _call_seconds()
        self._host_pass = PASS_CALLS * self._host_call
        # The host builds the next step of decoding while the device computes this one, so the slower counts.
        self._step = max(self._operations.reading / self._speed, self._host_pass)

    def whole(self) -> CommandTime:
        run, timing, data = self._run, self._timing, self._run.data
        waiting = self._step - self._operations.reading / self._speed
        update, validation = (
            on_device
            + self._host_call * UPDATE_CALLS * own.backward
            + self._host_pass * own.forward
            + waiting * own.steps
            for on_device, own in ((timing.update, timing.update_calls), (timing.validation, timing.validation_calls))
        )
        room = self._room_in_cache()
        rows = [data.train[row] for row in _spread(data.sampler.rows_within(data.steps), SAMPLED_ROWS)]
        before = self._loading() + self._reference() + self._probe_fit() * bool(run.config.probe)
        before, update = before + self._teacher(), update + self._on_policy()
        before += validation * bool(run.rollouts)  # which validate the untuned model too
        return CommandTime(
            timing,
            before=before,
            update=update,
            validation=validation,
            saving=SAVED_COPIES * self._footprint.trained / speeds.WRITING_SPEED,
            steps_per_save=run.config.steps_per_save,
            training_look=self._look(rows, data.train, room, beside=update / data.sampler.batch_size),
            validation_look=self._look(_spread(data.validation, SAMPLED_ROWS), data.validation, room, is_served=True),
            after=self._baseline() + self._scoring(),
        )

    def _loading(self) -> float:
        """Estimates reading the weights, converting them, and hashing those that the cache's keys cover."""
        reading, weights = _reading(self._run.spec.pretrained), self._footprint.weights
        passes = 2 if self._timing.is_fast and self._run.config.cache else 1  # prefixes' keys cover the decoder too
        return reading + passes * weights / speeds.copying_speed() + self._hashing

    def _reference(self) -> float:
        """Estimates the pass over every row that DPO begins with. Another model is taken to be as large as this."""
        run, data = self._run, self._run.data
        if run.reference is None or self._cached.has_reference:
            return self._loading() if run.reference and run.reference.spec else 0
        rows = len(data.sampler.rows_within(data.steps)) + len(data.validation)
        sample = _spread(data.train, ROWS_AT_ONCE)
        packing = self._packed([own for row in sample for own in row.sequences], self._timing.is_fast)
        seconds = self._operations.forward(packing) / self._timing.speed + self._host_pass
        if run.reference.spec:
            return (seconds + self._encoding(_images_of(sample))) * rows / len(sample) + self._loading()
        return seconds * rows / len(sample)

    def _teacher(self) -> float:
        """Estimates a teacher's pass over the rows that it has not answered, and its loading for --lmbda."""
        run, plan = self._run, self._run.teacher
        if plan is None or run.targets is None:
            return 0
        missing, teacher = plan.missing(), plan.teacher.spec.pretrained
        loads = bool(missing) + bool(run.on_policy and run.on_policy.keeps_teacher)
        seconds = loads * _reading(teacher) + loads * _bytes(plan.teacher.network) / speeds.copying_speed()
        if not missing:
            return seconds
        sample, operations = _spread(missing, ROWS_AT_ONCE), Operations(plan.teacher.network)
        sequences, steps = list[TokenSequence](), 0
        for request in sample:
            if plan.constraint.choices:
                sequences += plan.generator.with_each_choice(request.question).sequences
            else:  # an answer to come is taken to be half as long as it may be, as a rollout is
                tokens = len(request.given) or run.targets.most_tokens // 2 + 1
                sequences += request.question.prompt.dummy_completions(1, tokens)
                steps = steps if request.given else tokens
        work = operations.forward(pack(sequences, teacher.image_processor, share_prefixes=True))
        work += sum(operations.tower(image) for request in sample for image in request.question.images)
        each = work / self._speed + steps * max(operations.reading / self._speed, self._host_pass)
        return seconds + each * len(missing) / len(sample) / run.group.size

    def _on_policy(self) -> float:
        """Estimates what --lmbda adds to the mean update: the student's sampling, and the teacher's pass along it."""
        run, plan = self._run, self._run.teacher
        if plan is None or run.on_policy is None:
            return 0
        rows = [run.data.train[row] for row in run.data.sampler.update(1)]
        packing = self._packed([row.sequences[0] for row in rows])
        seconds = self._operations.forward(packing) / self._timing.speed
        if run.on_policy.keeps_teacher:
            seconds += Operations(plan.teacher.network).forward(packing) / self._timing.speed
            seconds += max(row.targets for row in rows) * self._step
        return run.config.lmbda * seconds

    def _room_in_cache(self) -> Room:
        config = self._run.config
        if not config.cache or self._network.frozen_cut() == "pixels":
            return Room(0, 0)
        features, prefixes = replace(self._run, config=replace(config, fast=self._timing.is_fast)).cache_needs()
        capacity = config.cache_size_gb * device.GB
        return Room(min(capacity / max(features, 1), 1), min(max(capacity - features, 0) / max(prefixes, 1), 1))

    def _look(
        self,
        sample: Sequence[Example],
        rows: Sequence[Example],
        room: Room,
        beside: float = 0.0,
        is_served: bool = False,
    ) -> Look:
        """Estimates the pictures of a `sample` of these rows. The device spends `beside` on each row anyway.

        A row that `is_served` needs its features even where its prefix is stored.
        """
        if not sample:
            return Look()
        footprint, closing = self._footprint, self._run.spec.pretrained.image_processor.closing_tokens
        sequences = [own for row in sample for own in row.sequences] if self._timing.is_fast else []
        prefixes = list({own.key: own for item in sequences if (own := picture_prefix(item, closing))}.values())
        images, new_prefixes = _images_of(sample), [own for own in prefixes if not self._cached.has(own)]
        is_tower_frozen = self._network.frozen_cut() != "pixels"  # else it is part of an update
        ranks = self._run.group.size

        def making(own_images: Sequence[PlacedImage], own_prefixes: Sequence[TokenSequence]) -> float:
            on_device = sum(map(self._operations.tower, own_images)) * is_tower_frozen
            on_device += sum(self._operations.forward(self._packed([prefix])) for prefix in own_prefixes)
            seconds = on_device / self._speed + self._host_pass * len(own_prefixes)
            # Threads decode ahead of the device, so the slower of the two counts.
            return max(seconds, _decoding(own_images) - beside * ranks * len(sample))

        def size(own_images: Sequence[PlacedImage], own_prefixes: Sequence[TokenSequence]) -> float:
            features = sum(footprint.feature_bytes(crop) for image in own_images for crop in image.geometry.crops)
            return room.features * features + room.prefixes * sum(map(footprint.prefix_bytes, own_prefixes))

        new_images = self._cached.lacking(images)
        stored = size(images if is_served or not prefixes else [], prefixes)
        later = 2 * stored / speeds.copying_speed()  # they are read, and then hashed
        later += (1 - room.features) * making(images, []) + (1 - room.prefixes) * making([], prefixes)
        first = making(new_images, new_prefixes) + size(new_images, new_prefixes) / speeds.WRITING_SPEED
        # Rows outside the sample may share its pictures, and so have none to make.
        distinct = len(_images_of(rows)) / len(rows) / (len(images) / len(sample)) if images else 1
        return Look(max(first * distinct, later) / len(sample) / ranks, later / len(sample) / ranks)

    def _encoding(self, images: Sequence[PlacedImage]) -> float:
        return max(sum(map(self._operations.tower, images)) / self._speed, _decoding(images))

    def _encoding_again(self, rows: Sequence[Example]) -> float:
        """Estimates the features of rows that training has seen, for a use that needs the whole vision side's."""
        if not rows or (self._run.config.cache and self._network.frozen_cut() == "projector"):
            return self._hashing
        sample = _spread(rows, SAMPLED_ROWS)
        return self._hashing + self._encoding(_images_of(sample)) * len(rows) / len(sample)

    def _probe_fit(self) -> float:
        """Estimates a probe's covariances, and the solving for its weights."""
        width = self._run.spec.pretrained.width
        tokens = min(MOST_TOKENS, TOKENS_PER_ROW * len(self._run.data.train))
        return (2 * tokens * width**2 + 2 * width**3) / speeds.numpy_speed()

    def _baseline(self) -> float:
        """Estimates the linear probe that scores of classes are shown beside."""
        run = self._run
        rows = run.data.rows_used() if run.loss.objective.is_supervised and run.spec.metadata.classes else []
        if not rows or obstacle_to_probe(rows, run.spec.metadata.classes):
            return 0
        return self._probe_fit() + self._encoding_again(rows_to_fit(rows))

    def _scoring(self) -> float:
        """Estimates the report's three variants, and the comparison of an update with the round before it."""
        run, config = self._run, self._run.config
        held = [row for row in run.splits.validation if row.conversation.is_answered]
        held = [row for row in held if run.teacher or not row.conversation.is_unchecked]
        if not held or run.loss.objective.trains_reward_model:
            return 0
        reported = (
            [held[row] for row in EvalOptions(config.report_rows).sample(len(held))] if config.report_rows else []
        )
        compared = 2 * (len(held) - len(reported) * config.cache) * bool(run.record.previous)
        if not (reported or compared):
            return 0
        sample, limit = (reported or held)[:SAMPLED_SCORED_ROWS], room_for_answers(reported or held)
        constraint = OutputConstraint.remembered(run.spec.metadata, (row.conversation for row in sample))
        # A schema is left out, since it takes a second to compile. An answer is stored if its row's loss is.
        generator = Generator(run.spec.example_builder, replace(constraint, schema=None), limit)
        try:
            shown, order = shown_to(VARIANTS, sample, generator)
        except InputError:  # the report will be left without scores, and will say why. That must not stop the run
            return 0
        base = CachedGenerator(generator, self._base_answers).missing(shown["base"])
        if constraint.schema:
            base = Work(base.questions[: len(base.examples)], base.examples)
        own = [shown[variant][row] for row in order for variant in shown if variant != "base"]
        tuned = CachedGenerator(generator, AnswerStore()).missing(own)
        alone = CachedGenerator(generator, AnswerStore()).missing(shown["tuned"])
        if run.data.scorer and config.cache and constraint == OutputConstraint():  # as the last validation answered
            answered = {question.key for question in run.data.scorer.questions}
            tuned = Work([question for question in tuned.questions if question.key not in answered], tuned.examples)

        tokens = max(row.targets for row in sample)
        seconds = self._computing(tuned, generator, tokens)
        seconds += self._computing(base, generator, tokens if constraint.schema else limit)  # it seldom stops in time
        seconds = (seconds * len(reported) + self._computing(alone, generator, tokens) * compared) / len(sample)
        # Without a cache, losses and answers each encode the pictures.
        uses = (1 + bool(base)) * (1 if config.cache or constraint.choices else 2)
        tuning = run.spec.tuning
        reloads = bool(base and tuning and tuning.kind == "full") + 2 * bool(run.record.previous)
        return seconds + uses * self._encoding_again(reported) + reloads * self._loading()

    def _computing(self, work: Work, generator: Generator, tokens: int) -> float:
        """Estimates some answers of about so many tokens, and some losses."""
        forward, prompts = self._operations.forward, [question.prompt for question in work.questions]
        sequences = [own for example in work.examples for own in example.sequences]
        passes = math.ceil(len(work.examples) / ROWS_AT_ONCE) + (batches := math.ceil(len(prompts) / ROWS_AT_ONCE))
        operations = sum(forward(self._packed(own)) for own in (sequences, prompts) if own)
        steps = 0
        if prompts and generator.constraint.choices:
            choices = generator.with_each_choice(work.questions[0]).sequences
            operations += len(prompts) * (forward(self._packed(choices)) - forward(self._packed(prompts[:1])))
        elif prompts:
            steps, operations = batches * tokens, operations + len(prompts) * tokens * self._operations.token
        return operations / self._speed + passes * self._host_pass + steps * self._step

    def _packed(self, sequences: Sequence[TokenSequence], frozen: bool = False) -> Packing:
        return pack(sequences, self._run.spec.pretrained.image_processor, share_prefixes=True, freeze_prefixes=frozen)


@cache
def _call_seconds() -> float:
    """Measures the host's time to add a linear layer to a graph."""
    layer, x, calls = nn.Linear(8, 8), mx.ones((2, 8)), 500
    return speeds.quickest(lambda: [layer(x) for _ in range(calls)], repeats=5) / calls


def _reading(pretrained: Pretrained) -> float:
    files = pretrained.shards()[0]
    return sum(file.stat().st_size for file in files) / speeds.reading_speed(files[0]) if files else 0


def _decoding(images: Sequence[PlacedImage]) -> float:
    """Returns the seconds in which all the threads together decode and resize these images."""
    pixels = 0
    for image in images:
        frames = len(image.geometry.frames) if isinstance(image.geometry, VideoGeometry) else 1
        is_hevc = bool(image.info.fps) or image.source.name.lower().endswith((".heic", ".heif", ".avif"))
        pixels += frames * image.info.width * image.info.height * (HEVC_DECODING_COST if is_hevc else DECODING_COST)
    return pixels / speeds.resizing_speed() / THREADS


def _images_of(rows: Sequence[Example]) -> list[PlacedImage]:
    return list({image.key: image for row in rows for image in row.images}.values())


def _bytes(module: nn.Module) -> int:
    return sum(array.nbytes for _, array in tree_flatten(module.parameters()))


def _spread(items: Sequence[Item], most: int) -> Sequence[Item]:
    """Returns at most so many items, evenly spaced."""
    return items[:: max(math.ceil(len(items) / most), 1)]

"""Everything that is decided before the first update. It needs no weights, and `check` is this and no more."""

import copy
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ..adapters.adapter_file import AdapterFiles, AdapterMetadata, recorded_settings
from ..adapters.adapter_loading import read_adapter
from ..adapters.tuning import Tuning, choose_tuning, extend_tuning
from ..config import REWARD_ALGORITHMS, SAMPLING_ALGORITHMS, StrPath, TrainConfig, changed_settings
from ..data.batch_sampler import BatchSampler, chunks
from ..data.example import Example
from ..data.prefixes import picture_prefix
from ..errors import InputError
from ..loader import ModelSpec, build_lazy, describe
from ..memory.footprint import Footprint
from ..memory.planning import MemoryPlan
from ..options import Unset
from ..preprocessing.findings import count_classes
from ..preprocessing.loading import LoadedData, load_data
from ..preprocessing.splits import Splits, divide
from ..preprocessing.trained_on import TrainedOn
from ..system.console import warn
from ..system.garbage import uncollected
from .course import TrainingData
from .idle_settings import idle_settings
from .learner import MEASURED_AT_ONCE
from .new_tokens import require_trained_tokens
from .objectives.loss import Loss
from .objectives.objective import OBJECTIVES
from .objectives.reference import Reference, other_reference
from .objectives.terms import LossTerm, Terms
from .rl.plan import PracticePlan
from .schedule import Schedule
from .timing import Timing, estimate

MOST_STEPS_PER_EVAL = 200
SURVEYED_UPDATES = 2000  # or three epochs; later updates only regroup the same rows
_INHERITED = (
    "quantization_bits",
    "dtype",
    "max_image_tokens",
    "max_seq_length",
    "system",
    "video_fps",
    "max_video_tokens",
)


@dataclass(frozen=True)
class Job:
    config: TrainConfig  # with what a starting adapter passes on
    spec: ModelSpec  # fresh and resumed runs both start from it, so they train the same tensors
    splits: Splits
    course: TrainingData
    loss: Loss
    memory: MemoryPlan
    timing: Timing
    other_timing: Timing | None  # with --fast if it is off, and the reverse; None if it cannot be used
    terms_description: list[Any] | None  # what a continued run must have unchanged of its loss terms
    practice: PracticePlan | None  # if the answers are sampled

    def peak(self) -> tuple[int, int]:
        """The bytes at the predicted peak, and the most micro-batches in an update."""
        course, memory = self.course, self.memory
        surveyed = min(course.steps, max(SURVEYED_UPDATES, 3 * course.plan.updates_per_epoch))
        if self.practice:
            return self.practice.peak(course.plan, surveyed)
        peak, micro_batches = memory.peak(course.train, course.plan, surveyed)
        validated_together = chunks(range(len(course.validation)), MEASURED_AT_ONCE)
        return max(peak, memory.as_served().measuring_peak(course.validation, validated_together)), micro_batches

    def cache_needs(self) -> tuple[int, int]:
        """The bytes of all image features, and of all frozen prefixes."""
        footprint, closing = self.memory.footprint, self.spec.pretrained.image_processor.closing_tokens
        examples = [*self.course.train, *self.course.validation]
        images = {image.key: image for example in examples for image in example.images}
        sequences = [sequence for example in examples for sequence in example.sequences] if self.config.fast else []
        prefixes = {prefix.key: prefix for prefix in (picture_prefix(item, closing) for item in sequences) if prefix}
        features = sum(footprint.feature_bytes(crop) for image in images.values() for crop in image.geometry.crops)
        return features, sum(map(footprint.prefix_bytes, prefixes.values()))


def _fresh_split(spec: ModelSpec, config: TrainConfig, load: Callable[..., LoadedData]) -> Splits:
    return divide(load(), config, TrainedOn())


@uncollected()
def prepare_job(
    model: StrPath | None,
    start: AdapterFiles | None,
    data: Any,
    val_data: Any,
    given: TrainConfig,
    terms: Sequence[LossTerm],
    ranks: int = 1,
    reward_model: AdapterFiles | None = None,
    split: Callable[[ModelSpec, TrainConfig, Callable[..., LoadedData]], Splits] = _fresh_split,
) -> Job:
    """`split` loads and divides the rows, given the model that the run starts from."""
    if start and start.record.is_reward_model and given.algorithm != "reward":
        raise InputError(
            f"--adapter-path {start.folder} is a reward model, and --algorithm {given.algorithm} would discard its "
            "head. To learn from its scores, give it as --reward-model, with --algorithm grpo or ppo. To train it "
            "further, give --algorithm reward."
        )
    origin = describe(model, start, given.ignore)
    saved = origin.saved
    config = _with_inherited(given, saved)
    if config.algorithm == "grpo" and isinstance(config.beta, Unset):
        config = replace(config, beta=0)
    if terms and config.algorithm in REWARD_ALGORITHMS:
        raise InputError(f"Loss terms read a row's own answer, which {config.algorithm} does not train. Drop them.")
    origin = origin.with_settings(**recorded_settings(config))
    spec = _trainable(origin, config)
    assert spec.tuning
    obstacle = obstacle_to_fast(spec.tuning, terms)
    if config.fast and obstacle:
        raise InputError(f"--fast keeps what the base model makes of each picture, but {obstacle}. Drop one of them.")
    network = build_lazy(spec)

    fields = [name for term in terms for name in term.fields]
    splits = split(
        origin, config, partial(load_data, data, val_data, spec.example_builder, config, saved.prompt, fields)
    )
    train, (validation, ranges) = splits.train, splits.validated()
    if config.algorithm == "reward":
        train, validation = list(map(_for_scoring, train)), list(map(_for_scoring, validation))
    everything = [*train, *validation]
    if spec.pretrained.has_weights:  # a check fetches none, so the Trainer asks when it loads them
        require_trained_tokens(spec, train, config.ignore)
    if config.early_stopping and not splits.validation:
        notes = " ".join(splits.notes) or "Give --val-data or --val-fraction."
        raise InputError(f"--early-stopping needs validation rows. {notes}")
    inherited_prompt = saved.prompt if "trained_prompt" in splits.data.used_options else None
    spec = spec.with_settings(prompt=config.prompt or inherited_prompt, **_habits_of(splits))
    spec = replace(spec, trained_on=splits.trained_on)
    if config.algorithm in SAMPLING_ALGORITHMS and (saved.answers_think or config.thinking):
        spec = spec.with_settings(answers_think=True)

    description = _try_terms(terms, splits, spec) if terms else None
    plan = BatchSampler(
        train, config.batch_size, config.seed, config.group_by_image, [part.train for part in splits.parts]
    )
    steps = config.iters or config.epochs * plan.updates_per_epoch
    assert spec.tuning
    schedule = Schedule(config, spec.tuning.kind, steps)
    if config.algorithm in SAMPLING_ALGORITHMS:
        practice = PracticePlan(config, spec, network, everything, reward_model, steps)
        loss, memory = Loss(practice.objective, Terms(terms)), practice.memory
    else:
        practice, loss = None, Loss(OBJECTIVES[config.algorithm](config.beta), Terms(terms))
        footprint = Footprint(network, dropout=bool(config.lora_dropout))
        memory = MemoryPlan(footprint, spec.pretrained.image_processor, everything, config, all_slots=bool(terms))
    reference = Reference(everything, memory) if loss.objective.needs_reference else None
    if config.reference_model:
        reference = other_reference(config, spec, everything, memory.footprint.resident)
    for notice in idle_settings(given, spec.tuning, splits, steps):
        warn(notice)
    steps_per_eval = config.steps_per_eval or min(plan.updates_per_epoch, MOST_STEPS_PER_EVAL)
    sources = {name: rows for name, rows in ranges.items() if rows and len(ranges) > 1}
    course = TrainingData(train, validation, plan, schedule, steps, steps_per_eval, reference, sources)
    timing = partial(
        estimate, network, spec.pretrained.image_processor, course, practice, is_cached=config.cache, ranks=ranks
    )
    can_be_fast = not (obstacle or practice) and any(example.images for example in train)
    other_timing = timing(not config.fast) if can_be_fast else None
    return Job(config, spec, splits, course, loss, memory, timing(config.fast), other_timing, description, practice)


def _for_scoring(pair: Example) -> Example:
    return replace(pair, sequences=tuple(sequence.for_scoring() for sequence in pair.sequences))


def obstacle_to_fast(tuning: Tuning, terms: Sized) -> str | None:
    parts = {path.split(".")[0] for path in (*tuning.adapted, *tuning.whole)}
    if "tower" in parts or "projector" in parts:
        return "--train-vision and --train-projector, or a starting adapter that used them, change that as they train"
    if any(path != "lm_head" for path in tuning.whole):
        return "--train-type full, or a starting adapter that holds whole weights, changes the base model itself"
    return "a loss term is given the hidden states of the picture's tokens too" if terms else None


def _with_inherited(config: TrainConfig, saved: AdapterMetadata) -> TrainConfig:
    """What an adapter was trained with holds, unless the user says otherwise."""
    inherited = {name: getattr(saved, name) for name in _INHERITED if name not in changed_settings(config)}
    return replace(config, **{name: value for name, value in inherited.items() if value})


def _trainable(spec: ModelSpec, config: TrainConfig) -> ModelSpec:
    network, family = build_lazy(spec.base), spec.pretrained.family
    if spec.adapter:
        saved = read_adapter(spec.adapter, spec.pretrained, network).tuning
        tuning = extend_tuning(saved, spec.adapter.config_file, config, family, network)
    else:
        tuning = choose_tuning(config, family, network)
    return replace(spec, tuning=tuning, seed=config.seed)


def _habits_of(splits: Splits) -> dict[str, Any]:
    """How the training rows ask and answer, as fields of Record."""
    rows = [example.conversation for example in splits.train]
    questions = {turn.text.strip() for row in rows for turn in row.turns if turn.role == "user"}
    systems = {row.turns[0].text if row.turns[0].role == "system" else None for row in rows}
    used = splits.data.used_options
    return {
        "question": questions.pop() if len(questions) == 1 else None,
        "system_of_rows": systems.pop() if len(systems) == 1 else None,
        "shows_options": "options shown" in used if "options found" in used else None,
        "answers_are_boxes": all(row.answer_is_boxes for row in rows),
        "answers_think": any(row.turns[-1].thinks for row in rows),
        "classes": () if any(row.annotation for row in rows) else tuple(count_classes(splits)[0]),
    }


def _try_terms(terms: Sequence[LossTerm], splits: Splits, spec: ModelSpec) -> list[Any]:
    """On copies, since the terms themselves may hold another run's training until this one starts."""
    trial = Terms(copy.deepcopy(terms))
    trial.start(spec)
    for term, count in zip(terms, trial.counts(splits.train)):
        if not count:
            warn(f"{type(term).__name__} applies to no training row. It reads the columns {list(term.fields)}.")
    return trial.describe([*splits.train, *splits.validation])

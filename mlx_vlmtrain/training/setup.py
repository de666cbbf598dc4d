"""Builds a run, which is all that is decided before the first update. It needs no weights, and is all of `check`."""

import copy
import math
from collections.abc import Sequence, Sized
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ..adapters.adapter_file import AdapterFiles, recorded_settings
from ..adapters.adapter_loading import read_adapter
from ..adapters.tuning import Tuning, choose_tuning, extend_tuning
from ..config import StrPath, TrainConfig, changed_settings, usual_settings
from ..data.batch_sampler import BatchSampler, chunks
from ..data.collate import picture_prefix
from ..data.example import Example
from ..errors import InputError
from ..evaluation.linear_probe import are_classes, obstacle_to_probe
from ..evaluation.task_score import TaskScorer, can_score
from ..inference.constraints import OutputConstraint
from ..ingest import Used
from ..loader import ModelSpec, build_lazy, describe
from ..memory.footprint import Footprint
from ..memory.planning import MemoryPlan
from ..models.pretrained.pretrained import Pretrained
from ..objectives import algorithms_that_read, build_objective
from ..objectives.base import Objective, PolicyGradientObjective
from ..options import flag
from ..preprocessing.answer_forms import answer_form
from ..preprocessing.augment import VIEWS, augmented
from ..preprocessing.findings import count_classes
from ..preprocessing.loading import RunData, load_data
from ..preprocessing.splits import MOST_VALIDATED, Splits
from ..runs.adapters import open_adapter
from ..runs.folder import RunFolder
from ..runs.identity import default_folder, differences, result_settings
from ..runs.record import RunRecord
from ..runs.rounds import Round
from ..runs.rows import kept_defaults, split_for_run
from ..system.console import warn
from ..system.garbage import uncollected
from .batch_source import TrainingData
from .checks import idle_settings, require_trained_tokens
from .defaults import SMALLEST_SIZE, default_settings, left_to_auto
from .distillation.on_policy import OnPolicyPlan
from .distillation.plan import TeacherPlan
from .distillation.targets import Targets
from .distillation.teacher import Teacher
from .distributed import ProcessGroup
from .learner import VALIDATED_AT_ONCE, Loss
from .loss_terms import LossTerm, LossTerms
from .optimizer import Schedule
from .recording import first_record, has_inputs, inputs_identity, path_text, scoring_identity
from .reference import Reference, other_reference
from .rl.plan import RolloutPlan
from .timing import Timing, estimate

MOST_STEPS_PER_EVAL = 200
SURVEYED_UPDATES = 2000  # or three epochs; later updates only regroup the same rows
_PRECISION, _BUDGETS = (
    ("quantization_bits", "dtype"),
    ("max_image_tokens", "max_seq_length", "video_fps", "max_video_tokens"),
)
OPEN_SETTINGS = "settings left to --auto"  # a key of the identity


@dataclass(frozen=True)
class Run:
    """Holds all that `build_run` has decided. It has no weights, and training does not change it."""

    config: TrainConfig  # with the defaults, and what a starting adapter passes on, filled in
    spec: ModelSpec  # fresh and resumed runs both start from it, so they train the same tensors
    splits: Splits
    data: TrainingData
    loss: Loss
    schedule: Schedule
    reference: Reference | None  # if the objective needs one
    rollouts: RolloutPlan | None  # if the objective samples its answers
    targets: Targets | None  # if it learns from a teacher, whose answers `splits` and `data` then have
    on_policy: OnPolicyPlan | None  # if that teacher also judges the student's own samples
    memory: MemoryPlan
    scoring_peak: int  # the bytes in use while validation generates answers
    timing: Timing
    other_timing: Timing | None  # with --fast if it is off, and the reverse; None if it cannot be used
    group: ProcessGroup
    record: RunRecord  # run.json, as it is at the start
    folder: RunFolder

    @property
    def teacher(self) -> TeacherPlan | None:
        return self.targets.plan if self.targets else None

    @property
    def given_splits(self) -> Splits:
        """Is the rows as the data has them, without any teacher's answers."""
        return self.teacher.splits if self.teacher else self.splits

    @property
    def has_references(self) -> bool:
        """Tells whether some held-out row has an answer that a person gave or checked."""
        rows = (example.conversation for example in self.given_splits.validation)
        return any(row.is_answered and not row.is_unchecked for row in rows)

    def peak(self) -> tuple[int, int]:
        """Returns the bytes at the predicted peak, and the most micro-batches in an update."""
        data, memory = self.data, self.memory
        surveyed = min(data.steps, max(SURVEYED_UPDATES, 3 * data.sampler.updates_per_epoch))
        if self.rollouts:
            return self.rollouts.peak(data.sampler, surveyed)
        peak, micro_batches = memory.peak(data.train, data.sampler, surveyed)
        validated_together = chunks(range(len(data.validation)), VALIDATED_AT_ONCE)
        validation_peak = memory.as_served().inference_peak(data.validation, validated_together)
        sampled_peak = self.on_policy.peak(data.sampler, surveyed) if self.on_policy else 0
        return max(peak, validation_peak, self.scoring_peak, sampled_peak), micro_batches

    def cache_needs(self) -> tuple[int, int]:
        """Returns the bytes of all image features, and of all frozen prefixes."""
        footprint, closing = self.memory.footprint, self.spec.pretrained.image_processor.closing_tokens
        examples = [*self.data.train, *self.data.validation]
        images = {image.key: image for example in examples for image in example.images}
        sequences = [sequence for example in examples for sequence in example.sequences] if self.config.fast else []
        prefixes = {prefix.key: prefix for prefix in (picture_prefix(item, closing) for item in sequences) if prefix}
        features = sum(footprint.feature_bytes(crop) for image in images.values() for crop in image.geometry.crops)
        return features, sum(map(footprint.prefix_bytes, prefixes.values()))


@uncollected()
def build_run(
    model: StrPath | ModelSpec | None,
    rows: RunData,
    given: TrainConfig,
    terms: Sequence[LossTerm],
    group: ProcessGroup,
    previous: Round | None = None,
    teacher: Teacher | None = None,
) -> Run:
    """Checks a run's model, settings and rows, and plans it. `model` is a name, or the spec of one that is loaded.

    A run with a teacher is built again once that has answered, and is then given the `teacher` that it had.
    """
    # The model, and what of it trains.
    objective = build_objective(given)
    start, requested = _starting_point(model, given)
    _require_fit(objective, start, terms, given.algorithm)
    typed, open_settings = requested, left_to_auto(requested, objective)
    if "max_image_tokens" in open_settings:  # auto/ goes on from this run to the one that it chooses
        smallest = max(SMALLEST_SIZE, start.pretrained.image_processor.fewest_image_tokens)
        requested = replace(requested, max_image_tokens=smallest)
    config, reward_model = _resolved(requested, objective), _reward_model(requested)
    start = start.with_settings(**recorded_settings(config))
    tuning = _tuning_of(start, requested)
    obstacle = obstacle_to_fast(tuning, terms)
    if config.fast and obstacle:
        raise InputError(f"--fast keeps what the base model makes of each picture, but {obstacle}. Drop one of them.")
    spec = replace(start, tuning=tuning, seed=config.seed)
    network = build_lazy(spec)

    # The rows, and their order.
    teacher = teacher or (Teacher(config) if objective.needs_teacher else None)
    fields = [name for term in terms for name in term.fields]
    trained_prompt = start.saved.prompt or (teacher.usual_question if teacher else None)
    load = partial(load_data, rows, spec.pretrained.folder, spec.example_builder, config, trained_prompt, fields)
    splits, begun = split_for_run(start, requested, load, previous, teacher.spec if teacher else None)
    if spec.pretrained.has_weights:  # a check fetches none, so the Trainer asks when it loads them
        require_trained_tokens(spec, splits.train, config.ignore)
    inputs = inputs_identity(spec, splits, _try_terms(terms, splits, spec) if terms else None, requested)
    rows_per_epoch = sum(part.train.rows_per_epoch for part in splits.parts)
    is_scored = objective.is_supervised and can_score(splits.validation)

    # A teacher's answers, as far as it has given them. They must not change the run's identity, or its defaults.
    teaching = TeacherPlan(teacher, spec, splits, config) if teacher else None
    targets = Targets(teaching) if teaching else None
    if teaching and targets:
        inputs, splits = inputs | teaching.identity(), targets.splits
        is_scored = bool(teaching.splits.validation and str(teaching.constraint))
    spec = _with_metadata_of(splits, spec, config, objective, trained_prompt, teaching)
    if config.probe and (reason := obstacle_to_writing(spec, splits, objective)):
        raise InputError(f"--probe writes a linear classifier of the pictures into the model, but {reason}. Drop it.")
    begun = [run for run in begun if config.output_path or has_inputs(run.record, inputs)]

    # The settings that are left to the run. One that has begun keeps those that it began with.
    width, has_classes = spec.pretrained.width, are_classes(splits.train, spec.metadata.classes)
    defaults = default_settings(config, objective, tuning, rows_per_epoch, width, is_scored, has_classes)
    defaults |= kept_defaults(begun[0].record, config) if begun else {}
    requested, config = replace(requested, **defaults), replace(config, **defaults)
    objective = build_objective(config)
    data = _training_data(splits, spec, config, objective, may_move=objective.is_supervised and not terms)
    schedule = Schedule(config, tuning.kind, data.steps)

    # What the objective needs, and how all of it fits in memory.
    examples, image_processor = [*data.train, *data.validation], spec.pretrained.image_processor
    rollouts = reference = on_policy = None
    if objective.needs_rollouts:
        assert isinstance(objective, PolicyGradientObjective), "Subclass PolicyGradientObjective to get rollouts."
        rollouts = RolloutPlan(config, objective, spec, network, examples, reward_model, data.sampler, data.steps)
        memory = rollouts.memory
    elif targets and config.lmbda and not targets.plan.mismatch:
        on_policy = OnPolicyPlan(targets, objective, network, data.train, data.validation, data.sampler.batch_size)
        memory = on_policy.memory
    else:
        footprint = Footprint(network, dropout=bool(config.lora_dropout), loss_copies=objective.logit_copies)
        memory = MemoryPlan(footprint, image_processor, examples, config, all_slots=bool(terms))
    scoring_peak = data.scorer.peak(network, memory.footprint.resident) if data.scorer else 0
    if config.reference_model:
        reference = other_reference(config, spec, examples, memory.footprint.resident)
    elif objective.needs_reference:
        reference = Reference(examples, memory)
    for warning in idle_settings(given, objective, tuning, splits, data.steps):
        warn(warning)
    timing = partial(estimate, network, image_processor, data, rollouts, is_cached=config.cache, ranks=group.size)
    can_be_fast = not (obstacle or rollouts) and any(example.images for example in data.train)

    # What tells it from other runs, and where it is kept.
    reward = rollouts.reward if rollouts else None
    identity = inputs | scoring_identity(reference, reward, requested) | result_settings(requested)
    identity |= {OPEN_SETTINGS: open_settings} if given.auto else {}
    record = first_record(path_text(model) or spec.pretrained.name, rows, typed, config, reward, identity, group.size)
    own = next((run.folder for run in begun if not differences(run.record.identity or {}, identity)), None)
    folder = Path(config.output_path or own or default_folder(spec.pretrained.name, record.data, identity)).expanduser()
    return Run(
        config=config,
        spec=spec,
        splits=splits,
        data=data,
        loss=Loss(objective, LossTerms(terms)),
        schedule=schedule,
        reference=reference,
        rollouts=rollouts,
        targets=targets,
        on_policy=on_policy,
        memory=memory,
        scoring_peak=scoring_peak,
        timing=timing(bool(config.fast)),
        other_timing=timing(not config.fast) if can_be_fast else None,
        group=group,
        record=replace(record, defaulted=list(defaults), previous=previous.link_from(folder) if previous else {}),
        folder=RunFolder(folder),
    )


def _starting_point(model: StrPath | ModelSpec | None, given: TrainConfig) -> tuple[ModelSpec, TrainConfig]:
    """Returns the model with any starting adapter, and the settings with what those two pass on to them."""
    base: StrPath | Pretrained | None
    if isinstance(model, ModelSpec):
        base, given = Pretrained(model.pretrained.name, model.pretrained.revision), _as_loaded(model, given)
    else:
        base = model
    if given.adapter_path and not Path(given.adapter_path).expanduser().exists():  # in mlx-lm, it names the output
        raise InputError(
            f"--adapter-path {given.adapter_path} does not exist. It names an adapter to start from; the folder to "
            "save to is --output-path."
        )
    start = describe(base, open_adapter(given.adapter_path) if given.adapter_path else None, given.ignore)
    unset = {*_PRECISION, *_BUDGETS, "system"} - changed_settings(given).keys()
    requested = replace(given, **{name: value for name in unset if (value := getattr(start.saved, name))})
    for name in _PRECISION:
        if isinstance(model, ModelSpec) and getattr(requested, name) != getattr(model.metadata, name):
            raise InputError(
                f"This run needs {flag(name)} {getattr(requested, name)}, but the model was not loaded so, and its "
                "weights cannot be shared. Give that setting to load(), or give the Trainer the model's name."
            )
    return start, requested


def _as_loaded(model: ModelSpec, given: TrainConfig) -> TrainConfig:
    """Adds the settings that a loaded model was given, as if the run had been given them."""
    if model.tuning and not model.adapter:
        raise InputError(
            "This model has adapters that are stored nowhere, and a run has to start from stored weights. Give it a "
            "model straight from load(), or save this one with save_adapter and give that folder as adapter_path."
        )
    usual, settings = usual_settings(), {}
    for name in (*_PRECISION, *_BUDGETS):
        value = getattr(model.metadata, name)
        if getattr(given, name) is None and value != (getattr(model.saved, name) or usual[name]):
            settings[name] = value
    return replace(
        given, **settings, adapter_path=given.adapter_path or (model.adapter.folder if model.adapter else None)
    )


def _resolved(requested: TrainConfig, objective: Objective) -> TrainConfig:
    """Fills in the usual values of the settings that the run uses. Given to another Trainer, it is the same run."""
    usual, names = usual_settings(requested), ["max_seq_length", "max_image_tokens"]
    if not requested.adapter_path:  # which has a type, a rank and a scale of its own
        names += ["train_type"] if requested.train_type == "full" else ["train_type", "lora_rank", "lora_alpha"]
    beta = objective.beta if "beta" in objective.settings else requested.beta
    return replace(requested, **{name: usual[name] for name in names}, beta=beta)


def _require_fit(objective: Objective, start: ModelSpec, terms: Sized, algorithm: str) -> None:
    if start.adapter and start.saved.is_reward_model and not objective.trains_reward_model:
        raise InputError(
            f"--adapter-path {start.adapter.folder} is a reward model, and --algorithm {algorithm} would discard its "
            "head. To learn from its scores, give it as --reward-model, with --algorithm "
            f"{algorithms_that_read('reward_model')}. To train it further, give --algorithm {start.saved.algorithm}."
        )
    if terms and (objective.reads_prompts() or objective.trains_reward_model):
        raise InputError(f"Loss terms read a row's own answer, which {algorithm} does not train. Drop them.")


def _tuning_of(start: ModelSpec, requested: TrainConfig) -> Tuning:
    network, family = build_lazy(start.base), start.pretrained.family
    if start.adapter is None:
        return choose_tuning(requested, family, network)
    saved = read_adapter(start.adapter, start.pretrained, network).tuning
    return extend_tuning(saved, start.adapter.config_file, requested, family, network)


def obstacle_to_fast(tuning: Tuning, terms: Sized) -> str | None:
    """Returns why this tuning cannot use frozen prefixes, if it cannot."""
    parts = {path.split(".")[0] for path in (*tuning.adapted, *tuning.whole)}
    if "tower" in parts or "projector" in parts:
        return "--train-vision and --train-projector, or a starting adapter that used them, change that as they train"
    if any(path != "lm_head" for path in tuning.whole):
        return "--train-type full, or a starting adapter that holds whole weights, changes the base model itself"
    return "a loss term is given the hidden states of the picture's tokens too" if terms else None


def obstacle_to_writing(spec: ModelSpec, splits: Splits, objective: Objective) -> str | None:
    """Returns why this run cannot write a probe into the projector, if it cannot."""
    if not objective.is_supervised:
        return "only --algorithm sft or distill teaches the model to read it"
    if spec.adapter:
        return "the adapter of --adapter-path has learned from the features as they are"
    if not spec.pretrained.family.projector_output:
        return "this model's family does not declare its `projector_output`"
    if not all(example.conversation.is_answered for example in splits.train):  # a teacher has yet to answer
        return None
    return obstacle_to_probe(splits.train, spec.metadata.classes)


def _training_data(
    splits: Splits, spec: ModelSpec, config: TrainConfig, objective: Objective, may_move: bool
) -> TrainingData:
    assert config.batch_size
    if config.early_stopping and not splits.validation:
        notes = " ".join(splits.notes) or "Give --val-data or --val-fraction."
        raise InputError(f"--early-stopping needs validation rows. {notes}")
    train, (validation, ranges) = splits.train, splits.validated()
    if objective.trains_reward_model:
        train, validation = list(map(_for_scoring, train)), list(map(_for_scoring, validation))
    shares, views = [part.train for part in splits.parts], VIEWS if config.augment else 1
    sampler = BatchSampler(train, config.batch_size, config.seed, config.group_by_image, shares, views)
    if config.augment:
        train = augmented(train, spec.example_builder, bool(spec.metadata.classes), may_move)
    steps = config.iters or (config.epochs or 0) * sampler.updates_per_epoch
    steps_per_eval = config.steps_per_eval or min(sampler.updates_per_epoch, MOST_STEPS_PER_EVAL)
    sources = {name: indices for name, indices in ranges.items() if indices and len(ranges) > 1}
    scorer = None
    if validation and objective.is_supervised and config.metric_for_best_model == "score":
        scored = validation[:: math.ceil(len(validation) / MOST_VALIDATED)]
        # A teacher's answers kept to their form, so a fair agreement keeps the student's to it too.
        form = OutputConstraint(spec.metadata.schema, tuple(spec.metadata.choices)) if objective.needs_teacher else None
        scorer = TaskScorer(scored, spec.example_builder, config.max_memory_gb, form)
    return TrainingData(train, validation, sampler, steps, steps_per_eval, sources, scorer)


def _for_scoring(pair: Example) -> Example:
    return replace(pair, sequences=tuple(sequence.for_scoring() for sequence in pair.sequences))


def _with_metadata_of(
    splits: Splits,
    spec: ModelSpec,
    config: TrainConfig,
    objective: Objective,
    trained_prompt: str | None,
    teacher: TeacherPlan | None,
) -> ModelSpec:
    """Records how the training rows ask and answer, so that the adapter can later be asked in the same way."""
    rows = [example.conversation for example in splits.train]
    questions = {turn.text.strip() for row in rows for turn in row.turns if turn.role == "user"}
    systems = {row.turns[0].text if row.turns[0].role == "system" else None for row in rows}
    used = splits.data.used_options
    samples_thinking = objective.needs_rollouts and (spec.saved.answers_think or config.thinking)
    spec = replace(spec, trained_on=splits.trained_on).with_settings(
        prompt=config.prompt or (trained_prompt if Used.TRAINED_PROMPT in used else None),
        question=questions.pop() if len(questions) == 1 else None,
        system_of_rows=systems.pop() if len(systems) == 1 else None,
        shows_options=Used.OPTIONS_SHOWN in used if Used.OPTIONS_FOUND in used else None,
        answers_are_boxes=all(row.answer_is_boxes for row in rows),
        answers_think=samples_thinking or any(row.turns[-1].thinks for row in rows),
        classes=() if any(row.annotation for row in rows) else tuple(count_classes(splits)[0]),
    )
    if teacher and str(teacher.constraint):  # which also has the classes that it never chose
        return spec.with_settings(choices=teacher.constraint.choices, schema=teacher.constraint.schema)
    return spec.with_settings(**answer_form(splits, spec.metadata, spec.saved))


def _try_terms(terms: Sequence[LossTerm], splits: Splits, spec: ModelSpec) -> list[Any]:
    """Describes the terms for the identity. It builds copies, since the terms may still hold another run's training."""
    trial = LossTerms(copy.deepcopy(terms))
    trial.start(spec)
    for term, count in zip(terms, trial.counts(splits.train)):
        if not count:
            warn(f"{type(term).__name__} applies to no training row. It reads the columns {list(term.fields)}.")
    return trial.describe([*splits.train, *splits.validation])


def _reward_model(config: TrainConfig) -> AdapterFiles | None:
    path = config.reward_model
    if path and not Path(path).expanduser().exists():
        raise InputError(f"--reward-model {path} does not exist. Give the folder of a run of --algorithm reward.")
    return open_adapter(path, "--reward-model") if path else None

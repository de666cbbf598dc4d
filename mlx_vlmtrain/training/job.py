"""Everything that is decided before the first update. It needs no weights, and `check` is this and no more."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..adapters.adapter_file import AdapterFiles, Record, recorded_settings
from ..adapters.adapter_loading import read_adapter
from ..adapters.tuning import choose_tuning, extend_tuning
from ..config import StrPath, TrainConfig, changed_settings
from ..data.example import Example
from ..data.plan import Plan
from ..data.splits import Splits, load_splits
from ..errors import InputError
from ..loader import ModelSpec, describe, outline
from ..system.console import warn
from .idle_settings import idle_settings
from .loop import Course
from .memory.footprint import Footprint
from .memory.planning import MemoryPlan
from .objectives.loss import Loss
from .objectives.objective import OBJECTIVES
from .objectives.reference import Reference, other_reference
from .objectives.terms import LossTerm, Terms
from .schedule import Schedule

_INHERITED = ("quantization_bits", "dtype", "max_image_tokens", "max_seq_length", "system")


@dataclass(frozen=True)
class Job:
    config: TrainConfig  # with what a starting adapter passes on
    spec: ModelSpec  # fresh and resumed runs both start from it, so they train the same tensors
    splits: Splits
    course: Course
    loss: Loss
    memory: MemoryPlan
    terms_description: list[Any] | None  # what a continued run must have unchanged of its loss terms


def prepare_job(
    model: StrPath | None,
    start: AdapterFiles | None,
    data: Any,
    val_data: Any,
    given: TrainConfig,
    terms: Sequence[LossTerm],
) -> Job:
    saved = start.record if start else Record()
    config = _with_inherited(given, saved)
    spec = _trainable(describe(model, start).with_settings(**recorded_settings(config)), config)
    footprint = Footprint(outline(spec), dropout=bool(config.lora_dropout))

    splits = load_splits(data, val_data, spec.encoder, config, saved.prompt)
    train, everything = splits.train, [*splits.train, *splits.validation]
    if config.early_stopping and not splits.validation:
        raise InputError("--early-stopping needs validation rows. Give --val-data or --val-fraction.")
    inherited_prompt = saved.prompt if "trained_prompt" in splits.used_options else None
    spec = spec.with_settings(prompt=config.prompt or inherited_prompt, question=_common_question(train))

    loss = Loss(OBJECTIVES[config.algorithm](config.beta), Terms(terms))
    description = _try_terms(terms, splits, spec) if terms else None
    plan = Plan(train, config.batch_size, config.seed, config.group_by_image)
    steps = config.iters or config.epochs * plan.updates_per_epoch
    assert spec.tuning
    schedule = Schedule(config, spec.tuning.kind, steps)
    memory = MemoryPlan(footprint, spec.pretrained.imaging, everything, config, all_slots=bool(terms))
    reference = Reference(everything, memory) if loss.objective.needs_reference else None
    if config.reference_model:
        reference = other_reference(config, spec, everything, footprint.resident)
    for notice in idle_settings(given, spec.tuning, splits, steps):
        warn(notice)
    course = Course(train, splits.validation, plan, schedule, steps, reference)
    return Job(config, spec, splits, course, loss, memory, description)


def _with_inherited(config: TrainConfig, saved: Record) -> TrainConfig:
    """What an adapter was trained with holds, unless the user says otherwise."""
    inherited = {name: getattr(saved, name) for name in _INHERITED if name not in changed_settings(config)}
    return replace(config, **{name: value for name, value in inherited.items() if value})


def _trainable(spec: ModelSpec, config: TrainConfig) -> ModelSpec:
    network, family = outline(spec.base), spec.pretrained.family
    if spec.adapter:
        saved = read_adapter(spec.adapter, spec.pretrained, network).tuning
        tuning = extend_tuning(saved, spec.adapter.config_file, config, family, network)
    else:
        tuning = choose_tuning(config, family, network)
    return replace(spec, tuning=tuning, seed=config.seed)


def _common_question(examples: Sequence[Example]) -> str | None:
    """The question, if every row asks the same one."""
    asked = {turn.text.strip() for example in examples for turn in example.conversation.turns if turn.role == "user"}
    return asked.pop() if len(asked) == 1 else None


def _try_terms(terms: Sequence[LossTerm], splits: Splits, spec: ModelSpec) -> list[Any]:
    """On copies, since the terms themselves may hold another run's training until this one starts."""
    trial = Terms(copy.deepcopy(terms))
    trial.start(spec)
    for term, count in zip(terms, trial.counts(splits.train)):
        if not count:
            warn(f"{type(term).__name__} applies to no training row. It reads the columns {list(term.fields)}.")
    return trial.describe([*splits.train, *splits.validation])

"""The rows to score an adapter on, read as its run read them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..adapters.adapter_file import Record
from ..config import PAIR_ALGORITHMS, SAMPLING_ALGORITHMS, TrainConfig
from ..data.digests import data_digest
from ..data.example import Example
from ..data.mixing import read_options
from ..data.readers import ReadOptions
from ..data.splits import Splits, load_held_out, load_splits
from ..errors import InputError
from ..loader import ModelSpec
from ..runs.adapters import run_of
from ..runs.record import RunRecord
from ..system.own_files import METRICS_FILE, RECORD_FILE, TERMS_FILE

_REWARD_SETTINGS = ("reward_functions", "reward_functions_file", "reward_model", "reward_schema")


@dataclass(frozen=True)
class HeldOut:
    examples: Sequence[Example]
    files: Sequence[Path]  # that they were read from
    config: TrainConfig  # that they were read with

    def inputs(self, spec: ModelSpec) -> list[Path]:
        """Every file that scoring these rows rests on."""
        images = [
            Path(file.name) for example in self.examples for image in example.images for file in image.source.files
        ]
        run = run_of(spec.adapter.folder) if spec.adapter else None
        of_the_run = [run[0] / name for name in (RECORD_FILE, METRICS_FILE, TERMS_FILE)] if run else []
        return [*self.files, *images, *spec.files(), *of_the_run]


def read_as_trained(record: Record, config: TrainConfig) -> ReadOptions:
    """What `config` says, and else what the adapter's run did."""
    options = read_options(config)
    return replace(
        options,
        prompt=record.prompt if config.prompt is None else config.prompt,
        system=record.usual_system if config.system is None else config.system,
        box_format=config.box_format or record.box_format,
        box_frame=config.box_frame or record.box_frame,
        inherits_box_format=not config.box_format,
        ignore=(*record.ignore, *config.ignore),
        list_answers=config.list_answers or record.list_answers,
        blank_images=config.blank_images or record.blank_images,
        first_option=record.first_option if config.first_option is None else config.first_option,
        preferences=options.preferences or record.algorithm in PAIR_ALGORITHMS,
        trained_with_options=record.shows_options,
        trained_columns=record.columns,
        trained_subset=record.subset,
    )


def with_sampling_settings(settings: Mapping[str, Any], spec: ModelSpec) -> dict[str, Any]:
    """Adds those that decided how the adapter's run read its rows, if it sampled its answers."""
    algorithm = spec.record.algorithm
    if algorithm not in SAMPLING_ALGORITHMS or settings.get("algorithm", algorithm) not in SAMPLING_ALGORITHMS:
        return dict(settings)
    run = run_of(spec.adapter.folder) if spec.adapter else None
    recorded = run[1].config if run else {}
    rewards = {name: recorded.get(name, getattr(TrainConfig(), name)) for name in _REWARD_SETTINGS}
    reserved = recorded.get("max_completion_length", 1)  # with no run to ask, the prompt must fit
    return {**rewards, "algorithm": algorithm, "max_completion_length": reserved, **settings}


def held_out(spec: ModelSpec, data: Any, settings: Mapping[str, Any], validation: bool = True) -> HeldOut:
    """Of `data`, or if that is None, of the adapter's run. `settings` are fields of TrainConfig."""
    spec.require_answers()
    if data is not None:
        config = TrainConfig(**with_sampling_settings(settings, spec))
        return HeldOut(
            *load_held_out(data, spec.encoder, config, read_as_trained(spec.record, config), validation), config
        )
    folder, record = recorded_run(spec)
    splits, config = read_again(record, spec, settings)
    if data_digest(splits.validation, config) != (record.identity or {})["validation data"]:
        raise InputError(
            f"{record.data} does not give the rows that the run in {folder} held out: the data has changed, or the "
            "validation rows were passed in Python. Give the held-out rows with --data."
        )
    return HeldOut(splits.validation, splits.files, config)


def recorded_run(spec: ModelSpec) -> tuple[Path, RunRecord]:
    """The adapter's run, if it names its data."""
    run = run_of(spec.adapter.folder) if spec.adapter else None
    if run is None or run[1].data is None:
        adapter = spec.adapter.folder if spec.adapter else "This model"
        raise InputError(f"{adapter} does not record a data file to take its rows from. Give --data.")
    return run


def read_again(record: RunRecord, spec: ModelSpec, settings: Mapping[str, Any]) -> tuple[Splits, TrainConfig]:
    """A run's data as it is now, for the model of `spec`."""
    recorded = record.settings()
    data = recorded.pop("data")
    ignored = (*recorded.get("ignore", ()), *settings.get("ignore", ()))
    config = replace(TrainConfig(**recorded | dict(settings)), ignore=ignored)
    return load_splits(data, None, spec.encoder, config, spec.record.prompt), config

"""Finds a stored run's rows: what it trained on, what it held out, and the split that it continues with."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from ..config import TrainConfig
from ..errors import DoubtError, InputError
from ..loader import ModelSpec
from ..migrations import held_out_by_position, old_held_out, restore_template_day
from ..models.tensors import sample_digest
from ..preprocessing.loading import LoadedData, RunData, load_data
from ..preprocessing.splits import Splits, assembled, divide
from ..preprocessing.trained_on import TrainedOn, read_trained_on
from ..system.files import RECORD_FILE
from .adapters import open_adapter, run_of
from .identity import DEFAULT_PARENT, TEACHER, data_identity, differences, start_identity, teacher_digest
from .record import RunRecord, read_record
from .rounds import Round

_UNKNOWN = TrainedOn(is_complete=False)


class BegunRun(NamedTuple):
    folder: Path
    record: RunRecord


def trained_on(spec: ModelSpec, at_hand: LoadedData | None = None) -> TrainedOn:
    """Returns what a model has trained on, through its adapter, each adapter before that, and an exported base.

    The data `at_hand` may be that of a run which kept no record of its pictures, in another place.
    """
    if spec.trained_on:
        return spec.trained_on
    own = _of_adapter(spec, at_hand) if spec.adapter else _UNKNOWN if spec.tuning else TrainedOn()
    return own.after(read_trained_on(spec.pretrained.folder) or TrainedOn())


def data_of(record: RunRecord, spec: ModelSpec, settings: Mapping[str, Any]) -> tuple[LoadedData, TrainConfig]:
    """Reads a run's data as it is now, for the model of `spec`."""
    recorded = record.settings()
    data = recorded.pop("data")
    ignored = (*recorded.get("ignore", ()), *settings.get("ignore", ()))
    config = replace(TrainConfig(**recorded | dict(settings)), ignore=ignored)
    return load_data(
        RunData(data), spec.pretrained.folder, spec.example_builder, config, spec.metadata.prompt, is_trusted=True
    ), config


def split_for_run(
    spec: ModelSpec,
    config: TrainConfig,
    load: Callable[..., LoadedData],
    previous: Round | None = None,
    teacher: ModelSpec | None = None,
) -> tuple[Splits, list[BegunRun]]:
    """Splits the rows for a run that starts from `spec`. A run that has begun keeps its split.

    A run that updates a `previous` one holds out what that held out, and nothing that it trained on. What a
    `teacher` trained on counts as trained on too, since it passes on what it learned.

    It also returns the stored runs that have this start and this split, one of which may be the run itself.
    """
    taught_by = teacher and teacher_digest(teacher)
    begun = [run for run in _begun(spec, config) if (run.record.identity or {}).get(TEACHER) == taught_by]
    restore_template_day([record.summary for _, record in begun], spec.example_builder.renderer)
    try:
        data, doubt = load(), None
    except DoubtError as error:
        if not begun:
            raise
        data, doubt = load(is_trusted=True), error
    for folder, _ in begun:
        for splits in _splits_of(folder, spec, config, data, teacher):
            digests = data_identity(splits, config).items()
            if alike := [run for run in begun if digests <= (run.record.identity or {}).items()]:
                return splits, alike
    if doubt:
        raise doubt
    earlier = trained_on(spec, data).after(trained_on(teacher) if teacher else TrainedOn())
    if previous:
        earlier = _of_adapter(replace(spec, adapter=open_adapter(previous.folder)), data).after(earlier)
    return divide(data, config, earlier), []


def _begun(spec: ModelSpec, config: TrainConfig) -> Iterator[BegunRun]:
    """Yields the runs that this one may be continuing. The default folder's name follows from the split."""
    if config.overwrite:
        return
    named = Path(config.output_path).expanduser() if config.output_path else None
    start = cache(partial(start_identity, spec, config))  # which reads weights, and is seldom needed
    for folder in [named] if named else sorted(DEFAULT_PARENT.glob("*/")):
        record = None
        with suppress(InputError, OSError):  # the run says so later, if the folder is its own
            record = read_record(folder / RECORD_FILE)
        if record is None or record.identity is None:
            continue
        spec.pretrained.keep_recorded_digest(record.identity.get("model"))
        if named or not (record.config["output_path"] or _starts_otherwise(record, start(), config)):
            yield BegunRun(folder, record)


def _starts_otherwise(record: RunRecord, own: Mapping[str, Any], config: TrainConfig) -> bool:
    theirs = {name: value for name, value in (record.identity or {}).items() if name in own or name in vars(config)}
    return bool(differences(theirs, {**own, **kept_defaults(record, config)}))


def kept_defaults(record: RunRecord, config: TrainConfig) -> dict[str, Any]:
    """Returns what a run chose for the settings that were left to it, and that `config` leaves too."""
    return {name: record.config[name] for name in record.defaulted if getattr(config, name) is None}


def _splits_of(
    folder: Path, spec: ModelSpec, config: TrainConfig, data: LoadedData, teacher: ModelSpec | None
) -> Iterator[Splits]:
    stored = read_trained_on(folder)
    if stored:
        with suppress(InputError):
            yield divide(data, config, stored)
    if not teacher:  # runs that were split by position had none
        yield _divided_by_position(data, config, stored or trained_on(spec))


def _of_adapter(spec: ModelSpec, at_hand: LoadedData | None = None) -> TrainedOn:
    assert spec.adapter
    if stored := read_trained_on(spec.adapter.folder):
        return stored
    folder, record = run_of(spec.adapter.folder) or (None, None)
    if folder is None or record is None:
        return _UNKNOWN
    if stored := read_trained_on(folder):
        return stored
    own, config = _UNKNOWN, TrainConfig(**{name: value for name, value in record.settings().items() if name != "data"})
    with suppress(InputError):
        if record.data is not None:
            own = _recovered(folder, record, *data_of(record, replace(spec, metadata=spec.adapter.metadata), {}))
    if at_hand and not own.is_complete and (found := _recovered(folder, record, at_hand, config)).is_complete:
        own = found
    return own.after(_of_start(folder, record, spec)) if config.adapter_path else own


def _divided_by_position(data: LoadedData, config: TrainConfig, earlier: TrainedOn) -> Splits:
    return assembled(data, held_out_by_position([source.rows for source in data.undivided], config), (), earlier)


def _recovered(folder: Path, record: RunRecord, data: LoadedData, config: TrainConfig) -> TrainedOn:
    """Works out what a run with no `trained_on.json` trained on, from its data as that is now."""
    splits = _divided_by_position(data, config, TrainedOn())
    known = old_held_out(folder, record.identity or {}, data_identity(splits, config), splits.validation, data.examples)
    if known is None:
        return splits.trained_on
    return replace(assembled(data, known, (), TrainedOn()).trained_on, is_complete=False)


def _of_start(folder: Path, record: RunRecord, spec: ModelSpec) -> TrainedOn:
    """Returns what a run's starting adapter trained on. Its path is as typed, so it is sought from several folders."""
    for place in (Path(), *folder.parents):
        path = place / Path(record.config["adapter_path"]).expanduser()
        with suppress(InputError):
            files = open_adapter(path)
            is_same = sample_digest([files.weights_file]) == (record.identity or {})["starting adapter"]
            if is_same and files.folder.resolve() != folder:
                return _of_adapter(replace(spec, adapter=files))
    return _UNKNOWN

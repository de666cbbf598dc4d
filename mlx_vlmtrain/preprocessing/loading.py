"""This module reads and checks every source of a run or an evaluation, and stops at bad rows.

`load_data` does that for training, and `load_held_out` for scoring. Each source is read under the run's settings and
its own, and its rows are then built into examples.
"""

import tempfile
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import xxhash

from ..adapters.adapter_file import AdapterMetadata
from ..config import TrainConfig, cache_folder, has_own_rewards, rewards_need_answers
from ..data.conversation import NO_ANSWER, BadRow, Conversation
from ..data.example import Example
from ..data.example_builder import ExampleBuilder
from ..errors import DoubtError, InputError
from ..ingest import Purpose, ReadOptions, RowKind, Source, Used, read
from ..objectives import objective_named
from ..objectives.base import Objective
from ..sources import DataSource, as_sources, own_settings, source_names
from ..system.cache import make_cache_folder
from ..system.console import counted, warn
from ..system.files import replacing
from .prepare import Prepared, count_rows, describe_bad_rows, prepare, tell_apart

# A source's own value for one of these gets a warning if no row needed it.
_MAY_BE_IDLE = ("prompt", "system", "box_format", "box_frame", "list_answers", "blank_images", "first_option")


@dataclass(frozen=True, eq=False)
class LoadedSource:
    """Holds the examples of one source, and its weight in the mix."""

    name: str
    description: str
    weight: float
    is_classes: bool  # its answers are the names of folders
    rows: list[list[Example]]  # one example each, or one for each of its questions
    validation: list[Example] | None  # if the data has its own


@dataclass(frozen=True)
class LoadedData:
    """Holds a run's examples, before any are held out for validation."""

    name: str
    sources: list[LoadedSource]
    validation: list[Example] | None  # the validation data that was given for all sources
    validation_names: list[str]
    skipped: int  # the number of bad rows
    changes: Counter[str]
    files: list[Path]  # the files that were read
    used_options: frozenset[Used]
    warnings: list[str]

    @property
    def examples(self) -> list[Example]:
        training = [example for source in self.sources for row in source.rows for example in row]
        validation = [example for source in self.sources for example in source.validation or ()]
        return [*training, *validation, *(self.validation or ())]

    @property
    def undivided(self) -> list[LoadedSource]:
        """Returns the sources that came with no validation data, so that some of their rows have to be held out."""
        return [source for source in self.sources if self.validation is None and source.validation is None]


@dataclass(eq=False, repr=False)
class RunData:
    """Holds the data that a run was given, and keeps what it reads, so that other runs need not read it again.

    A run that asks with other settings gets another reading, or other examples, and the earlier ones stay as they are.
    """

    data: Any
    val_data: Any = None
    _readings: list[tuple[Any, tuple[list[Source], Source | None]]] = field(default_factory=list, init=False)
    _prepared: dict[Hashable, Prepared] = field(default_factory=dict, init=False)

    def read(self, options: ReadOptions, config: TrainConfig) -> tuple[list[Source], Source | None]:
        """Returns each source, and the validation data that they have in common."""
        keeps_guesses = config.unchecked == "skip"  # which leaves their rows out
        key = options, config.val_data, bool(config.teacher) and (keeps_guesses,)
        for earlier, reading in self._readings:
            if earlier == key:
                return reading
        given, val_data = as_sources(self.data), config.val_data if self.val_data is None else self.val_data
        sources = [read_source(item, name, options, len(given) > 1) for item, name in zip(given, source_names(given))]
        common = None if val_data is None else read(val_data, replace(options, split=None), validation=True)
        if config.teacher:
            sources = [_for_teacher(source, keeps_guesses, bool(item.val_data)) for item, source in zip(given, sources)]
        self._readings.append((key, (sources, common)))
        return sources, common

    def prepare(self, source: Source, model: Path, builder: ExampleBuilder, config: TrainConfig) -> Prepared:
        """Returns the examples of a source that `read` gave, for the model in that folder."""
        budgets = builder.max_seq_length, builder.max_image_tokens, builder.videos, config.max_completion_length
        key = id(source.rows), model, builder.renderer.template.day, budgets, config.thinking
        if key not in self._prepared:
            self._prepared[key] = _prepare(source, builder, config)
        return self._prepared[key]


def load_data(
    data: RunData,
    model: Path,
    example_builder: ExampleBuilder,
    config: TrainConfig,
    trained_prompt: str | None,
    kept_fields: Sequence[str] = (),
    is_trusted: bool = False,
) -> LoadedData:
    """Reads and checks all of a run's rows, for the model in the folder `model`."""
    if data.val_data is not None and config.val_fraction:
        raise InputError("val_data and val_fraction both choose validation rows. Give one of them.")
    kept_fields = (*kept_fields, *objective_named(config.algorithm).fields)
    options = replace(
        read_options(config), trained_prompt=trained_prompt, kept_fields=kept_fields, is_trusted=is_trusted
    )
    given, cache_dir = as_sources(data.data), cache_folder(config)
    names = source_names(given)
    sources, common = data.read(options, config)
    if common or config.val_fraction is not None:
        sources = [
            source if item.val_data else replace(source, validation=None) for item, source in zip(given, sources)
        ]
    everything = [*sources, *filter(None, (*(source.validation for source in sources), common))]
    _require_use(config, everything)
    _require_classes(sources, common)
    if not is_trusted:
        _require_boxes(sources)

    prepared = {id(source): data.prepare(source, model, example_builder, config) for source in everything}
    for source in everything[len(sources) :]:
        tell_apart(prepared[id(sources[0])], prepared[id(source)])
    _report(list(prepared.values()), config.skip_bad_rows, cache_dir)
    changes = sum((part.changes for part in prepared.values()), Counter[str]())
    if changes["resized_text_boxes"] and not (is_trusted or sources[0].unused_inputs.is_ignored("written-boxes")):
        raise DoubtError(
            f"Boxes are written as text in {counted(changes['resized_text_boxes'], 'row')} whose pictures are resized. "
            "This model counts in pixels of the resized picture, so they would be trained in the wrong places. Fix: "
            "give them as `boxes` and `labels`, which are converted; or if they are meant, give --ignore written-boxes."
        )

    def examples_of(source: Source | None) -> list[Example] | None:
        return prepared[id(source)].examples if source else None

    return LoadedData(
        name=sources[0].name if len(sources) == 1 else " + ".join(names),
        sources=[
            LoadedSource(
                name, own.description, item.weight, own.is_classes, prepared[id(own)].rows, examples_of(own.validation)
            )
            for item, name, own in zip(given, names, sources)
        ],
        validation=examples_of(common),
        validation_names=[source.name for source in everything[len(sources) :]],
        skipped=sum(count_rows(part.bad) for part in prepared.values()),
        changes=changes,
        files=[file for source in everything for file in source.files],
        used_options=frozenset(name for source in everything for name in source.used_options),
        warnings=_warnings(everything),
    )


def load_held_out(
    data: Any, example_builder: ExampleBuilder, config: TrainConfig, options: ReadOptions, validation: bool = True
) -> tuple[list[Example], Sequence[Path]]:
    """Returns the examples that are only to be scored, and their files.

    With `validation`, data that has splits gives its held-out one.
    """
    given, options = as_sources(data), replace(options, purpose=Purpose.EVALUATE)
    sources = [
        read_source(item, name, options, len(given) > 1, validation) for item, name in zip(given, source_names(given))
    ]
    parts = [_prepare(source, example_builder, config) for source in sources]
    _report(parts, config.skip_bad_rows, cache_folder(config))
    for warning in _warnings(sources):
        warn(warning)
    if dropped := sum(part.changes["dropped_exchanges"] for part in parts):
        warn(f"Dropped {counted(dropped, 'exchange')} to fit {example_builder.max_seq_length} tokens.")
    return [example for part in parts for example in part.examples], [file for item in sources for file in item.files]


def read_options(config: TrainConfig) -> ReadOptions:
    shared = {name: value for name, value in vars(config).items() if name in ReadOptions.__dataclass_fields__}
    return ReadOptions(
        **shared,
        row_kind=_row_kind(objective_named(config.algorithm)),
        guesses_answer=rewards_need_answers(config),
        passes_columns=has_own_rewards(config),
        unpack_dir=cache_folder(config),
    )


def _row_kind(objective: type[Objective]) -> RowKind:
    if objective.needs_pairs:
        return RowKind.REWARD if objective.trains_reward_model else RowKind.PREFERENCE
    return RowKind.PROMPT_ONLY if objective.reads_prompts() else RowKind.SUPERVISED


def read_as_trained(metadata: AdapterMetadata, config: TrainConfig) -> ReadOptions:
    """Returns the options that `config` gives, and for the rest those with which the adapter's run read its data."""
    options = read_options(config)
    learned_from_pairs = options.row_kind is RowKind.SUPERVISED and metadata.objective.needs_pairs
    return replace(
        options,
        prompt=metadata.prompt if config.prompt is None else config.prompt,
        system=metadata.usual_system if config.system is None else config.system,
        box_format=config.box_format or metadata.box_format,
        box_frame=config.box_frame or metadata.box_frame,
        inherits_box_format=not config.box_format,
        ignore=(*metadata.ignore, *config.ignore),
        list_answers=config.list_answers or metadata.list_answers,
        blank_images=config.blank_images or metadata.blank_images,
        first_option=metadata.first_option if config.first_option is None else config.first_option,
        row_kind=RowKind.PREFERENCE if learned_from_pairs else options.row_kind,
        trained_with_options=metadata.shows_options,
        trained_columns=metadata.columns,
        trained_subset=metadata.subset,
    )


def read_source(given: DataSource, name: str, options: ReadOptions, is_mixed: bool, validation: bool = False) -> Source:
    """Reads one source, whose own settings override `options`. `is_mixed` says that the run has other sources too.

    The result's `used_options` leave out the source's own settings, so they say which of the run's were needed.
    """
    own = {key: value for key, value in own_settings(given).items() if key in ReadOptions.__dataclass_fields__}
    if is_mixed:  # the run's columns and box format are for whichever sources have a use for them
        columns = {**options.trained_columns, **options.columns}
        options = replace(options, columns={}, trained_columns=columns, inherits_box_format="box_format" not in own)
    own_and_shared: dict[str, Any] = {
        "columns": {**options.columns, **given.columns},
        "ignore": (*options.ignore, *given.ignore),
    }
    options = replace(options, **own | own_and_shared)
    try:
        source = read(given.data, options, validation=validation)
        if given.val_data:
            source.validation = read(given.val_data, replace(options, split=None), validation=True)
    except InputError as error:
        if not is_mixed or name in str(error):
            raise
        raise InputError(f"In the source {name}: {error}") from error
    for setting in _MAY_BE_IDLE:
        if own.get(setting) and setting not in source.used_options:
            source.unused_inputs.remark(f"The {setting} of the source {name} has no effect.")
    for part in filter(None, (source, source.validation)):
        part.used_options = part.used_options.difference(own)
        if is_mixed:
            _name_places(part, name)
    return source


def _for_teacher(source: Source, keeps_guesses: bool, keeps_validation: bool = False) -> Source:
    """Takes away the answers that a teacher is to give instead: a model's guesses, or all with `--ignore answers`."""
    ignores_all = source.unused_inputs.is_ignored("answers")

    def asked(row: Conversation) -> Conversation:
        if keeps_guesses if row.is_unchecked else not ignores_all:
            return row
        turns, annotation = (*row.turns[:-1], NO_ANSWER), None if row.answer_is_boxes else row.annotation
        return replace(row, turns=turns, other_answers=(), annotation=annotation, is_unchecked=False)

    validation = source.validation
    if validation and not keeps_validation:
        validation = _for_teacher(validation, keeps_guesses)
    rows, is_classes = list(map(asked, source.rows)), source.is_classes and not ignores_all
    return replace(source, rows=rows, is_classes=is_classes, validation=validation)


def _name_places(source: Source, name: str) -> None:
    """Puts the source's name before each row's place, since two sources may each have a train.jsonl."""
    source.rows = [row if row.where.file == name else replace(row, where=row.where.within(name)) for row in source.rows]
    source.bad = [row if row.where.file == name else replace(row, where=row.where.within(name)) for row in source.bad]


def _prepare(source: Source, example_builder: ExampleBuilder, config: TrainConfig) -> Prepared:
    is_sampled = objective_named(config.algorithm).reads_prompts()
    reserved = config.max_completion_length if is_sampled else 0
    thinking = is_sampled and config.thinking
    return prepare(
        source, example_builder, cache_folder(config), by_question=is_sampled, reserved=reserved, thinking=thinking
    )


def _require_use(config: TrainConfig, sources: Sequence[Source]) -> None:
    """Raises if no row needed --box-format or a role of --columns, since the run would learn something else."""
    used = {name for source in sources for name in source.used_options}
    if not any(source.rows for source in sources):  # the report of bad rows says more
        return
    if config.box_format and Used.BOX_FORMAT not in used:
        raise InputError(
            f"--box-format is {config.box_format}, but no row's answer is boxes. {sources[0].name} is read as: "
            f"{sources[0].description}. Fix: name their column with --columns boxes=NAME, or leave out --box-format."
        )
    for role, column in config.columns.items():
        if not any(role in source.used_roles for source in sources):
            raise InputError(
                f"No source has a column {column!r} for --columns {role}. Fix: correct it, or leave it out."
            )


def _require_classes(sources: Sequence[Source], common: Source | None) -> None:
    """Raises if training has class folders and validation has no answers, which is how one lone folder is read."""
    for source in (source for source in sources if source.is_classes):
        held = source.validation or common
        if held and held.rows and not any(row.is_answered for row in held.rows):
            raise InputError(
                f"{held.name} has no answers, though {source.name} has a folder for each class: one folder alone is "
                "not read as a class. Fix: give validation pictures of two classes or more, each in its folder."
            )


def _require_boxes(sources: Sequence[Source]) -> None:
    """Raises if no picture has a box, as when a tool's labels for whole pictures were taken for empty ones."""
    annotations = [row.annotation for source in sources for row in source.rows if row.annotation]
    if annotations and not any(own.boxes or own.crowds for own in annotations):
        source = next(source for source in sources if any(row.annotation for row in source.rows))
        raise DoubtError(
            f"No picture in {source.name} has a box, so the model would only learn to find none. It is read as: "
            f"{source.description}. Fix: export the labels again with their boxes, or if they are for whole "
            "pictures, give them as a CSV file with the columns image and answer."
        )


def _warnings(sources: Sequence[Source]) -> list[str]:
    return list(dict.fromkeys(warning for source in sources for warning in source.unused_inputs.warnings()))


def _report(parts: list[Prepared], skip_bad_rows: bool, cache_dir: Path | None) -> None:
    """Raises with the report of bad rows. It only warns if they may be skipped, and other rows remain."""
    bad = [row for part in parts for row in part.bad]
    report = f"{describe_bad_rows(bad)}\n{_save_list(bad, cache_dir)}\n" if bad else ""
    for part in parts:
        if not part.rows:
            raise InputError(f"{report}No row of {part.name} is left to use. Give at least one sound row.")
    if bad and not skip_bad_rows:
        raise InputError(f"{report}Correct them, or train on the rest with --skip-bad-rows.")
    if bad:
        warn(f"{report}Left out {counted(count_rows(bad), 'bad row')}.")


def _save_list(bad: list[BadRow], cache_dir: Path | None) -> str:
    """Saves the list of bad rows, and returns a sentence that says where.

    It goes in the cache, since a failed check should not create the run's folder.
    """
    text = "".join(f"{row}\n" for row in bad).encode(errors="backslashreplace")
    file = (cache_dir or Path(tempfile.gettempdir())) / f"bad-rows-{xxhash.xxh3_64_hexdigest(text)[:8]}.txt"
    try:
        make_cache_folder(file.parent)
        with replacing(file) as scratch:
            scratch.write_bytes(text)
    except OSError as error:  # this must not hide the report itself
        return f"The whole list cannot be written to {file} ({error.strerror}). Give another --cache-dir."
    return f"The whole list is in {file}"

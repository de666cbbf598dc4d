"""Builds a review from the user's arguments, and from what the labels file's journal remembers of the last time."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from ..adapters.adapter_file import AdapterMetadata
from ..api.model import load, spec_of
from ..config import StrPath, TrainConfig, changed_settings
from ..errors import InputError
from ..inference.constraints import OutputConstraint
from ..preprocessing.loading import read_options
from ..preprocessing.trained_on import TrainedOn, read_trained_on
from ..runs.identity import DEFAULT_PARENT
from ..runs.rounds import Round
from ..system.console import counted, warn
from ..system.files import is_same_file, remove_scratch
from ..system.journal import Journal, opened_journal
from ..unused_inputs import UnusedInputs
from .assistant import Assistant
from .existing import adopted_labels, are_labels, trained_items
from .items import NO_BOXES, Data, read_data
from .label_table import LabelTable, is_ours
from .labelling import Labelling
from .labels import Labels
from .queue import Queue
from .task import Task, choose_task
from .training import Training
from .training_worker import Job, trains_on
from .views import Views

DEFAULT_MODEL = "smolvlm"  # the smallest download
_REMEMBERED = ("columns", "ignore", "image_root", "encoding", "system")
_OF_THE_DATA = ("columns", "image_root", "encoding", "subset", "split", "prompt")  # and not of the labels file


@contextmanager
def opened_review(
    data: StrPath,
    labels: StrPath | None,
    model: StrPath | None,
    adapter_path: StrPath | None,
    constraint: OutputConstraint,
    config: TrainConfig,
) -> Iterator[Views]:
    """Locks the labels file, and keeps the model's processes going for as long as the block runs."""
    path, notices = _absolute(data), list[str]()
    file = _labels_file(path, labels)

    def notify(text: str) -> None:
        warn(text)
        notices.append(text)

    with _journal_of(file) as journal:
        config = _with_remembered(config, journal)
        if is_ours(file) and is_same_file(path, file):  # it has been written again, in our columns and as UTF-8
            config = replace(config, columns={}, encoding=None)
        name, adapter, metadata = _model(model, adapter_path, config, journal)
        known = (adapter and read_trained_on(Path(adapter))) or TrainedOn()
        labelling = _labelling(
            read_data(path, file, config), file, journal, constraint, config, metadata, known, notify
        )
        journal.put("model", [name, adapter])
        journal.put("reading", {key: getattr(config, key) for key in _REMEMBERED})
        settings = {key: value for key, value in changed_settings(config).items() if key not in _OF_THE_DATA}
        settings |= {"system": metadata.usual_system} if metadata.usual_system and not config.system else {}
        job = Job(
            file, path, _first_round(file, name, adapter, journal), name, adapter, settings, _reading_flags(config)
        )
        with (
            closing(Assistant(labelling, config)) as assistant,
            closing(Training(job, labelling, assistant, journal, metadata)) as training,
        ):
            later_pages = not UnusedInputs(config.ignore).is_ignored("pages")
            yield Views(labelling, assistant, training, name or "", notices, later_pages)


def _labelling(
    data: Data,
    file: Path,
    journal: Journal,
    constraint: OutputConstraint,
    config: TrainConfig,
    metadata: AdapterMetadata,
    known: TrainedOn,
    notify: Callable[[str], None],
) -> Labelling:
    stored = Task(**journal.get("task")) if journal.get("task") else None
    if journal.get("keys have questions") not in (None, data.keys.with_question):  # so its rows are known by other keys
        for name in (*journal.keys("row "), *journal.keys("step ")):
            journal.put(name, None)
    journal.put("keys have questions", data.keys.with_question)
    fields = list((constraint.schema or {}).get("properties", ()))
    labels = Labels(LabelTable(file, data.keys, data.path, read_options(config), fields), journal, notify)
    if not are_labels(data, constraint, stored, metadata):
        data = replace(data, existing={}, are_classes=False)
    asked = [label.question for label in labels.rows.values() if label.answer and label.question]
    if config.prompt and asked and config.prompt.strip() not in asked and not data.keys.with_question:
        raise InputError(
            f"The labels in {file} answer {asked[0]!r}. Leave out --prompt and change the question on the page, or "
            "give another --labels."
        )
    new = {key: own for key, own in data.existing.items() if key not in labels.rows and not own.is_guess}
    new = (
        {key: own._replace(answer=stored.renamed(own.answer) or own.answer) for key, own in new.items()}
        if stored
        else new
    )
    answers = [*labels.answers().values(), *(own.answer for own in new.values())]
    guesses = [own.answer for own in data.existing.values() if own.is_guess]
    questions, are_classes = asked or [item.question for item in data.items], data.are_classes or labels.are_classes
    task = choose_task(config.prompt, constraint, stored, metadata, questions, answers, guesses, are_classes)
    task.form  # noqa: B018 (which refuses a schema that is not valid)

    for warning in data.warnings:
        notify(warning)
    if others := len(labels.answers().keys() - {item.key for item in data.items}):
        notify(
            f"{counted(others, 'row')} of {file.name} repeat a picture, or name one that is not in {data.path}. They "
            "are kept and trained on, but not shown."
        )
    if new:
        origin = "the names of its folders" if data.are_classes else "its files"
        notify(
            f"{data.path.name} has {counted(len(new), 'label')} in {origin}, such as "
            f"{next(iter(new.values())).answer[:40]!r}. If those are not labels, start again with --ignore answers."
        )
    trained = trained_items(data, known)
    if trained and len(trained) == len(data.items):
        notify("The adapter has trained on all these pictures, so none can give it a true score. Add some new ones.")
    labelling = Labelling(data, labels, task, journal, Queue(data.items, trained, metadata.objective.needs_teacher))
    labelling.adopt(adopted_labels(data, new, known))
    return labelling


def _absolute(path: StrPath) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def _labels_file(data: Path, given: StrPath | None) -> Path:
    if not data.exists():
        raise InputError(f"{data} does not exist. Give --data a folder of pictures, or a table that names them.")
    path = _absolute(given) if given else data.parent / f"{data.name if data.is_dir() else data.stem}-labels.csv"
    if path.suffix.lower() != ".csv" or path.is_dir():
        raise InputError(f"--labels {path} is not a .csv file. Give labels in any other form as --data.")
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"{path} cannot be written. Give --labels a file in a folder that exists, and is yours.")
    return path


@contextmanager
def _journal_of(labels: Path) -> Iterator[Journal]:
    path = labels.resolve().with_name(f".{labels.resolve().name}.review")
    with opened_journal(path, f"reviewing {labels}") as journal:
        remove_scratch(path.parent, [labels.resolve().name])
        if journal.keys("row ") and not labels.exists():  # whoever removed it means to start again
            model, starts = journal.get("model"), journal.get("starts") or 1
            journal.clear()
            journal.put("model", model if model and not model[1] else None)
            journal.put("starts", starts + 1)
        try:
            yield journal
        finally:
            if not (journal.get("model") or journal.get("starts")):  # it was refused, and leaves nothing behind
                path.unlink(missing_ok=True)


def _with_remembered(config: TrainConfig, journal: Journal) -> TrainConfig:
    """Reads the data as it was read the last time, except where the flags say otherwise."""
    earlier = {name: value for name, value in (journal.get("reading") or {}).items() if not getattr(config, name)}
    config = replace(config, **earlier)
    return replace(config, image_root=config.image_root and str(_absolute(config.image_root)))


def _reading_flags(config: TrainConfig) -> list[str]:
    columns = [f"{role}={column}" for role, column in config.columns.items() if role != "answer"]
    given = {"--encoding": config.encoding, "--image-root": config.image_root}
    return ["--columns", *columns] * bool(columns) + [str(word) for pair in given.items() if pair[1] for word in pair]


def _model(
    model: StrPath | None, adapter_path: StrPath | None, config: TrainConfig, journal: Journal
) -> tuple[str | None, str | None, AdapterMetadata]:
    """Returns the model, the adapter and their metadata. The default model is not fetched here, as that takes time."""
    name, adapter = (model, adapter_path) if model or adapter_path else journal.get("model") or (DEFAULT_MODEL, None)
    if name == DEFAULT_MODEL and not adapter:
        return DEFAULT_MODEL, None, AdapterMetadata()
    spec = spec_of(load(name, adapter, ignore=config.ignore, lazy=True))
    spec.require_answers()
    if spec.metadata.answers_are_boxes:
        raise InputError(f"This model answers with boxes, and {NO_BOXES}")
    base = os.fsdecode(_absolute(name) if _absolute(name).is_dir() else name) if name else None
    return base, str(_absolute(spec.adapter.folder)) if spec.adapter else None, spec.saved


def _first_round(labels: Path, model: str | None, adapter: str | None, journal: Journal) -> Path:
    """Returns the folder that the rounds follow from. An adapter that is one of them needs no new one."""
    run, starts = Round.at(Path(adapter)) if adapter else None, journal.get("starts") or ""
    if run and run.is_finished and trains_on(run, labels):
        return run.folder
    return labels.parent / DEFAULT_PARENT / f"{labels.stem}{starts}-{Path(adapter or model or '').name}"

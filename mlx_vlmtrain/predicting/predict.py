"""Runs `predict` from its arguments to its file. It refuses all that it can before the weights load."""

import json
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ..config import StrPath, TrainConfig, cache_folder
from ..data.conversation import Conversation
from ..errors import InputError
from ..inference.constraints import OutputConstraint
from ..inference.decoding import GREEDY, Decoding
from ..inference.generator import Generator
from ..ingest.questions import Row, read_questions
from ..loader import LoadedModel, ModelSpec
from ..media.image_sources import FileImage, RemoteImage, Video
from ..preprocessing.loading import read_as_trained
from ..preprocessing.prepare import inspected, page_by_page
from ..results import originals
from ..spelling import respelled
from ..system.console import counted, say, warn
from ..system.files import check_output, journal_of
from ..system.journal import Journal, digest_of, opened_journal
from ..unused_inputs import UnusedInputs
from .label_studio import TasksFile, require_pictures
from .output import SUFFIXES, ResultsFile
from .predictors import Predictor, Result, RewardPredictor


def predict(
    spec: ModelSpec,
    load: Callable[[], LoadedModel],
    data: Any,
    output_path: StrPath | None,
    config: TrainConfig,
    *,
    constraint: OutputConstraint | None,
    max_tokens: int,
    thinking: bool | None,
    per_page: bool,
    decoding: Decoding,
) -> Iterator[Result]:
    """Yields each row's result, and writes it to `output_path` if there is one.

    With `thinking` None, the model thinks if its training answers did. With `constraint` None, answers keep to
    the schema or the classes of its run. `config.overwrite` starts the file afresh.
    """
    thinking = spec.metadata.answers_think if thinking is None else thinking
    path = None if output_path is None else Path(output_path).expanduser()
    as_tasks = path is not None and path.suffix.lower() == ".json"
    has_other_answers = spec.metadata.algorithm and not spec.metadata.answers_are_boxes
    if path and path.suffix.lower() not in SUFFIXES and (has_other_answers or not as_tasks):
        raise InputError(
            f"--output-path {path} names no format for these answers. End it with .csv or .jsonl; .json is for boxes, "
            "as Label Studio's pre-annotations."
        )
    options = read_as_trained(spec.metadata, config)
    options = replace(options, prompt=options.prompt or spec.metadata.question)
    if path and journal_of(path).exists():  # in the data's folder, an edited file would be taken for its table
        options = replace(options, ignore=(*options.ignore, path.name))
    rows, files, warnings = read_questions(data, options, to_judge=spec.metadata.is_reward_model)
    for warning in warnings:
        warn(warning)
    later_pages = not UnusedInputs(options.ignore).is_ignored("pages")
    if per_page:
        rows = list(page_by_page(rows, cache_folder(config)))
    images = [image for row in rows if isinstance(row, Conversation) for image in row.images]
    if as_tasks:
        require_pictures(row for row in rows if isinstance(row, Conversation))
    if path:
        pictures = (Path(file.name) for image in images for file in image.files)
        check_output(path, [*files, *pictures, *spec.files()], "--output-path")
    if constraint is None:
        constraint = OutputConstraint.remembered(spec.metadata, (row for row in rows if isinstance(row, Conversation)))
        if str(constraint):
            say(respelled(f"Answers keep to the run's {constraint}. To free them, give --unconstrained."))
    predictor: Predictor | RewardPredictor
    if not spec.metadata.is_reward_model:
        generator = Generator(
            spec.example_builder, constraint, max_tokens, config.max_memory_gb, spec.has_trained_budgets, decoding
        )
        predictor = Predictor(generator, thinking, spec.metadata.answers_are_boxes or as_tasks, as_tasks)
    elif decoding != GREEDY:
        given = [name for name, _ in sorted(decoding.by_flag().items() - GREEDY.by_flag().items())]
        raise InputError(f"A reward model scores the rows' own answers, and draws none. Drop {' and '.join(given)}.")
    elif constraint == OutputConstraint():
        predictor = RewardPredictor(spec.example_builder, config.max_memory_gb)
    else:
        raise InputError("A reward model scores the rows' own answers. Drop --json-schema and --choices.")
    settings: dict[str, Any] = {
        "--split": options.split,
        "--prompt": options.prompt,
        "--system": options.system,
        "--max-image-tokens": spec.example_builder.max_image_tokens,
        "--max-tokens": max_tokens,
        "--json-schema": json.dumps(constraint.schema),  # as text, since the order of its keys counts
        "--choices": list(constraint.choices),
        "--thinking": thinking,
        "--per-page": per_page,
        **decoding.by_flag(),
    }
    if any(isinstance(image, Video) for image in images):
        settings |= {
            "--video-fps": spec.example_builder.videos.fps,
            "--max-video-tokens": spec.example_builder.videos.tokens,
        }

    checks = inspected(rows, cache_folder(config), later_pages, builder=spec.example_builder)
    with _journal(path) as journal, closing(checks):
        keys = originals.keys_of(rows)
        output: ResultsFile | TasksFile | None = None
        if path and as_tasks:
            name = spec.adapter.folder.resolve().name if spec.adapter else Path(spec.pretrained.name).name
            output = TasksFile(path, journal, name, spec.metadata.classes)
        elif path:
            output = ResultsFile(path, journal, keys, spec.metadata.is_reward_model)
        if output and not config.overwrite:
            output.continue_from_file()
            _require_every_row(journal, rows, output.path)
        checked = chain(list(islice(checks, 1)), checks)  # which starts the threads, to work while the weights load
        model = load()
        if path:
            _continue_or_clear(journal, settings | {"the model": model.digest()}, path, config.overwrite)
        failed = truncated = 0
        results = predictor.results(model.engine.for_inference(), rows, checked, journal)
        for key, row, result in zip(keys, rows, results, strict=True):
            result |= _review_cells(key, row, result, spec.metadata.is_reward_model)
            if output:
                if "answer" in result:
                    journal.put(_identity(row), 1)
                output.add(key, result)
            failed, truncated = failed + ("error" in result), truncated + result.get("truncated", 0)
            yield result
        if output:
            output.finish()
    if failed:
        lacking = "score" if spec.metadata.is_reward_model else "answer"
        warn(f"No {lacking} for {counted(failed, 'row')}; `error` says why. The same command tries again.")
    if truncated:
        warn(f"{counted(truncated, 'answer')} stopped at the limit, and `truncated` says which. Raise --max-tokens.")


def _review_cells(key: str, row: Row, result: Result, is_scored: bool) -> Result:
    """Returns what lets the result be read back as data, with its guesses told from its corrections."""
    original, cells = originals.original_of(key, row, result), Result()
    if isinstance(row, Conversation):
        if is_scored:  # a reward model only judges the row's own answer
            original["is_guess"] = row.is_unchecked
        if system := originals.system_of(row):
            cells["system"] = system
    return cells | {"checked": False, "original": originals.encoded(original)}


def _continue_or_clear(journal: Journal, settings: dict[str, Any], path: Path, overwrite: bool) -> None:
    earlier = GREEDY.by_flag() | (journal.get("settings") or settings)  # one that does not say how was greedy
    changed = [name for name in settings if earlier.get(name, settings[name]) != settings[name]]
    if changed and path.exists() and not overwrite:
        raise InputError(
            f"{path} was begun with another {' and '.join(name.removeprefix('the ') for name in changed)}, so it "
            "cannot be continued. Give another --output-path, or --overwrite."
        )
    if changed or overwrite:
        path.unlink(missing_ok=True)
        journal.clear()
    if not path.exists():  # its answers can be used again, but none can be lost
        for key in (*journal.keys("row "), *journal.keys("line ")):
            journal.put(key, None)
    journal.put("settings", settings)


def _require_every_row(journal: Journal, rows: list[Row], path: Path) -> None:
    """Refuses to continue a file that answers other rows. It is rewritten from these, so those would be lost."""
    gone = set(journal.keys("row ")) - set(map(_identity, rows))
    if gone and path.exists():
        raise InputError(
            f"{path} has answers for {counted(len(gone), 'row')} that this data or prompt does not give, and they "
            "would be lost. Give another --output-path, or --overwrite."
        )


def _identity(row: Row) -> str:
    """Returns a key from the row's content. Its place would not do, since rows may be added before it."""
    if not isinstance(row, Conversation):
        return ""
    images = [
        image.name if isinstance(image.files[0], FileImage | RemoteImage) else image.stamp() for image in row.images
    ]
    return f"row {digest_of(ascii([images, [turn.text for turn in row.turns]]).encode())}"


@contextmanager
def _journal(path: Path | None) -> Iterator[Journal]:
    with opened_journal(path and journal_of(path), f"writing {path}") as journal:
        try:
            yield journal
        finally:
            if path and not journal.get("settings"):  # it was refused, and leaves nothing beside a user's file
                journal_of(path).unlink(missing_ok=True)

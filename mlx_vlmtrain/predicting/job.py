"""`predict` from its arguments to its file. All that can be refused is refused before the weights load."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..config import StrPath, TrainConfig, cache_folder
from ..data.conversation import Conversation
from ..data.readers.questions import read_questions
from ..errors import InputError
from ..evaluation.asking import Asker, Form
from ..evaluation.held_out import read_as_trained
from ..evaluation.journal import Journal, model_digest, opened_journal
from ..loader import LoadedModel, ModelSpec
from ..system import macos
from ..system.console import counted, warn
from ..system.files import check_output
from ..system.own_files import journal_of
from .labelling import Labeller, Result
from .output import SUFFIXES, Output


def predict(
    spec: ModelSpec,
    load: Callable[[], LoadedModel],
    data: Any,
    output_path: StrPath | None,
    config: TrainConfig,
    asking: tuple[Form, int, bool],
) -> Iterator[Result]:
    """`asking` is the form, the most tokens, and whether to think. `config.overwrite` starts the file afresh."""
    form, max_tokens, thinking = asking
    path = None if output_path is None else Path(output_path).expanduser()
    if path and path.suffix.lower() not in SUFFIXES:
        raise InputError(f"--output-path {path} names no format. End it with .csv or .jsonl.")
    options = read_as_trained(spec.record, config)
    options = replace(options, prompt=options.prompt or spec.record.question)
    rows, files, warnings = read_questions(data, options)
    for warning in warnings:
        warn(warning)
    if path:
        pictures = (Path(image.name) for row in rows if isinstance(row, Conversation) for image in row.images)
        check_output(path, [*files, *pictures, *spec.files()], "--output-path")
    asker = Asker(spec.encoder, form, max_tokens, config.max_memory_gb)
    labeller = Labeller(asker, thinking, spec.record.answers_are_boxes, cache_folder(config))
    settings = {
        "--data": _names(data),
        "--split": options.split,
        "--prompt": options.prompt,
        "--system": options.system,
        "--max-image-tokens": spec.encoder.max_image_tokens,
        "--max-tokens": max_tokens,
        "--json-schema": form.schema,
        "--choices": list(form.choices),
        "--thinking": thinking,
    }

    with opened_journal(path and journal_of(path), f"writing {path}") as journal, macos.awake():
        output = Output(path, journal) if path else None
        if output and not config.overwrite:
            output.require_ours()
        model = load()
        if path:
            _continue_or_clear(journal, settings | {"the model": model_digest(model)}, path, config.overwrite)
        failed = truncated = 0
        for result in labeller.results(model.engine.for_inference(), rows, journal):
            if output:
                output.add(result)
            failed, truncated = failed + ("error" in result), truncated + result.get("truncated", 0)
            yield result
    if failed:
        warn(f"No answer for {counted(failed, 'row')}; `error` says why. The same command tries again.")
    if truncated:
        warn(f"{counted(truncated, 'answer')} stopped at the limit, and `truncated` says which. Raise --max-tokens.")


def _continue_or_clear(journal: Journal, settings: dict[str, Any], path: Path, overwrite: bool) -> None:
    earlier = journal.get("settings") or settings
    changed = [name for name in settings if earlier.get(name) != settings[name]]
    if changed and path.exists() and not overwrite:
        raise InputError(
            f"{path} was begun with another {' and '.join(name.removeprefix('the ') for name in changed)}, so it "
            "cannot be continued. Give another --output-path, or --overwrite."
        )
    if changed or overwrite:
        path.unlink(missing_ok=True)
        journal.clear()
    journal.put("settings", settings)


def _names(data: Any) -> list[str]:
    """Pictures may come and go, so those that are given one by one count as their folder."""
    paths = [
        Path(item)
        for item in (data if isinstance(data, list | tuple) else [data])
        if isinstance(item, str | os.PathLike)
    ]
    return sorted(
        {str(path.expanduser().resolve().parent if paths[1:] else path.expanduser().resolve()) for path in paths}
    )

"""Is the process that trains one round on the labels file, and reports its progress."""

import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from ..api.trainer import Trainer
from ..errors import InputError, TrainingError
from ..objectives import objective_named
from ..runs.identity import DEFAULT_PARENT
from ..runs.rounds import Round
from ..sources import DataSource, as_sources, own_settings
from ..spelling import as_flags
from ..system import signals
from ..system.files import is_same_file
from ..training.callbacks import Callback
from .ordering import MOST_FOR_SCORING
from .processes import parent

# One broken picture must not stop a round. The page shows the warning that it gets.
SETTINGS = {"report_rows": MOST_FOR_SCORING, "skip_bad_rows": True, "keep_checkpoints": 2}


class Job(NamedTuple):
    labels: Path
    data: Path
    folder: Path  # of the first round
    model: str | None
    adapter: str | None  # the one that the page began with
    settings: dict[str, Any]
    reading_flags: Sequence[str] = ()  # with which another command reads `data`


class ProgressSender(Callback):
    def __init__(self, connection: Connection) -> None:
        self._connection, self._steps = connection, 0

    def on_start(self, run: Mapping[str, Any]) -> None:
        self._steps = run["summary"]["updates"]
        self.on_update(run)

    def on_update(self, metrics: Mapping[str, Any]) -> None:
        self._send({"stage": "training", "step": metrics["step"], "steps": self._steps})

    def on_end(self, status: str) -> None:
        self._send({"stage": "scoring"})

    def _send(self, progress: dict[str, Any]) -> None:
        with suppress(OSError):  # if the page is gone, the run still has to be saved
            self._connection.send(progress)


def trainer_for(job: Job, callbacks: list[Callback]) -> Trainer:
    """Returns the next round's trainer. The first updates the given adapter's run if it can, and else uses --auto."""
    first, settings = Round.at(job.folder), SETTINGS | job.settings
    if first and first.is_finished:
        last = first.with_later_rounds()[-1]
        others = [source for source in _sources(last) if not _is_labels(source, last, job.labels)]
        return Trainer.update(job.folder, [*others, job.labels], settings, callbacks=callbacks)

    def first_round(**more: Any) -> Trainer:
        start, own = Round.at(Path(job.adapter)) if job.adapter else None, settings | more | {"output_path": job.folder}
        if start and (sources := _sources_beside_labels(start, job)) is not None:
            # Each source has its own reading now, and the run's held-out pictures are kept as in any update.
            shared: dict[str, Any] = dict.fromkeys(("val_data", "val_fraction", "split", "subset", "image_root"))
            own |= shared | {"columns": {}, "encoding": None, "prompt": None}
            return Trainer.update(start.folder, [*sources, job.labels], own, model=job.model, callbacks=callbacks)
        return Trainer(job.model, job.labels, {"auto": True, "adapter_path": job.adapter} | own, callbacks=callbacks)

    trainer = first_round()
    try:
        trainer.check()
    except InputError:
        if not (first and trains_on(first, job.labels)):
            raise
        return first_round(overwrite=True)  # it was stopped, and the labels have changed since
    return trainer


def trains_on(run: Round, file: Path) -> bool:
    return any(_is_labels(source, run, file) for source in _sources(run))


def _is_labels(source: DataSource, run: Round, file: Path) -> bool:
    """A run beside the labels file may have been moved or copied with it, and then records its old place."""
    path, is_beside = Path(source.data or ""), is_same_file(run.folder.parent, file.parent / DEFAULT_PARENT)
    return is_same_file(path, file) or (is_beside and path.name == file.name)


def _sources(run: Round) -> list[DataSource]:
    return as_sources(run.record.settings()["data"])


def _sources_beside_labels(run: Round, job: Job) -> list[DataSource] | None:
    """Returns the run's data, without any that the labels replace. It is None if the run cannot be trained again."""
    settings, sources = run.record.settings(), _sources(run)
    objective = objective_named(settings["algorithm"])
    is_supervised = objective.is_supervised and not (
        objective.needs_teacher or (run.record.identity or {})["loss terms"]
    )
    if not (run.is_finished and is_supervised and all(own.data and Path(own.data).exists() for own in sources)):
        return None
    shared = {spec.name: settings[spec.name] for spec in fields(DataSource)[1:] if settings.get(spec.name)}
    shared.pop("system", None)  # which stays the run's, since the labels need it too
    kept = [own for own in sources if not any(is_same_file(Path(own.data), path) for path in (job.data, job.labels))]
    kept = [DataSource(own.data, **shared | own_settings(own)) for own in kept]
    return [
        replace(own, val_data=None) if number and own.val_data == shared.get("val_data") else own
        for number, own in enumerate(kept)
    ]


def serve() -> None:
    """Trains the job of the first message. The last message that it sends has an `outcome`."""
    connection = parent(sys.argv[1:])
    try:
        with as_flags(), signals.handled_by(signal.default_int_handler):
            result = trainer_for(connection.recv(), [ProgressSender(connection)]).train()
        print(result, flush=True)
        ending = {"outcome": "finished" if result.finished else "stopped"}
    except (InputError, TrainingError, OSError) as error:
        ending = {"outcome": "failed", "error": str(error)}
    except KeyboardInterrupt:
        ending = {"outcome": "stopped"}
    with suppress(OSError):
        connection.send(ending)

"""Sets up the next round of a run: the same settings and held-out rows, on its data as that is now.

It trains from where the first round started, and not from the last adapter, which has learned the old mistakes.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, TypeVar

from ..auto.search import PROBE_ROWS_PER_CLASS
from ..config import StrPath, TrainConfig, as_config, changed_settings
from ..errors import InputError
from ..preprocessing.loading import RunData
from ..reporting.comparison import Comparison
from ..runs.adapters import open_adapter
from ..runs.identity import differences, result_settings
from ..runs.record import RunRecord
from ..runs.rounds import Round
from ..system.console import counted, say, warn, without_warnings
from ..training.defaults import epochs_for
from ..training.lifecycle import earlier_record
from ..training.setup import Run
from .model import load

_RIVALS = {"epochs": "iters", "iters": "epochs", "val_data": "val_fraction", "val_fraction": "val_data"}
_DATA = ("training data", "validation data", "source weights")  # keys of a run's identity


class HasRun(Protocol):
    _run: Run


Built = TypeVar("Built", bound=HasRun)


def next_round(
    build: Callable[[StrPath, RunData, TrainConfig, Round | None], Built],
    run: StrPath,
    model: StrPath | None,
    rows: RunData,
    config: TrainConfig | Mapping[str, Any] | None,
) -> Built:
    """Returns the trainer of the round after the last one of `run`, or that of the last if nothing has changed."""
    whole = as_config(config)
    named = [str(name).replace("-", "_") for name in config] if isinstance(config, Mapping) else changed_settings(whole)
    given = {name: getattr(whole, name) for name in named}
    first = _finished_round(Path(run).expanduser())
    last = first if whole.output_path else first.with_later_rounds()[-1]
    recorded = last.record.settings()
    recorded_data = recorded.pop("data")
    rows = replace(rows, data=recorded_data if rows.data is None else rows.data)
    if rows.data is None:
        raise InputError(f"The run in {last.folder} was given its rows in Python. Give them again, as --data.")
    base = model or open_adapter(last.folder).metadata.base_model or ""
    settings = _kept(last.record, recorded) | {_RIVALS[name]: None for name in _RIVALS if given.get(name)} | given

    def built(folder: Path, **changes: Any) -> Built:
        return build(base, rows, as_config(settings | {"output_path": folder} | changes), last)

    stopped = [other.folder for other in last.updates() if not other.is_finished]
    folder = Path(whole.output_path or (stopped[-1] if stopped else last.free_folder())).expanduser()
    if folder.resolve() == last.folder.resolve():
        raise InputError(f"--output-path {folder} is the run to update, which is kept. Give another, or leave it out.")
    trainer = built(folder)
    with without_warnings():
        if not (model or whole.output_path or whole.overwrite) and _is_unchanged(trainer._run, last.record, given):
            say(f"The data is as it was for {last.folder}, so there is nothing to update.")
            same = recorded | given | {"output_path": last.folder, "overwrite": False}
            return build(base, rows, as_config(same), last.previous)
        share = None if given.keys() & {"epochs", "iters"} else _chosen_length(last)
        length = {"epochs": _epochs(share, len(trainer._run.splits.train))} if share else {}
        trainer = built(folder, **length) if length else trainer
        if stopped and not whole.output_path and not _can_continue(trainer._run):
            trainer = built(last.free_folder(), **length)
    _announce(last, trainer._run)
    return trainer


def compared_with_previous(own: Round, previous: Round, rows: RunData, config: TrainConfig) -> Comparison | None:
    """Scores a round beside the one that it updates, on held-out rows that neither has trained on."""
    data = None if own.record.data else rows.data if rows.val_data is None else rows.val_data
    settings = {name: getattr(config, name) for name in ("cache", "cache_dir", "max_memory_gb")}
    try:
        with without_warnings():  # the comparison has its own caveats, and the data's have been given
            return load(adapter_path=own.folder, lazy=True).compare(previous.folder, data, settings)
    except InputError as error:
        warn(f"The new model cannot be compared with the last. {error}")
        return None


def _finished_round(folder: Path) -> Round:
    found = Round.at(folder)
    if found is None:
        raise InputError(f"{folder} holds no run to update. Give the folder that training wrote, with its run.json.")
    if not found.is_finished:
        command = f"--update {found.previous.folder}" if found.previous else f"`{found.record.command}`"
        raise InputError(f"The run in {folder} is not finished, so it cannot be updated. Finish it with {command}.")
    return found


def _kept(record: RunRecord, settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings that carry over. Those that followed from the count of rows follow from the new count."""
    untried = _untried(record)
    dropped = {*record.defaulted, "overwrite", *untried}
    return {name: value for name, value in settings.items() if name not in dropped} | {"auto": bool(untried)}


def _untried(record: RunRecord) -> list[str]:
    """Returns what --auto had too few rows to try, and so has still to choose."""
    chosen = record.auto.get("settings", {})
    if not record.auto.get("trials"):
        return list(chosen)
    lacked_rows = record.summary["rows"] < PROBE_ROWS_PER_CLASS * len(record.summary["classes"])
    return [name for name in ("probe", "augment") if name in chosen and lacked_rows]


def _chosen_length(last: Round) -> float | None:
    """Returns the epochs that --auto chose as a share of the default, unless a later round was given others."""
    record, earlier = last.record, last.previous
    if record.auto.get("trials") and "epochs" in record.auto["settings"]:
        return float(record.config["epochs"] / epochs_for(record.summary["rows"]))
    share = _chosen_length(earlier) if earlier else None
    return share if share and _epochs(share, record.summary["rows"]) == record.config["epochs"] else None


def _epochs(share: float, rows: int) -> int:
    return max(round(share * epochs_for(rows)), 1)


def _is_unchanged(run: Run, record: RunRecord, given: Mapping[str, Any]) -> bool:
    before, now = (run.config.auto and record.auto.get("identity")) or record.identity or {}, run.record.identity or {}
    names = [
        *_DATA,
        *(run.teacher.identity() if run.teacher else ()),
        *(given.keys() & result_settings(run.config).keys()),
    ]
    return not differences(*({name: own[name] for name in names if name in own} for own in (before, now)))


def _can_continue(run: Run) -> bool:
    try:
        earlier_record(run)
    except InputError:  # the data has changed again since it was stopped
        return False
    return True


def _announce(last: Round, run: Run) -> None:
    say(f"Updating {last.folder} into {run.folder.path}.")
    had, has = last.record.summary["rows"], len(run.splits.train)
    if has < had:
        warn(f"The last round had {counted(had, 'row')} to train on, and this has {has:,}. --data names all the data.")

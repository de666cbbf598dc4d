"""Starts the search of --auto in a run's folder, or takes it up again, and builds the plain run that it chooses."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from ..config import DEFAULT_MAX_IMAGE_TOKENS
from ..errors import InputError
from ..loader import LoadedModel, ModelSpec, load_model, load_sharing
from ..runs.record import CONTINUE, RunRecord
from ..system.console import duration, say
from ..system.files import RECORD_FILE
from ..training import lifecycle
from ..training.command_time import command_time
from ..training.distributed import START_PATIENCE
from ..training.setup import Run
from .budget import TRIAL_SHARE
from .candidates import Candidates, shrinks_pictures
from .choices import choose_settings, start_method
from .search import Search
from .trials import Trial, Trials

NAMES = {
    "max_image_tokens": "picture size",
    "probe": "a written probe",
    "augment": "views",
    "fast": "fast or exact training",
    "learning_rate": "rate",
    "epochs": "length",
}


def announcement(candidates: Candidates) -> list[str]:
    """Says what --auto will choose, and how long all of it will take."""
    first, names = candidates.first, ", ".join(NAMES[setting] for setting in candidates.open)
    if not candidates.open:
        reason = (
            "they were given" if first.loss.objective.is_supervised else f"trials cannot judge {first.config.algorithm}"
        )
        whole = f"The run takes about {duration(command_time(first).total)}."
        return [f"Chooses none of these, since {reason}: {', '.join(NAMES.values())}. {whole}"]
    search = Search(candidates, Trials(first, load_model))
    start_method(search)
    sizes = candidates.larger_sizes() if "max_image_tokens" in candidates.open else []
    if search.has_classes and not shrinks_pictures(first):
        sizes = []
    larger = (search.run_with(max_image_tokens=size) for size in reversed(sizes) if size <= DEFAULT_MAX_IMAGE_TOKENS)
    largest = next(filter(None, larger), search.run)

    def seconds(run: Run) -> str:
        whole = command_time(run)
        return duration(min(whole.total + TRIAL_SHARE * whole.in_loop(), search.budget.limit))

    time = f"About {seconds(search.run)} with the trials"
    time += f", or {seconds(largest)} if the pictures need {largest.spec.max_image_tokens:,} tokens" * bool(sizes)
    return [f"Chooses these by short trials: {names}. The lines above are where it starts from.", f"{time}."]


def chosen_run(
    candidates: Candidates, earlier: RunRecord | None, base: Callable[[], LoadedModel | None], summary: dict[str, Any]
) -> tuple[Run, RunRecord | None]:
    """Returns the run that the trials choose, with its record. The folder has to be claimed.

    `base` gives the one loaded model that all the trials share, or None if they change its weights.
    """
    first = candidates.first
    folder, group = first.folder, first.group
    state = group.gather(earlier.auto if earlier else {}, START_PATIENCE)[0] or {"identity": first.record.identity}
    if "settings" not in state:
        state = _search(candidates, earlier, state, base, summary)
        earlier = folder.record
    run = candidates.run(state["settings"] | {"output_path": folder.path})
    if isinstance(run, str):
        raise InputError(
            f"The settings that --auto chose, which {folder.path / RECORD_FILE} has, cannot be used: {run}"
        )
    if earlier and "settings" not in earlier.auto:  # from here on, it is a plain run to all other code
        plain = candidates.run(state["settings"] | {"output_path": None, "max_minutes": None})
        assert isinstance(plain, Run)
        auto = state | {"command": plain.record.command}
        earlier = replace(run.record, id=earlier.id, command=earlier.command, summary=summary, auto=auto)
        folder.write(earlier)
    return replace(run, folder=folder), earlier


def _search(
    candidates: Candidates,
    earlier: RunRecord | None,
    state: dict[str, Any],
    base: Callable[[], LoadedModel | None],
    summary: dict[str, Any],
) -> dict[str, Any]:
    first = candidates.first
    folder, is_leader, shared = first.folder, first.group.is_leader, base()

    def load(spec: ModelSpec) -> LoadedModel:
        return load_sharing(spec, shared) if shared else load_model(spec)

    def note(trial: Trial) -> None:
        if is_leader:
            folder.note(auto=state | {"trials": trials.to_list()})
            say(f"Trial: {trial.name}: {trial.outcome}, in {duration(trial.seconds)}.")

    trials = Trials(first, load, state.get("trials", ()), note)
    if is_leader:
        with folder.writing():
            folder.sweep()
            if earlier is None:
                folder.clear()
            first.splits.trained_on.save(folder.path)  # which is how a rerun finds this split
            folder.write(replace(lifecycle.continued(first.record, earlier, summary), auto=state))
        if trials.results:
            say(f"Continuing the search in {folder.path} after its trial {len(trials.results)}.")
    try:
        search = Search(candidates, trials, agreed=lambda value: first.group.gather(value)[0])
        choose_settings(search)
    except BaseException as error:
        folder.note_failure(*lifecycle.outcome_of(error))
        if is_leader and isinstance(error, KeyboardInterrupt):
            say(f"Stopped during a trial. {CONTINUE}")
        raise
    finally:
        trials.close()
    return state | {
        "trials": trials.to_list(),
        "rows_set_aside": sum(map(len, trials.set_aside)),
        "choices": list(map(asdict, search.choices.values())),
        "settings": search.settings,
    }

"""Surrounds the loop: locks the run's folder, resumes from its checkpoint, and records how the run ended."""

import time
import traceback
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from ..errors import InputError, TrainingError
from ..evaluation.answer_store import lasting_store
from ..kernels.device import GB
from ..loader import LoadedModel
from ..models.feature_store import open_store
from ..models.tensors import Tensors
from ..preprocessing.teacher_labels import save_labels
from ..runs.adapters import damage_of
from ..runs.folder import RunFolder
from ..runs.identity import differences
from ..runs.record import CONTINUE, FINAL, Progress, RunRecord
from ..spelling import respelled
from ..system import macos, signals
from ..system.console import say, warn
from ..system.files import BEST_FOLDER, REPORT_FILE
from .batch_source import BatchError, BatchSource, DatasetSource
from .cache_contents import note_identities
from .callbacks import Callback, CallbackList
from .checkpointer import Checkpointer
from .distillation.on_policy import OnPolicySource
from .distributed import START_PATIENCE, ProcessGroup, RankLost
from .learner import Learner
from .loop import LoopState, train_loop
from .probe import ProbeWriter
from .rl.rollouts import RolloutSource
from .setup import Run


class Outcome(NamedTuple):
    status: str
    progress: Progress


def earlier_record(run: Run) -> RunRecord | None:
    """Returns the record of the run to continue, or refuses a folder that it must not write to. It changes nothing."""
    start, folder, path = run.spec.adapter, run.folder, run.folder.path
    if start and folder.would_replace(start.folder):
        raise InputError(
            f"--adapter-path {run.config.adapter_path} is part of the run in {path}, and would be replaced. "
            "To start from it, choose another --output-path. To continue that run, drop --adapter-path."
        )
    reward_model = run.rollouts.reward.model if run.rollouts else None
    if reward_model and reward_model.spec.adapter and folder.would_replace(reward_model.spec.adapter.folder):
        raise InputError(f"--reward-model is part of the run in {path}. Choose another --output-path.")
    teacher = run.teacher.teacher.spec.adapter if run.teacher else None
    if teacher and folder.would_replace(teacher.folder):
        raise InputError(
            f"--teacher is part of the run in {path}, and would be replaced. Choose another --output-path."
        )
    if replaced := next(filter(folder.would_replace, run.splits.files), None):
        raise InputError(f"{replaced} is data, and a run in {path} would replace it. Choose another --output-path.")
    record = folder.read()
    if (run.config.overwrite and not folder.is_cleared) or record is None or record.identity is None:
        return None
    stored = record.auto["identity"] if run.config.auto and record.auto else record.identity
    if changed := differences(stored, run.record.identity or {}):
        raise InputError(
            f"{path} holds a run that differs from this one in {', '.join(changed)}. "
            "Choose another --output-path, or replace that run with --overwrite."
        )
    return record


@contextmanager
def claimed(run: Run) -> Iterator[tuple[RunRecord | None, Outcome | None]]:
    """Holds the folder's lock. Yields the record of a run there to continue, and its outcome if it is finished."""
    folder = run.folder
    folder.record = None
    with failure_noted(folder, run.group), ExitStack() as lock:
        earlier, finished, refusal = None, None, None
        if run.group.is_leader:
            try:
                lock.enter_context(folder.locked())
                earlier = earlier_record(run)
                finished = _finished(run, earlier)
            except InputError as error:
                refusal = str(error)
        finished = _agreed(run, finished, refusal)
        if finished and earlier:
            say(respelled(f"The run in {folder.path} is already finished. To train it again, use --overwrite."))
            folder.sweep()
            if earlier.error:  # of a launch that failed before its start
                folder.write(replace(earlier, error=None))
        yield earlier, finished


def train(
    run: Run,
    model: LoadedModel,
    state: LoopState,
    earlier: RunRecord | None,
    summary: dict[str, Any],
    callbacks: Sequence[Callback],
) -> Outcome:
    """Runs the loop in a claimed folder, on a model that is at the run's start. An interrupt saves, and is raised."""
    folder, group = run.folder, run.group
    source, learner = source_and_learner(run, model)
    noting = _AfterFirstUpdate(partial(note_identities, run, model, learner.engine))
    callbacks = [_MetricsWriter(folder), noting, *callbacks] if group.is_leader else []
    group.wait(START_PATIENCE)  # the folder is touched only when every rank has its weights
    # Signals wait until the outcome is recorded: a launcher sends SIGTERM as soon as any one rank has ended.
    with signals.deferred() as received, ExitStack() as endings:
        endings.callback(source.close)
        status, began = "failed", time.monotonic() - (earlier.seconds if earlier else 0)
        try:
            _resume(run, state, source, learner, earlier, summary)
            for callback in callbacks:
                record = folder.record.to_dict() if folder.record else {}
                callback.on_start({**record, "output_path": str(folder.path), "step": state.progress.step})
                endings.callback(lambda on_end: on_end(status), callback.on_end)
            mx.reset_peak_memory()
            with macos.gpu_failures_explained(training=True):  # here, so that run.json has the fix too
                status = _loop_and_save(run, model, state, source, learner, CallbackList(callbacks))
            if status == "paused" and received:
                status = "interrupted"
            if group.is_leader and state.progress.keeps_best(run.config.early_stopping, status):
                folder.restore_best()
            folder.note(status=status, progress=state.progress, seconds=round(time.monotonic() - began, 1))
        except BaseException as error:
            status, message = outcome_of(error)
            with suppress(TrainingError):  # a full disk must not hide the first error
                folder.note(status=status, error=message, progress=state.progress)
            raise
        group.wait()  # no rank reports success before the leader has saved
    if status == "interrupted" or received:
        if group.is_leader:
            rest = "That was the last, so the run is finished." if status in FINAL else CONTINUE
            say(f"Stopped after update {state.progress.step}. {rest}")
        raise KeyboardInterrupt
    return Outcome(status, state.progress)


def source_and_learner(run: Run, model: LoadedModel) -> tuple[BatchSource, Learner]:
    config = run.config
    prefix_allowance = int(config.cache_size_gb * GB) - run.cache_needs()[0] if config.fast else 0
    engine = model.engine.for_training(open_store(config), prefix_allowance)
    engine = run.rollouts.engine_for(engine) if run.rollouts else engine
    learner = Learner(engine, run.loss, run.memory, run.group, config)
    if run.rollouts:
        return RolloutSource(run.data, run.rollouts, engine, run.group), learner
    family = run.spec.pretrained.family
    probe_writer = ProbeWriter(engine, family, run.data.rows_used(), run.group) if config.probe else None
    answers = partial(lasting_store, model, config)
    data = replace(run.data, scorer=run.data.scorer and run.data.scorer.storing(answers))
    reference = run.reference and replace(run.reference, open_store=answers)
    if run.on_policy:
        return OnPolicySource(run.on_policy, data, probe_writer, learner, run.group), learner
    return DatasetSource(data, reference, probe_writer, learner, run.group, config), learner


def _loop_and_save(
    run: Run, model: LoadedModel, state: LoopState, source: BatchSource, learner: Learner, callback: Callback
) -> str:
    """Saves the last whole update however the loop ends, unless the tensors cannot be trusted."""
    checkpointer = Checkpointer(run, model, state.progress, lambda: learner.state() | source.state(), callback)
    try:
        status = train_loop(run, state, source, learner, checkpointer, callback)
    except signals.StopRequested:
        status = "interrupted"
    except (RankLost, BatchError):
        if not state.is_mid_update:
            checkpointer.save()
        raise
    except RuntimeError as error:
        if macos.gpu_failure(error) and not state.is_mid_update:
            traceback.clear_frames(error.__traceback__)  # they hold the failed work's memory
            with suppress(RuntimeError):  # if the GPU cannot do even this, the last checkpoint stands
                checkpointer.save()
        raise
    checkpointer.save()
    return status


def _resume(
    run: Run,
    state: LoopState,
    source: BatchSource,
    learner: Learner,
    earlier: RunRecord | None,
    summary: dict[str, Any],
) -> None:
    """Readies the folder, and gives every rank the state of its last checkpoint."""
    folder, group = run.folder, run.group

    def restore(progress: Progress, tensors: Tensors) -> None:
        state.progress = progress
        learner.restore(tensors)
        source.restore(tensors)
        mx.eval(learner.state(), source.state())

    if group.is_leader:
        with folder.writing():
            folder.sweep()
            if earlier is None:
                folder.clear()
            elif latest := folder.checkpoints.latest():
                restore(*latest)
                say(f"Continuing the run in {folder.path} after update {state.progress.step}.")
            folder.write(continued(run.record, earlier, summary))
            run.splits.trained_on.save(folder.path)
            if run.targets:
                save_labels(folder.path, run.targets.whole_answers)
            folder.metrics.rewind(state.progress)
            (folder.path / REPORT_FILE).unlink(missing_ok=True)  # that of a pause is now out of date
    leaders_progress = Progress(**group.gather(asdict(state.progress), START_PATIENCE)[0])
    restore(leaders_progress, group.leaders_tensors(learner.state() | source.state()))


@contextmanager
def begun(run: Run, earlier: RunRecord | None, summary: dict[str, Any]) -> Iterator[None]:
    """Records a run before work that precedes its loop, and a failure of that work, so that a rerun continues it."""
    folder = run.folder
    if run.group.is_leader:
        with folder.writing():
            folder.sweep()
            if earlier is None:
                folder.clear()
            folder.write(
                replace(earlier, status="running", error=None) if earlier else continued(run.record, None, summary)
            )
            run.splits.trained_on.save(folder.path)
    try:
        yield
    except BaseException as error:
        folder.note_failure(*outcome_of(error))
        raise


def continued(record: RunRecord, earlier: RunRecord | None, summary: dict[str, Any]) -> RunRecord:
    """Returns the record of a run that starts now, with what has to last from the `earlier` one of the same run."""
    if earlier is None:
        return replace(record, id=uuid.uuid4().hex[:12], summary=summary)
    command = earlier.command if earlier.auto else record.command
    kept = {name: getattr(earlier, name) for name in ("id", "defaulted", "auto", "seconds")}
    return replace(record, **kept, command=command, summary=summary, previous=earlier.previous)


def _finished(run: Run, record: RunRecord | None) -> Outcome | None:
    """Returns the outcome of a run that has nothing left to do, and whose adapter is whole."""
    if record is None or record.progress is None or record.status not in FINAL:
        return None
    if record.status == "stopped early" and not record.progress.is_out_of_patience(run.config.early_stopping):
        return None  # the user now allows it longer
    best, damage = run.folder.path / BEST_FOLDER, damage_of(run.folder.path)
    if not damage and best.exists():
        damage = damage_of(best)
        if damage and record.progress.best_step != record.progress.step:
            warn(f"{damage}. It was the adapter of update {record.progress.best_step}. Remove {best}, or restore it.")
            damage = None
    if damage:
        warn(f"{damage}. The run is taken up from its last checkpoint, to write its adapter again.")
        return None
    return Outcome(record.status, record.progress)


def _agreed(run: Run, finished: Outcome | None, refusal: str | None) -> Outcome | None:
    """Confirms that all ranks hold the same run. Only the leader sees the folder, so its word on that is final."""
    ours = {
        **(run.record.identity or {}),
        # These leave the updates alone, but decide which collectives a rank calls.
        "steps_per_eval": run.config.steps_per_eval,
        "early_stopping": run.config.early_stopping,
        "mlx-vlmtrain version": run.record.versions["mlx-vlmtrain"],
    }
    sent = finished and [finished.status, asdict(finished.progress)]
    (leaders, outcome, refusal), *others = run.group.gather([ours, sent, refusal], START_PATIENCE)
    if refusal:
        raise InputError(refusal if run.group.is_leader else f"On rank 0: {refusal}")
    for rank, (theirs, *_) in enumerate(others, 1):
        if changed := differences(leaders, theirs):
            raise InputError(
                f"Ranks 0 and {rank} differ in {', '.join(changed)}. Give every machine the same model, data and flags."
            )
    return Outcome(outcome[0], Progress(**outcome[1])) if outcome else None


@dataclass
class _MetricsWriter(Callback):
    folder: RunFolder

    def on_update(self, metrics: Mapping[str, Any]) -> None:
        with self.folder.writing():
            self.folder.metrics.append(metrics)

    on_validation = on_update


@dataclass
class _AfterFirstUpdate(Callback):
    action: Callable[[], None] | None

    def on_update(self, metrics: Mapping[str, Any]) -> None:
        action, self.action = self.action, None
        if action:
            action()


@contextmanager
def failure_noted(folder: RunFolder | None, group: ProcessGroup) -> Iterator[None]:
    """Writes even a failure to start into run.json, under mlx.launch, which exits with 0 whatever its ranks do."""
    if not (folder and group.launched and group.is_leader):
        yield
        return
    group.on_stall = lambda message: folder.note_failure("failed", message)
    try:
        yield
    except BaseException as error:
        with signals.deferred():
            folder.note_failure(*outcome_of(error))
        raise


def outcome_of(error: BaseException) -> tuple[str, str]:
    """Returns the `status` and `error` that run.json gets."""
    if isinstance(error, KeyboardInterrupt):
        return "interrupted", "A signal ended the run at once, with nothing more saved."
    return "failed", str(error) if isinstance(error, InputError | TrainingError) else f"{type(error).__name__}: {error}"

"""A run in its folder: claim the folder, find where the run left off, run the loop, and record how it ended."""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlx.core as mx

from ..errors import InputError, TrainingError
from ..kernels.device import GB
from ..loader import LoadedModel
from ..models.feature_store import open_store
from ..models.tensors import Tensors
from ..sources import DataSource, as_word, written_sources
from ..spelling import respelled
from ..system import macos, signals
from ..system.console import say, warn
from ..system.own_files import BEST_FOLDER, REPORT_FILE
from ..training.callbacks import Callback
from ..training.job import Job
from ..training.learner import Learner
from ..training.loop import Loop
from ..training.progress import CONTINUE, FINAL, Progress
from ..training.ranks import START_PATIENCE, ProcessGroup
from ..training.rl.coach import RolloutSource, practising
from ..training.teacher import DatasetSource
from .adapters import damage_of
from .folder import RunFolder
from .identity import command_line, default_folder, differences, identity_of
from .record import RunRecord, resolved_paths

_LIBRARIES = ("mlx-vlmtrain", "mlx", "transformers", "pillow")


@dataclass
class _Keeper(Callback):
    """Writes what the loop makes into the folder."""

    folder: RunFolder
    model: LoadedModel
    keep: int

    def on_update(self, metrics: Mapping[str, Any]) -> None:
        with self.folder.writing():
            self.folder.metrics.append(metrics)

    on_validation = on_update

    def save_checkpoint(self, progress: Progress, tensors: Tensors) -> Path:
        with self.folder.writing():
            self.folder.metrics.sync()
            return self.folder.checkpoints.save(progress, tensors, self.model.save_adapter, self.keep)

    def save_adapter(self, place: str) -> None:
        with self.folder.writing():
            self.model.save_adapter(self.folder.path / place)


class Run:
    """Only the first rank touches the folder. `model` and `val_data` are names, as the user gave them."""

    def __init__(
        self, job: Job, ranks: ProcessGroup, model: str | None, sources: Sequence[DataSource], val_data: str | None
    ) -> None:
        written = written_sources(sources)
        data = " + ".join(source["data"] for source in written) or None
        is_plain = len(written) == 1 and len(written[0]) == 1
        self._job, self._ranks, self._identity = job, ranks, identity_of(job)
        # The panel starts with those that were given, and has a distinct name for each.
        names = list(job.practice.panel.description())[: len(job.config.reward_functions)] if job.practice else []
        config = replace(job.config, val_data=val_data or job.config.val_data, reward_functions=names)
        base = job.spec.pretrained.name
        self.folder = RunFolder(Path(config.output_path or default_folder(base, data, self._identity)).expanduser())
        self._record = RunRecord(
            status="running",
            identity=self._identity,
            command=command_line(model or base, [as_word(source) for source in written], config),
            ranks=ranks.size,
            data=data,
            sources=[] if is_plain else written,
            config=asdict(config),
            paths=resolved_paths(
                {**vars(config), "data": data if is_plain else None}, Path(), () if is_plain else written
            ),
            versions={name: version(name) for name in _LIBRARIES},
        )
        self._overwrite = config.overwrite  # once: a second `train` continues what the first began
        self._earlier: RunRecord | None = None
        self.loop: Loop | None = None

    def inspect(self) -> RunRecord | None:
        """The record of the run to continue, if there is one. Changes nothing."""
        start, path = self._job.spec.adapter, self.folder.path
        if start and self.folder.would_replace(start.folder):
            raise InputError(
                f"--adapter-path {self._job.config.adapter_path} is part of the run in {path}, and would be replaced. "
                "To start from it, choose another --output-path. To continue that run, drop --adapter-path."
            )
        judge = self._job.practice.panel.model if self._job.practice else None
        if judge and judge.spec.adapter and self.folder.would_replace(judge.spec.adapter.folder):
            raise InputError(f"--reward-model is part of the run in {path}. Choose another --output-path.")
        if replaced := next(filter(self.folder.would_replace, self._job.splits.files), None):
            raise InputError(f"{replaced} is data, and a run in {path} would replace it. Choose another --output-path.")
        record = self.folder.read()
        if self._overwrite or record is None or record.identity is None:
            return None
        if changed := differences(record.identity, self._identity):
            raise InputError(
                f"{path} holds a run that differs from this one in {', '.join(changed)}. "
                "Choose another --output-path, or replace that run with --overwrite."
            )
        return record

    @contextmanager
    def claimed(self) -> Iterator[tuple[str, Progress] | None]:
        """Holds the folder's lock. Yields the status and the progress of a run there that is finished already."""
        self.folder.record = None
        with failure_noted(self.folder, self._ranks), ExitStack() as lock:
            finished, refusal = None, None
            if self._ranks.is_leader:
                try:
                    lock.enter_context(self.folder.locked())
                    self._earlier = self.inspect()
                    finished = self._finished(self._earlier)
                except InputError as error:
                    refusal = str(error)
            finished = self._agree(finished, refusal)
            if finished and self._earlier:
                say(
                    respelled(f"The run in {self.folder.path} is already finished. To train it again, use --overwrite.")
                )
                self.folder.sweep()
                if self._earlier.error:  # of a launch that failed before its start
                    self.folder.write(replace(self._earlier, error=None))
            yield (finished["status"], Progress(**finished["progress"])) if finished else None

    def train(self, model: LoadedModel, summary: dict[str, Any], callbacks: Sequence[Callback]) -> tuple[str, Progress]:
        """Call this while the folder is claimed, with the model at its start. An interrupt saves, and is raised."""
        job, ranks = self._job, self._ranks
        prefix_allowance = int(job.config.cache_size_gb * GB) - job.cache_needs()[0] if job.config.fast else 0
        engine = model.engine.for_training(open_store(job.config), prefix_allowance)
        engine = practising(engine, job.practice) if job.practice else engine
        learner = Learner(engine, job.loss, job.memory, ranks, job.config)
        teacher = (
            RolloutSource(job.course, job.practice, engine, ranks)
            if job.practice
            else DatasetSource(job.course, learner, ranks, job.config)
        )
        keeper = _Keeper(self.folder, model, job.config.keep_checkpoints) if ranks.is_leader else None
        callbacks = [keeper, *callbacks] if keeper else []
        loop = self.loop = Loop(job.course, teacher, learner, ranks, job.config, keeper, callbacks)
        ranks.wait(START_PATIENCE)  # the folder is touched only when every rank has its weights
        # Signals wait until the outcome is recorded: a launcher sends SIGTERM as soon as any one rank has ended.
        with signals.deferred() as interrupted, ExitStack() as endings:
            endings.callback(teacher.close)
            status = "failed"
            try:
                self._resume(loop, summary)
                for callback in callbacks:
                    record = self.folder.record.to_dict() if self.folder.record else {}
                    callback.on_start({**record, "output_path": str(self.folder.path), "step": loop.progress.step})
                    endings.callback(lambda on_end: on_end(status), callback.on_end)
                mx.reset_peak_memory()
                with macos.gpu_failures_explained(training=True):  # here, so that run.json has the fix too
                    status = loop.run(interrupted)
                if status == "paused" and interrupted():
                    status = "interrupted"
                if keeper and loop.progress.keeps_best(job.config.early_stopping, status):
                    self.folder.restore_best()
                self.folder.note(status=status, progress=loop.progress)
            except BaseException as error:
                status, message = _outcome(error)
                with suppress(TrainingError):  # a full disk must not hide the first error
                    self.folder.note(status=status, error=message, progress=loop.progress)
                raise
            ranks.wait()  # no rank reports success before the leader has saved
        if status == "interrupted" or interrupted():
            if ranks.is_leader:
                rest = "That was the last, so the run is finished." if status in FINAL else CONTINUE
                say(f"Stopped after update {loop.progress.step}. {rest}")
            raise KeyboardInterrupt
        return status, loop.progress

    def _finished(self, record: RunRecord | None) -> dict[str, Any] | None:
        if record is None or record.progress is None or record.status not in FINAL:
            return None
        if record.status == "stopped early" and not record.progress.is_out_of_patience(self._job.config.early_stopping):
            return None  # the user now allows it longer
        best = self.folder.path / BEST_FOLDER
        damage = damage_of(self.folder.path)
        if not damage and best.exists():
            damage = damage_of(best)
            if damage and record.progress.best_step != record.progress.step:
                warn(
                    f"{damage}. It was the adapter of update {record.progress.best_step}. Remove {best}, or restore it."
                )
                damage = None
        if damage:
            warn(f"{damage}. The run is taken up from its last checkpoint, to write its adapter again.")
            return None
        return {"status": record.status, "progress": asdict(record.progress)}

    def _agree(self, finished: dict[str, Any] | None, refusal: str | None) -> dict[str, Any] | None:
        """Confirms that all ranks hold the same run. Only the leader sees the folder, so its word on that is final."""
        ours = {
            **self._identity,
            # These leave the updates alone, but decide which collectives a rank calls.
            "steps_per_eval": self._job.config.steps_per_eval,
            "early_stopping": self._job.config.early_stopping,
            "mlx-vlmtrain version": self._record.versions["mlx-vlmtrain"],
        }
        (leaders, finished, refusal), *others = self._ranks.gather([ours, finished, refusal], START_PATIENCE)
        if refusal:
            raise InputError(refusal if self._ranks.is_leader else f"On rank 0: {refusal}")
        for rank, (theirs, *_) in enumerate(others, 1):
            if changed := differences(leaders, theirs):
                raise InputError(
                    f"Ranks 0 and {rank} differ in {', '.join(changed)}. "
                    "Give every machine the same model, data and flags."
                )
        return finished

    def _resume(self, loop: Loop, summary: dict[str, Any]) -> None:
        """Readies the folder, and gives every rank the state of its last checkpoint."""
        folder, ranks, earlier = self.folder, self._ranks, self._earlier
        if ranks.is_leader:
            with folder.writing():
                folder.sweep()
                if earlier is None:
                    folder.clear()
                elif latest := folder.checkpoints.latest():
                    loop.restore(*latest)
                    say(f"Continuing the run in {folder.path} after update {loop.progress.step}.")
                folder.write(
                    replace(self._record, id=earlier.id if earlier else uuid.uuid4().hex[:12], summary=summary)
                )
                self._job.splits.trained_on.save(folder.path)
                folder.metrics.rewind(loop.progress)
                (folder.path / REPORT_FILE).unlink(missing_ok=True)  # that of a pause is now out of date
        self._overwrite = False
        leaders_progress = Progress(**ranks.gather(asdict(loop.progress), START_PATIENCE)[0])
        loop.restore(leaders_progress, ranks.leaders_tensors(loop.state()))


@contextmanager
def failure_noted(folder: RunFolder | None, ranks: ProcessGroup) -> Iterator[None]:
    """mlx.launch exits 0 whatever its ranks do, so under it even a failure to start goes into run.json."""
    if not (folder and ranks.launched and ranks.is_leader):
        yield
        return
    ranks.on_stall = lambda message: folder.note_failure("failed", message)
    try:
        yield
    except BaseException as error:
        with signals.deferred():
            folder.note_failure(*_outcome(error))
        raise


def _outcome(error: BaseException) -> tuple[str, str]:
    """The `status` and `error` that run.json gets."""
    if isinstance(error, KeyboardInterrupt):
        return "interrupted", "A signal ended the run at once, with nothing more saved."
    return "failed", str(error) if isinstance(error, InputError | TrainingError) else f"{type(error).__name__}: {error}"

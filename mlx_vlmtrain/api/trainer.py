"""Trainer: sets a run up, finds where it left off, runs the loop and records how it ended."""

import sys
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlx.core as mx

from ..config import StrPath, TrainConfig, cache_folder
from ..errors import InputError, TrainingError
from ..evaluation.metrics import Metric
from ..evaluation.scores import Evaluation
from ..kernels import device
from ..models.feature_store import open_store
from ..models.features import Features
from ..reporting.closing import add_scores, lacks_report, leave_report
from ..reporting.notebook import RenderedRow, notebook_callbacks
from ..reporting.result import CONTINUE, FINAL, TrainResult
from ..reporting.summary import Summary, summarize
from ..runs.checkpoints import Progress
from ..runs.folder import REPORT_FILE, RunFolder, differences
from ..system import macos, signals
from ..system.console import say
from ..training.callbacks import REPORTERS, Callback
from ..training.job import Setup
from ..training.learner import Step
from ..training.loop import Loop
from ..training.objectives.terms import LossTerm
from ..training.ranks import START_PATIENCE, Ranks
from .model import Model, load


class Trainer:
    """Making one reads and checks the data. Weights are loaded when they are first needed.

    `data` and `val_data` are each a file, a folder, a hub dataset, a `datasets.Dataset` or a list of dicts.
    """

    def __init__(
        self,
        model: StrPath | None,
        data: Any,
        config: TrainConfig | None = None,
        *,
        val_data: Any = None,
        callbacks: Sequence[Callback] = (),
        loss_terms: Sequence[LossTerm] = (),
    ) -> None:
        config = config or TrainConfig()
        if config.relax_gpu_watchdog:
            macos.relax_gpu_watchdog()
        self._ranks = Ranks(config.rank_timeout)
        with self._failure_noted(RunFolder(Path(config.output_path).expanduser()) if config.output_path else None):
            self._ranks.join()
            reporters = (REPORTERS[name]() for name in dict.fromkeys(config.report_to))
            self._callbacks = [*callbacks, *reporters, *notebook_callbacks()] if self.is_leader else []
            self._setup = Setup(model, data, val_data, config, loss_terms)
        self.config, self.output_path = self._setup.config, self._setup.output_path
        self._folder = RunFolder(self.output_path)
        self._overwrite = config.overwrite  # once: a second `train` continues what the first began
        self._model: Model | None = None
        self._loop: Loop | None = None
        self._found_finished = False

    @property
    def is_leader(self) -> bool:
        """True on the rank that writes files, and in a run of one process."""
        return self._ranks.is_leader

    @property
    def model(self) -> Model:
        if self._model is None:
            if self._found_finished and not self.is_leader:
                raise InputError(
                    "The run was finished already, so only rank 0 has its adapter. "
                    "Use trainer.model under `if trainer.is_leader`."
                )
            self._model = load(adapter_path=self.output_path) if self._found_finished else self._setup.load_model()
        return self._model

    def check(self) -> Summary:
        """What `train` would do. Fetches no weights and writes nothing to the run's folder."""
        self._inspect()
        return self._summary

    def row(self, index: int) -> RenderedRow:
        """A training row after the chat template, with its targets marked."""
        return RenderedRow(self._setup, index)

    def evaluate(
        self,
        data: Any = None,
        *,
        max_rows: int | None = None,
        max_tokens: int | None = None,
        metrics: Mapping[str, Metric] | None = None,
    ) -> Evaluation:
        """`Model.evaluate`, on the run's validation rows unless `data` is given."""
        if not (self._loop or self._found_finished):
            raise InputError("This Trainer has no tuned model yet. Call train() first; a finished run is only loaded.")
        if data is None:
            return self.model._evaluate(self._setup.validation, self.config, max_rows, max_tokens, metrics)
        config = replace(self.config, split=None)  # that names the split to train on
        return self.model.evaluate(data, config, max_rows=max_rows, max_tokens=max_tokens, metrics=metrics)

    def stop(self) -> None:
        """For callbacks: save and pause after the current update."""
        if self._loop:
            self._loop.stop_requested = True

    def train(self) -> TrainResult:
        """Continues the run in the output folder, if there is one. An interrupt saves, and is then raised."""
        folder = self._folder
        folder.record = {}
        with self._failure_noted(folder), ExitStack() as stack:
            record, refusal = None, None
            if self.is_leader:
                try:
                    stack.enter_context(folder.locked())
                    record = self._inspect()
                except InputError as error:
                    refusal = str(error)
            if finished := self._agree(self._finished(record), refusal):
                if self._loop is None or asdict(self._loop.progress) != finished["progress"]:
                    self._model, self._loop, self._found_finished = None, None, True
                    if self.is_leader:
                        self._setup.start_terms(folder.path)
                if record and record.get("error"):  # of a launch that failed before its start
                    folder.note(**record | {"error": None})
                if self.is_leader:
                    say(f"The run in {folder.path} is already finished. To train it again, use --overwrite.")
                if unreported := self.is_leader and lacks_report(self._setup):
                    folder.sweep()
                    leave_report(self._setup)
                return self._result(finished["status"], Progress(**finished["progress"]), score=unreported)
            if self.is_leader:
                say(self._summary.text(color=sys.stderr.isatty()))
            if self._loop or self._found_finished:  # the model in hand has moved from the run's starting point
                self._model, self._loop, self._found_finished = None, None, False
            stack.enter_context(macos.awake())
            spare = self._setup.memory.budget - int(self._summary.peak_memory_gb * device.GB)
            stack.enter_context(device.memory_limits(spare, self.config.wire_memory))
            return self._run(record)

    def _inspect(self) -> dict[str, Any] | None:
        start = self.config.adapter_path
        if start and self._folder.would_replace(Path(start).expanduser()):
            raise InputError(
                f"--adapter-path {start} is part of the run in {self.output_path}, and would be replaced. To start "
                "from it, choose another --output-path. To continue that run, drop --adapter-path."
            )
        return self._folder.inspect(self._setup.identity, self._overwrite)

    def _finished(self, record: dict[str, Any] | None) -> dict[str, Any] | None:
        if not record or record["status"] not in FINAL or not self._folder.has_adapter():
            return None
        waited, patience = record["progress"]["validations_since_best"], self.config.early_stopping
        if record["status"] == "stopped early" and not (patience and waited >= patience):
            return None  # the user now allows it longer
        return {key: record[key] for key in ("status", "progress")}

    def _agree(self, finished: dict[str, Any] | None, refusal: str | None) -> dict[str, Any] | None:
        """Confirms that all ranks hold the same run. Only the leader sees the folder, so its word on that is final."""
        ours = {
            **self._setup.identity,
            # These leave the updates alone, but decide which collectives a rank calls.
            "steps_per_eval": self.config.steps_per_eval,
            "early_stopping": self.config.early_stopping,
            "mlx-vlmtrain version": version("mlx-vlmtrain"),
        }
        (leaders, finished, refusal), *others = self._ranks.gather([ours, finished, refusal])
        if refusal:
            raise InputError(refusal if self.is_leader else f"On rank 0: {refusal}")
        for rank, (theirs, *_) in enumerate(others, 1):
            if changed := differences(leaders, theirs):
                raise InputError(
                    f"Ranks 0 and {rank} differ in {', '.join(changed)}. "
                    "Give every machine the same model, data and flags."
                )
        return finished

    def _run(self, record: dict[str, Any] | None) -> TrainResult:
        setup, ranks, model = self._setup, self._ranks, self.model
        store = open_store(cache_folder(self.config), self.config.cache_size_gb)
        step = Step(
            setup, model.network, Features(setup.pretrained, model.network, model.network.frozen_cut(), store), ranks
        )
        loop = self._loop = Loop(setup, model, step, ranks, self._folder if self.is_leader else None, self._callbacks)
        ranks.wait(START_PATIENCE)  # the folder is touched only when every rank has its weights
        # Signals wait until the outcome is recorded: a launcher sends SIGTERM as soon as any one rank has ended.
        with signals.deferred() as interrupted, ExitStack() as endings:
            status = "failed"
            try:
                if self.is_leader:
                    with self._folder.writing():
                        loop.progress = self._open(record, step)
                    endings.callback(leave_report, setup)  # however the run ends, once that is recorded
                self._overwrite = False
                loop.progress = Progress(**ranks.gather(asdict(loop.progress))[0])
                step.restore(ranks.leaders_tensors(step.state()))
                for callback in self._callbacks:
                    callback.on_start(
                        {**self._folder.record, "output_path": str(self.output_path), "step": loop.progress.step}
                    )
                    endings.callback(lambda ending: ending(status), callback.on_end)
                mx.reset_peak_memory()
                status = loop.run(interrupted)
                if status == "paused" and interrupted():
                    status = "interrupted"
                if self.is_leader:
                    self._folder.note(status=status, progress=asdict(loop.progress))
            except BaseException as error:
                status, message = _outcome(error)
                if self._folder.record:
                    with suppress(TrainingError):  # a full disk must not hide the first error
                        self._folder.note(status=status, error=message, progress=asdict(loop.progress))
                if advice := macos.watchdog_advice(error):
                    raise TrainingError(advice) from None
                raise
            ranks.wait()  # no rank reports success before the leader has saved
        if status == "interrupted":
            if self.is_leader:
                say(f"Stopped after update {loop.progress.step}. {CONTINUE}")
            raise KeyboardInterrupt
        return self._result(status, loop.progress, score=self.is_leader and status in FINAL)

    @contextmanager
    def _failure_noted(self, folder: RunFolder | None) -> Iterator[None]:
        """mlx.launch exits 0 whatever its ranks do, so under it even a failure to start goes into run.json."""
        if not (folder and self._ranks.launched and self.is_leader):
            yield
            return
        self._ranks.on_stall = lambda message: folder.note_failure("failed", message)
        try:
            yield
        except BaseException as error:
            with signals.deferred():
                folder.note_failure(*_outcome(error))
            raise

    def _open(self, record: dict[str, Any] | None, step: Step) -> Progress:
        """Readies the folder, and restores the last checkpoint."""
        folder, progress = self._folder, Progress()
        folder.sweep()
        if record is None:
            folder.clear()
        elif latest := folder.checkpoints.latest():
            progress, tensors = latest
            step.restore(tensors)
            say(f"Continuing the run in {folder.path} after update {progress.step}.")
        folder.note(
            id=record["id"] if record else uuid.uuid4().hex[:12],
            status="running",
            error=None,
            command=self._setup.command,
            ranks=self._ranks.size,
            config=asdict(self.config),
            identity=self._setup.identity,
            summary=self._summary.to_dict(),
            versions={name: version(name) for name in ("mlx-vlmtrain", "mlx", "transformers", "pillow")},
        )
        folder.rewind_metrics(progress)
        (folder.path / REPORT_FILE).unlink(missing_ok=True)  # that of a pause is now out of date
        return progress

    def _result(self, status: str, progress: Progress, score: bool) -> TrainResult:
        evaluation = add_scores(self._setup, lambda: self.model) if score else None
        file = self.output_path / REPORT_FILE
        report = file if self.is_leader and file.exists() else None
        return TrainResult(
            self.output_path, status, progress.step, progress.loss, progress.val_loss, report, evaluation
        )

    @cached_property
    def _summary(self) -> Summary:
        return summarize(self._setup)


def _outcome(error: BaseException) -> tuple[str, str]:
    """The `status` and `error` that run.json gets."""
    if isinstance(error, KeyboardInterrupt):
        return "interrupted", "A signal ended the run at once, with nothing more saved."
    return "failed", str(error) if isinstance(error, InputError | TrainingError) else f"{type(error).__name__}: {error}"

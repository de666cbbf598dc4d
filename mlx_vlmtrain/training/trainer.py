"""Trainer: sets a run up, finds where it left off, runs the loop and records how it ended."""

import sys
import uuid
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlx.core as mx

from .. import device, macos
from ..adapters.adapter_file import WEIGHTS_FILE
from ..config import StrPath, TrainConfig, cache_folder
from ..console import say
from ..errors import InputError, TrainingError
from ..inference.model import Model, load
from ..models.feature_store import open_store
from ..models.features import Features
from .callbacks import REPORTERS, Callback
from .checkpoints import Progress
from .loop import Loop
from .ranks import Ranks
from .run_folder import RunFolder, differences
from .setup import Setup
from .step import Step
from .summary import Summary, summarize

_FINAL = ("finished", "stopped early")


@dataclass(frozen=True)
class TrainResult:
    output_path: Path
    status: str  # finished, stopped early, or paused
    step: int
    loss: float | None
    val_loss: float | None

    @property
    def finished(self) -> bool:
        return self.status in _FINAL

    def __str__(self) -> str:
        losses = (("loss", self.loss), ("validation loss", self.val_loss))
        figures = "".join(f", {name} {value:.4f}" for name, value in losses if value is not None)
        ending = "" if self.finished else " Run the same command to continue."
        return (
            f"{self.status.capitalize()} at update {self.step}{figures}. The adapter is in {self.output_path}.{ending}"
        )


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
    ) -> None:
        config = config or TrainConfig()
        if config.relax_gpu_watchdog:
            macos.relax_gpu_watchdog()
        self._ranks = Ranks(config.rank_timeout)
        self._callbacks = [*callbacks, *(REPORTERS[name]() for name in config.report_to)] if self.is_leader else []
        self._setup = Setup(model, data, val_data, config)
        self.config, self.output_path = self._setup.config, self._setup.output_path
        self._folder = RunFolder(self.output_path)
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
            finished = self._found_finished and self.is_leader
            self._model = load(adapter_path=self.output_path) if finished else self._setup.load_model()
        return self._model

    def check(self) -> Summary:
        """What `train` would do. Fetches no weights and writes nothing to the run's folder."""
        self._folder.inspect(self._setup.identity, self.config.overwrite)
        return self._summary

    def stop(self) -> None:
        """For callbacks: save and pause after the current update."""
        if self._loop:
            self._loop.stop_requested = True

    def train(self) -> TrainResult:
        """Continues the run in the output folder, if there is one. An interrupt saves, and is then raised."""
        folder = self._folder
        with ExitStack() as stack:
            record = None
            if self.is_leader:
                stack.enter_context(folder.locked())
                record = folder.inspect(self._setup.identity, self.config.overwrite)
            done = record and record["status"] in _FINAL and (folder.path / WEIGHTS_FILE).exists()
            if finished := self._agree(
                {key: record[key] for key in ("status", "progress")} if record and done else None
            ):
                if self._loop is None:
                    self._model, self._found_finished = None, True
                if self.is_leader:
                    say(f"The run in {folder.path} is already finished. To train it again, use --overwrite.")
                return self._result(finished["status"], Progress(**finished["progress"]))
            if self.is_leader:
                say(self._summary.text(color=sys.stderr.isatty()))
            if self._loop or self._found_finished:  # the model in hand has moved from the run's starting point
                self._model, self._loop, self._found_finished = None, None, False
            stack.enter_context(macos.awake())
            spare = self._setup.memory.budget - int(self._summary.peak_memory_gb * device.GB)
            stack.enter_context(device.memory_limits(spare, self.config.wire_memory))
            return self._run(record)

    def _agree(self, finished: dict[str, Any] | None) -> dict[str, Any] | None:
        """Confirms that all ranks hold the same run, and returns the leader's word on whether it is finished."""
        ours = {
            **self._setup.identity,
            "steps_per_eval": self.config.steps_per_eval,
            "patience": self.config.early_stopping,
        }
        (leaders, finished), *others = self._ranks.gather([ours, finished])
        for rank, (theirs, _) in enumerate(others, 1):
            if changed := differences(leaders, theirs):
                raise InputError(
                    f"Ranks 0 and {rank} differ in {', '.join(changed)}. Give every machine the same model, data and flags."
                )
        return finished

    def _run(self, record: dict[str, Any] | None) -> TrainResult:
        setup, ranks, model = self._setup, self._ranks, self.model
        store = open_store(cache_folder(self.config), self.config.cache_size_gb)
        step = Step(
            setup, model.network, Features(setup.checkpoint, model.network, model.network.frozen_cut(), store), ranks
        )
        loop = self._loop = Loop(setup, model, step, ranks, self._folder if self.is_leader else None, self._callbacks)
        status, message, started = "failed", None, []
        try:
            if self.is_leader:
                loop.progress = self._open(record, step)
                ranks.on_stall = lambda message: self._folder.note(status="failed", error=message)
            loop.progress = Progress(**ranks.gather(asdict(loop.progress))[0])
            step.restore(ranks.leaders_tensors(step.state()))
            for callback in self._callbacks:
                callback.on_start(
                    {**self._folder.record, "output_path": str(self.output_path), "step": loop.progress.step}
                )
                started.append(callback)
            mx.reset_peak_memory()
            status = loop.run()
        except KeyboardInterrupt:
            status = "interrupted"
            raise
        except OSError as error:
            message = (
                f"The run in {self.output_path} cannot be written ({error}). If the disk is full, free some of it. "
                "The last checkpoint is whole, and the same command continues from it."
            )
            raise TrainingError(message) from None
        except Exception as error:
            message = str(error)
            raise
        finally:
            if self._folder.record:
                with suppress(OSError):  # a full disk has been reported already
                    self._folder.note(status=status, error=message, progress=asdict(loop.progress))
            for callback in started:
                callback.on_end(status)
        if status == "interrupted":
            say(f"Stopped after update {loop.progress.step}. The same command continues from there.")
            raise KeyboardInterrupt
        return self._result(status, loop.progress)

    def _open(self, record: dict[str, Any] | None, step: Step) -> Progress:
        """Readies the folder, and restores the last checkpoint."""
        folder, progress = self._folder, Progress()
        if record is None:
            folder.clear()
        elif latest := folder.checkpoints.latest():
            progress, tensors = latest
            step.restore(tensors)
            say(f"Continuing the run in {folder.path} after update {progress.step}.")
        folder.record = {}
        folder.note(
            id=record["id"] if record else uuid.uuid4().hex[:12],
            status="running",
            command=self._setup.command,
            ranks=self._ranks.size,
            config=asdict(self.config),
            identity=self._setup.identity,
            summary=self._summary.to_dict(),
            versions={name: version(name) for name in ("mlx-vlmtrain", "mlx", "transformers", "pillow")},
        )
        folder.rewind_metrics(progress.metrics_bytes)
        return progress

    def _result(self, status: str, progress: Progress) -> TrainResult:
        return TrainResult(self.output_path, status, progress.step, progress.loss, progress.val_loss)

    @cached_property
    def _summary(self) -> Summary:
        return summarize(self._setup)

"""Callbacks that show a run as it goes: the progress bar, TensorBoard and wandb."""

import time
from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import Any

from ..errors import InputError
from ..system.console import duration, progress, say, warn
from ..training.callbacks import Callback
from ..training.timing import Timing
from .fast_gap import parting_of

TIMED_UPDATES = 3


class ProgressBar(Callback):
    def on_start(self, run: Mapping[str, Any]) -> None:
        self._bar = progress(total=run["summary"]["updates"], initial=run["step"], unit="update")

    def on_update(self, metrics: Mapping[str, Any]) -> None:
        if "skipped_rows" in metrics:
            rows = ", ".join(metrics["skipped_rows"])
            warn(f"Update {metrics['step']} was skipped: its loss or gradient is not finite. Its rows: {rows}")
        first = "reward {reward:.3f}" if "reward" in metrics else "loss {loss:.4f}"
        figures = (first + ", {tokens_per_second:,.0f} tokens/s, {peak_memory_gb:.2f} GB").format_map(metrics)
        self._bar.set_postfix_str(figures, refresh=False)
        self._bar.update()

    def on_validation(self, metrics: Mapping[str, Any]) -> None:
        measure = "reward" if "val_reward" in metrics else "loss"
        prefix = f"val_{measure}/"
        by_source = [f"{name[len(prefix) :]} {mean:.4f}" for name, mean in metrics.items() if name.startswith(prefix)]
        sources = f" ({', '.join(by_source)})" if by_source else ""
        accuracy = f", accuracy {metrics['val_reward_accuracy']:.3f}" if "val_reward_accuracy" in metrics else ""
        say(f"Update {metrics['step']}: validation {measure} {metrics[f'val_{measure}']:.4f}{sources}{accuracy}")
        parting = parting_of(metrics)
        if parting:
            warn(parting)

    def on_end(self, status: str) -> None:
        self._bar.close()


class Pace(Callback):
    """Corrects the summary's estimate, once a few updates have been timed."""

    def __init__(self, timing: Timing) -> None:
        self._timing = timing

    def on_start(self, run: Mapping[str, Any]) -> None:
        self._timed: list[Mapping[str, Any]] = []

    def on_update(self, metrics: Mapping[str, Any]) -> None:
        if len(self._timed) == TIMED_UPDATES:
            return
        self._timed.append(metrics)
        if len(self._timed) == TIMED_UPDATES and metrics["step"] < self._timing.data.steps:
            # The median, since the first update also compiles and warms up.
            update = median(line["seconds"] - line["frozen_seconds"] for line in self._timed)
            look = median(line["frozen_seconds"] / line["rows"] for line in self._timed)
            validation = self._timing.validation * update / self._timing.update
            measured = replace(self._timing, update=update, first_look=look, validation=validation)
            say(f"At this pace, about {duration(measured.remaining(metrics['step']))} are left.")


def _extra(module: str, name: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise InputError(
            f"--report-to {name} needs an extra. In the project's folder: pip install '.[{name}]'"
        ) from None


def _scalars(metrics: Mapping[str, Any]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if name != "step" and isinstance(value, int | float)}


class TensorBoard(Callback):
    """Writes the events itself: SummaryWriter's `flush` leaves its queue unwritten, so a kill would leave a gap."""

    def __init__(self) -> None:
        self._events = _extra("tensorboardX.proto.event_pb2", "tensorboard")
        self._records = _extra("tensorboardX.record_writer", "tensorboard")

    def on_start(self, run: Mapping[str, Any]) -> None:
        folder = Path(run["output_path"], "tensorboard").absolute()
        folder.mkdir(exist_ok=True)
        self._file = self._records.RecordWriter(f"{folder}/events.out.tfevents.{time.time_ns()}")
        self._write(file_version="brain.Event:2")
        # A start hides what an earlier process logged from this step on.
        self._write(step=run["step"] + 1, session_log={"status": self._events.SessionLog.START})

    def on_update(self, metrics: Mapping[str, Any]) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in _scalars(metrics).items()]
        self._write(step=metrics["step"], summary={"value": values})

    on_validation = on_update

    def on_end(self, status: str) -> None:
        self._file.close()

    def _write(self, **fields: Any) -> None:
        self._file.write(self._events.Event(wall_time=time.time(), **fields).SerializeToString())
        self._file.flush()


class WeightsAndBiases(Callback):
    def __init__(self) -> None:
        self._library = _extra("wandb", "wandb")

    def on_start(self, run: Mapping[str, Any]) -> None:
        folder = Path(run["output_path"])
        try:
            self._run = self._library.init(
                name=folder.name, dir=folder, config=run["config"], id=run["id"], resume="allow"
            )
        except self._library.Error as error:
            raise InputError(f"wandb cannot start: {error} Run `wandb login`, or set WANDB_MODE=offline.") from None

    def on_update(self, metrics: Mapping[str, Any]) -> None:
        self._run.log(_scalars(metrics), step=metrics["step"])

    on_validation = on_update

    def on_end(self, status: str) -> None:
        self._run.finish(exit_code=int(status == "failed"))


REPORTERS = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases}

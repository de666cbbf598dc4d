"""Watch a run from outside."""

import time
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from ..errors import InputError


class Callback:
    """Override what you need. With several ranks, only rank 0 calls these. `trainer.stop()` ends a run."""

    def on_start(self, run: Mapping[str, Any]) -> None:
        """`run` is run.json's content, with `output_path` and the `step` that this run continues after."""

    def on_update(self, metrics: Mapping[str, Any]) -> None:
        """`metrics` is the update's line of metrics.jsonl."""

    def on_validation(self, metrics: Mapping[str, Any]) -> None:
        """`metrics` is the validation's line of metrics.jsonl."""

    def on_save(self, checkpoint: Path) -> None:
        """The checkpoint is whole."""

    def on_end(self, status: str) -> None:
        """With the status that run.json records. Only a kill or a stalled rank ends a run without this."""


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
    """Writes each event as it happens: SummaryWriter queues them, and a kill would leave a gap in the curves."""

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

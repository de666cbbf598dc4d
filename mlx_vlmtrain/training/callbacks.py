"""Watch a run from outside."""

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
        """Called however the run ends, with the status that run.json records."""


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
    def __init__(self) -> None:
        self._library = _extra("tensorboardX", "tensorboard")

    def on_start(self, run: Mapping[str, Any]) -> None:
        # Purging hides what a killed run logged after its last checkpoint.
        self._writer = self._library.SummaryWriter(f"{run['output_path']}/tensorboard", purge_step=run["step"] + 1)

    def on_update(self, metrics: Mapping[str, Any]) -> None:
        for name, value in _scalars(metrics).items():
            self._writer.add_scalar(name, value, metrics["step"])

    on_validation = on_update

    def on_end(self, status: str) -> None:
        self._writer.close()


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

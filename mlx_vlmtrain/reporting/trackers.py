"""Has the callbacks that show a run as it goes: the progress bar, a notebook's live curve, TensorBoard and wandb."""

import sys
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
from .charts import History, fast_gap_warning
from .rendering import fragment

TIMED_UPDATES = 3
REDRAW_SECONDS = 1.0


class ProgressBar(Callback):
    def on_start(self, run: Mapping[str, Any]) -> None:
        self._bar = progress(total=run["summary"]["updates"], initial=run["step"], unit="update")

    def on_update(self, metrics: Mapping[str, Any]) -> None:
        if "skipped_rows" in metrics:
            rows = ", ".join(metrics["skipped_rows"])
            warn(f"Update {metrics['step']} was skipped: its loss or gradient is not finite. Its rows: {rows}")
        first = "reward {reward:.3f}" if "reward" in metrics else "loss {loss:.4f}"
        postfix = (first + ", {tokens_per_second:,.0f} tokens/s, {peak_memory_gb:.2f} GB").format_map(metrics)
        self._bar.set_postfix_str(postfix, refresh=False)
        self._bar.update()

    def on_validation(self, metrics: Mapping[str, Any]) -> None:
        metric = "reward" if "val_reward" in metrics else "loss"
        prefix = f"val_{metric}/"
        by_source = [f"{name[len(prefix) :]} {mean:.4f}" for name, mean in metrics.items() if name.startswith(prefix)]
        sources = f" ({', '.join(by_source)})" if by_source else ""
        accuracy = f", accuracy {metrics['val_reward_accuracy']:.3f}" if "val_reward_accuracy" in metrics else ""
        score = f", score {metrics['val_score']:.3f}" if "val_score" in metrics else ""
        say(f"Update {metrics['step']}: validation {metric} {metrics[f'val_{metric}']:.4f}{sources}{accuracy}{score}")
        if warning := fast_gap_warning(metrics):
            warn(warning)

    def on_end(self, status: str) -> None:
        self._bar.close()


class TimeEstimate(Callback):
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
            frozen = median(line["frozen_seconds"] / line["rows"] for line in self._timed)
            validation = self._timing.validation * update / self._timing.update
            measured = replace(self._timing, update=update, first_look=frozen, validation=validation)
            say(f"At this pace, about {duration(measured.remaining(metrics['step']))} are left.")


def notebook_callbacks() -> list[Callback]:
    """Returns the live curve in a Jupyter kernel, and nothing elsewhere. It never imports IPython, which is slow."""
    shell = sys.modules["IPython"].get_ipython() if sys.modules.get("IPython") else None
    return [LiveCurve()] if hasattr(shell, "kernel") else []


class LiveCurve(Callback):
    def on_start(self, run: Mapping[str, Any]) -> None:
        from IPython.display import display

        self._history = History(Path(run["output_path"]))  # a continued run shows its earlier updates too
        self._output = display(self._content(), raw=True, display_id=True)
        self._due = 0.0

    def on_update(self, metrics: Mapping[str, Any]) -> None:
        self._history.add(metrics)
        started = time.monotonic()
        if started >= self._due:
            self._output.update(self._content(), raw=True)
            # Drawing slows as the run grows, and is held to a fiftieth of the time.
            self._due = started + max(REDRAW_SECONDS, 50 * (time.monotonic() - started))

    on_validation = on_update

    def on_end(self, status: str) -> None:
        self._output.update(self._content(), raw=True)

    def _content(self) -> dict[str, str]:
        return {
            "text/html": fragment("run.jinja", "curve_cell", self._history.loss_chart()),
            "text/plain": "<loss curve>",
        }


def _import_extra(module: str, name: str) -> Any:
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
        self._library = _import_extra("tensorboardX", "tensorboard")

    def on_start(self, run: Mapping[str, Any]) -> None:
        self._folder = Path(run["output_path"], "tensorboard").absolute()
        self._open(purge_step=run["step"] + 1)  # hides what an earlier process logged after the checkpoint

    def on_update(self, metrics: Mapping[str, Any]) -> None:
        for name, value in _scalars(metrics).items():
            self._writer.add_scalar(name, value, metrics["step"])

    on_validation = on_update

    def on_save(self, checkpoint: Path) -> None:
        # Only `close` waits for the writer's queue. After `flush`, a kill could lose steps that are never repeated.
        self._writer.close()
        self._open()

    def on_end(self, status: str) -> None:
        self._writer.close()

    def _open(self, purge_step: int | None = None) -> None:
        suffix = f".{time.time_ns()}"  # without it, two files of the same second would have one name
        self._writer = self._library.SummaryWriter(
            str(self._folder), purge_step=purge_step, flush_secs=1, filename_suffix=suffix
        )


class WeightsAndBiases(Callback):
    def __init__(self) -> None:
        self._library = _import_extra("wandb", "wandb")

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

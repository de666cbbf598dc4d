"""Has the callbacks that show a run as it goes: the progress bar, a notebook's live curve, TensorBoard and wandb."""

import sys
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from statistics import fmean, median
from typing import Any

from ..errors import InputError
from ..system.console import duration, progress, say, warn
from ..training.callbacks import Callback
from ..training.command_time import CommandTime, Look
from .charts import History, fast_gap_warning
from .rendering import fragment

TIMED_UPDATES, RECENT_UPDATES = 3, 20
REDRAW_SECONDS = 1.0


class ProgressBar(Callback):
    """Shows the updates, and the time that is left of the whole command."""

    def __init__(self, estimate: CommandTime) -> None:
        self._estimate = estimate

    def on_start(self, run: Mapping[str, Any]) -> None:
        self._pace, layout = Pace(self._estimate), "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}{postfix}]"
        self._bar = progress(total=run["summary"]["updates"], initial=run["step"], bar_format=layout)
        self._updated_at = time.monotonic()

    def on_update(self, metrics: Mapping[str, Any]) -> None:
        if "skipped_rows" in metrics:
            rows = ", ".join(metrics["skipped_rows"])
            warn(f"Update {metrics['step']} was skipped: its loss or gradient is not finite. Its rows: {rows}")
        first = "reward {reward:.3f}" if "reward" in metrics else "loss {loss:.4f}"
        postfix = (first + ", {tokens_per_second:,.0f} tokens/s, {peak_memory_gb:.2f} GB").format_map(metrics)
        self._pace.add(metrics)
        self._updated_at = time.monotonic()
        left = duration(self._pace.remaining())
        self._bar.set_postfix_str(f"{left} left in all, {postfix}", refresh=False)
        self._bar.update()
        if self._pace.updates == TIMED_UPDATES and metrics["step"] < self._estimate.timing.data.steps:
            say(f"At this pace, about {left} are left, with validation and the report.")

    def on_validation(self, metrics: Mapping[str, Any]) -> None:
        self._pace.add_validation(time.monotonic() - self._updated_at)
        metric = "reward" if "val_reward" in metrics else "loss"
        prefix = f"val_{metric}/"
        by_source = [f"{name[len(prefix) :]} {mean:.4f}" for name, mean in metrics.items() if name.startswith(prefix)]
        sources = f" ({', '.join(by_source)})" if by_source else ""
        accuracy = f", accuracy {metrics['val_reward_accuracy']:.3f}" if "val_reward_accuracy" in metrics else ""
        score = "".join(
            f", {name} {metrics[f'val_{name}']:.3f}" for name in ("score", "agreement") if f"val_{name}" in metrics
        )
        say(f"Update {metrics['step']}: validation {metric} {metrics[f'val_{metric}']:.4f}{sources}{accuracy}{score}")
        if warning := fast_gap_warning(metrics):
            warn(warning)

    def on_end(self, status: str) -> None:
        self._bar.close()


class Pace:
    """Corrects an estimate by the times of the latest updates, and of the latest validation."""

    def __init__(self, estimate: CommandTime) -> None:
        self._estimate, self._step, self.updates = estimate, 0, 0
        self._updates, self._first_looks, self._later_looks = (deque[float](maxlen=RECENT_UPDATES) for _ in range(3))
        self._validation_scale: float | None = None

    def add(self, metrics: Mapping[str, Any]) -> None:
        self._step, self.updates = metrics["step"], self.updates + 1
        self._updates.append(metrics["seconds"] - metrics["frozen_seconds"])
        is_first = self._estimate.timing.counts(self._step - 1).unseen_rows
        (self._first_looks if is_first else self._later_looks).append(metrics["frozen_seconds"] / metrics["rows"])

    def add_validation(self, seconds: float) -> None:
        estimate, data = self._estimate, self._estimate.timing.data
        look = estimate.validation_look.first if self._step <= data.steps_per_eval else estimate.validation_look.later
        self._validation_scale = seconds / (estimate.validation + len(data.validation) * look)

    def remaining(self) -> float:
        """Returns the seconds left. Work that is not timed yet is scaled as the most similar that is."""
        estimate = self._estimate
        scale = median(self._updates) / estimate.update  # the median, since the first update also compiles
        scoring = self._validation_scale or scale
        timed = zip((self._first_looks, self._later_looks), estimate.training_look)
        return replace(
            estimate,
            update=scale * estimate.update,
            validation=scoring * estimate.validation,
            training_look=Look(*(fmean(own) if own else scale * seconds for own, seconds in timed)),
            validation_look=Look(*(scoring * seconds for seconds in estimate.validation_look)),
            after=scoring * estimate.after,
        ).remaining(self._step)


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

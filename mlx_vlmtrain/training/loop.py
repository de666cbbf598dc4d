"""The loop: update, validate, save, until done or told to stop."""

import math
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import psutil

from ..console import progress as progress_bar
from ..console import say, warn
from ..device import GB
from ..errors import TrainingError
from ..inference.model import Model
from .callbacks import Callback
from .checkpoints import Progress
from .ranks import Ranks
from .run_folder import BEST_FOLDER, RunFolder
from .setup import Setup
from .step import Outcome, Step

SAVE_SECONDS = 300
MOST_STEPS_PER_EVAL = 200
MOST_SKIPS = 5  # in a row


class Loop:
    """`folder` is None, and `callbacks` empty, on every rank but the first."""

    def __init__(
        self,
        setup: Setup,
        model: Model,
        step: Step,
        ranks: Ranks,
        folder: RunFolder | None,
        callbacks: Sequence[Callback],
    ) -> None:
        self._setup, self._model, self._step = setup, model, step
        self._ranks, self._folder, self._callbacks = ranks, folder, callbacks
        self.progress = Progress()
        self.stop_requested = self._interrupted = False
        self._saved_at = time.monotonic()

    def run(self) -> str:
        """Returns the run's status, with the last update saved."""
        with (
            self._deferred_signals(),
            progress_bar(
                total=self._setup.total_steps, initial=self.progress.step, unit="update", disable=not self._folder
            ) as bar,
        ):
            status = self._advance(bar)
            self._save()
            if self._folder and self.progress.step:
                self._model.save_adapter(self._folder.path)
        return status

    def _advance(self, bar: Any) -> str:
        config, progress, total = self._setup.config, self.progress, self._setup.total_steps
        steps_per_eval = config.steps_per_eval or min(self._setup.plan.updates_per_epoch, MOST_STEPS_PER_EVAL)
        deadline = time.monotonic() + (config.max_minutes or math.inf) * 60
        stopping, first = False, progress.step
        while True:
            due = progress.step % steps_per_eval == 0 or progress.step == total
            if self._setup.validation and due and progress.validated_step < progress.step and not self._validate():
                return "interrupted"
            if progress.step == total:
                return "finished"
            if config.early_stopping and progress.validations_since_best >= config.early_stopping:
                return "stopped early"
            if progress.step > first:
                # Clocks and callbacks differ between ranks, so the ranks decide together.
                stopping = self._ranks.sum_values([self.stop_requested or time.monotonic() > deadline])[0] > 0
            if stopping:
                return "paused"
            if progress.step > first and (
                progress.step % config.steps_per_save == 0 or time.monotonic() - self._saved_at > SAVE_SECONDS
            ):
                self._save()
            started = time.monotonic()
            outcome = self._step.update(progress.step + 1, lambda: self._interrupted)
            if outcome is None:
                return "interrupted"
            progress.step += 1
            self._record(outcome, time.monotonic() - started, bar)

    def _record(self, outcome: Outcome, seconds: float, bar: Any) -> None:
        setup, progress = self._setup, self.progress
        examples = [setup.train[row] for row in setup.plan.update(progress.step)]
        input_tokens = sum(sequence.length for example in examples for sequence in example.sequences)
        metrics: dict[str, Any] = {
            "step": progress.step,
            **outcome.means,
            "tokens": sum(example.targets for example in examples),
            "rows": len(examples),
            "epoch": (progress.step - 1) // setup.plan.updates_per_epoch + 1,
            "learning_rate": setup.schedule.rates(progress.step)["main"],
            "grad_norm": outcome.gradient_norm,
            "input_tokens": input_tokens,
            "computed_tokens": outcome.computed_tokens,
            "seconds": round(seconds, 4),
            "tokens_per_second": round(input_tokens / seconds, 1),
            "peak_memory_gb": mx.get_peak_memory() / GB,
            "active_memory_gb": mx.get_active_memory() / GB,
            "cache_memory_gb": mx.get_cache_memory() / GB,
            "process_memory_gb": psutil.Process().memory_info().rss / GB,
        }
        places = [example.conversation.where for example in examples]
        progress.skipped_in_a_row = 0 if outcome.applied else progress.skipped_in_a_row + 1
        if outcome.applied:
            progress.loss = metrics["loss"]
        else:
            metrics["skipped_rows"] = places
            warn(
                f"Update {progress.step} was skipped: its loss or gradient is not finite. Its rows: {', '.join(places)}"
            )
        bar.set_postfix_str(
            f"loss {metrics['loss']:.4f}, {input_tokens / seconds:,.0f} tokens/s, {metrics['peak_memory_gb']:.2f} GB",
            False,
        )
        bar.update()
        self._log(metrics, "on_update")
        if progress.skipped_in_a_row >= min(MOST_SKIPS, setup.total_steps):
            raise TrainingError(
                f"The last {progress.skipped_in_a_row} updates had a loss or gradient that is not finite, and none was "
                "applied. Lower --learning-rate; if the model is float16, use its bfloat16 or float32 version; and look "
                "at the rows named above."
            )

    def _validate(self) -> bool:
        progress, means = self.progress, self._step.validate(lambda: self._interrupted)
        if means is None:
            return False
        loss = means["loss"]
        progress.validated_step, progress.val_loss = progress.step, loss if math.isfinite(loss) else None
        progress.validations_since_best += 1
        if loss < (math.inf if progress.best_val_loss is None else progress.best_val_loss):
            progress.best_val_loss, progress.best_step, progress.validations_since_best = loss, progress.step, 0
            if self._folder:
                self._model.save_adapter(self._folder.path / BEST_FOLDER)
        if self._folder:
            say(f"Update {progress.step}: validation loss {loss:.4f}")
        self._log({"step": progress.step, **{f"val_{name}": mean for name, mean in means.items()}}, "on_validation")
        return True

    def _log(self, metrics: dict[str, Any], event: str) -> None:
        if self._folder:
            self._folder.log(metrics)
        for callback in self._callbacks:
            getattr(callback, event)(dict(metrics))

    def _save(self) -> None:
        self._saved_at = time.monotonic()
        if self._folder and self.progress.step:
            self.progress.metrics_bytes = self._folder.sync_metrics()
            keep = self._setup.config.keep_checkpoints
            saved = self._folder.checkpoints.save(self.progress, self._step.state(), self._model.save_adapter, keep)
            for callback in self._callbacks:
                callback.on_save(saved)

    @contextmanager
    def _deferred_signals(self) -> Iterator[None]:
        """The first signal stops the run where it can be saved. A second Ctrl-C stops it at once."""

        def handle(number: int, _: Any) -> None:
            if self._interrupted and number == signal.SIGINT:
                raise KeyboardInterrupt
            self._interrupted = True

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

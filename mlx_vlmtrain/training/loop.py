"""The loop: update, validate, save, until done or told to stop."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx
import psutil

from ..api.model import Model
from ..errors import TrainingError
from ..kernels.device import GB
from ..runs.checkpoints import Progress
from ..runs.folder import BEST_FOLDER, RunFolder
from ..system.console import progress as progress_bar
from ..system.console import say, warn
from .callbacks import Callback
from .job import Setup
from .learner import Outcome, Step
from .ranks import RankLost, Ranks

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
        self.stop_requested = False
        self._saved, self._saved_at = Progress(), time.monotonic()

    def run(self, interrupted: Callable[[], bool]) -> str:
        """Returns the run's status, with the last update saved."""
        total, progress = self._setup.total_steps, self.progress
        if progress.best_step == progress.step:
            self._save_adapter(BEST_FOLDER)  # a kill may have come between the checkpoint and this
        with progress_bar(total=total, initial=progress.step, unit="update", disable=not self._folder) as bar:
            try:
                status = self._advance(bar, interrupted)
            except RankLost:
                self._save()
                raise
            self._save()
            if progress.step:
                self._save_adapter(".")
        return status

    def _advance(self, bar: Any, interrupted: Callable[[], bool]) -> str:
        config, progress, total = self._setup.config, self.progress, self._setup.total_steps
        steps_per_eval = config.steps_per_eval or min(self._setup.plan.updates_per_epoch, MOST_STEPS_PER_EVAL)
        deadline = time.monotonic() + (config.max_minutes or math.inf) * 60
        first, self._saved_at = progress.step, time.monotonic()
        while True:
            due = progress.step % steps_per_eval == 0 or progress.step == total
            if self._setup.validation and due and progress.validated_step < progress.step:
                means = self._step.validate(interrupted)
                if means is None:
                    return "interrupted"
                self._record_validation(means)
            if progress.step == total:
                return "finished"
            if config.early_stopping and progress.validations_since_best >= config.early_stopping:
                return "stopped early"
            if progress.step > first:
                # Clocks and callbacks differ between ranks, so the ranks decide together.
                if self._ranks.sum_values([self.stop_requested or time.monotonic() > deadline])[0]:
                    return "paused"
                every = config.steps_per_save
                passed_mark = progress.step // every > max(first, self._saved.step) // every
                # While updates are being skipped a save waits, or copies of bad weights would push out the good.
                if (passed_mark or time.monotonic() - self._saved_at > SAVE_SECONDS) and not progress.skipped_in_a_row:
                    self._save()
            started = time.monotonic()
            outcome = self._step.update(progress.step + 1, interrupted)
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
            if self._folder:
                rows = ", ".join(places)
                warn(f"Update {progress.step} was skipped: its loss or gradient is not finite. Its rows: {rows}")
        bar.set_postfix_str(
            f"loss {metrics['loss']:.4f}, {input_tokens / seconds:,.0f} tokens/s, {metrics['peak_memory_gb']:.2f} GB",
            False,
        )
        bar.update()
        self._log(metrics, "on_update")
        if progress.skipped_in_a_row >= min(MOST_SKIPS, setup.total_steps):
            raise TrainingError(
                f"The last {progress.skipped_in_a_row} updates had a loss or gradient that is not finite, and none was "
                "applied. Lower --learning-rate; if the model is float16, use its bfloat16 or float32 version; and "
                "look at the rows named above. With other settings or data, give another --output-path or --overwrite."
            )

    def _record_validation(self, means: dict[str, float]) -> None:
        progress = self.progress
        loss = means["loss"]
        progress.validated_step, progress.val_loss = progress.step, loss if math.isfinite(loss) else None
        progress.validations_since_best += 1
        if loss < (math.inf if progress.best_val_loss is None else progress.best_val_loss):
            progress.best_val_loss, progress.best_step, progress.validations_since_best = loss, progress.step, 0
        if self._folder:
            say(f"Update {progress.step}: validation loss {loss:.4f}")
        self._log({"step": progress.step, **{f"val_{name}": mean for name, mean in means.items()}}, "on_validation")
        if progress.best_step == progress.step:
            self._save()  # first, so that best/ is never ahead of the state that a rerun continues from
            self._save_adapter(BEST_FOLDER)

    def _log(self, metrics: dict[str, Any], event: str) -> None:
        if self._folder:
            self._folder.log(metrics)
        for callback in self._callbacks:
            getattr(callback, event)(dict(metrics))

    def _save(self) -> None:
        if self._folder and self.progress != self._saved:
            keep = self._setup.config.keep_checkpoints
            with self._folder.writing():
                self._folder.sync_metrics()
                saved = self._folder.checkpoints.save(self.progress, self._step.state(), self._model.save_adapter, keep)
            self._saved, self._saved_at = replace(self.progress), time.monotonic()
            for callback in self._callbacks:
                callback.on_save(saved)

    def _save_adapter(self, place: str) -> None:
        if self._folder:
            with self._folder.writing():
                self._model.save_adapter(self._folder.path / place)

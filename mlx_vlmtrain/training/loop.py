"""The loop: update, validate and save, until done or told to stop."""

import math
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import mlx.core as mx
import psutil

from ..config import TrainConfig
from ..errors import TrainingError
from ..kernels.device import GB, overflow_advice
from ..models.tensors import Tensors
from ..system.console import warn
from ..system.macos import gpu_failure
from ..system.own_files import BEST_FOLDER
from .callbacks import Callback
from .course import TrainingData
from .learner import Gradients, Interrupted, Learner
from .progress import Progress
from .ranks import ProcessGroup, RankLost
from .teacher import BatchSource, GlobalBatch, TeachingError

SAVE_SECONDS = 300
MOST_SKIPS = 5  # in a row, or as more than this share of the updates so far:
MOST_SKIPPED_SHARE = 0.2


class Keeper(Protocol):
    """Where the loop's work is kept. Only the first rank has one."""

    def save_checkpoint(self, progress: Progress, tensors: Tensors) -> Path: ...

    def save_adapter(self, place: str) -> None: ...


class Loop:
    def __init__(
        self,
        course: TrainingData,
        teacher: BatchSource,
        learner: Learner,
        ranks: ProcessGroup,
        config: TrainConfig,
        keeper: Keeper | None,
        callbacks: Sequence[Callback],
    ) -> None:
        self._course, self._learner, self._ranks, self._config = course, learner, ranks, config
        self._teacher, self._keeper, self._callbacks = teacher, keeper, callbacks
        self.progress = Progress()
        self.stop_requested = False
        self._is_mid_update = False  # some tensors have moved and others have not, so they must not be saved
        self._saved, self._saved_at = Progress(), time.monotonic()

    def state(self) -> Tensors:
        return self._learner.state() | self._teacher.state()

    def restore(self, progress: Progress, tensors: Tensors) -> None:
        self.progress = progress
        self._learner.restore(tensors)
        self._teacher.restore(tensors)
        mx.eval(self.state())

    def run(self, interrupted: Interrupted) -> str:
        """Returns the run's status, with the last update saved."""
        if self._keeper and self.progress.best_step == self.progress.step:
            self._keeper.save_adapter(BEST_FOLDER)  # a kill may have come between the checkpoint and this
        try:
            status = self._advance(interrupted)
        except (RankLost, TeachingError):
            if not self._is_mid_update:
                self._save()
            raise
        except RuntimeError as error:
            if gpu_failure(error) and not self._is_mid_update:
                traceback.clear_frames(error.__traceback__)  # they hold the failed work's memory
                with suppress(RuntimeError):  # if the GPU cannot do even this, the last checkpoint stands
                    self._save()
            raise
        self._save()
        return status

    def _advance(self, interrupted: Interrupted) -> str:
        config, progress = self._config, self.progress
        deadline = time.monotonic() + (config.max_minutes or math.inf) * 60
        first, self._saved_at = progress.step, time.monotonic()
        if first == 0 and not self._begin(interrupted):
            return "interrupted"
        while True:
            if self._is_validation_due() and not self._validate(interrupted):
                return "interrupted"
            if progress.step == self._course.steps:
                return "finished"
            if progress.is_out_of_patience(config.early_stopping):
                return "stopped early"
            if progress.step > first:
                # Clocks and callbacks differ between ranks, so the ranks decide together.
                if self._ranks.any(self.stop_requested or time.monotonic() > deadline):
                    return "paused"
                if self._is_save_due(first):
                    self._save()
            if not self._update(progress.step + 1, interrupted):
                return "interrupted"

    def _begin(self, interrupted: Interrupted) -> bool:
        is_validated = self._teacher.validates_first and self._course.validation
        return self._teacher.begin(interrupted) and (not is_validated or self._validate(interrupted))

    def _update(self, step: int, interrupted: Interrupted) -> bool:
        started = time.monotonic()
        work = self._teacher.assign(step, interrupted)
        if work is None:
            return False
        steps: list[Gradients] = []
        for _ in range(work.uses):
            # Once the weights have moved, the update has to be finished.
            gradients = self._learner.gradients(
                work.lessons, (lambda: False) if steps else interrupted, work.upcoming, work.count
            )
            if gradients is None:
                return False
            self._is_mid_update = True
            self._learner.apply(gradients, self._course.schedule.rates(step))
            steps.append(gradients)
        mx.synchronize()  # Metal may report a failure only after the evaluation has returned
        self._is_mid_update = False
        self.progress.step = step
        self._record(work, steps, time.monotonic() - started)
        return True

    def _record(self, work: GlobalBatch, steps: Sequence[Gradients], seconds: float) -> None:
        course, progress = self._course, self.progress
        metrics: dict[str, Any] = {
            "step": progress.step,
            **{name: sum(step.means[name] for step in steps) / len(steps) for name in steps[0].means},
            **work.figures,
            "rows": len(work.rows),
            "epoch": (progress.step - 1) // course.plan.updates_per_epoch + 1,
            "learning_rate": course.schedule.rates(progress.step)["main"],
            "grad_norm": sum(step.norm for step in steps) / len(steps),
            "computed_tokens": sum(step.computed_tokens for step in steps),
            "seconds": round(seconds, 4),
            "frozen_seconds": round(work.frozen_seconds + sum(step.frozen_seconds for step in steps), 4),
            "tokens_per_second": round(work.figures["input_tokens"] / seconds, 1),
            "peak_memory_gb": mx.get_peak_memory() / GB,
            "active_memory_gb": mx.get_active_memory() / GB,
            "cache_memory_gb": mx.get_cache_memory() / GB,
            "process_memory_gb": psutil.Process().memory_info().rss / GB,
        }
        if all(step.are_finite for step in steps):
            progress.loss, progress.skipped_in_a_row = metrics["loss"], 0
        else:
            progress.skipped_in_a_row += 1
            progress.skipped += 1
            metrics["skipped_rows"] = [str(example.conversation.where) for example in work.rows]
        for callback in self._callbacks:
            callback.on_update(dict(metrics))
        self._check_skips()

    def _check_skips(self) -> None:
        """Gives advice at the first skipped update, and ends a run that skips too many."""
        progress, steps = self.progress, self._course.steps
        is_telling = progress.skipped >= (2 if progress.step == steps else MOST_SKIPS)
        advice = overflow_advice(self._learner.engine.network.dtype)
        if progress.skipped_in_a_row >= min(MOST_SKIPS, steps):
            which = f"The last {progress.skipped_in_a_row} updates"
        elif is_telling and progress.skipped > MOST_SKIPPED_SHARE * progress.step:
            which = f"{progress.skipped} of the first {progress.step} updates"
        else:
            if self._keeper and progress.skipped == progress.skipped_in_a_row == 1:
                warn(advice)
            return
        raise TrainingError(
            f"{which} had a loss or gradient that is not finite, and were not applied. {advice} Also look at the rows "
            "named above. With other settings or data, give another --output-path or --overwrite."
        )

    def _is_validation_due(self) -> bool:
        course, step = self._course, self.progress.step
        is_time = step % course.steps_per_eval == 0 or step == course.steps
        return is_time and bool(course.validation) and self.progress.validated_step < step

    def _validate(self, interrupted: Interrupted) -> bool:
        progress = self.progress
        means = self._teacher.validate(progress.step, interrupted)
        if means is None:
            return False
        if progress.step:  # the untuned model is only a point on the curve, and never the best
            progress.note_validation(means["loss"])
        if self._keeper and not math.isfinite(means["loss"]) and "reward" not in means:
            warn(f"The validation loss is not finite. {overflow_advice(self._learner.engine.network.dtype)}")
        for callback in self._callbacks:
            callback.on_validation({"step": progress.step, **{f"val_{name}": mean for name, mean in means.items()}})
        if self._keeper and progress.best_step == progress.step:
            self._save()  # first, so that best/ is never ahead of the state that a rerun continues from
            self._keeper.save_adapter(BEST_FOLDER)
        return True

    def _is_save_due(self, first: int) -> bool:
        every = self._config.steps_per_save
        passed_mark = self.progress.step // every > max(first, self._saved.step) // every
        is_late = time.monotonic() - self._saved_at > SAVE_SECONDS
        # While updates are being skipped a save waits, or copies of bad weights would push out the good.
        return (passed_mark or is_late) and not self.progress.skipped_in_a_row

    def _save(self) -> None:
        if self._keeper and self.progress != self._saved:
            checkpoint = self._keeper.save_checkpoint(self.progress, self.state())
            self._saved, self._saved_at = replace(self.progress), time.monotonic()
            self._keeper.save_adapter(".")  # so that a killed run's folder holds its newest adapter
            for callback in self._callbacks:
                callback.on_save(checkpoint)

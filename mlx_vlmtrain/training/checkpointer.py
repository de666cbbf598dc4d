"""Decides when a run is saved, and saves it."""

import time
from collections.abc import Callable
from dataclasses import replace

from ..loader import LoadedModel
from ..models.tensors import Tensors
from ..runs.record import Progress
from ..system.files import BEST_FOLDER
from .callbacks import Callback
from .setup import Run

SAVE_SECONDS = 300


class Checkpointer:
    """Writes checkpoints and adapters into the run's folder. On any rank but the first, it does nothing."""

    def __init__(
        self, run: Run, model: LoadedModel, progress: Progress, tensors: Callable[[], Tensors], callback: Callback
    ) -> None:
        """Watches `progress` as the loop changes it. `tensors` gives the rest of the state that a checkpoint holds."""
        self._run, self._model, self._progress, self._tensors, self._callback = run, model, progress, tensors, callback
        self._first_step, self._saved, self._saved_at = progress.step, Progress(), time.monotonic()
        if progress.best_step == progress.step:  # a kill may have come between the checkpoint and best/
            self._save_adapter(BEST_FOLDER)

    def save(self) -> None:
        folder, progress = self._run.folder, self._progress
        if not self._run.group.is_leader or progress == self._saved:
            return
        with folder.writing():
            folder.metrics.sync()
            keep = self._run.config.keep_checkpoints
            checkpoint = folder.checkpoints.save(progress, self._tensors(), self._model.save_adapter, keep)
        self._saved, self._saved_at = replace(progress), time.monotonic()
        self._save_adapter(".")  # so that a killed run's folder holds its newest adapter
        self._callback.on_save(checkpoint)

    def save_if_due(self) -> None:
        every = self._run.config.steps_per_save
        passed_mark = self._progress.step // every > max(self._first_step, self._saved.step) // every
        is_late = time.monotonic() - self._saved_at > SAVE_SECONDS
        # While updates are being skipped a save waits, or copies of bad weights would push out the good.
        if (passed_mark or is_late) and not self._progress.skipped_in_a_row:
            self.save()

    def save_if_best(self) -> None:
        if self._progress.best_step == self._progress.step:
            self.save()  # first, so that best/ is never ahead of the state that a rerun continues from
            self._save_adapter(BEST_FOLDER)

    def _save_adapter(self, place: str) -> None:
        if self._run.group.is_leader:
            with self._run.folder.writing():
                self._model.save_adapter(self._run.folder.path / place)

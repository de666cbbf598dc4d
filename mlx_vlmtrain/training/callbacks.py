"""Lets users watch a run from outside."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any


class Callback:
    """Hears of a run's events. Override what you need. Only rank 0 calls these. `trainer.stop()` ends a run."""

    def on_start(self, run: Mapping[str, Any]) -> None:
        """Is called first. `run` is run.json's content, with `output_path` and the `step` that it continues after."""

    def on_update(self, metrics: Mapping[str, Any]) -> None:
        """Is called after each update, with its line of metrics.jsonl."""

    def on_validation(self, metrics: Mapping[str, Any]) -> None:
        """Is called after each validation, with its line of metrics.jsonl."""

    def on_save(self, checkpoint: Path) -> None:
        """Is called once a checkpoint is whole."""

    def on_end(self, status: str) -> None:
        """Is called last, with the status that run.json records. Only a kill or a stalled rank skips it."""


class CallbackList(Callback):
    """Passes each event of the loop on to several callbacks. Each gets metrics of its own, and so may change them."""

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self._callbacks = callbacks

    def on_update(self, metrics: Mapping[str, Any]) -> None:
        for callback in self._callbacks:
            callback.on_update(dict(metrics))

    def on_validation(self, metrics: Mapping[str, Any]) -> None:
        for callback in self._callbacks:
            callback.on_validation(dict(metrics))

    def on_save(self, checkpoint: Path) -> None:
        for callback in self._callbacks:
            callback.on_save(checkpoint)

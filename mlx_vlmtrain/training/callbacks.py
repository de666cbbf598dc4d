"""Watch a run from outside."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any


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

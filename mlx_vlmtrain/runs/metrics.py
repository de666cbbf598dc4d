"""metrics.jsonl: a line for each update and each validation."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..system.console import warn
from ..system.files import METRICS_FILE, finite, sync
from .progress import Progress


class MetricsFile:
    def __init__(self, folder: Path) -> None:
        self.path = folder / METRICS_FILE

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (metrics for metrics, _ in self._lines())

    def append(self, metrics: Mapping[str, Any]) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps(finite(dict(metrics))) + "\n")

    def sync(self) -> None:
        self.path.touch()
        sync(self.path)

    def rewind(self, progress: Progress) -> None:
        """Drops what was logged after a checkpoint, since those steps are about to be made again."""
        size, updates = 0, 0
        for metrics, line in self._lines():
            is_update = "val_loss" not in metrics
            if not progress.step or metrics["step"] > (progress.step if is_update else progress.validated_step):
                break
            size += len(line)
            updates += is_update
        with self.path.open("ab") as file:
            file.truncate(size)
        if updates < progress.step:
            warn(f"{self.path} holds only {updates} of the {progress.step} updates so far. Training is not affected.")

    def _lines(self) -> Iterator[tuple[dict[str, Any], bytes]]:
        """Up to any that a kill or a full disk cut short."""
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            for line in file:
                try:
                    metrics = dict(json.loads(line))
                except (ValueError, TypeError):
                    return
                if "step" not in metrics or not line.endswith(b"\n"):
                    return
                yield metrics, line

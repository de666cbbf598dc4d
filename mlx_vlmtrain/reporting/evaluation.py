"""Scores as users get them: as text, in a notebook, and in a file."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..arguments import checked_call
from ..config import StrPath
from ..data.imaging import Imaging
from ..evaluation.scores import VARIANTS, Scores
from ..system.console import counted
from ..system.files import check_output, replacing
from .html import fragment

FIELDS_SHOWN = 12


@dataclass(frozen=True, repr=False)
class Evaluation(Scores):
    _imaging: Imaging  # to show the images as the model saw them
    _inputs: Sequence[Path]

    @property
    def verdict(self) -> str:
        if self.uses_images is None:
            return "These rows have fewer than two different images, so none could be swapped."
        if self.uses_images:
            return "Swapping the images hurts, so the model is using the picture."
        return "Swapping the images barely hurts: the model is not using the picture."

    def table(self) -> list[tuple[str, list[tuple[str, str]]]]:
        """For each measure, then the worst fields, each variant's value and interval as text."""
        variants = [getattr(self, variant) or {} for variant in VARIANTS]

        def cell(value: float | None, interval: list[float] | None = None) -> tuple[str, str]:
            return "-" if value is None else f"{value:.3f}", "{:.3f} to {:.3f}".format(*interval) if interval else ""

        lines = [
            (name, [cell(scores.get(name), scores.get("intervals", {}).get(name)) for scores in variants])
            for name in self.tuned["intervals"]
        ]
        # Each variant is scored against the reference that suits it, so their fields can differ.
        fields = self.tuned.get("fields", {})
        for name in sorted(fields, key=fields.get)[:FIELDS_SHOWN]:
            lines.append((f"field {name}", [cell(scores.get("fields", {}).get(name)) for scores in variants]))
        return lines

    @checked_call
    def save_predictions(self, path: StrPath) -> None:
        """As JSONL."""
        path = Path(path).expanduser()
        check_output(path, self._inputs, "save_predictions")
        with replacing(path) as scratch, scratch.open("w", encoding="utf-8", errors="backslashreplace") as file:
            for prediction in self.predictions:
                print(json.dumps(prediction.to_dict(), ensure_ascii=False), file=file)

    def __repr__(self) -> str:
        table = [(f"{counted(len(self.predictions), 'row')}, 95% intervals", list(VARIANTS))]
        for name, cells in self.table():
            table.append((name, [f"{value} ({interval})" if interval else value for value, interval in cells]))
        width = max(len(name) for name, _ in table)
        lines = [f"{name:<{width}}  {'  '.join(f'{cell:<25}' for cell in cells)}".rstrip() for name, cells in table]
        return "\n".join([*lines, self.verdict])

    def _repr_html_(self) -> str:
        return fragment("scores.jinja", "evaluation_cell", self, self._imaging)

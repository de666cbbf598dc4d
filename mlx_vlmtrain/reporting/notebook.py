"""What a run shows in Jupyter: a live loss curve, and a row as the model is given it."""

import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..training.callbacks import Callback
from ..training.job import Setup
from .charts import History
from .html import fragment
from .summary import marked_text

REDRAW_SECONDS = 1.0
_PARTS = "run.jinja"


def notebook_callbacks() -> list[Callback]:
    """None outside a Jupyter kernel. A kernel has imported IPython already, so nobody else pays for that."""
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
        if (started := time.monotonic()) >= self._due:
            self._output.update(self._content(), raw=True)
            # Drawing slows as the run grows, and is held to a fiftieth of the time.
            self._due = started + max(REDRAW_SECONDS, 50 * (time.monotonic() - started))

    on_validation = on_update

    def on_end(self, status: str) -> None:
        self._output.update(self._content(), raw=True)

    def _content(self) -> dict[str, str]:
        return {"text/html": fragment(_PARTS, "curve_cell", self._history.loss_chart()), "text/plain": "<loss curve>"}


class RenderedRow:
    """A training row after the chat template. `sequences` holds stretches of text, and whether each is trained."""

    def __init__(self, setup: Setup, index: int) -> None:
        if not -len(setup.train) <= index < len(setup.train):
            raise InputError(f"There is no training row {index}. Give a number from 0 to {len(setup.train) - 1}.")
        example, vocabulary = setup.train[index], setup.encoder.renderer.vocabulary
        self.where, self.length, self.targets = example.conversation.where, example.length, example.targets
        self.sequences = [marked_text(sequence, vocabulary) for sequence in example.sequences]
        self._images, self._imaging = example.images, setup.pretrained.imaging

    def __repr__(self) -> str:
        texts = ("".join(f"[[{text}]]" if trained else text for text, trained in item) for item in self.sequences)
        return "\n\n".join(texts)

    def _repr_html_(self) -> str:
        return fragment(_PARTS, "row_cell", self, self._images, self._imaging)


def result_html(result: Any) -> str:
    return fragment(_PARTS, "result_cell", result)

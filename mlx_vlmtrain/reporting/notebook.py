"""What a run shows in Jupyter as it goes: a live loss curve."""

import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..training.callbacks import Callback
from .charts import History
from .html import fragment

REDRAW_SECONDS = 1.0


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

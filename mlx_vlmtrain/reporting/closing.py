"""The last step of a run. The adapter and the run's status are on disk by now, and nothing here can undo them."""

from collections.abc import Callable
from pathlib import Path

from ..data.image_processor import ImageProcessor
from ..system.console import say, warn
from ..system.files import PREDICTIONS_FILE, REPORT_FILE
from ..system.macos import gpu_failures_explained
from ..training.callbacks import Callback
from ..training.rl.plan import RolloutPlan
from .evaluation import Evaluation
from .report import write_report


class Report(Callback):
    """Leaves report.html however a run ends."""

    def __init__(self, folder: Path, image_processor: ImageProcessor, rollouts: RolloutPlan | None = None) -> None:
        self._folder, self._image_processor = folder, image_processor
        self._examples = rollouts.examples if rollouts else ()
        self.file = folder / REPORT_FILE

    def on_end(self, status: str) -> None:
        self._write(None)

    def complete(self, score: Callable[[], Evaluation] | None, is_new: bool) -> Evaluation | None:
        """Adds scores to a finished run's report. That of an earlier call is left alone, unless it was cut short."""
        if not is_new:
            if self.file.exists() and (score is None or (self._folder / PREDICTIONS_FILE).exists()):
                return None
            self._write(None)
        if score is None:
            return None
        advice = (
            f"The run in {self._folder} is finished and saved, but its report has no scores. The same command, "
            "without --overwrite, adds them; --report-rows 0 leaves them out."
        )
        try:
            with gpu_failures_explained():
                evaluation = score()
        except KeyboardInterrupt:
            say(advice)
            raise
        except Exception as error:
            warn(f"Scoring the held-out rows failed ({type(error).__name__}: {error}). {advice}")
            return None
        self._write(evaluation)
        if evaluation.uses_images is False:
            warn(evaluation.swap_finding)
        return evaluation

    def _write(self, evaluation: Evaluation | None) -> None:
        try:
            write_report(self._folder, evaluation, self._image_processor, self._examples)
        except Exception as error:
            warn(
                f"{self.file} could not be written ({type(error).__name__}: {error}). The run is not affected. To try "
                "again, repeat the command without --overwrite."
            )

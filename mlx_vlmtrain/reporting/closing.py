"""The last step of a run. The adapter and the run's status are on disk by now, and nothing here can undo them."""

from collections.abc import Callable

from ..api.model import Model
from ..evaluation.scores import Evaluation
from ..runs.folder import PREDICTIONS_FILE, REPORT_FILE
from ..system.console import say, warn
from ..training.job import Setup
from .report import write_report


def lacks_report(setup: Setup) -> bool:
    """Of a finished run: the report is missing, or its scoring was cut short."""
    scored = setup.config.report_rows and setup.validation
    return not all(
        (setup.output_path / name).exists() for name in (REPORT_FILE, *([PREDICTIONS_FILE] if scored else []))
    )


def leave_report(setup: Setup, evaluation: Evaluation | None = None) -> None:
    try:
        write_report(setup.output_path, evaluation, setup.pretrained.imaging)
    except Exception as error:
        file = setup.output_path / REPORT_FILE
        warn(
            f"{file} could not be written ({type(error).__name__}: {error}). The run is not affected. To try again, "
            "repeat the command without --overwrite."
        )


def add_scores(setup: Setup, model: Callable[[], Model]) -> Evaluation | None:
    """Rewrites a finished run's report with scores. `model` is called only if there is something to score."""
    config = setup.config
    if not config.report_rows or not setup.validation:
        return None
    advice = (
        f"The run in {setup.output_path} is finished and saved, but its report has no scores. The same command, "
        "without --overwrite, adds them; --report-rows 0 leaves them out."
    )
    try:
        evaluation = model()._evaluate(setup.validation, config, max_rows=config.report_rows)
    except KeyboardInterrupt:
        say(advice)
        raise
    except Exception as error:
        warn(f"Scoring the held-out rows failed ({type(error).__name__}: {error}). {advice}")
        return None
    leave_report(setup, evaluation)
    if evaluation.uses_images is False:
        warn(evaluation.verdict)
    return evaluation

"""Presents what --auto chose, the trials that it went by, and what they cost."""

from dataclasses import dataclass
from typing import Any

from ..auto.lifecycle import NAMES
from ..auto.trials import Trial
from ..options import flag
from ..runs.record import RunRecord
from ..spelling import respelled
from ..system.console import counted, duration
from .charts import History


def choice_lines(auto: dict[str, Any]) -> list[tuple[str, str]]:
    """Returns each choice as its flag, or its name if it was not chosen, and its reason."""
    return [(_as_flag(choice["setting"], choice["value"]), choice["reason"]) for choice in auto.get("choices", ())]


def _as_flag(setting: str, value: Any) -> str:
    if isinstance(value, bool):
        return flag(setting if value else f"no_{setting}")
    return NAMES[setting] if value is None else f"{flag(setting)} {value:g}"


@dataclass(frozen=True)
class AutoReport:
    """Words the `auto` entry of a run's record, for the report and for the run's last lines."""

    TRIAL_COLUMNS = ("Trial", "Result", "Time")

    _record: RunRecord
    _history: History

    @property
    def command(self) -> str:
        return str(self._record.auto.get("command", ""))

    @property
    def _trials(self) -> list[Trial]:
        return [Trial(**trial) for trial in self._record.auto.get("trials", ())]

    def choices(self) -> list[tuple[str, str]]:
        return choice_lines(self._record.auto)

    def trial_table(self) -> list[tuple[str, str, str]]:
        return [(trial.name, trial.outcome, duration(trial.seconds)) for trial in self._trials]

    def method(self) -> str:
        if not self._trials:
            return ""
        return (
            f"The trials were scored on {counted(self._record.auto['rows_set_aside'], 'training row')} set aside for "
            "that. The validation rows had no part in any choice, so their score is not flattered by it."
        )

    def ratio(self) -> float:
        """Returns the time of the trials and the run, over that of a plain run, which encodes its own pictures."""
        size, run = self._record.config["max_image_tokens"], self._run_seconds()
        spared = sum(trial.encoding_seconds for trial in self._trials if trial.image_tokens == size)
        return (sum(trial.seconds for trial in self._trials) + run) / (run + spared) if run else 1.0

    def cost(self) -> str:
        if not self._trials:
            return "No trials were made."
        trials = duration(sum(trial.seconds for trial in self._trials))
        return (
            f"{counted(len(self._trials), 'trial')} took {trials} and the run {duration(self._run_seconds())}, "
            f"which is {self.ratio():.1f} times a plain run of these settings."
        )

    def closing(self) -> str:
        return f"{respelled(self.cost())} This repeats the result:\n  {self.command}"

    def _run_seconds(self) -> float:
        return max(self._record.seconds, sum(self._history.values("seconds")))

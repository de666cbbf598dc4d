"""How a call of `Trainer.train` ended."""

from dataclasses import dataclass, field
from pathlib import Path

from ..runs.progress import CONTINUE, FINAL
from ..system.console import counted
from .evaluation import Evaluation
from .html import fragment


@dataclass(frozen=True)
class TrainResult:
    output_path: Path
    status: str  # finished, stopped early, or paused
    step: int
    loss: float | None
    val_loss: float | None
    report: Path | None = None
    evaluation: Evaluation | None = field(default=None, repr=False, compare=False)  # if this call scored the report
    skipped: int = 0  # updates that were not applied, for a loss or gradient that was not finite
    reward: float | None = None  # of GRPO and PPO, in the last update
    val_reward: float | None = None
    val_reward_accuracy: float | None = None  # of a reward model

    @property
    def finished(self) -> bool:
        return self.status in FINAL

    def _figures(self) -> list[tuple[str, str]]:
        figures = {"loss": self.loss, "validation loss": self.val_loss, "held-out accuracy": self.val_reward_accuracy}
        if self.reward is not None:
            figures = {"reward": self.reward, "validation reward": self.val_reward}
        return [(name, f"{value:.4f}") for name, value in figures.items() if value is not None]

    def __str__(self) -> str:
        figures = "".join(f", {name} {value}" for name, value in self._figures())
        figures += f", with {counted(self.skipped, 'update')} skipped as not finite" if self.skipped else ""
        ending = f" The report is {self.report}." if self.report else ""
        ending += "" if self.finished else f" {CONTINUE}"
        if self.evaluation:
            ending = "\n".join([ending, self.evaluation.verdict, *self.evaluation.caveats])
        return (
            f"{self.status.capitalize()} at update {self.step}{figures}. The adapter is in {self.output_path}.{ending}"
        )

    def _repr_html_(self) -> str:
        return fragment("run.jinja", "result_cell", self, [(name.capitalize(), x) for name, x in self._figures()])

"""How far a run has come."""

import math
from dataclasses import dataclass

FINAL = ("finished", "stopped early")  # the statuses of a run that has nothing left to do
CONTINUE = "The same command, without --overwrite, continues the run."


@dataclass
class Progress:
    """With the tensors, all of a run's state: the plan, the schedule and dropout are functions of seed and step."""

    step: int = 0
    validated_step: int = 0
    loss: float | None = None
    val_loss: float | None = None
    best_val_loss: float | None = None
    best_step: int | None = None
    validations_since_best: int = 0
    skipped_in_a_row: int = 0
    skipped: int = 0

    def note_update(self, loss: float | None) -> None:
        """Takes None for an update that was skipped, since its loss or gradient was not finite."""
        if loss is None:
            self.skipped, self.skipped_in_a_row = self.skipped + 1, self.skipped_in_a_row + 1
        else:
            self.loss, self.skipped_in_a_row = loss, 0

    def note_validation(self, loss: float) -> None:
        self.validated_step = self.step
        self.val_loss = loss if math.isfinite(loss) else None
        self.validations_since_best += 1
        if loss < (math.inf if self.best_val_loss is None else self.best_val_loss):
            self.best_val_loss, self.best_step, self.validations_since_best = loss, self.step, 0

    def is_out_of_patience(self, patience: int | None) -> bool:
        return patience is not None and self.validations_since_best >= patience

    def keeps_best(self, patience: int | None, status: str) -> bool:
        """Tells whether the run's adapter is an earlier one than its last, as early stopping asks."""
        return bool(patience) and status in FINAL and self.best_step not in (None, self.step)

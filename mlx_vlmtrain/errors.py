"""This module defines the errors that a user can fix."""

from .spelling import respelled


class InputError(ValueError):
    """The input is wrong. The message says where, why and how to fix it; commands exit with 2."""

    def __init__(self, message: str) -> None:
        super().__init__(respelled(message))


class ArgumentError(InputError, TypeError):
    """A public function was called with an argument of the wrong name or type."""


class DoubtError(InputError):
    """The data can be read, though likely not as it was meant. A run that has begun on it is not stopped."""


class NoAnswersError(InputError):
    """The data has pictures or questions, but nothing that could be their answers."""


class RowError(InputError):
    """One row cannot be used. `kind` is a few fixed words that group like faults in a report."""

    def __init__(self, kind: str, cause: str, fix: str) -> None:
        super().__init__(f"{cause}. Fix: {fix}.")
        self.kind, self.cause, self.fix = kind, cause, fix


class BaseModelError(InputError):
    """The model that an adapter records cannot be opened."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"The adapter's base model cannot be opened; say where it is with --model. {cause}")
        self.cause = cause


class TrainingError(RuntimeError):
    """A run cannot go on, though its input was sound. Its last checkpoint is whole; commands exit with 1."""

    def __init__(self, message: str) -> None:
        super().__init__(respelled(message))

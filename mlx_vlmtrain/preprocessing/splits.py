"""Divide a run's rows into those that it trains on and those that validate it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..config import TrainConfig
from ..data.batch_sampler import Share
from ..data.example import Example
from ..errors import InputError
from ..system.console import counted
from .hold_out import FEWEST_ROWS, hold_out
from .loading import LoadedData
from .trained_on import TrainedOn
from .unchecked import guesses_left_out, selection_caveat

MOST_VALIDATED = 200  # of a source's held-out rows, during training; more would slow it and change nothing


@dataclass(frozen=True)
class Part:
    """What one source gives."""

    name: str
    description: str
    train: Share
    validation: range
    is_classes: bool  # its answers are the names of folders
    stride: int = 1  # during training, only every so many of its validation rows are used


@dataclass(frozen=True)
class Splits:
    data: LoadedData
    parts: list[Part]
    train: list[Example]
    validation: list[Example]
    trained_on: TrainedOn  # by this run and those before it
    notes: Sequence[str] = ()  # on rows that were left out, or could not be held out

    @property
    def files(self) -> list[Path]:
        return self.data.files

    @property
    def validation_origin(self) -> str:
        origins = [f"from {name}" for name in self.data.validation_names]
        return ", ".join(origins + ["held out by image"] * bool(self.data.undivided))

    @property
    def warnings(self) -> list[str]:
        return [*self.data.warnings, *self.notes, *selection_caveat(self.data.examples, self.validation)]

    def validated(self) -> tuple[list[Example], dict[str, range]]:
        """Returns the rows that are validated on during training, and the range that each source gives of them."""
        rows: list[Example] = []
        ranges = {}
        for part in self.parts:
            first = len(rows)
            rows += self.validation[part.validation.start : part.validation.stop : part.stride]
            ranges[part.name] = range(first, len(rows))
        return rows + self.validation[self.parts[-1].validation.stop :], ranges


def divide(data: LoadedData, config: TrainConfig, earlier: TrainedOn) -> Splits:
    """`earlier` is what the starting adapter trained on. No validation row shares a picture with training."""
    left_out, notes = guesses_left_out(data, config.unchecked)
    known = TrainedOn() if config.include_trained else earlier
    held = _held_out(data, left_out, config, known, notes)
    splits = assembled(data, held, left_out, earlier)
    given = [example for example in splits.validation if example not in held]
    leaked = set() if config.include_trained else splits.trained_on.among(given)
    if leaked:
        first = next(example for example in given if example in leaked).conversation.where
        notes.append(
            f"Left out {len(leaked):,} of {counted(len(given), 'validation row')}, such as {first}, whose pictures "
            "or questions are in training too. --include-trained validates on them all the same."
        )
        splits = assembled(data, held, left_out | leaked, earlier)
    if splits.validation and not known.is_complete:
        notes.append(
            "There is no whole record of what the starting adapter trained on. If that includes pictures of the "
            "validation rows, their scores will flatter it: give --val-data with pictures that it has not seen."
        )
    strides = [
        -(-len(part.validation) // MOST_VALIDATED) if source in data.undivided and not config.val_fraction else 1
        for part, source in zip(splits.parts, data.sources)
    ]
    parts = [replace(part, stride=stride or 1) for part, stride in zip(splits.parts, strides)]
    return replace(splits, parts=parts, notes=notes)


def assembled(data: LoadedData, held: Collection[Example], left_out: Collection[Example], earlier: TrainedOn) -> Splits:
    """Puts the rows in `held` on the validation side, beside those that were given for it."""
    train: list[Example] = []
    validation: list[Example] = []
    parts = []
    for source in data.sources:
        first, first_held = len(train), len(validation)
        examples = [example for row in source.rows for example in row if example not in left_out]
        train += [example for example in examples if example not in held]
        validation += [example for example in examples if example in held]
        validation += [example for example in source.validation or () if example not in left_out]
        share = Share(range(first, len(train)), source.weight)
        parts.append(
            Part(source.name, source.description, share, range(first_held, len(validation)), source.is_classes)
        )
    validation += [example for example in data.validation or () if example not in left_out]
    return Splits(data, parts, train, validation, TrainedOn.of(train, list(held)).after(earlier))


def _held_out(
    data: LoadedData, left_out: set[Example], config: TrainConfig, earlier: TrainedOn, notes: list[str]
) -> set[Example]:
    """A row's questions stay together. Its last stands for it, since that holds the others in its history."""
    rows = [[row for row in source.rows if row[-1] not in left_out] for source in data.undivided]
    others = [row[-1] for source in data.sources if source not in data.undivided for row in source.rows]
    known = replace(TrainedOn.of(others if rows else []).after(earlier), held_out=earlier.held_out)
    are_classes = any(source.is_classes for source in data.undivided)
    held = hold_out([[row[-1] for row in own] for own in rows], config.val_fraction, config.seed, known, are_classes)
    is_expected = any(len(own) >= FEWEST_ROWS for own in rows) if config.val_fraction is None else config.val_fraction
    if rows and is_expected and not held:
        reason = _why_none([row[-1] for own in rows for row in own], earlier)
        if config.val_fraction:
            raise InputError(
                f"--val-fraction {config.val_fraction} can hold out no rows of {data.name}: {reason}. "
                "Give --val-data, or --val-fraction 0."
            )
        notes.append(f"No rows can be held out, so there will be no score: {reason}. Give --val-data.")
    return {example for own in rows for row in own if row[-1] in held for example in row}


def _why_none(rows: Sequence[Example], earlier: TrainedOn) -> str:
    checked = [example for example in rows if not example.conversation.is_unchecked]
    if not checked:
        return "no person has checked any of them"
    if len(earlier.among(checked)) == len(checked):
        return "the starting adapter trained on all of their pictures"
    return "there are too few of each class, or they share their pictures, documents or clips"

"""This module decides what becomes of rows whose answers are a model's guesses. They never validate or score."""

from collections.abc import Hashable, Sequence

from ..data.example import Example
from ..errors import InputError
from ..system.console import counted
from .loading import LoadedData


def guesses_left_out(data: LoadedData, choice: str | None) -> tuple[set[Example], list[str]]:
    """Returns the guesses that a run does not train on, and a note that counts them. `choice` is --unchecked."""
    guesses = [example for example in data.examples if example.conversation.is_unchecked]
    if not guesses:
        return set(), []
    if choice is None:
        raise InputError(
            f"{counted(len(guesses), 'row')} of {len(data.examples):,}, such as {guesses[0].conversation.where}, hold "
            "a model's guess that nobody has checked. Correct each answer, or fill in its `checked` cell if it is "
            "right. Or give --unchecked skip to leave those rows out, or --unchecked train to learn from them too; "
            "they are never scored." + "".join(f"\n{warning}" for warning in data.warnings)
        )
    trained: set[Example] = set()
    if choice == "train":  # but not against what a person answered
        answered = {_question(example) for example in data.examples if not example.conversation.is_unchecked}
        rows = (example for source in data.sources for row in source.rows for example in row)
        trained = {row for row in rows if row.conversation.is_unchecked and _question(row) not in answered}
    left_out = set(guesses) - trained
    for source in data.sources:
        if all(row[-1] in left_out for row in source.rows):
            raise InputError(
                f"No row of {source.name} is left to train on, since nobody has checked any. Correct some answers, or "
                "fill in the `checked` cell of those that are right."
            )
    notes = [f"Training on {counted(len(trained), 'unchecked row')}, which will not be scored."] * bool(trained)
    why = " that are validation data, or that a checked row answers" if choice == "train" else ""
    return left_out, notes + [f"Left out {counted(len(left_out), 'unchecked row')}{why}."] * bool(left_out)


def selection_caveat(examples: Sequence[Example], scored: Sequence[Example]) -> list[str]:
    """Warns if a score rests on a partly checked file, since people check the answers that look wrong."""
    files = {example.conversation.where.file for example in examples if example.conversation.is_unchecked}
    picked = [example.conversation.where for example in scored if example.conversation.where.file in files]
    if not picked:
        return []
    return [
        f"Only some answers in {picked[0].file or 'the data'} were checked, and the score rests on "
        f"{len(picked):,} of those. If they were picked for being wrong or doubtful, it cannot tell how the model "
        "does on fresh pictures. Check every row, or a random sample."
    ]


def _question(example: Example) -> Hashable:
    asked = [turn.text.strip() for turn in example.conversation.turns if turn.role == "user"]
    return *asked, *(image.info.digest for image in example.images)

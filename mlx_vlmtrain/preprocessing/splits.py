"""This module divides a run's rows into those that it trains on, those that validate it and those that it leaves out.

Rows whose answers are a model's unchecked guesses never validate, and are trained on only if the user asks for that.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import xxhash

from ..config import TrainConfig, cache_folder
from ..data.batch_sampler import Share, linked
from ..data.example import Example
from ..errors import InputError
from ..system.console import counted
from .digests import files_of, pictures_of
from .loading import LoadedData
from .trained_on import TrainedOn

MOST_VALIDATED = 200  # training validates on at most this many of a source's held-out rows
DEFAULT_SHARE = 0.1
FEWEST_ROWS = 10  # a smaller source holds out none, unless a share is given
_LONGEST_NAME = 60
_MOST_TRIES = 10  # where nearly all pictures are copies of each other, each try rules out only a few


@dataclass(frozen=True)
class Part:
    """Says which of a run's training and validation examples come from one source."""

    name: str
    description: str
    train: Share
    validation: range  # indices into the validation examples
    is_classes: bool  # its answers are the names of folders
    stride: int = 1  # during training, only every so many of its validation rows are used


@dataclass(frozen=True)
class Splits:
    """Holds a run's training and validation examples, each in the order of their sources."""

    data: LoadedData
    parts: list[Part]
    train: list[Example]
    validation: list[Example]
    trained_on: TrainedOn  # the pictures that this run and those before it train on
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
    """Divides the data so that no validation row shares a picture with training.

    `earlier` is what the starting adapter trained on, which counts as training too.
    """
    unchecked = config.unchecked or ("train" if config.teacher else None)  # it has guesses only in validation data
    left_out, notes = guesses_left_out(data, unchecked)
    if config.teacher and (repeated := not_for_teacher(data, config)):
        left_out |= repeated
        notes.append(
            f"Left out {counted(len(repeated), 'row')} without an answer, since another row has their answers, or "
            "their pictures are validation data."
        )
    known = TrainedOn() if config.include_trained else earlier
    held = _held_out(data, left_out, config, known, notes)
    splits = assembled(data, held, left_out, earlier)
    given = [example for example in splits.validation if example not in held]
    leaked = set() if config.include_trained else splits.trained_on.among(given, cache_folder(config))
    if leaked:
        first = next(example for example in given if example in leaked).conversation.where
        notes.append(
            f"Left out {len(leaked):,} of {counted(len(given), 'validation row')}, such as {first}, whose pictures "
            "or questions are in training too. --include-trained validates on them all the same."
        )
        splits = assembled(data, held, left_out | leaked, earlier)
    if splits.validation and not known.is_complete:
        notes.append(
            f"There is no whole record of what {_earlier(config)} trained on. If that includes pictures of the "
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


def not_for_teacher(data: LoadedData, config: TrainConfig) -> set[Example]:
    """Returns the unanswered training rows that a person has answered elsewhere, or that are validation data.

    People label some pictures of a folder, and then give both the folder and the labels.
    """
    rows = {row[-1]: row for source in data.sources for row in source.rows if not row[-1].conversation.is_answered}
    checked = [own for own in data.examples if own.conversation.is_answered and not own.conversation.is_unchecked]
    given = [*(data.validation or ()), *(example for source in data.sources for example in source.validation or ())]
    seen = set() if config.include_trained else TrainedOn.of(given).among(list(rows), cache_folder(config))
    answered = set(map(_question, checked))
    found = {example for last, row in rows.items() if last in seen or _question(last) in answered for example in row}
    for source in data.sources:
        if all(row[-1] in found for row in source.rows):
            raise InputError(
                f"No row of {source.name} is left for the teacher, since each has its answer in another source, or "
                "its picture in the validation data. Leave it out, or add pictures to it."
            )
    return found


def selection_caveat(examples: Sequence[Example], scored: Sequence[Example]) -> list[str]:
    """Warns if a score rests on a partly checked file, since people check the answers that look wrong."""
    rows, scored_rows = ([example.conversation for example in own] for own in (examples, scored))
    files = {row.where.file for row in rows if row.is_unchecked or (row.where.file and not row.is_answered)}
    picked = [row.where for row in scored_rows if row.is_answered and row.where.file in files]
    if not picked:
        return []
    return [
        f"Only some rows of {picked[0].file or 'the data'} have a checked answer, and the score rests on "
        f"{len(picked):,} of those. If they were picked for being wrong or doubtful, it cannot tell how the model "
        "does on fresh pictures. Check every row, or a random sample."
    ]


def _question(example: Example) -> Hashable:
    asked = [turn.text.strip() for turn in example.conversation.turns if turn.role == "user"]
    return *asked, *(image.info.digest for image in example.images)


def _held_out(
    data: LoadedData, left_out: set[Example], config: TrainConfig, earlier: TrainedOn, notes: list[str]
) -> set[Example]:
    """Holds out whole rows. A row's last question stands for it, since that has the others in its history."""
    rows = [[row for row in source.rows if row[-1] not in left_out] for source in data.undivided]
    others = [row[-1] for source in data.sources if source not in data.undivided for row in source.rows]
    known = replace(TrainedOn.of(others if rows else []).after(earlier), held_out=earlier.held_out)
    are_classes = any(source.is_classes for source in data.undivided)
    questions = [[row[-1] for row in own] for own in rows]
    held = hold_out(questions, config.val_fraction, config.seed, known, are_classes, cache_folder(config))
    is_expected = any(len(own) >= FEWEST_ROWS for own in rows) if config.val_fraction is None else config.val_fraction
    if rows and is_expected and not held:
        reason = _why_none([row[-1] for own in rows for row in own], earlier, config)
        if config.val_fraction:
            raise InputError(
                f"--val-fraction {config.val_fraction} can hold out no rows of {data.name}: {reason}. "
                "Give --val-data, or --val-fraction 0."
            )
        notes.append(f"No rows can be held out, so there will be no score: {reason}. Give --val-data.")
    return {example for own in rows for row in own if row[-1] in held for example in row}


def _earlier(config: TrainConfig) -> str:
    return "the teacher, or a starting adapter," if config.teacher else "the starting adapter"


def _why_none(rows: Sequence[Example], earlier: TrainedOn, config: TrainConfig) -> str:
    checked = [example for example in rows if not example.conversation.is_unchecked]
    if not checked:
        return "no person has checked any of them"
    if len(earlier.among(checked)) == len(checked):
        return f"{_earlier(config)} trained on all of their pictures"
    return "there are too few of each class, or they share their pictures, documents or clips"


def hold_out(
    sources: Sequence[Sequence[Example]],
    share: float | None,
    seed: int,
    earlier: TrainedOn,
    are_classes: bool = False,
    cache_dir: Path | None = None,
) -> set[Example]:
    """Chooses rows of each source that share no picture with training, nor with what `earlier` trained on.

    Each row draws a number from 0 to 1, by a hash of the seed and its picture, and is held out if that is below
    `share`. So its side stays the same as other rows come, go, move or are corrected. A chosen row that proves to be a
    copy of a training picture is excluded, and the choice is made again.

    What `earlier` held out stays held out. With `are_classes`, answers are classes even if each has one row.
    """
    if share == 0:
        return set()
    rows = [example for source in sources for example in source]
    excluded = {example for example in rows if example.conversation.is_unchecked}
    excluded.update(example for source in sources if share is None and len(source) < FEWEST_ROWS for example in source)
    if len(excluded) == len(rows):
        return set()
    excluded.update(example for example in rows if not earlier.pictures.isdisjoint(pictures_of(example)))
    chooser = _HoldOutChooser(sources, share or DEFAULT_SHARE, seed, earlier, are_classes)
    for _ in range(_MOST_TRIES):
        held = chooser.without(excluded)
        trained = TrainedOn.of([example for example in rows if example not in held]).after(earlier)
        leaked = trained.among([example for example in rows if example in held], cache_dir)
        if not leaked:
            return held
        excluded |= leaked
    return set()


def is_class_name(answer: str) -> bool:
    return len(answer) <= _LONGEST_NAME and "\n" not in answer and answer[:1] not in "[{"


class _HoldOutChooser:
    """Holds out whole groups of rows. Rows that share a picture, a document or a clip form a group."""

    def __init__(
        self, sources: Sequence[Sequence[Example]], share: float, seed: int, earlier: TrainedOn, are_classes: bool
    ) -> None:
        self._source = {example: number for number, source in enumerate(sources) for example in source}
        self._sizes, self._share = [len(source) for source in sources], share
        rows = list(self._source)
        files = [files_of(example) for example in rows]
        self._draw = {example: _draw(min(own), seed) for example, own in zip(rows, files)}
        self._wanted = {example for example in rows if self._draw[example] < share or earlier.has_held_out(example)}
        # A group goes by the draw of the row with its least digest, which is as fair to a large group as to a small.
        groups = [[rows[i] for i in sorted(group, key=lambda i: min(files[i]))] for group in linked(files)]
        self._groups = sorted(groups, key=lambda group: self._draw[group[0]])
        self._classes = Counter[str]()
        for source in range(len(sources)):  # the classes of one source do not make classes of another's answers
            own = [[example for example in group if self._source[example] == source] for group in self._groups]
            self._classes += _classes(own, are_classes)

    def without(self, excluded: set[Example]) -> set[Example]:
        """Returns the held-out rows, from the groups that have none of `excluded`."""
        held: set[Example] = set()
        rows_left, groups_left = Counter(dict(enumerate(self._sizes))), self._classes.copy()

        def take(group: list[Example]) -> None:
            """Holds out a group, unless a class would lose its last training row, or a source too many of its rows."""
            rows = Counter(self._source[example] for example in group)
            labels = [label for label in _labels(group) if label in groups_left]
            leaves_enough = all(
                rows_left[source] - count >= max(self._sizes[source] * (1 - self._share) / 2, 1)
                for source, count in rows.items()
            )
            if leaves_enough and all(groups_left[label] > 1 for label in labels):
                held.update(group)
                rows_left.subtract(rows)
                groups_left.subtract(labels)

        free = [group for group in self._groups if excluded.isdisjoint(group)]
        for group in free:
            if self._wanted.issuperset(group):  # all of it, so that a new row can only bring a group into training
                take(group)
        for source, size in enumerate(self._sizes):
            if rows_left[source] == size:  # it is small, or its groups are large
                for group in free:
                    is_due = self._draw[group[0]] < self._share or rows_left[source] == size
                    if is_due and any(self._source[example] == source for example in group):
                        take(group)
        return held


def _draw(digest: str, seed: int) -> float:
    return xxhash.xxh3_64_intdigest(digest.encode(), seed) / 2**64


def _labels(group: Sequence[Example]) -> set[str]:
    return {label for example in group for label in example.conversation.labels if is_class_name(label)}


def _classes(groups: Sequence[Sequence[Example]], are_classes: bool) -> Counter[str]:
    """Counts the groups that have each class. An answer that only one has is a class if there are few such.

    Where there are many, as among codes and totals, keeping them all in training would leave only easy rows to score.
    """
    counts = Counter(label for group in groups for label in _labels(group))
    recurring = Counter({label: count for label, count in counts.items() if count > 1})
    has_few_others = len(counts) - len(recurring) <= min(counts.total() / 2, max(counts.total() / 5, 5))
    return counts if are_classes or has_few_others else recurring

"""Has all that a person does on the page: label, skip, undo, and change the classes or the task."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import lru_cache
from typing import Any

from ..errors import InputError
from ..ingest.splits import split_named
from ..results.cells import paths_cell
from ..system.journal import Journal
from .items import Data
from .label_table import Label
from .labels import Labels
from .queue import Queue
from .task import QUESTIONS, Task, require_fit, schema_of

TRAIN, VALIDATION = "train", "validation"
_split_named = lru_cache(64)(split_named)


class Conflict(InputError):
    """A label is no longer what the page showed when it was changed."""


class Labelling:
    """Joins the items to their labels. Its journal keeps the task, the skips and the steps that can be undone.

    The page's requests and the background threads all hold `lock` while they use it.
    """

    def __init__(self, data: Data, labels: Labels, task: Task, journal: Journal, queue: Queue) -> None:
        self.data, self.items, self.labels, self.task, self._journal = data, data.items, labels, task, journal
        self.lock, self.queue = threading.RLock(), queue
        self.on_change: Callable[[], None] = lambda: None
        self._indices = {item.key: index for index, item in enumerate(self.items)}
        self.skipped = dict.fromkeys(self._known(name.removeprefix("skip ") for name in journal.keys("skip ")))
        self._steps = [int(name.removeprefix("step ")) for name in journal.keys("step ")]
        self._steps.sort()
        labels.new_cells = self._new_cells
        self._count()

    @property
    def done(self) -> set[int]:
        return {*self.answers, *self.skipped}

    @property
    def can_undo(self) -> bool:
        return bool(self._steps)

    def adopt(self, existing: Mapping[str, tuple[str, str | None]]) -> None:
        """Takes the data's own answers as labels, each with its split if that is known."""
        cells = {
            key: self._new_cells(key) | ({"split": split} if split else {}) for key, (_, split) in existing.items()
        }
        self.labels.adopt({key: Label(answer, cells[key]) for key, (answer, _) in existing.items()})
        self.labels.refresh()
        self._count()

    def refresh(self) -> None:
        if self.labels.refresh():
            self._count()

    def question_of(self, index: int) -> str:
        label = self.labels.rows.get(self.items[index].key)
        return (label and label.answer and label.question) or self.items[index].question or self.task.question

    def is_for_scoring(self, index: int) -> bool:
        return index not in self.for_training if index in self.answers else index in self.queue.for_scoring

    def is_confirmed(self, index: int) -> bool:
        """Tells whether a person has looked at this label a second time, so that it is no longer a suspect."""
        return bool(self._journal.get(f"confirmed {self.items[index].key}") == self.answers.get(index))

    def label(self, indices: Sequence[int], answer: str, before: str) -> None:
        """Gives these pictures one answer, if each still has the label `before`."""
        answer = self.task.checked(answer)
        self.refresh()
        for index in indices:
            if self.answers.get(index, "") not in (before, answer):
                now = f"is labelled {self.answers[index]!r}" if index in self.answers else "has lost its label"
                cause = f"{self.items[index].name} {now} by now, in another tab or in {self.labels.path.name}"
                raise Conflict(f"{cause}. Nothing was saved. Answer again to replace that.")
        keys = [self.items[index].key for index in indices]
        self._step(dict.fromkeys(keys, answer), card=keys[0], classes=self.task.classes)
        for key in keys if before else ():
            self._journal.put(f"confirmed {key}", answer)

    def skip(self, index: int) -> None:
        key, was_skipped = self.items[index].key, index in self.skipped
        self._set_skipped(index, True)
        if not was_skipped:
            self._note_step({"answers": {}, "card": key, "is_skip": True})
        self._count()

    def undo(self) -> int | None:
        """Takes back the last step of any tab, except in rows that were edited since. It returns that step's card."""
        if not self._steps:
            return None
        self.refresh()
        step = self._journal.get(f"step {self._steps[-1]}")
        answers = {key: old for key, (old, new) in step["answers"].items() if self.labels.answer(key) == new}
        if answers:
            self.labels.change(answers)
        self._journal.put(f"step {self._steps.pop()}", None)
        self._journal.put(f"confirmed {step['card']}", None)
        renames = list(self.task.renames)
        if step.get("rename"):  # a round that was trained since knows the new name, so the list can only grow
            place, is_merge = step["rename"]
            old, new = renames[place]
            renames = [*renames[:place], [old, old], *renames[place + 1 :], *[[new, old]] * (not is_merge)]
        self._set_task(replace(self.task, classes=step.get("classes", self.task.classes), renames=renames))
        index = self._indices.get(step["card"])
        if index is not None:
            if step.get("is_skip"):
                self._set_skipped(index, False)
            self.queue.ahead = list(dict.fromkeys([index, *self.queue.ahead]))
        self._count()
        return index

    def add_class(self, name: str) -> None:
        task = self.task.with_classes([self.task.checked(name)])
        self._note_step({"answers": {}, "card": None, "classes": self.task.classes})
        self._set_task(task)
        self._count()

    def rename_class(self, old: str, new: str) -> None:
        """Renames a class in every row. Another class's name merges the two, and no name removes an unused one."""
        self.refresh()
        keys, task = [key for key, answer in self.labels.answers().items() if answer == old], self.task
        new = task.checked(new) if keys or new.strip() else ""
        if old not in task.classes or old == new:
            return
        self._step(
            dict.fromkeys(keys, new),
            card=None,
            classes=task.classes,
            rename=[len(task.renames), not new or new in task.classes],
        )
        classes = [new if name == old else name for name in task.classes if name != old or new not in task.classes]
        self._set_task(replace(task, classes=list(filter(None, classes)), renames=[*task.renames, [old, new]]))
        self._count()

    def set_task(self, question: str, kind: str, fields: Sequence[str] | None) -> None:
        """Changes the question, also in the rows that asked the old one, and the kind of answer."""
        self.refresh()
        task, answers, question = self.task, list(self.labels.answers().values()), question.strip()
        if kind not in QUESTIONS or not question:
            raise InputError("Give a question, and one of the kinds of answer.")
        if question != task.question and self.data.keys.with_question:
            raise InputError(f"The rows of {self.data.path.name} ask their own questions. Change them there.")
        if answers and (fields is not None or (kind == "fields") != (task.kind == "fields")):
            raise InputError("There are labels already, so the fields are fixed. For others, give another --labels.")
        require_fit(kind if kind != task.kind else "text", answers)
        new = replace(
            task, kind=kind, question=QUESTIONS[kind] if question == QUESTIONS[task.kind] and not answers else question
        )
        if kind == "fields" and (fields is not None or not task.schema):
            names = list(dict.fromkeys(filter(None, map(str.strip, fields or ()))))
            new = replace(new, schema=schema_of(names), is_strict=False)
        self._set_task(new)
        self.labels.are_classes = kind == "classes"
        if self.labels.path.exists():
            self.labels.change(
                {}, lambda label: {"question": new.question} if label.question == task.question != new.question else {}
            )
        self._count()

    def _step(self, answers: Mapping[str, str], **before: Any) -> None:
        rows = self.labels.rows
        changes = {key: [rows[key].answer if key in rows else None, answer] for key, answer in answers.items()}
        if answers:
            self.labels.change(answers)
        self._note_step({"answers": changes, **before})
        for index in self._known(answers):
            self._set_skipped(index, False)
        self._count()

    def _note_step(self, step: dict[str, Any]) -> None:
        self._steps.append(max(self._steps[-1:], default=0) + 1)
        self._journal.put(f"step {self._steps[-1]}", step)

    def _set_skipped(self, index: int, is_skipped: bool) -> None:
        self._journal.put(f"skip {self.items[index].key}", is_skipped or None)
        self.skipped.pop(index, None)
        self.skipped |= {index: None} if is_skipped else {}

    def _set_task(self, task: Task) -> None:
        self.task = task
        self._journal.put("task", asdict(task))

    def _count(self) -> None:
        """Brings all that follows from the labels up to date."""
        rows = {self._indices[key]: own for key, own in self.labels.rows.items() if own.answer and key in self._indices}
        self.answers = {index: label.answer or "" for index, label in rows.items()}
        splits = {
            index: _split_named(own.split or self._new_cells(self.items[index].key)["split"])
            for index, own in rows.items()
        }
        self.for_training = {index for index, split in splits.items() if split == TRAIN}
        self.for_scoring = sum(split == VALIDATION for split in splits.values())  # a test split is for neither
        self._set_task(self.task.with_classes(set(self.answers.values())))
        self.labels.are_classes = self.task.kind == "classes"
        self.queue.fill(self.done, self.for_scoring, len(self.for_training))
        self.on_change()

    def _new_cells(self, key: str) -> dict[str, str]:
        index = self._indices.get(key.rstrip("+"))
        cells = {"question": self.task.question, "split": VALIDATION if index in self.queue.for_scoring else TRAIN}
        if index is None:
            return cells
        item = self.items[index]
        return cells | {
            "images": paths_cell(self.data.keys.paths(item.images)),
            "question": item.question or cells["question"],
        }

    def _known(self, keys: Any) -> list[int]:
        return [self._indices[key] for key in keys if key in self._indices]

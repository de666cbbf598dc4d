"""Keeps the labels, so that neither a kill nor a spreadsheet loses one.

A spreadsheet saves the whole file as it was when it was opened, with its edits. So each change has a revision, which
the file shows, and a journal beside the file has every row. What the page did after that revision is put back.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

from ..errors import InputError
from ..system.console import counted
from ..system.files import stat_of, stat_once_saved
from ..system.journal import Journal
from .label_table import Label, LabelTable, Saved


class _SavedMeanwhile(Exception):
    """Another program saved the file while a new one was being written."""


class Labels:
    """Holds every row by its key. A change is in the file before its method returns, or else is not made."""

    def __init__(self, table: LabelTable, journal: Journal, notify: Callable[[str], None]) -> None:
        self.path, self._table, self._journal, self._notify = table.path, table, journal, notify
        self.are_classes = False
        self.new_cells: Callable[[str], dict[str, str]] = lambda key: {}  # what a row has if the file leaves it blank
        self.rows: dict[str, Label] = {}
        self._journaled: dict[str, Label] = {}
        self._stat: tuple[int, ...] = ()
        self._is_behind = False  # the file lacks something that `rows` has
        for name in journal.keys("row "):
            answer, cells, revision, merged = journal.get(name)
            self.rows[name.removeprefix("row ")] = Label(answer, cells, revision, merged and tuple(merged))
        self._journaled = dict(self.rows)
        self._revision = max((label.revision for label in self.rows.values()), default=0)
        self._read_if_changed()

    def answer(self, key: str) -> str:
        label = self.rows.get(key)
        return (label and label.answer) or ""

    def answers(self) -> dict[str, str]:
        return {key: label.answer for key, label in self.rows.items() if label.answer}

    def adopt(self, existing: Mapping[str, Label]) -> None:
        """Adds labels from elsewhere, for pictures that never had a row.

        With no file yet they wait for the first change, so a user who sees that they are no labels can start again.
        """
        self._revision += 1
        self.rows |= {key: replace(own, revision=self._revision) for key, own in existing.items()}
        self._is_behind = self._is_behind or (bool(existing) and self.path.exists())

    def refresh(self) -> bool:
        """Takes in what another program has saved, and tells whether it has."""
        was_saved = self._read_if_changed()
        if self._is_behind:
            self.change({})
        return was_saved

    def change(self, answers: Mapping[str, str | None], cells: Callable[[Label], dict[str, str]] | None = None) -> None:
        """Gives rows these answers, where None removes the row. `cells` gives new cells for every row."""
        while True:
            self._read_if_changed()
            revision, rows = self._revision + 1, dict(self.rows)
            for key, answer in answers.items():
                rows[key] = replace(rows.get(key) or Label(None, {}), answer=answer, revision=revision)
                first = rows[key]
                while (key := f"{key}+") in rows:
                    if rows[key].answer and rows[key].question == first.question:
                        rows[key] = replace(rows[key], answer=answer or "", revision=revision)
            for key, label in rows.items():
                if cells and label.answer is not None and cells(label):
                    rows[key] = label = replace(label, cells=label.cells | cells(label), revision=revision)
                if not (label.cells.get("split") and label.cells.get("question")) and label.answer is not None:
                    filled = {name: cell for name, cell in self.new_cells(key).items() if not label.cells.get(name)}
                    rows[key] = replace(label, cells=label.cells | filled)
            try:
                stat = self._table.write(rows, revision, self.are_classes, self._require_unchanged)
            except _SavedMeanwhile:
                continue
            except OSError as error:
                raise InputError(f"Nothing was saved: {self.path} cannot be written ({error.strerror}).") from None
            self.rows, self._revision, self._stat, self._is_behind = rows, revision, stat, False
            return self._update_journal()

    def _require_unchanged(self) -> None:
        if stat_of(self.path) != self._stat:
            raise _SavedMeanwhile

    def _read_if_changed(self) -> bool:
        stat = stat_once_saved(self.path, self._stat)
        if stat == self._stat:
            return False
        if stat:
            try:
                self._merge(self._table.read(self.rows))
            except OSError as error:
                raise InputError(f"{self.path} cannot be read ({error.strerror}). Check its permissions.") from None
        else:
            self._notify(f"{self.path} was moved or deleted, so it is written again.")
            self._is_behind = True
        self._stat = stat
        return True

    def _merge(self, saved: Saved) -> None:
        rows, put_back, deleted = {}, 0, 0
        for key, theirs in saved.labels.items():
            ours = self.rows.get(key)
            if ours is None or theirs.revision >= ours.revision:
                rows[key] = theirs
                continue
            if theirs.revision and ours.question != theirs.question:  # it was changed on the page
                theirs, put_back = replace(theirs, cells=theirs.cells | {"question": ours.question}), put_back + 1
            if key in saved.edited and theirs.merged != ours.merged:
                rows[key] = replace(theirs, revision=ours.revision)
                if theirs.revision and ours.answer and ours.answer != theirs.answer:
                    self._notify(
                        f"{theirs.cells['images']} was changed here to {ours.answer!r}, and in {self.path.name} to "
                        f"{theirs.answer!r}. The second was saved last, and is kept."
                    )
            else:
                rows[key] = replace(ours, cells=ours.cells | theirs.cells)
                put_back += ours.answer != theirs.answer
        for key, ours in self.rows.items():
            if key not in rows:
                is_later = ours.revision > saved.revision
                rows[key] = ours if is_later else replace(ours, answer=None)
                put_back, deleted = (
                    put_back + bool(ours.answer and is_later),
                    deleted + bool(ours.answer and not is_later),
                )
        self.rows, self._revision = rows, max(self._revision, saved.revision)
        self.are_classes, self._is_behind = self.are_classes or saved.are_classes, put_back > 0
        for warning in saved.warnings:
            self._notify(warning)
        if put_back:
            self._notify(f"{self.path.name} was saved without {counted(put_back, 'later change')}, now put back.")
        if deleted:
            self._notify(f"{counted(deleted, 'label')} went from {self.path.name}, and can be given again here.")
        self._update_journal()

    def _update_journal(self) -> None:
        for key, label in self.rows.items():
            if self._journaled.get(key) is not label:
                merged = label.merged and list(label.merged)
                self._journal.put(f"row {key}", [label.answer, label.cells, label.revision, merged])
        self._journaled = dict(self.rows)

"""Reads back as data the files that `predict`, `audit`, `evaluate` and `review` write. A guess is marked as one."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...data.conversation import Place
from ...errors import InputError, RowError
from ...migrations import upgrade_result_rows
from ...results.cells import OURS, PER_FIELD, unguarded
from ...results.corrections import Corrections, ResultRow
from ...results.originals import decoded, is_encoded, journal_key
from ...results.respelling import is_respelling
from ...system.console import counted
from ...system.files import journal_of
from ...system.journal import Journal, read_journal
from ...unused_inputs import first_few
from .. import objects, values
from ..columns import plain
from ..source import Reading, Record, Table, UncheckedRow
from .data_file import RowFormat

_SIGNS = {"where", "images", "question", "confidence", "truncated", "error", "checked"}
_EMBEDDED = re.compile(r"the (embedded|PIL) image")
_SPAN = re.compile(r"#t=[\d.,e+-]+\Z")
_FOLDERS_ABOVE = 2  # in which a picture that has moved is sought too

_NO_ANSWER = "with no answer ({places}). To use one, write its answer"
_TRUNCATED = (
    "whose answer stopped at the limit ({places}). To use one, finish its answer; or if it is whole, set `truncated` "
    "to false and fill in `checked`"
)


def _fits(row: Mapping[Any, Any], reading: Reading) -> bool:
    return _is_result(row) or _is_evaluated(row) or any(journal_of(file).exists() for file in reading.files[-1:])


def _is_result(row: Mapping[Any, Any]) -> bool:
    """Returns whether `predict` or `audit` wrote the row. Without `original`, the columns that are left must tell."""
    names = set(map(plain, row))
    if "original" in names and any(map(is_encoded, row.values())):
        return True
    if "given" in names:
        if names & {"rank", "suspicion"} and len(names & {"rank", "given", "suspicion", "answer", "images"}) > 2:
            return True
    elif names >= {"where", "images", "error"} or names >= {"where", "images", "question", "answer", "score"}:
        return True
    has_signs = names & {"where", "truncated", "checked"} and len(names & _SIGNS) > 2
    return bool("answer" in names and (has_signs or names >= {"images", "checked"}))


def _edited_boxes(row: ResultRow) -> Any:
    """Returns the `boxes` cell if it is known to have been changed. One that was cleared holds no boxes."""
    if row.original is None or "boxes" not in row.cells:
        return None
    with suppress(RowError):
        boxes = values.as_list(row.cells["boxes"], "`boxes`")
        return None if boxes == row.original.get("boxes", []) or not row.is_edited("boxes") else boxes
    return row.cells["boxes"]


def _column_name(key: Any) -> str:
    return plain(key) if plain(key) in OURS else unguarded(str(key).strip())


def _is_evaluated(row: Mapping[Any, Any]) -> bool:
    return row.keys() >= {"images", "question", "references", "scores"}


def _rewrite(rows: Iterable[Record], table: Table, reading: Reading) -> Iterator[Record]:
    """Yields each row with its corrected answer. Rows of other kinds, as in a file that was joined on, stay."""
    file = table.root / Path(table.name).name if table.root and table.name else None
    journal = read_journal(file) if file else None
    found = [(where, _with_original(row, journal) if journal else row) for where, row in rows]
    is_own_table = table.uniform and any(isinstance(row, Mapping) and _is_result(row) for _, row in found[:1000])
    first = (decoded(cell, table.name) for _, row in found[:50] if isinstance(row, Mapping) for cell in row.values())
    are_labels = is_own_table and any("revision" in original for original in first if original)
    own = {
        index: _result_row(row, table.name, are_labels)
        for index, (_, row) in enumerate(found)
        if isinstance(row, Mapping) and not _is_evaluated(row) and (is_own_table or _is_result(row))
    }
    upgrade_result_rows(list(own.values()), journal)
    if are_labels:
        _complete_labels(list(own.values()), table)
    reader = _ResultReader(Corrections(list(own.values())), table, reading)
    for index, (where, row) in enumerate(found):
        try:
            if index in own:
                row = reader.row(own[index], where)
            elif isinstance(row, Mapping) and _is_evaluated(row):
                row = {"images": row["images"], "question": row["question"], "answers": row["references"]}
        except RowError as error:
            row = error
        if row is not None or index not in own:
            yield where, row
    reader.report(len(found))


def _result_row(row: Mapping[Any, Any], file: str, is_label: bool) -> ResultRow:
    cells = {_column_name(key): values.native(cell) for key, cell in row.items()}
    return ResultRow(cells, file, lambda cell: values.as_text(cell, "a cell"), is_label)


def _complete_labels(rows: list[ResultRow], table: Table) -> None:
    """Puts back what a code page has lost, and fills in what a person leaves blank in a row that they add."""
    table.is_classes = any((row.original or {}).get("is_class") for row in rows)
    for row in rows:
        row.cells |= row.asked()
    questions = {row.text("question") for row in rows} - {""}
    for row in rows:
        row.cells |= {"question": min(questions)} if len(questions) == 1 and not row.text("question") else {}
        row.cells |= {"split": "train"} if "split" in row.cells and not row.text("split").strip() else {}


def _with_original(row: Any, journal: Journal) -> Any:
    original = journal.get(journal_key(row)) if isinstance(row, Mapping) and "original" not in row else None
    return {**row, "original": original} if original else row


class _ResultReader:
    """A result reader turns the rows of one file into training rows, and reports those that it leaves out."""

    def __init__(self, corrections: Corrections, table: Table, reading: Reading) -> None:
        self._corrections, self._table, self._reading, self._options = corrections, table, reading, reading.options
        self._left_out: dict[str, list[Place]] = {_NO_ANSWER: [], _TRUNCATED: []}
        self._damaged: list[Place] = []
        self._misplaced: list[Place] = []
        self._answers = {plain(name) for name in (self._options.named_column("answer") or "").split("+")}

    def row(self, row: ResultRow, where: Place) -> dict[str, Any] | None:
        """Returns the row to train on, or None for a row that is left out."""
        if row.text("where") == "where" and row.text("images") == "images":
            fix = "give each file as a --data of its own"
            raise InputError(f"{where}: a file with other columns was joined on here. Fix: {fix}.")
        ours = (*OURS, *self._corrections.paths, *row.own_columns)
        cells = {name: cell for name, cell in row.cells.items() if name not in ours and not name.startswith(PER_FIELD)}
        cells |= {"split": row.text("split")} if row.is_label and "split" in row.cells else {}
        if self._options.unanswered:
            if row.text("error") and not row.text("question") and not values.has_items(row.cells.get("images")):
                raise RowError("no question", row.text("error").partition(". Fix: ")[0], "correct the data of that run")
            return cells | self._asked(row, "")
        if any(plain(name) in self._answers for name in cells):  # a column that the user added
            return cells | self._asked(row, "")
        self._damaged += [where] * (row.is_damaged or (row.original is None and row.is_guess and not row.is_ticked))
        self._misplaced += [where] * (row.is_suspect and row.is_edited("answer"))
        answer, boxes = self._corrections.answer(row), _edited_boxes(row)
        is_edited = answer != row.written(row.target)
        if is_edited and boxes is not None:
            raise RowError("conflicting edits", "`answer` and `boxes` were both edited", "put one of them back")
        is_edited = is_edited or boxes is not None
        if not (answer.strip() or boxes) or (row.is_truncated and not is_edited):
            self._left_out[_TRUNCATED if answer.strip() else _NO_ANSWER].append(where)
            return None
        if boxes is None and not is_edited and row.original:
            boxes = row.original.get("boxes") or None
        cells |= self._asked(row, answer) if boxes is None else self._with_boxes(row, boxes)
        if row.original is None and values.has_items(row.cells.get("boxes")):  # nothing says which was corrected
            cells |= {"boxes": row.cells["boxes"]}
        if row.is_scored and row.meant("rejected"):
            cells["rejected"] = row.meant("rejected")
        named: dict[str, Any] = {row.target: answer}
        for name, field in row.fields_of(answer).items():  # fields that are joined again keep their types
            named[name] = values.JsonParser().parse(field.source) if len(self._answers) > 1 else field.text
        cells |= {
            name: named.get(name, "") for name in (row.target, *self._corrections.paths) if plain(name) in self._answers
        }
        if len(self._answers) > 1 and "answer" not in self._answers and self._answers <= set(map(plain, cells)):
            cells.pop("answer", None)  # its fields stand for it
        is_checked = is_edited or row.is_ticked or not row.is_guess
        return cells if is_checked else UncheckedRow(cells)

    def report(self, rows: int) -> None:
        name, remark = self._table.name or "the data", self._reading.unused_inputs.remark
        causes = [
            f"{counted(len(places), 'row')} {cause.format(places=first_few(places))}."
            for cause, places in self._left_out.items()
            if places
        ]
        if causes and sum(map(len, self._left_out.values())) == rows:
            raise InputError(f"{name} has only {' It has '.join(causes)}")
        for cause in causes:
            remark(f"Left out: {cause}")
        if self._damaged:
            remark(
                f"`original` is missing, damaged or another row's in {first_few(self._damaged)}. Edits cannot be seen "
                "without it, so fill in `checked` where the answer is right."
            )
        if self._misplaced:
            remark(
                f"`answer` was edited in {first_few(self._misplaced)}, but it is `given` that is trained. Correct that."
            )

    def _asked(self, row: ResultRow, answer: str) -> dict[str, Any]:
        """Returns the row in columns that the layouts know."""
        cells, original = self._shared(row), row.original or {}
        if "messages" not in original:
            return cells | {"answer": answer}
        names = iter(values.image_values(cells.pop("images", None)))
        messages = [
            message | {"content": [self._filled(part, names, row) for part in message["content"]]}
            for message in original["messages"]
        ]
        if next(names, None):
            raise RowError("placeholder mismatch", "`images` names more files than the row had", "remove the others")
        content = messages[-1]["content"]
        question = cells.pop("question", None)
        if question and not is_respelling(question, "".join(part.get("text", "") for part in content)):
            content[:] = [*(part for part in content if "text" not in part), {"type": "text", "text": question}]
        reply = [{"role": "assistant", "content": [{"type": "text", "text": answer}]}] if answer else []
        return cells | {"question": messages, "answer": reply}

    def _shared(self, row: ResultRow) -> dict[str, Any]:
        cells: dict[str, Any] = {name: row.text(name) for name in ("question", "system") if name in row.cells}
        if "id" in row.cells:
            cells["id"] = row.meant("id") if isinstance(row.cells["id"], str) else row.cells["id"]
        if "images" in row.cells:
            names = [self._located(name, row) for name in values.image_values(row.cells["images"])]
            # A blank cell could be a merged one, and would be asked about.
            cells["images"] = names or ("[]" if row.text("where") else "")
        return cells

    def _filled(self, part: dict[str, Any], names: Iterator[Any], row: ResultRow) -> dict[str, Any]:
        if part["type"] == "text":
            return part
        name = next(names, None)
        if name is None:
            raise RowError("placeholder mismatch", "`images` names fewer files than the row had", "put them back")
        frames = [self._located(frame, row) for frame in part.get("video", ())]
        return part | {part["type"]: frames or (_SPAN.sub("", name) if part["type"] == "video" else name)}

    def _with_boxes(self, row: ResultRow, cell: Any) -> dict[str, Any]:
        found = objects.object_columns(cell)
        if found is None:
            raise objects.invalid("`boxes` is not a list of objects", "give each a `label` and a `bbox`")
        boxes = objects.annotation(found.get("bbox", []), found.get("label", []), [], "xyxy", self._reading)
        return self._shared(row) | {"boxes": replace(boxes, frame="upright")}

    def _located(self, name: Any, row: ResultRow) -> Any:
        """Finds a picture that has moved along with the file, by the end of its path and by its size."""
        if not isinstance(name, str):
            return name
        if _EMBEDDED.match(name):
            fix = "save it as a file, and write its path in `images`"
            raise RowError("missing image", "the picture was inside the data that was answered, and has no path", fix)
        path, mark, part = name.rpartition("#") if re.search(r"#(page|t)=[^/]*\Z", name) else (name, "", "")
        sizes, root = (row.original or {}).get("sizes"), self._table.root
        if not (sizes and root and os.path.isabs(path)) or os.path.exists(path) or self._options.image_root:
            return name
        parts, top = Path(path).parts, root.absolute()
        for start in range(1, len(parts)):
            for folder in (top, *top.parents[:_FOLDERS_ABOVE]):
                moved = folder.joinpath(*parts[start:])
                if os.path.isfile(moved) and moved.stat().st_size in sizes:
                    return f"{moved}{mark}{part}"
        return name


FORMAT = RowFormat(_fits, _rewrite)

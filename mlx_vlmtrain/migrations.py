"""Reads older versions of the files that this product stores, so that all other code knows only the current ones."""

import json
from collections.abc import Sequence

from .results.cells import FIRST, csv_line, field_cells, fields_in
from .results.respelling import is_respelling
from .results.review import ResultRow
from .system.journal import Journal, digest_of


def upgrade_result_rows(rows: Sequence[ResultRow], journal: Journal | None) -> None:
    """Brings rows from version 1 of `predict`'s files up to date, in place. Later rows are left as they are."""
    for row in rows:
        if not row.original:
            _rename_fields(row)
    if journal:
        _find_originals(rows, journal)


def _rename_fields(row: ResultRow) -> None:
    """Moves a field's cell to `answer.NAME` where version 1 gave it a name that later became one of the file's own."""
    for name in fields_in(row.text("answer")):
        column = name.strip().casefold()
        if column in row.cells.keys() & {"checked", "system", "original"} and f"answer.{name}" not in row.cells:
            row.cells[f"answer.{name}"] = row.cells.pop(column)


def _find_originals(rows: Sequence[ResultRow], journal: Journal) -> None:
    """Recovers `original`, which version 1 lacks, from the journal's answers and its digests of the written lines.

    A row gets an answer only if its line with that answer is one that was written. Any other could be another row's.
    """
    wanting = [row for row in rows if row.original is None and "original" not in row.cells]
    if not wanting:
        return
    answers: dict[str, set[tuple[str, bool]]] = {}  # by confidence
    for text, confidence, truncated in (item for item in journal.values() if isinstance(item, list) and len(item) == 3):
        answers.setdefault(json.dumps(float(f"{confidence:.6g}")), set()).add((text, truncated))
    fields = {column for own in answers.values() for text, _ in own for column in field_cells(text, False)}
    spelled = {float(confidence): confidence for confidence in answers}
    for row in wanting:
        shown = row.text("confidence")
        exact = spelled.get(float(shown)) if shown.replace(".", "", 1).isdecimal() else None
        for confidence in [exact] if exact else [own for own in answers if is_respelling(shown, own)]:
            likeliest_first = sorted(answers[confidence], key=lambda answer: answer[0] != row.text("answer"))
            for text, truncated in likeliest_first:
                written = {"answer": text, "confidence": float(confidence), "truncated": truncated}
                if row.original is None and _was_written(_line(row, written, fields), journal):
                    boxes = {"boxes": json.loads(row.text("boxes"))} if row.text("boxes") else {}
                    row.original = written | boxes | {"where": row.text("where"), "id": row.cells.get("id")}


def _line(row: ResultRow, written: dict[str, object], fields: set[str]) -> str:
    if isinstance(row.cells.get("images"), list):
        own = {name: cell for name, cell in row.cells.items() if name in (*FIRST[:5], "id", "truncated", "boxes")}
        return json.dumps(own | written, ensure_ascii=False, default=str) + "\n"
    cells = {**row.cells, **dict.fromkeys(fields), **written, **field_cells(str(written["answer"]), False)}
    added = [name for name in row.cells if name in fields or name in ("id", "boxes")]
    return csv_line([cells.get(name) for name in (*FIRST[:5], *added, "truncated", "error")])


def _was_written(line: str, journal: Journal) -> bool:
    return all(journal.get(digest_of(part)) for part in line.encode(errors="backslashreplace").split(b"\n")[:-1])

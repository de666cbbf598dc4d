"""Files of version 1 have no `original` column, but the journal beside one knows the answers and the lines."""

import json
from collections.abc import Sequence

from .results.cells import FIRST, csv_line, field_cells
from .results.respelling import is_respelling
from .results.review import OwnRow
from .system.journal import Journal, digest_of


def find_originals(rows: Sequence[OwnRow], journal: Journal) -> None:
    """Gives a row the answer with which its line is one that was written. Any other could be another row's."""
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


def _line(row: OwnRow, written: dict[str, object], fields: set[str]) -> str:
    if isinstance(row.cells.get("images"), list):
        own = {name: cell for name, cell in row.cells.items() if name in (*FIRST[:5], "id", "truncated", "boxes")}
        return json.dumps(own | written, ensure_ascii=False, default=str) + "\n"
    cells = {**row.cells, **dict.fromkeys(fields), **written, **field_cells(str(written["answer"]), False)}
    added = [name for name in row.cells if name in fields or name in ("id", "boxes")]
    return csv_line([cells.get(name) for name in (*FIRST[:5], *added, "truncated", "error")])


def _was_written(line: str, journal: Journal) -> bool:
    return all(journal.get(digest_of(part)) for part in line.encode(errors="backslashreplace").split(b"\n")[:-1])

"""Shows the rows that are most likely to be mislabelled, as an HTML page, a CSV file and text."""

import codecs
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..arguments import checked_call
from ..config import StrPath
from ..data.conversation import Conversation
from ..data.image_processor import ImageProcessor
from ..errors import InputError
from ..evaluation.scores import Prediction
from ..evaluation.suspects import Suspect, Suspicion
from ..metrics.answers import json_fields
from ..predicting.output import MOST_COLUMNS, CsvFormat
from ..results import originals
from ..results.cells import AUDITS, OURS, csv_line, field_cells, paths_cell, per_field_cells, unguarded
from ..system.console import counted
from ..system.files import SUSPECTS_PAGE, SUSPECTS_TABLE, check_output, journal_of, replacing
from ..system.journal import digest_of, is_predicted, opened_journal
from .rendering import aligned, fragment, one_line

ROWS_ON_THE_PAGE = 200


class Audit:
    """Holds the result of `Model.audit`. `rows` has a dict for each answer, the most suspect first."""

    def __init__(
        self,
        suspects: Sequence[Suspect],
        image_processor: ImageProcessor,
        inputs: Sequence[Path],
    ) -> None:
        self._suspects, self._conversations = [own.prediction for own in suspects], [own.row for own in suspects]
        self._image_processor, self._inputs = image_processor, inputs
        self.rows = [_suspect_row(rank, own.prediction, own.suspicion) for rank, own in enumerate(suspects, 1)]

    @property
    def verdict(self) -> str:
        differing = sum(row.rightness < 1 for row in self._suspects)
        if differing:
            return f"The model answers {differing:,} of {counted(len(self.rows), 'row')} in another way."
        return (
            "The model repeats every given answer. Either none is wrong, or it has learned the wrong ones by heart, "
            "which an earlier checkpoint or a shorter run would show."
        )

    @checked_call
    def save(self, output_path: StrPath) -> None:
        """Writes suspects.html and suspects.csv into that folder."""
        page, table = output_files(output_path, self._inputs)
        _require_same_answers(table, self.rows)
        cells = list(map(_csv_cells, self.rows, self._conversations, originals.keys_of(self._conversations)))
        of_fields = list(dict.fromkeys(name for row in cells for name in row if name not in (*OURS, *AUDITS)))
        columns = [name for name in dict.fromkeys(name for row in cells for name in row) if name not in of_fields]
        columns[columns.index("checked") : columns.index("checked")] = of_fields[:MOST_COLUMNS]
        columns = [name for name in columns if name != "system" or any(row[name] for row in cells)]
        text = csv_line(columns) + "".join(csv_line([row.get(name) for name in columns]) for row in cells)
        encoded = codecs.BOM_UTF8 * (not text.isascii()) + text.encode(errors="backslashreplace")
        html = fragment("checks.jinja", "audit_page", self, self._shown(ROWS_ON_THE_PAGE), self._image_processor)
        for path, content in ((page, html.encode()), (table, encoded)):
            with replacing(path) as scratch:
                scratch.write_bytes(content)
        with opened_journal(journal_of(table), f"writing {table}") as journal:
            journal.put("finished", digest_of(encoded))

    def _shown(self, most: int) -> list[tuple[Prediction, dict[str, Any]]]:
        return list(zip(self._suspects[:most], self.rows))

    def __repr__(self) -> str:
        top = [(row["where"][-40:], *_in_doubt(row), f"{row['suspicion']:.3f}") for row in self.rows[:10]]
        return f"{aligned([('row', 'given', 'the model', 'suspicion'), *top])}\n{self.verdict}"

    def _repr_html_(self) -> str:
        return fragment("checks.jinja", "audit_cell", self, self._shown(6), self._image_processor)


def _in_doubt(row: dict[str, Any]) -> list[str]:
    """Returns the given answer and the model's, or of JSON just the most suspect field of each."""
    texts = [row["given"], row["answer"]]
    if "field" in row:
        values = ((json_fields(text) or {}).get(row["field"]) for text in texts)
        texts = [f"{row['field']}: {json.dumps(json.loads(value or 'null'), ensure_ascii=False)}" for value in values]
    return [one_line(text, 50) for text in texts]


def output_files(output_path: StrPath, inputs: Sequence[Path]) -> tuple[Path, Path]:
    """Makes the folder, and returns the paths of the page and the CSV file. It refuses to replace an edited file."""
    folder = Path(output_path).expanduser()
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give --output-path a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for name in (SUSPECTS_PAGE, SUSPECTS_TABLE):
        check_output(folder / name, inputs, "--output-path")
    table = folder / SUSPECTS_TABLE
    if table.exists() and journal_of(table).exists() and not is_predicted(table):
        raise _edited_error(table)
    return folder / SUSPECTS_PAGE, table


def _require_same_answers(table: Path, rows: Sequence[dict[str, Any]]) -> None:
    """Refuses to replace a CSV file that has no journal, if it holds anything that the new one lacks."""
    if not table.exists() or journal_of(table).exists():
        return
    given, known = {(row["where"], row["given"]) for row in rows}, {*rows[0], "system", "original"}
    known |= {name for row in rows for name in _field_cells(row)}
    for row in CsvFormat(are_scores=False).read(table):
        is_marked = any(cell for name, cell in row.items() if name not in known)
        fields = field_cells(unguarded(row.get("given", "")), AUDITS)
        is_marked = is_marked or any(unguarded(row.get(name, text)) != text for name, text in fields.items())
        if is_marked or (row.get("where"), unguarded(row.get("given", ""))) not in given:
            raise _edited_error(table)


def _edited_error(table: Path) -> InputError:
    return InputError(
        f"{table} holds changes that this command did not write, and they would be lost. To train on them, give it as "
        "--data. To audit again, move it, or give another --output-path."
    )


def _suspect_row(rank: int, row: Prediction, suspicion: Suspicion) -> dict[str, Any]:
    fields = {} if row.boxes else {name: round(own, 6) for name, own in suspicion.fields.items()}
    return {
        "rank": rank,
        "where": row.where,
        "images": [image.source.name for image in row.images],
        "question": row.question,
        "given": row.references[0],
        "answer": row.answers["tuned"],
        "confidence": round(row.confidences["tuned"], 6),
        "suspicion": round(suspicion.whole, 6),
        **({"field": next(iter(fields)), "field_suspicion": fields} if fields else {}),
    }


def _field_cells(line: dict[str, Any]) -> dict[str, Any]:
    suspicions = per_field_cells("suspicion.", line["given"], line.get("field_suspicion", {}), max)
    return field_cells(line["given"], AUDITS) | suspicions


def _csv_cells(line: dict[str, Any], row: Conversation, key: str) -> dict[str, Any]:
    """Adds the columns that let a corrected file be read back as training data."""
    original = originals.original_of(key, row, line) | {"is_guess": row.is_unchecked}
    review = {"checked": "", "system": originals.system_of(row), "original": originals.encoded(original)}
    cells = {name: cell for name, cell in line.items() if name != "field_suspicion"}
    return cells | {"images": paths_cell(line["images"])} | _field_cells(line) | review

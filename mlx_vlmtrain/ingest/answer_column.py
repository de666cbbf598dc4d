"""Stops a run where a table's answer column was only guessed, and the guess is in doubt."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from ..errors import RowError
from ..unused_inputs import is_bookkeeping
from . import split_field
from .columns import KNOWN, NAMES, Columns, listed, plain
from .formats.other_tools import EXPORT_ADVICE, look_like_boxes
from .source import Reading
from .values import as_text, is_blank, native

# A column with such a name may be one field among several. So many others have to be there to cast doubt on it.
_RIVALS_NEEDED = dict.fromkeys(("label", "labels", "text", "caption", "captions", "transcription"), 2)
_RIVALS_NEEDED |= dict.fromkeys(("description", "class", "category"), 1)
_ANSWER_NAMES = " ".join(NAMES["answer"]).split()
_REMARKS = re.compile(r"(notes?|comments?|remarks?)")


def check_answer_column(rows: Sequence[Mapping[str, Any]], columns: Columns, data: str, reading: Reading) -> None:
    """`rows` are the first few. An answer that is called so, or that the user has named, is in no doubt."""
    found = columns.candidates("answer")
    pictures = [*columns.take_all("image"), *columns.take_all("video")]
    has_other_target = any(map(columns.candidates, ("messages", "chosen", "boxes")))
    if len(found) != 1 or not pictures or has_other_target or reading.options.named_column("answer"):
        return
    (answer,) = found
    if plain(answer) in _ANSWER_NAMES and plain(answer) not in _RIVALS_NEEDED:
        return
    word = answer if re.fullmatch(r"[\w.-]+", answer) else repr(answer)
    with suppress(RowError):
        if look_like_boxes([as_text(row.get(answer), answer) for row in rows]):
            reading.doubt(
                f"{data}: {answer!r} seems to hold boxes, in a form that is not read, and would be trained as text. "
                f"Fix: {EXPORT_ADVICE}; or give --columns answer={word} if the text is meant."
            )
    rivals = [
        name
        for name in columns.unused
        if name != answer and _could_be_answer(name) and not all(is_blank(native(row.get(name))) for row in rows)
    ]
    weight = sum(2 if plain(name) in _ANSWER_NAMES else 1 for name in rivals)
    is_plain = columns.candidates("question") or answer in columns.chosen.values()  # or is the only other column
    if not is_plain and weight >= _RIVALS_NEEDED.get(plain(answer), 1):
        reading.doubt(
            f"{data}: the columns {listed([*rivals, answer])} could each be the answer. Fix: choose one, as in "
            f"--columns answer={word}; or to train them all, write them into one column as a JSON object."
        )


def _could_be_answer(name: str) -> bool:
    has_a_role = plain(name) in (*KNOWN, *split_field.NAMES) and plain(name) not in _ANSWER_NAMES
    return not (has_a_role or is_bookkeeping("column", name) or _REMARKS.fullmatch(plain(name)))

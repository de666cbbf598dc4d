"""Guesses the picture's column where its name is unusual, and stops where a guess about the answer's is in doubt."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from ..errors import InputError, RowError
from ..unused_inputs import is_bookkeeping
from .columns import KNOWN, NAMES, Columns, listed, plain
from .formats.other_tools import EXPORT_ADVICE, look_like_boxes
from .kinds import first_item, is_image, is_video, kind_named
from .media_finder import MediaFinder, names_pictures
from .source import Reading
from .splits import POSSIBLE_SPLIT_COLUMNS
from .values import as_text, is_blank, looks_like_list, native

_PATH_NAMES = ("path", "file", "filepath", "file_path", "fname")
_KEY_NAMES = ("id", "name", "key", "uid", "file_id", "id_code")
_NAMED_FOR = {
    "video": re.compile(r"(\w*_)?(video|vid|clip|movie|mp4)s?_?(ids?|names?|paths?|files?|file_?names?|urls?)?"),
    "document": re.compile(r"(\w*_)?(pdf|doc|document)s?_?(ids?|names?|paths?|files?|file_?names?|urls?)?|files?"),
}
# A column with such a name may be one field among several. So many others have to be there to cast doubt on it.
_RIVALS_NEEDED = dict.fromkeys(("label", "labels", "text", "caption", "captions", "transcription"), 2)
_RIVALS_NEEDED |= dict.fromkeys(("description", "class", "category"), 1)
_ANSWER_NAMES = " ".join(NAMES["answer"]).split()
_REMARKS = re.compile(r"(notes?|comments?|remarks?)")


def find_image_column(
    rows: Sequence[Mapping[str, Any]], unused: Sequence[str], media: MediaFinder, data: str
) -> dict[str, str]:
    """Returns {role: column} for the column of pictures, PDFs or videos, or {} if there is none.

    `rows` are a table's first few, which have given no picture so far. A column counts if its cells are images, or else
    if most of them name files that are found.
    """
    cells = {name: [native(row[name]) for row in rows if not is_blank(native(row.get(name)))] for name in unused}
    found = [name for name in unused if any(is_image(cell) and not is_video(cell) for cell in cells[name])]
    for is_likely in (names_pictures, lambda name: plain(name) in (*_PATH_NAMES, *_KEY_NAMES), None):
        # Any column of numbers would match pictures that are named 1.jpg, 2.jpg and so on.
        names = [name for name in unused if (is_likely(name) if is_likely else _is_words(cells[name]))]
        found = found or [
            name for name in names if sum(bool(media.find(cell)) for cell in cells[name]) * 2 > len(cells[name])
        ]
    if len(found) > 1:
        raise unclear_images(sorted(found), data)
    if found:
        return {"image": found[0]}
    for kind, role in (("video", "video"), ("document", "image")):
        found = [name for name in unused if _holds(kind, name, cells[name], media)]
        found = [name for name in found if _NAMED_FOR[kind].fullmatch(plain(name))] or found
        found = [name for name in found if any(_kind_in(cell) for cell in cells[name])] or found
        if len(found) > 1:
            raise InputError(
                f"{data} has no column named {role!r}, but there seem to be {kind}s in {listed(found)}. "
                f"Fix: pass --columns {role}={found[0]}, or {role}={'+'.join(found)} for all."
            )
        if found:
            is_mixed = any(_kind_in(cell) not in (kind, None) for cell in cells[found[0]])
            return {"image" if is_mixed else role: found[0]}
    for name in unused:
        is_path = plain(name) in _PATH_NAMES and not any(os.path.splitext(str(cell))[1] for cell in cells[name])
        if cells[name] and (names_pictures(name) or is_path):
            cause = f"{data}: {name!r} seems to name pictures, such as {str(cells[name][0])[:60]!r}, and none is found"
            media.reading.unused_inputs.stop(name, cause, "give their folder with --image-root")
        named = next(filter(None, map(_kind_in, cells[name])), None)
        if named and not is_bookkeeping("column", name):
            media.reading.unused_inputs.remark(
                f"{name!r} names {named}s that are not found, so the rows are text alone. To show them, give their "
                f"folder with --image-root, or --columns {'video' if named == 'video' else 'image'}={name}."
            )
    return {}


def _holds(kind: str, column: str, cells: list[Any], media: MediaFinder) -> bool:
    """Returns whether a column holds files of this kind. Text often cites its source, so the files must exist."""
    is_named = _NAMED_FOR[kind].fullmatch(plain(column)) is not None
    is_key = is_named or names_pictures(column) or plain(column) in (*_PATH_NAMES, *_KEY_NAMES)
    if is_bookkeeping("column", column) and (not is_key or "source" in plain(column)):
        return False

    def is_there(cell: Any) -> bool:
        if not isinstance(cell, str) or cell.startswith("data:"):
            return True
        return is_named if "://" in cell else media.exists(cell.strip()) or bool(media.find(cell, kind))

    firsts = list(map(_first_named, cells))
    if any(is_there(cell) for cell in firsts if _kind_in(cell) == kind):
        return True
    return is_key and sum(bool(media.find(cell, kind)) for cell in firsts) * 2 > len(cells)


def _kind_in(cell: Any) -> str | None:
    cell = _first_named(cell)
    return kind_named(cell) if isinstance(cell, str | os.PathLike) else "video" if is_video(cell) else None


def _first_named(cell: Any) -> Any:
    quoted = re.match(r"""\s*\[\s*["']([^"']+)""", cell) if looks_like_list(cell) else None
    return quoted[1] if quoted else first_item(cell)


def refuse_unread_picture(cells: Mapping[str, Any], unused: Sequence[str], has_image_column: bool) -> None:
    """Raises if a row that has no picture names one in a column that is not read."""
    for name in unused:
        is_reference = not has_image_column and names_pictures(name) and not is_blank(cells[name])
        if is_reference or (
            is_image(cells[name]) and not isinstance(cells[name], bytes) and not is_bookkeeping("column", name)
        ):
            fix = f"put it in the column that other rows use, give --columns image={name}, or --ignore {name}"
            raise RowError("unread image", f"{name!r} names a picture, and the row would train without it", fix)


def unclear_images(names: Sequence[str], data: str) -> InputError:
    return InputError(
        f"{data} has no column named 'image', but there seem to be images in {listed(names)}. "
        f"Fix: pass --columns image={names[0]}" + (f", or image={'+'.join(names)} for all." if names[1:] else ".")
    )


def _is_words(cells: list[Any]) -> bool:
    return all(isinstance(cell, str) and len(cell) < 256 and not cell.strip().isdecimal() for cell in cells)


def check_answer_column(rows: Sequence[Mapping[str, Any]], columns: Columns, data: str, reading: Reading) -> None:
    """Raises DoubtError if the answer's column was only guessed, and holds boxes or has rivals.

    `rows` are a table's first few. A column that is called `answer`, or that the user has named, is in no doubt.
    """
    found = columns.candidates("answer")
    pictures = [*columns.take_all("image"), *columns.take_all("video")]
    has_other_target = any(map(columns.candidates, ("messages", "chosen", "boxes")))
    if len(found) != 1 or not pictures or has_other_target or reading.options.named_column("answer"):
        return
    (answer,) = found
    if plain(answer) in _ANSWER_NAMES and plain(answer) not in _RIVALS_NEEDED:
        return
    word = _as_word(answer)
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
        joined = _as_word("+".join(name for name in columns.names if name in (*rivals, answer)))
        reading.doubt(
            f"{data}: the columns {listed([*rivals, answer])} could each be the answer. Fix: choose one, as in "
            f"--columns answer={word}; or train them all as one JSON object, with --columns answer={joined}."
        )


def _as_word(text: str) -> str:
    return text if re.fullmatch(r"[\w.+-]+", text) else repr(text)


def _could_be_answer(name: str) -> bool:
    has_a_role = plain(name) in (*KNOWN, *POSSIBLE_SPLIT_COLUMNS) and plain(name) not in _ANSWER_NAMES
    return not (has_a_role or is_bookkeeping("column", name) or _REMARKS.fullmatch(plain(name)))

"""Finds the column of pictures when its name is unusual, or the model would train blind."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from ...errors import InputError, RowError
from ...leftovers import is_bookkeeping
from .columns import listed, plain
from .pictures import Pictures, is_image, names_pictures
from .values import is_blank, native

_PATH_NAMES = ("path", "file", "filepath", "file_path", "fname")
_KEY_NAMES = ("id", "name", "key", "uid", "file_id", "id_code")


def find_image_column(
    rows: Sequence[Mapping[str, Any]], unused: Sequence[str], pictures: Pictures, data: str
) -> str | None:
    """`rows` are the first few, and have given no picture."""
    cells = {name: [native(row[name]) for row in rows if not is_blank(native(row.get(name)))] for name in unused}
    found = [name for name in unused if any(map(is_image, cells[name]))]
    for is_likely in (names_pictures, lambda name: plain(name) in (*_PATH_NAMES, *_KEY_NAMES), None):
        # Any column of numbers would match pictures that are named 1.jpg, 2.jpg and so on.
        names = [name for name in unused if (is_likely(name) if is_likely else _is_words(cells[name]))]
        found = found or [
            name for name in names if sum(bool(pictures.find(cell)) for cell in cells[name]) * 2 > len(cells[name])
        ]
    if len(found) > 1:
        raise unclear_images(sorted(found), data)
    if found:
        return found[0]
    for name in unused:
        is_path = plain(name) in _PATH_NAMES and not any(os.path.splitext(str(cell))[1] for cell in cells[name])
        if cells[name] and (names_pictures(name) or is_path):
            cause = f"{data}: {name!r} seems to name pictures, such as {str(cells[name][0])[:60]!r}, and none is found"
            pictures.reading.leftovers.stop(name, cause, "give their folder with --image-root")
    return None


def refuse_unread_picture(cells: Mapping[str, Any], unused: Sequence[str], has_image_column: bool) -> None:
    """For a row that has no picture."""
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

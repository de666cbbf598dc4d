"""Reads sidecars: a label file for each picture, with the picture's stem, beside it or in a folder of such files."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..data.conversation import Place
from ..errors import InputError, RowError
from ..system import limits
from ..unused_inputs import UnusedInputs, is_bookkeeping
from .columns import KNOWN, Columns, listed, plain
from .formats import formats_of, is_nested_row
from .formats.data_file import DataFile, SidecarFormat, SidecarReader, Sidecars, sample_texts
from .formats.other_tools import EXPORT_ADVICE, look_like_boxes, refuse_other_tool
from .kinds import kind_named
from .listing import composed, file_cell, is_picture
from .source import Reading, Record, Table
from .splits import split_kind
from .values import JsonParser, as_text, parsed_texts

_TEXT = (".txt", ".caption", ".cls", ".md")
_ANSWER_SETS: tuple[str, ...] = ("txt", "cls")
_ANSWER, _ROWS = "answer", "rows"  # what files hold that are in no format of their own
_NOT_ANSWERS = ("classes", "labels")

Pairs = dict[Path, Path]  # the file of each picture


def readable_suffixes() -> tuple[str, ...]:
    return (*_TEXT, ".json", *(form.suffix for form in formats_of(SidecarFormat)))


def pair_up(files: Sequence[Path], subjects: Sequence[Path] | None = None) -> dict[str, Pairs]:
    """Returns each set of sidecars by its name, such as `txt`, or `key/json` if it has a folder of its own.

    `subjects` are the files that they may belong to, if not just the pictures.
    """
    pictures: dict[str, list[Path]] = {}
    subjects = list(filter(is_picture, files)) if subjects is None else subjects
    own_files = set(subjects)
    for path in subjects:
        for key in (composed(path.stem), composed(path.name)):  # a.txt or a.jpg.txt
            pictures.setdefault(key, []).append(path)
    picture_folders = {path.parent for own in pictures.values() for path in own}
    sets: dict[str, Pairs] = {}
    for path in files:
        stem = composed(path.stem)
        key = stem if stem in pictures else stem.rpartition(".")[0]  # WebDataset's a.caption.txt
        if path in own_files or key not in pictures:
            continue
        owners = [picture for picture in pictures[key] if picture.parent == path.parent]
        if not owners and path.parent not in picture_folders:
            owners = _nearest(pictures[key], path)
        for picture in owners:
            folder = [name for name in path.parent.parts if name not in picture.parent.parts and not split_kind(name)]
            ending = (stem[len(key) :] + path.suffix.lower())[1:]
            sets.setdefault(f"{folder[0]}/{ending}" if folder else ending, {})[picture] = path
    return {name: pairs for name, pairs in sets.items() if len(pairs) > 1 or not _is_chance(pairs, pictures)}


def _nearest(pictures: list[Path], path: Path) -> list[Path]:
    """Returns the pictures whose folders are most like the file's: images/train/a.jpg for labels/train/a.txt."""
    own = Counter(path.parent.parts)
    distances = [((theirs - own) + (own - theirs)).total() for theirs in (Counter(p.parent.parts) for p in pictures)]
    return [picture for picture, distance in zip(pictures, distances) if distance == min(distances)]


def _is_chance(pairs: Pairs, pictures: Mapping[str, list[Path]]) -> bool:
    """Returns whether a lone pair is only a table with the stem of one picture, such as train.json beside train.png."""
    ((_, path),) = pairs.items()
    suffix = path.suffix.lower()
    return suffix not in (".txt", ".xml") and (len(pictures) > 2 or suffix not in readable_suffixes())


def choose_set(sets: dict[str, Pairs], base: Path, reading: Reading) -> tuple[Pairs, str | None]:
    """Returns the sidecars that hold the answers, and the role by which --columns chose them, if it did."""
    sets = {
        name: pairs
        for name, pairs in sets.items()
        if name.endswith(tuple(suffix[1:] for suffix in readable_suffixes()))
    }
    for role in ("answer", "boxes"):
        wanted = (reading.options.named_column(role) or "").strip("./")
        named = [name for name in sets if wanted in (name, *name.split("/"))]
        if len(named) == 1:
            return sets[named[0]], role
    # Beside a caption or a class, WebDataset keeps its bookkeeping in JSON.
    names = [name for name in _ANSWER_SETS if name in sets and "xml" not in sets][:1] or list(sets)
    if reading.options.named_column("answer") and "json" in sets:
        names = ["json"]
    if len(names) > 1:
        folders = [name.partition("/")[0] for name in names]
        shown = folders if len(set(folders)) == len(names) else names
        raise InputError(
            f"{base} has a file for each picture in several places: {listed(shown)}. Fix: choose one, as in "
            f"--columns answer={shown[-1]}, or with boxes= if it holds boxes."
        )
    pairs = sets[names[0]] if names else {}
    owners = Counter(path for _, path in {(picture.parent, path) for picture, path in pairs.items()})
    shared = next((path for path, count in owners.items() if count > 1), None)
    if shared:
        folders = [os.path.relpath(picture.parent, base) for picture, path in pairs.items() if path == shared]
        fix = f"leave one out, as in --ignore {folders[-1]}"
        raise InputError(f"{shared} could belong to its namesake in any of {listed(folders)}. Fix: {fix}.")
    return pairs, None


def table(
    pictures: Sequence[Path], pairs: Pairs, role: str | None, files: Sequence[Path], base: Path, reading: Reading
) -> Table:
    """Returns the table of one split's `pictures`. `pairs` and `files` are those of the whole folder."""
    own = [pairs[picture] for picture in pictures if picture in pairs]
    suffix, every = own[0].suffix.lower(), list(pairs.values())
    sidecars = Sidecars(sample_texts(own, reading), every, files, len(pictures) - len(own), role, reading)
    reader = _reader(suffix, sidecars)
    what, is_text = reader.holds, suffix in _TEXT
    if what == _ANSWER and role is None:
        _refuse_labels(sidecars.sample, own[0], base, reading)
    is_beside = any(path.parent == picture.parent for picture, path in pairs.items())
    place = "beside it" if is_beside else f"in {os.path.relpath(own[0].parent, base)}"
    reading.note(f"each image's {what} {'are' if what.endswith('s') else 'is'} the {suffix} file {place}")

    def records() -> Iterator[Record]:
        named = _names_in(own, reading) if what == _ROWS and reading.options.unanswered else None
        for picture in pictures:
            where, path = Place(os.path.relpath(picture, base)), pairs.get(picture)
            if path is None and not reader.is_optional:
                if what == _ROWS:  # which may name any pictures
                    if named is not None and picture.name not in named:
                        yield where, file_cell(picture)
                    continue
                cause = f"there is no {picture.stem}{suffix} {place}"
                yield where, RowError("no answer", cause, "add it, or remove the image")
                continue
            if path and not (is_text and what == _ANSWER):  # the fault would be inside that file
                where = Place(os.path.relpath(path, base))
            try:
                most = limits.MAX_TEXT_CHARS if is_text else limits.MAX_ROW_CHARS
                rows = reader.rows(DataFile(path, path.name, reading).whole_text(most) if path else "")
                yield from ((where, _with_picture(row, picture, reading)) for row in rows)
            except RowError as error:
                yield where, error
        yield from _orphans(own, set(pairs.values()), files, base, reading)

    return Table(records(), own[0].parent if what == _ROWS else None, roles={role: None} if role else {})


def _reader(suffix: str, sidecars: Sidecars) -> SidecarReader:
    """Returns the reader of the first format that takes these files, or else one for plain text or plain JSON."""
    for form in formats_of(SidecarFormat):
        if form.suffix == suffix and (reader := form.reader(sidecars)):
            return reader
    if suffix == ".json":
        return _json_reader(sidecars)
    return SidecarReader(_ANSWER, lambda text: [{"label" if suffix == ".cls" else "caption": text}])


def _refuse_labels(sample: list[str], first: Path, base: Path, reading: Reading) -> None:
    """Raises if files that would be trained as text are another tool's labels."""
    name = os.path.relpath(first, base)
    refuse_other_tool("\n".join(text[: 1 << 14] for text in sample), name)
    if any(text.startswith("{\\rtf") for text in sample):
        raise InputError(f"{name} is rich text. Fix: in TextEdit, choose Format > Make Plain Text, and save each file.")
    if look_like_boxes(sample):
        reading.doubt(
            f"{name} and the files like it seem to hold boxes, in a form that is not read, and would be trained as "
            f"text. Fix: {EXPORT_ADVICE}; or give --columns answer={first.suffix.lower()[1:]} if the text is meant."
        )


def are_rows(pairs: Pairs, reading: Reading) -> bool:
    """Returns whether the files hold whole rows, and so may hold questions too."""
    paths = [path for path in pairs.values() if path.suffix.lower() == ".json"]
    quiet = replace(reading, unused_inputs=UnusedInputs(), files=[])
    return bool(paths) and _reader(".json", Sidecars(sample_texts(paths, quiet), (), (), 0, None, quiet)).holds == _ROWS


def _names_in(paths: Sequence[Path], reading: Reading) -> set[str]:
    """Returns the last part of each string in these JSON files, which is how they would name a picture."""
    names: set[str] = set()
    for path in paths:
        with suppress(RowError):  # reported with its row
            names.update(re.findall(r'[^"/\\]+(?=")', DataFile(path, path.name, reading).whole_text()))
    return names


def _json_reader(sidecars: Sidecars) -> SidecarReader:
    """Reads each file as its picture's rows if most have the usual columns, and otherwise as its answer."""
    parse, documents, role, reading = JsonParser().parse, parsed_texts(sidecars.sample), sidecars.role, sidecars.reading
    rows = [row for document in documents for row in (document if isinstance(document, list) else [document])]
    has_nested_rows = any(isinstance(row, dict) and is_nested_row(row, reading) for row in rows)
    if role is None and (has_nested_rows or sum(_is_row(row, reading) for row in rows) > len(rows) / 2):
        return SidecarReader(_ROWS, lambda text: _as_list(parse(text)))
    keys = Columns({key: None for row in rows if isinstance(row, dict) for key in row}, {}, {}).candidates("answer")
    if keys and role is None:
        reading.unused_inputs.remark(
            f"Each JSON file is trained whole. To train one key, name it, as in --columns answer={keys[0]}; "
            "--columns answer=json says that the whole is meant."
        )
    return SidecarReader(_ANSWER, lambda text: [{"answer": as_text(parse(text), "the file") if text else ""}])


def _as_list(document: Any) -> list[Any]:
    return document if isinstance(document, list) and document else [document]


def _is_row(document: Any, reading: Reading) -> bool:
    """Returns whether JSON is a row, and not an answer such as a receipt's fields, which may have a `description`."""
    if not isinstance(document, dict):
        return False
    columns = Columns(document, {}, {**reading.options.trained_columns, **reading.options.columns})
    if columns.chosen or columns.candidates("messages") or columns.candidates("chosen"):
        return True
    has_target = columns.candidates("answer") or columns.candidates("boxes")
    others = [key for key in document if plain(key) not in KNOWN and not is_bookkeeping("column", key)]
    is_one_answer = len(document.keys() & {"label", "text", "caption", "description", "class", "category"}) < 2
    return bool(
        has_target and (columns.candidates("question") or columns.candidates("image") or (is_one_answer and not others))
    )


def _with_picture(row: Any, picture: Path, reading: Reading) -> Any:
    """Adds the picture to a row, unless the row names its own."""
    cell = file_cell(picture)
    if not isinstance(row, dict) or any(map(Columns(row, reading.options.columns, {}).candidates, ("image", *cell))):
        return row
    return cell | row


def _orphans(
    own: Sequence[Path], used: set[Path], files: Sequence[Path], base: Path, reading: Reading
) -> Iterator[Record]:
    """Yields a fault for each file that is like the sidecars, and has no picture."""
    folders, suffix, read = {path.parent for path in own}, own[0].suffix.lower(), set(reading.files)
    orphan = RowError("missing image", "the file has no image of its name", "add the image, or remove the file")
    strays = {path.with_suffix(""): path for path in files if kind_named(path.suffix) in ("document", "video")}
    for path in files:
        is_alike = path.suffix.lower() == suffix and path.parent in folders and path not in used
        is_other = path in read or path.stem.lower() in _NOT_ANSWERS or is_bookkeeping("file", path.name)
        if is_alike and not is_other and not (split_kind(path.stem) and path.parent == base):
            reading.files.append(path)
            fault = orphan
            if stray := strays.get(path.with_suffix("")):
                cause = f"the file is of {stray.name}, and in a folder of pictures only they are read"
                fault = RowError("missing image", cause, "list every file in a metadata.csv, or keep each kind apart")
            yield Place(os.path.relpath(path, base)), fault

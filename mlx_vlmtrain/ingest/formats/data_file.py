"""Defines the three kinds of format, and the file that a format is handed."""

import codecs
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import chardet

from ...data.conversation import Place
from ...errors import InputError, RowError
from ...system import limits
from ..media_finder import MediaFinder
from ..source import ClassNames, Reading, Record, Table, Used
from ..splits import Splits
from ..values import too_large

_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_EVIDENCE = 64 * limits.MB  # the bytes that an encoding is told from, since the first accent may come late
_SAMPLED_FILES = 30  # the number of sidecar files that decide how all are read
_UNDECODED = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class FileFormat:
    """A file format holds many rows in one file, as CSV and COCO do."""

    read: "Callable[[DataFile], Iterable[Record] | None]"  # returns None for a file in another format
    suffixes: tuple[str, ...] = ()  # by which its files are found in a folder
    is_own_file: Callable[[Path], bool] = lambda path: False  # finds them where the suffix does not tell
    uniform: bool = True  # every row has the same columns
    is_sheet: bool = False  # its cells may once have been merged
    has_subsets: bool = False  # one file may hold several tables
    embeds_images: bool = False  # its rows usually hold their pictures, so a hub repository need not be fetched whole


@dataclass(frozen=True)
class RowFormat:
    """A row format is a tool's way of filling a table of any file format. Its rows are rewritten into usual columns."""

    fits: Callable[[Mapping[str, Any], Reading], bool]  # is asked about each of a table's first rows
    rewrite: Callable[[Iterable[Record], Table, Reading], Iterable[Record]]
    is_nested: bool = False  # a row holds lists of objects, which must not be taken for the rows of a JSON file


@dataclass(frozen=True)
class Sidecars:
    """This is what a SidecarFormat is shown of a folder that has a label file for each picture."""

    sample: list[str]  # the texts of some label files of the split that is being read
    paths: Sequence[Path]  # the label files of all splits
    files: Sequence[Path]  # everything in the folder
    unlabelled: int  # the number of the split's pictures that have no label file
    role: str | None  # "answer" or "boxes", if --columns named these files as that
    reading: Reading


@dataclass(frozen=True)
class SidecarReader:
    """A sidecar reader turns the text of one label file into its picture's rows. The picture is added afterwards."""

    holds: str  # what the files hold, for the data's description
    rows: Callable[[str], list[Any]]
    is_optional: bool = False  # a picture with no label file is read as having an empty one


@dataclass(frozen=True)
class SidecarFormat:
    """A sidecar format has a label file for each picture, with the picture's stem, as YOLO and Pascal VOC do."""

    suffix: str
    reader: Callable[[Sidecars], SidecarReader | None]  # returns None for files in another format
    # A file may describe the whole dataset. `config_splits` gets it, and the folder that places are named from.
    is_config: Callable[[Path], bool] = lambda path: False
    config_splits: Callable[[Path, Path, Reading], Splits] = lambda config, base, reading: {}
    # These get the folder's files. They return the stems that some list puts in each split, and all but the masks.
    listed_splits: Callable[[Sequence[Path], Reading], dict[str, set[str]]] = lambda files, reading: {}
    without_masks: Callable[[Sequence[Path]], Sequence[Path]] = lambda files: files


class DataFile:
    """A data file gives a format its first bytes, and its text in the encoding that is named or detected."""

    def __init__(self, path: Path, name: str, reading: Reading) -> None:
        self.path, self.name, self.reading = path, name, reading
        self.home = path.parent  # where its pictures are sought: for an unpacked copy, the original's folder
        self.is_nested_row: Callable[[Mapping[str, Any]], bool] = lambda row: False  # see `RowFormat.is_nested`
        # A format fills these in before it gives its first record.
        self.class_names: ClassNames = {}
        self.delimiter = ","
        with path.open("rb") as file:
            self.start = file.read(4096)
        reading.files.append(path)

    @cached_property
    def media(self) -> MediaFinder:
        """Finds the pictures that its cells could name, without recording anything."""
        return MediaFinder(self.home, self.name, self.reading.fork())

    @cached_property
    def encoding(self) -> str:
        """Returns the encoding that --encoding names, or else that chardet finds. A byte-order mark must agree."""
        given = self.reading.use(Used.ENCODING)
        if given and not self.start.startswith(_BYTE_ORDER_MARKS):
            return self._noted(codecs.lookup(given).name)
        with self.path.open("rb") as file:
            sample = file.read(min(self.path.stat().st_size, _EVIDENCE))
        era = chardet.EncodingEra.MODERN_WEB
        found = chardet.detect(sample, encoding_era=era, max_bytes=_EVIDENCE, compat_names=False)["encoding"]
        if found is None:
            fix = "save the data as JSONL, JSON, CSV, TSV or Parquet, or name its encoding with --encoding"
            raise InputError(f"{self.path} is not a text file. Fix: {fix}.")
        found = codecs.lookup(found).name
        if given and not found.startswith(codecs.lookup(given).name):
            raise InputError(f"{self.path} is marked as another encoding than {given}. Fix: leave out --encoding.")
        if not found.startswith(("utf", "ascii")):  # code pages are told apart only by the likelihood of their words
            words = (word[0][:30] for word in re.finditer(r"[^\s,;]+", sample.decode(found, "replace")))
            shown = " ".join(dict.fromkeys(islice((word for word in words if not word.isascii()), 8)))
            self.reading.unused_inputs.remark(
                f"{self.name} is not Unicode, and was read as {_name_of(found)}, which gives {shown!r}. If that is "
                "wrong, give --encoding, or save the data as UTF-8 ('CSV UTF-8' in Excel).",
                topic=found,
            )
        return self._noted(found)

    def _noted(self, encoding: str) -> str:
        if encoding in ("ascii", "utf-8", "utf-8-sig"):
            return "utf-8-sig"
        self.reading.note(f"read as {_name_of(encoding)}")
        return encoding

    def opening(self, characters: int) -> str:
        """Returns the start of the file's text."""
        with self.text() as text:
            return text.read(characters)

    def whole_text(self, most: int = limits.MAX_ROW_CHARS) -> str:
        """Returns the text of a file that belongs to one picture. A fault is a RowError, and costs only its row."""
        try:
            with self.text() as file:
                text = file.read(most + 1)
        except InputError:
            cause = f"{self.name} is not text in {self.reading.options.encoding or 'any usual encoding'}"
            raise RowError("invalid text", cause, "name its encoding with --encoding, or save it as UTF-8") from None
        if len(text) > most:
            raise too_large(f"{most:,} characters")
        check_decoded(text)
        return text.strip().strip("\x1a\ufeff").strip()

    @contextmanager
    def text(self) -> Iterator[TextIO]:
        """Opens the text, with every line end as a newline. Bytes that do not fit are left for `check_decoded`."""
        errors = "surrogatepass" if self.encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
        try:
            with self.path.open(encoding=self.encoding, errors=errors) as text:
                yield text
        except UnicodeError as error:
            fix = "name its encoding with --encoding, or save it as UTF-8"
            raise InputError(f"{self.path} is not valid text ({error}). Fix: {fix}.") from error

    def lines(self) -> Iterator[tuple[Place, str]]:
        """Yields each line with its place. A line past the limit raises, since finding its end could take any time."""
        with self.text() as text:
            for number, line in enumerate(iter(lambda: text.readline(limits.MAX_ROW_CHARS + 1), ""), 1):
                place = Place(self.name, number)
                check_row_length(len(line), place)
                yield place, line


def sample_texts(paths: Sequence[Path], reading: Reading) -> list[str]:
    """Returns the texts of a few of these files, evenly spaced. A faulty one is reported later, with its row."""
    texts = []
    for path in paths[:: len(paths) // _SAMPLED_FILES + 1]:
        with suppress(RowError):
            texts.append(DataFile(path, path.name, reading).whole_text())
    return texts


def _name_of(encoding: str) -> str:
    return encoding.upper().replace("CP125", "Windows-125")


def check_decoded(text: str) -> None:
    found = None if text.isascii() else _UNDECODED.search(text)
    if found:
        cause = f"the byte 0x{ord(found[0]) - 0xDC00:02X} does not fit the encoding in which the file is read"
        raise RowError("invalid text", cause, "retype that character, or name the file's encoding with --encoding")


def check_row_length(characters: int, place: Place) -> None:
    if characters > limits.MAX_ROW_CHARS:
        raise InputError(f"{place}: {too_large(f'{limits.MAX_ROW_CHARS // limits.MB} MB')}")

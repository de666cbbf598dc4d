"""Shows a multiple-choice row's options after its question, and turns an answer that is a number into a letter."""

import re
from collections.abc import Mapping
from dataclasses import replace
from string import ascii_uppercase
from typing import Any

from ...data.conversation import Conversation, Turn
from ...errors import InputError
from .. import values
from ..columns import Columns, plain
from ..source import Reading, Used

Options = dict[str, str]  # by letter

_ONE_OPTION = re.compile(r"(?:(?:option|choice|opt|op)_?([a-z]|\d{1,2})|([a-j]))")
_LETTERED = re.compile(r"\s*\(?([A-Za-z])[.):]\s*(.*)", re.DOTALL)
_NAMES_A_LETTER = re.compile(r"\W*([A-Za-z])(?:[.):].*)?\W*|.*answer(?: is|:)\W*([A-Z])\b.*", re.DOTALL)


class OptionColumns:
    """The options are in one column that lists them, or in a column each."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self._listed = columns.candidates("options")[:1]
        marks = {name: _ONE_OPTION.fullmatch(plain(name)) for name in columns.unused}
        order = sorted(((mark[1] or mark[2]).zfill(2), name) for name, mark in marks.items() if mark)
        self.names = self._listed or ([name for _, name in order] if len(order) > 1 else [])

    def of(self, row: Mapping[str, Any], turn: Turn) -> Options:
        """Returns the row's options, but only if its answer bears them out, since a car has `options` too."""
        options = _from_cell(row.get(self._listed[0])) if self._listed else _lettered([row[n] for n in self.names])
        answer = turn.text.strip()
        named = _NAMES_A_LETTER.fullmatch(answer)
        is_letter = named is not None and (named[1] or named[2]).upper() in options
        is_certain = "options" in self._columns.chosen or "choices" in plain(self.names[0]) or turn.is_stand_in
        is_place = answer.isdecimal() and len(answer) < 3 and int(answer) <= len(options)
        if len(options) < 2 or not (is_certain or is_letter or is_place or answer in options.values()):
            return {}
        self._columns.taken["options"] = self.names
        return options


def _from_cell(cell: Any) -> Options:
    if values.looks_like_list(cell) or (isinstance(cell, str) and cell.lstrip().startswith("{")):
        (cell,) = values.as_list(f"[{cell}]", "the options")
    if isinstance(cell, str):
        cell = re.split(
            r"\s*\n\s*" if "\n" in cell.strip() else r"\s*\|\s*" if "|" in cell else r"\s*;\s*", cell.strip()
        )
    if isinstance(cell, Mapping):
        cell = values.native(cell["text"]) if "text" in cell else list(cell.values())
    if not isinstance(cell, list):
        return {}
    return _lettered([item.get("text") if isinstance(item, Mapping) else item for item in cell])


def _lettered(items: list[Any]) -> Options:
    texts = [values.as_text(item, "an option").strip() for item in items]
    values.check_text("".join(texts))
    letters = [*ascii_uppercase, *(a + b for a in ascii_uppercase for b in ascii_uppercase)] if texts[26:] else None
    options = {letter: text for letter, text in zip(letters or ascii_uppercase, texts) if text}
    own = {letter: _LETTERED.fullmatch(text) for letter, text in options.items()}
    if all(match and match[1].upper() == letter for letter, match in own.items()):  # the data has lettered them
        return {letter: match[2] for letter, match in own.items() if match}
    return options


def with_options(row: Conversation, options: Options) -> Conversation:
    """Adds the options to the last question, unless it lists them already."""
    index = max(index for index, turn in enumerate(row.turns) if turn.role == "user")
    question = row.turns[index]
    if all(re.search(rf"(?<!\w){re.escape(text)}(?!\w)", question.text) for text in options.values()):
        is_lettered = re.search(r"(?<!\w)B[.):]", question.text)
        if is_lettered or row.turns[-1].text.strip() in options.values():
            return row
    lines = "".join(f"\n{letter}. {text}" for letter, text in options.items())
    *parts, last = question.parts
    shown = (*parts, last.rstrip() + lines) if isinstance(last, str) else (*parts, last, lines.lstrip())
    return replace(row, turns=(*row.turns[:index], replace(question, parts=shown), *row.turns[index + 1 :]))


def with_letters(rows: Mapping[int, tuple[Conversation, Options]], reading: Reading) -> dict[int, Conversation]:
    """Returns the rows with letters for answers, if all are numbers of options. Only all can tell if 1 is the first."""
    answers = {position: row.turns[-1].text.strip() for position, (row, _) in rows.items()}
    if not answers or not all(answer.isdecimal() and len(answer) < 4 for answer in answers.values()):
        return {}
    first = reading.use(Used.FIRST_OPTION)
    if first is None and all(answers[position] in options.values() for position, (_, options) in rows.items()):
        return {}  # the options are numbers themselves
    places = [(int(answers[position]), len(options)) for position, (_, options) in rows.items()]
    fitting = [start for start in (0, 1) if all(0 <= place - start < count for place, count in places)]
    if first not in fitting and (first is not None or len(fitting) != 1):
        row, _ = next(iter(rows.values()))
        doubt = "could count from 0 or from 1" if first is None and fitting else "do not all name one of the options"
        raise InputError(
            f"{row.where}: the answers are numbers, which {doubt}. "
            "Fix: give the right --first-option, 0 or 1, or write each answer as its letter or its text."
        )
    first = fitting[0] if first is None else first
    reading.note(f"answers count options from {first}, and are trained as letters")
    return {
        position: replace(row, turns=(*row.turns[:-1], _lettered_turn(row.turns[-1], list(options)[place - first])))
        for (position, (row, options)), (place, _) in zip(rows.items(), places)
    }


def _lettered_turn(turn: Turn, letter: str) -> Turn:
    return replace(turn, parts=(letter,))

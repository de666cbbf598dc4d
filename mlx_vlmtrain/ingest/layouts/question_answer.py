"""Reads rows with a column for the answer and usually one for the question, as tables, Alpaca and ms-swift have."""

from ...errors import RowError
from .. import values
from ..columns import Columns, listed, plain
from ..media_finder import MediaFinder
from ..source import Reading
from . import pairs
from .layout import Layout, Row, take_named_answer
from .messages import is_messages, read_answer, read_history, read_messages, unpacked, with_input
from .parts import Draft, draft


class QuestionAnswer(Layout):
    def __init__(self, columns: Columns, reading: Reading) -> None:
        self._answer = take_named_answer(columns) or pairs.take_chosen(columns) or columns.take("answer") or ""
        self._question = columns.take("question")
        self._input, self._history = columns.take("input"), columns.take("history")
        self.name = {
            ("instruction", "output"): "Alpaca",
            ("query", "response"): "ms-swift",
            ("prompt", "completion"): "prompt and completion",
        }.get((plain(self._question), plain(self._answer)), "columns")
        super().__init__(columns, reading)
        may_hold_prompt = "chosen" in columns.taken or plain(self._answer) == "chosen"
        if self._question is None and not may_hold_prompt and not reading.prompt():
            fix = 'give one for all rows, as in --prompt "Describe the image.", or name it with --columns question=NAME'
            raise RowError("no question", f"none of the columns ({listed(columns.names)}) is a question", fix)

    @staticmethod
    def fits(columns: Columns) -> bool:
        return bool(columns.candidates("answer") or columns.candidates("chosen"))

    def describe(self) -> str:
        asked = "--prompt" if self.options.prompt else self.options.trained_prompt and "the adapter's prompt"
        return super().describe() + (f", asking {asked}" if asked and not self._question else "")

    def drafts(self, row: Row, media: MediaFinder) -> tuple[list[Draft], list[str]]:
        drafts = read_history(row.get(self._history), media) if self._history else []
        replies, others = read_answer(self.answer_in(row, self._answer), self._answer, media)
        question = unpacked(row.get(self._question)) if self._question else None
        extra = row.get(self._input) if self._input else None
        if is_messages(question):
            return drafts + pairs.after(with_input(read_messages(question, media), extra), replies), others
        if pairs.holds_prompt(replies):
            return drafts + with_input(replies, extra), others
        if not values.is_blank(extra):
            texts = (values.as_text(question, "the question"), values.as_text(extra, "the input"))
            question = "\n".join(filter(None, texts))
        if values.is_blank(question) and not self.reading.prompt():
            raise RowError("no question", "the question is empty", "write it, or give one for such rows with --prompt")
        if isinstance(question, list) and len(question) > 1 and all(isinstance(item, str) for item in question):
            raise RowError("not text", f"the row has a list of {len(question)} questions", "give each its own row")
        return [*drafts, draft("user", question, media), *replies], others

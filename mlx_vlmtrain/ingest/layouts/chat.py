"""Reads rows with a column of messages, as TRL, OpenAI, LLaVA, ShareGPT and the_cauldron have them."""

from dataclasses import replace

from ..columns import Columns, plain
from ..media_finder import MediaFinder
from ..source import Reading
from . import pairs
from .layout import Layout, Row, take_named_answer
from .messages import read_answer, read_messages, with_input
from .parts import Draft


class Chat(Layout):
    def __init__(self, columns: Columns, reading: Reading) -> None:
        self._messages = columns.take("messages") or ""
        self._input = columns.take("input") if "input" in columns.chosen else None
        # A prompt in messages, with its answer in a column of its own.
        self._answer = take_named_answer(columns) or pairs.take_chosen(columns)
        # Beside messages that end with a question, it is what sampled answers are held against.
        self._references = columns.candidates("answer")[:1] if reading.options.sampled else []
        self.name = {"conversations": "ShareGPT conversations", "texts": "user/assistant pairs"}.get(
            plain(self._messages), "chat messages"
        )
        super().__init__(columns, reading)

    @staticmethod
    def fits(columns: Columns) -> bool:
        named = columns.chosen
        return bool(columns.candidates("messages")) and ("messages" in named or "question" not in named)

    def drafts(self, row: Row, media: MediaFinder) -> tuple[list[Draft], list[str]]:
        drafts = with_input(read_messages(row.get(self._messages), media), self._input and row.get(self._input))
        column = self._answer
        if not column and self._references and drafts and drafts[-1].role == "user":
            column, self.columns.taken["answer"] = self._references[0], self._references
        if not column:
            return drafts, []
        if self.options.sampled:
            drafts = [replace(draft, context_only=True) for draft in drafts]
        replies, others = read_answer(self.answer_in(row, column), column, media)
        if "chosen" in self.columns.taken and drafts and drafts[-1].parts == replies[-1].parts:
            drafts.pop()  # the messages already end with the chosen answer
        return pairs.after(drafts, replies), others

"""What the columns of a row mean. To add a layout, write a subclass of RowLayout and list it in LAYOUTS."""

from pathlib import Path

from ...errors import RowError
from . import pairs, values
from .columns import Columns, listed, plain
from .detection import Detection
from .messages import Draft, draft, is_messages, read_answer, read_history, read_messages, unpacked
from .row_layout import Row, RowLayout
from .source import ReadOptions


def _take_chosen(columns: Columns) -> str | None:
    """Beside a rejected answer, `chosen` outranks every other answer. Alone, it is only a last resort."""
    if "answer" in columns.chosen or plain(columns.chosen.get("messages")) == "chosen":
        return None
    supervised = columns.candidates("messages") or columns.candidates("answer")
    return columns.take("chosen") if columns.candidates("rejected") or not supervised else None


class Chat(RowLayout):
    """A column of messages: TRL, OpenAI, LLaVA, ShareGPT, the_cauldron."""

    def __init__(self, columns: Columns, options: ReadOptions) -> None:
        self._messages = columns.take("messages") or ""
        # A prompt in messages, with its answer in a column of its own.
        self._answer = columns.take("answer") if "answer" in columns.chosen else _take_chosen(columns)
        self.name = {"conversations": "ShareGPT conversations", "texts": "user/assistant pairs"}.get(
            plain(self._messages), "chat messages"
        )
        super().__init__(columns, options)

    @staticmethod
    def fits(columns: Columns) -> bool:
        named = columns.chosen
        return bool(columns.candidates("messages")) and ("messages" in named or "question" not in named)

    def drafts(self, row: Row, root: Path | None) -> tuple[list[Draft], list[str]]:
        drafts = read_messages(row.get(self._messages), root)
        if not self._answer:
            return drafts, []
        replies, others = read_answer(row.get(self._answer), self._answer, root)
        if "chosen" in self.columns.taken and drafts and drafts[-1].parts == replies[-1].parts:
            drafts.pop()  # the messages already end with the chosen answer
        return pairs.after(drafts, replies), others


class QuestionAnswer(RowLayout):
    """A column for the answer and usually one for the question: tables, Alpaca, ms-swift, prompt/completion."""

    def __init__(self, columns: Columns, options: ReadOptions) -> None:
        self._answer = _take_chosen(columns) or columns.take("answer") or ""
        self._question = columns.take("question")
        self._input, self._history, self._reasoning = map(columns.take, ("input", "history", "reasoning"))
        self.name = {
            ("instruction", "output"): "Alpaca",
            ("query", "response"): "ms-swift",
            ("prompt", "completion"): "prompt and completion",
        }.get((plain(self._question), plain(self._answer)), "columns")
        super().__init__(columns, options)
        may_hold_prompt = "chosen" in columns.taken or plain(self._answer) == "chosen"
        if self._question is None and not options.prompt and not may_hold_prompt:
            fix = 'give one for all rows, as in --prompt "Describe the image.", or name it with --columns question=NAME'
            raise RowError("no question", f"none of the columns ({listed(columns.names)}) is a question", fix)

    @staticmethod
    def fits(columns: Columns) -> bool:
        return bool(columns.candidates("answer") or columns.candidates("chosen"))

    def describe(self) -> str:
        return super().describe() + ("" if self._question or not self.options.prompt else ", asking --prompt")

    def drafts(self, row: Row, root: Path | None) -> tuple[list[Draft], list[str]]:
        drafts = read_history(row.get(self._history), root) if self._history else []
        replies, others = read_answer(row.get(self._answer), self._answer, root)
        if self._reasoning and replies:
            replies[-1].reasoning = values.as_text(row.get(self._reasoning), "the reasoning")
        question = row.get(self._question) if self._question else None
        if is_messages(question := unpacked(question)):
            return drafts + pairs.after(read_messages(question, root), replies), others
        if pairs.holds_prompt(replies):
            return drafts + replies, others
        if self._input and not values.is_blank(extra := row.get(self._input)):
            texts = (values.as_text(question, "the question"), values.as_text(extra, "the input"))
            question = "\n".join(filter(None, texts))
        if values.is_blank(question) and not self.options.prompt and replies:
            raise RowError("no question", "the question is empty", "write it, or give one for such rows with --prompt")
        if isinstance(question, list) and len(question) > 1 and all(isinstance(item, str) for item in question):
            raise RowError("not text", f"the row has a list of {len(question)} questions", "give each its own row")
        return [*drafts, draft("user", question, root), *replies], others


LAYOUTS: tuple[type[RowLayout], ...] = (Detection, Chat, QuestionAnswer)  # the first that fits is used


def choose_layout(columns: Columns, options: ReadOptions) -> RowLayout:
    for layout in LAYOUTS:
        if layout.fits(columns):
            return layout(columns, options)
    cause = f"none of the columns ({listed(columns.names)}) holds messages or an answer"
    raise RowError("no answer", cause, "name them, as in --columns image=NAME question=NAME answer=NAME")

"""Layouts turn a record into a conversation. To add one, write a subclass of Layout, and list it here."""

from ...errors import RowError
from ..columns import Columns, listed
from ..source import Reading
from .chat import Chat
from .detection import Detection
from .layout import Layout
from .question_answer import QuestionAnswer

LAYOUTS: tuple[type[Layout], ...] = (Detection, Chat, QuestionAnswer)  # the first that fits is used


def choose_layout(columns: Columns, reading: Reading) -> Layout:
    for layout in LAYOUTS:
        if layout.fits(columns):
            return layout(columns, reading)
    if not reading.options.needs_answers and any(map(columns.candidates, ("image", "video", "question"))):
        return QuestionAnswer(columns, reading)
    if not reading.options.needs_answers:
        cause = f"none of the columns ({listed(columns.names)}) holds a picture or a question"
        raise RowError("no question", cause, "name them, as in --columns image=NAME question=NAME")
    cause = f"none of the columns ({listed(columns.names)}) holds messages or an answer"
    raise RowError("no answer", cause, "name them, as in --columns image=NAME question=NAME answer=NAME")

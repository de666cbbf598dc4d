"""Layouts turn a record into a conversation. To add one, write a subclass of Layout, and give it a line in LAYOUTS."""

from ...errors import RowError
from ..columns import Columns, listed
from ..source import Reading
from .chat import Chat
from .detection import Detection
from .layout import Layout
from .question_answer import QuestionAnswer

LAYOUTS: tuple[type[Layout], ...] = (  # the first that fits is used
    Detection,
    Chat,
    QuestionAnswer,
)


def fitting_layout(columns: Columns) -> type[Layout] | None:
    return next((layout for layout in LAYOUTS if layout.fits(columns)), None)


def choose_layout(columns: Columns, reading: Reading) -> Layout:
    """Returns the layout for rows with these columns. Where answers are optional, a picture or a question will do."""
    if layout := fitting_layout(columns):
        return layout(columns, reading)
    if not reading.options.needs_answers and any(map(columns.candidates, ("image", "video", "question"))):
        return QuestionAnswer(columns, reading)
    if not reading.options.needs_answers:
        cause = f"none of the columns ({listed(columns.names)}) holds a picture or a question"
        raise RowError("no question", cause, "name them, as in --columns image=NAME question=NAME")
    cause = f"none of the columns ({listed(columns.names)}) holds messages or an answer"
    raise RowError("no answer", cause, "name them, as in --columns image=NAME question=NAME answer=NAME")

"""From rows to their results, in order and with flat memory. A row that cannot be used gives its cause."""

from collections import abc
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice
from typing import Any

from ..data.conversation import BadRow
from ..data.grounding import read_boxes, with_boxes
from ..errors import InputError, RowError
from ..inference.engine import Engine
from ..inference.generator import Answer, Generator, Question
from ..ingest.questions import Row
from ..preprocessing.prepare import Inspect, Inspected
from ..system.console import counted, duration, progress, say
from ..system.journal import Journal
from .forecast import Forecast

Result = dict[str, Any]

ROWS_A_ROUND = 256  # whose prompts are held at once. The last answers of a round have the device to themselves


class Predictor:
    def __init__(self, generator: Generator, thinking: bool, reads_boxes: bool, inspect: Inspect) -> None:
        self._generator, self._thinking, self._reads_boxes, self._inspect = generator, thinking, reads_boxes, inspect

    def results(self, engine: Engine, rows: Sequence[Row], journal: Journal) -> Iterator[Result]:
        kept = min(journal.get("answers") or 0, len(rows))
        if kept:
            say(f"Continuing: {counted(kept, 'answer')} from before.")
        forecast = Forecast(len(rows) - kept)
        layout = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}{postfix}]"
        with (
            closing(self._questions(engine, rows)) as questions,
            progress(total=len(rows), desc="Answering", bar_format=layout, leave=False) as bar,
        ):
            while round_rows := list(islice(questions, ROWS_A_ROUND)):
                for result in self._round(engine, round_rows, journal, forecast):
                    left = forecast.seconds_left()
                    bar.set_postfix_str("" if left is None else f"about {duration(left)} left", refresh=False)
                    bar.update()
                    yield result

    def _round(
        self, engine: Engine, rows: list[tuple[Row, Question | RowError | BadRow]], journal: Journal, forecast: Forecast
    ) -> Iterator[Result]:
        questions = {question.key: question for _, question in rows if isinstance(question, Question)}
        new = [question for key, question in questions.items() if not journal.get(key)]
        with closing(self._generator.answers(engine, new, forecast.token)) as answers:
            for row, question in rows:
                if not isinstance(question, Question):
                    yield describe_row(row) | {"error": f"{question.cause}. Fix: {question.fix}."}
                    continue
                while not journal.get(question.key):  # later rows may end first
                    index, answer = next(answers)
                    journal.put(new[index].key, answer)
                    journal.put("answers", (journal.get("answers") or 0) + 1)
                    forecast.answer()
                yield describe_row(row) | self._fields(question, Answer(*journal.get(question.key)))

    def _questions(
        self, engine: Engine, rows: Sequence[Row]
    ) -> abc.Generator[tuple[Row, Question | RowError | BadRow], None, None]:
        for row, found in zip(rows, self._inspect(rows)):
            try:
                yield row, self._question(engine, found) if isinstance(found, Inspected) else found
            except RowError as error:
                yield row, error

    def _question(self, engine: Engine, found: Inspected) -> Question:
        example_builder, (row, infos) = self._generator.example_builder, found.sound()
        placed = example_builder.placed(row.turns, infos)
        turns = with_boxes(row, placed, example_builder.image_processor).turns[:-1]
        question = self._generator.question(row.where, turns, placed, self._thinking)
        if len(placed) > 1 and any(image.is_page for image in placed):  # one long document must not stop the rest
            try:
                self._generator.require_room_for(engine, question)
            except InputError as error:
                raise RowError("too long", str(error).rstrip("."), "do that, or give --per-page") from None
        return question

    def _fields(self, question: Question, answer: Answer) -> Result:
        fields = {"answer": answer.text, "confidence": float(f"{answer.confidence:.6g}"), "truncated": answer.truncated}
        if not self._reads_boxes or len(question.images) != 1:
            return fields
        (image,) = question.images
        sides = (image.info.stored_size or (image.info.width, image.info.height)) * 2
        boxes = [
            {"label": box.label, "bbox": [round(value * side, 1) for value, side in zip(box.corners, sides)]}
            for box in read_boxes(answer.text, image, self._generator.example_builder.image_processor)
        ]
        return fields | {"boxes": boxes}


def describe_row(row: Row) -> Result:
    if isinstance(row, BadRow):
        return {"where": str(row.where), "images": []}
    question = next(turn.text for turn in reversed(row.turns) if turn.role == "user")
    own_id = next(({"id": value} for name, value in row.fields.items() if name.strip().casefold() == "id"), {})
    return {"where": str(row.where), "images": [image.name for image in row.images], **own_id, "question": question}

"""Decides what is asked of each picture, and whether its answer is a class, a form of fields or free text."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ..adapters.adapter_file import AdapterMetadata
from ..errors import InputError
from ..inference.constraints import OutputConstraint
from ..ingest.listing import composed
from ..ingest.values import check_text
from ..preprocessing.answer_forms import common_schema
from ..preprocessing.splits import is_class_name
from .forms import Form

QUESTIONS = {"classes": "Which kind is this?", "fields": "Read this into JSON.", "text": "Describe this picture."}


@dataclass(frozen=True)
class Task:
    kind: str  # one of QUESTIONS
    question: str
    classes: Sequence[str] = ()  # in the order of their keys
    schema: dict[str, Any] | None = None
    is_strict: bool = False  # the schema is the user's own
    renames: Sequence[Sequence[str]] = ()  # each old name and its new one, in the order in which they were given

    @cached_property
    def form(self) -> Form | None:
        return Form(self.schema, self.is_strict) if self.kind == "fields" and self.schema else None

    def with_classes(self, names: Collection[str]) -> "Task":
        """Adds the classes that it lacks, after those that have their keys already."""
        new = sorted(set(names).difference(self.classes)) if self.kind == "classes" else []
        return replace(self, classes=[*self.classes, *new]) if new else self

    def renamed(self, name: str, since: int = 0) -> str:
        """Returns what a class is called now, which had this name after the first `since` renames."""
        for old, new in self.renames[since:]:
            name = new if name == old else name
        return name

    def checked(self, answer: str) -> str:
        """Returns a typed answer as it is stored, or refuses it."""
        answer = composed(answer.replace("\r\n", "\n").strip())
        check_text(answer)
        if not answer:
            raise InputError("The answer is blank. Write one, or skip this picture.")
        if self.kind == "classes" and not is_class_name(answer):
            raise InputError("A class's name is one line of up to 60 characters, which does not start with a bracket.")
        return self.form.checked(answer) if self.form else answer


def schema_of(names: Sequence[str]) -> dict[str, Any]:
    """Returns the schema of fields that are all text, or blank."""
    if not names:
        raise InputError("There are no fields. Name them, as in: shop, date, total.")
    fields = {name: {"type": ["string", "null"]} for name in names}
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


def choose_task(
    prompt: str | None,
    given: OutputConstraint,
    stored: Task | None,
    metadata: AdapterMetadata,
    questions: Sequence[str],
    answers: Sequence[str],
    guesses: Sequence[str],
    are_classes: bool,
) -> Task:
    """Takes each part from the flags, or else from the last time, the adapter, or the labels that exist.

    `questions` are those of the labels file's rows, or else of the data's. `guesses` are unchecked answers.
    """
    asked = [question for question, _ in Counter(filter(None, questions)).most_common(1)]
    question = prompt or next(iter(asked), None) or (stored and stored.question) or metadata.question
    if stored is None and question == metadata.question and (metadata.schema or metadata.classes or metadata.choices):
        classes = metadata.choices or metadata.classes
        stored = Task("fields" if metadata.schema else "classes", "", sorted(classes), metadata.schema)
    task = stored or _task_of([*answers, *guesses], are_classes, is_tuned=bool(metadata.question))
    if given.schema:
        task = replace(task, kind="fields", schema=given.schema, is_strict=True)
    elif given.choices:
        names = (name if name in task.classes else task.renamed(name) for name in map(composed, given.choices))
        task = replace(task, kind="classes", classes=list(dict.fromkeys([*filter(None, names), *task.classes])))
    require_fit(task.kind, answers if given.schema or given.choices else ())
    return replace(task, question=(question or QUESTIONS[task.kind]).strip()).with_classes(answers)


def require_fit(kind: str, answers: Sequence[str]) -> None:
    for answer in answers:
        if not {"classes": is_class_name(answer), "fields": answer.startswith(("{", "[", "`"))}.get(kind, True):
            raise InputError(f"There are labels such as {answer[:60]!r}, which are not {kind}. Give another --labels.")


def _task_of(answers: Sequence[str], are_classes: bool, is_tuned: bool) -> Task:
    if schema := common_schema([*answers, *answers]):  # twice, so that a key which only one has is a field too
        return Task("fields", "", schema=schema)
    recur = len(set(answers)) <= len(answers) / 2 and all(map(is_class_name, answers))
    is_classes = are_classes or (recur and (answers or not is_tuned))
    return Task("classes", "").with_classes(answers) if is_classes else Task("text", "")

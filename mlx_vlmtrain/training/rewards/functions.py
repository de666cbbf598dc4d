"""Calls users' reward functions as TRL does, or as ms-swift, EasyR1 or verl does if they were written for it."""

import asyncio
import copy
import importlib.util
import inspect
import math
import reprlib
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from functools import cache
from numbers import Real
from pathlib import Path
from typing import Any

from ...data.conversation import Conversation, Turn
from ...errors import InputError
from ...ingest.columns import listed
from ...media.image_sources import Video
from .base import Answers, RewardError
from .sibling_modules import SiblingModules

Function = Callable[..., Any]
# These hold a `compute_score`'s answer: EasyR1's, its earlier ones, and verl's. A plural takes a whole group.
_ANSWER_ARGUMENTS = ("reward_input", "predict", "predict_str", "solution_str")
_SCORE_KEYS = ("overall", "score")  # EasyR1's and verl's


def name_of(function: str | Function) -> str:
    if isinstance(function, str):
        return function
    function = getattr(function, "func", function)  # of a partial
    return getattr(function, "__name__", type(function).__name__)


def functions_in(path: Path, siblings: SiblingModules) -> dict[str, Function]:
    """Runs the user's file, and returns what can be called in it, by name."""
    spec = importlib.util.spec_from_file_location(f"_rewards_{path.stem}", path)
    if not (path.is_file() and spec and spec.loader):
        raise InputError(f"--reward-functions-file {path} is not a Python file. Give one that ends with .py.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        with siblings.importable():  # never from stale bytecode, since users edit it
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        fix = "Install that module, or remove its import" if isinstance(error, ModuleNotFoundError) else "Correct it"
        raise InputError(f"--reward-functions-file {path} cannot be run: {_described(error)}. {fix}.") from error
    found = {name: value for name, value in vars(module).items() if callable(value)}
    return {name: value for name, value in found.items() if not inspect.isclass(value) or _takes_completions(value)}


def rewards_among(functions: Mapping[str, Function]) -> list[str]:
    """Returns those that take `completions`, whether the file defines them, makes them or imports them.

    A class or a `compute_score` counts only in a file that has no such function, which may well be its wrapper.
    """
    takers = [name for name, function in functions.items() if not name.startswith("_") and _takes_completions(function)]
    plain = [name for name in takers if not inspect.isclass(functions[name])]
    scorer = ["compute_score"] if answer_argument(_parameters(functions.get("compute_score"))) else []
    return plain or takers + scorer


def _takes_completions(function: Function) -> bool:
    if inspect.isclass(function):
        return not inspect.isabstract(function) and "completions" in _parameters(function.__call__)
    return "completions" in _parameters(function)


def _parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):  # some that are written in C have no signature
        return {}


class RewardFunction:
    def __init__(self, name: str, function: Function, columns: Sequence[str], siblings: SiblingModules | None) -> None:
        """`columns` are those of all the rows. A row that lacks one gives None. A class is called as in ms-swift."""
        self.name, self._columns, self._is_class = name, columns, inspect.isclass(function)
        self._imports = siblings.importable if siblings else nullcontext
        self._function = self._instance_of(function) if self._is_class else function
        parameters = _parameters(self._function)
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        self._taken = None if takes_any else set(parameters)
        self._answer_argument = answer_argument(parameters)

    def __call__(self, answers: Answers) -> list[float | None]:
        row, argument = answers.example.conversation, self._answer_argument
        cells = {name: row.fields.get(name) for name in self._columns}
        if cells.get("answer") is None:  # wherever the row has its reference
            cells["answer"] = row.turns[-1].text if row.is_answered else None
        if argument:
            results = [self._call(copy.deepcopy(given), answers) for given in calls_for(argument, answers, cells)]
            result = results[0] if argument.endswith("s") else results
            result = [score_in(own, answers) for own in result] if isinstance(result, list | tuple) else result
        else:
            result = self._call(self._arguments(answers, cells), answers)
        numbers = _numbers(result)
        if numbers is None or len(numbers) != len(answers.texts):
            wanted = (
                "a finite number, or a dict with one as overall or score,"
                if argument
                else "a list with a finite number, or None,"
            )
            raise RewardError(
                f"The reward {self.name} returned {reprlib.repr(result)} for the {len(answers.texts)} answers to "
                f"{row.where}. It must return {wanted} for each."
            )
        return numbers

    def what_it_gets(self, row: Conversation) -> str:
        """Returns a sentence on the form that the answers to this row come in."""
        if self._answer_argument:
            return f"It gets the answers' texts in `{self._answer_argument}`, and the reference as `ground_truth`."
        if self._gets_messages(row):
            return (
                "For these rows `completions` are lists of messages, as in TRL, and not texts: an answer's text is "
                'completion[0]["content"].'
            )
        return "For these rows `completions` are texts, and not lists of messages."

    def _gets_messages(self, row: Conversation) -> bool:
        return row.is_chat and not self._is_class

    def _instance_of(self, kind: Function) -> Function:
        try:
            with self._imports():
                return kind()
        except (Exception, SystemExit) as error:
            raise InputError(
                f"The reward {self.name} is a class, and making one with no arguments fails: {_described(error)}. "
                "Give its arguments defaults. If it is no reward, name those that are with --reward-functions."
            ) from error

    def _call(self, given: Mapping[str, Any], answers: Answers) -> Any:
        arguments = {name: value for name, value in given.items() if self._taken is None or name in self._taken}
        try:
            inspect.signature(self._function).bind(**arguments)
        except TypeError as error:
            offered = listed(name for name in given if name not in ("trainer_state", "log_metric", "log_extra"))
            other = "give it a default" if self._answer_argument else "add a column of its name to the data"
            raise InputError(  # at the trial, since every row gives the same arguments
                f"The reward {self.name} cannot be called ({error}). It can take {offered}. Drop that argument, or "
                f"{other}. If it is no reward, name those that are with --reward-functions."
            ) from None
        try:
            with self._imports():
                result = self._function(**arguments)
                if inspect.iscoroutine(result):
                    result = asyncio.run_coroutine_threadsafe(result, _event_loop()).result()
                return result
        except (Exception, SystemExit) as error:
            raise RewardError(
                f"The reward {self.name} failed on {answers.example.conversation.where}, with the answers "
                f"{reprlib.repr(list(answers.texts))}: {_described(error)}."
            ) from error

    def _arguments(self, answers: Answers, cells: Mapping[str, Any]) -> dict[str, Any]:
        row, texts = answers.example.conversation, answers.texts
        given = {
            name: [copy.deepcopy(cell) for _ in texts] for name, cell in {**cells, "prompts": _prompt(row)}.items()
        }
        turns = [{"role": "assistant", "content": text} for text in texts]
        if self._is_class:  # ms-swift's own two, whose messages end with the answer
            given["messages"] = [
                [*({"role": own.role, "content": own.text} for own in row.turns[:-1]), turn] for turn in turns
            ]
            given["response_token_ids"] = [list(tokens) for tokens in answers.tokens]
        return given | {
            "completions": [[turn] for turn in turns] if self._gets_messages(row) else list(texts),
            "completion_ids": [list(tokens) for tokens in answers.tokens],
            "trainer_state": answers.trainer_state,
            "log_metric": lambda name, value: answers.metrics.setdefault(str(name), []).append(float(value)),
            "log_extra": lambda column, values: answers.extras.update({str(column): list(values)}),
        }


def _prompt(row: Conversation) -> str | list[dict[str, Any]]:
    def content(turn: Turn) -> Any:
        parts = [
            {"type": "text", "text": part}
            if isinstance(part, str)
            else {"type": "video" if isinstance(part, Video) else "image"}
            for part in turn.parts
        ]
        return parts if turn.images else turn.text

    turns = row.turns[:-1]
    return [{"role": turn.role, "content": content(turn)} for turn in turns] if row.is_chat else turns[-1].text


def _numbers(result: Any) -> list[float | None] | None:
    """Returns the result as a list of finite numbers and Nones, or None if it is anything else."""
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple) or any(isinstance(value, str | bytes) for value in values):
        return None
    try:
        numbers = [None if value is None else float(value) for value in values]
    except (TypeError, ValueError, OverflowError):
        return None
    return numbers if all(number is None or math.isfinite(number) for number in numbers) else None


def _described(error: BaseException) -> str:
    """Describes an error, with the line of the user's own code that it came through."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    frames = [frame for frame in frames if "concurrent" not in Path(frame.filename).parts]
    place = f" (at {Path(frames[0].filename).name}:{frames[0].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Returns one loop for all calls, since clients stay tied to one. It has a thread, since a notebook's is busy."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True, name="rewards").start()
    return loop


def answer_argument(parameters: Collection[str]) -> str | None:
    """Returns the parameter that takes the answers, if these are the parameters of a `compute_score`."""
    found = (name for name in parameters if name.removesuffix("s") in _ANSWER_ARGUMENTS)
    return None if "completions" in parameters else next(found, None)


def calls_for(argument: str, answers: Answers, cells: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns the arguments of one call for each answer, or of one for them all if `argument` is a plural."""
    rule = cells.get("reward_model")  # where verl's rows have their reference
    truths = (rule.get("ground_truth") if isinstance(rule, Mapping) else None, cells.get("ground_truth"))
    truth = next((value for value in truths if value is not None), cells["answer"])
    shared = {
        "ground_truth": truth,
        "data_source": cells.get("data_source"),
        "extra_info": cells.get("extra_info") or {},
    }
    name, calls = argument.removesuffix("s"), []
    for text, tokens in zip(answers.texts, answers.tokens):
        whole = {"response": text, "response_length": len(tokens), "ground_truth": truth}
        calls.append({name: whole if name == "reward_input" else text, **shared})
    return calls if name == argument else [{f"{key}s": [call[key] for call in calls] for key in calls[0]}]


def score_in(result: Any, answers: Answers) -> Any:
    """Returns one answer's score. The other numbers of a dict are logged."""
    key = next((key for key in _SCORE_KEYS if key in result), None) if isinstance(result, Mapping) else None
    if key is None:
        return result
    for name, value in result.items():
        if name != key and isinstance(value, Real):
            answers.metrics.setdefault(str(name), []).append(float(value))
    return result[key]

"""Users' reward functions, called as TRL calls them."""

import asyncio
import copy
import importlib.util
import inspect
import math
import reprlib
import sys
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import Any

from ...data.conversation import Conversation, Turn
from ...data.media.videos import Video
from ...data.readers.columns import listed
from ...errors import InputError
from .neighbours import Neighbours
from .reward import Answers, RewardFault

Function = Callable[..., Any]


def name_of(function: str | Function) -> str:
    if isinstance(function, str):
        return function
    function = getattr(function, "func", function)  # of a partial
    return getattr(function, "__name__", type(function).__name__)


def functions_in(path: Path, neighbours: Neighbours) -> dict[str, Function]:
    """Runs the file."""
    spec = importlib.util.spec_from_file_location(f"_rewards_{path.stem}", path)
    if not (path.is_file() and spec and spec.loader):
        raise InputError(f"--reward-functions-file {path} is not a Python file. Give one that ends with .py.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        with neighbours.importable():  # never from stale bytecode, since users edit it
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise InputError(f"--reward-functions-file {path} cannot be run: {_described(error)}. Correct it.") from error
    return {name: value for name, value in vars(module).items() if callable(value) and not inspect.isclass(value)}


def rewards_among(functions: Mapping[str, Function]) -> list[str]:
    """Those that take `completions`, whether the file defines them, makes them or imports them."""
    return [name for name, function in functions.items() if not name.startswith("_") and _takes_completions(function)]


def _takes_completions(function: Function) -> bool:
    try:
        return "completions" in inspect.signature(function).parameters
    except (TypeError, ValueError):  # some that are written in C have no signature
        return False


class UsersFunction:
    def __init__(self, name: str, function: Function, columns: Sequence[str], neighbours: Neighbours | None) -> None:
        """`columns` are those of all the rows. A row that lacks one gives None."""
        self.name, self._function, self._columns = name, function, columns
        self._imports = neighbours.importable if neighbours else nullcontext
        parameters = inspect.signature(function).parameters.values()
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        self._taken = None if takes_any else {parameter.name for parameter in parameters}

    def __call__(self, answers: Answers) -> list[float | None]:
        where, given = answers.example.conversation.where, self._arguments(answers)
        arguments = {name: value for name, value in given.items() if self._taken is None or name in self._taken}
        try:
            inspect.signature(self._function).bind(**arguments)
        except TypeError as error:
            offered = listed(name for name in given if name not in ("trainer_state", "log_metric", "log_extra"))
            raise InputError(  # at the trial, since every row gives the same arguments
                f"The reward {self.name} cannot be called ({error}). It can take {offered}. Drop that argument, or "
                "add a column of its name to the data. If it is no reward, name those that are with --reward-functions."
            ) from None
        try:
            with self._imports():
                result = self._function(**arguments)
                if inspect.iscoroutine(result):
                    result = asyncio.run_coroutine_threadsafe(result, _event_loop()).result()
        except (Exception, SystemExit) as error:
            raise RewardFault(
                f"The reward {self.name} failed on {where}, with the answers {reprlib.repr(list(answers.texts))}: "
                f"{_described(error)}."
            ) from error
        numbers = _numbers(result)
        if numbers is None or len(numbers) != len(answers.texts):
            raise RewardFault(
                f"The reward {self.name} returned {reprlib.repr(result)} for the {len(answers.texts)} answers to "
                f"{where}. It must return a list with a finite number, or None, for each."
            )
        return numbers

    def _arguments(self, answers: Answers) -> dict[str, Any]:
        row, count = answers.example.conversation, len(answers.texts)
        cells = {name: row.fields.get(name) for name in self._columns}
        if cells.get("answer") is None:  # wherever the row has its reference
            cells["answer"] = row.turns[-1].text if row.is_answered else None
        cells["prompts"] = _prompt(row)
        texts = answers.texts
        return {name: [copy.deepcopy(cell) for _ in range(count)] for name, cell in cells.items()} | {
            "completions": [[{"role": "assistant", "content": text}] for text in texts] if row.is_chat else list(texts),
            "completion_ids": [list(tokens) for tokens in answers.tokens],
            "trainer_state": answers.stage,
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
    """None if it is anything but a list of finite numbers and Nones."""
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple) or any(isinstance(value, str | bytes) for value in values):
        return None
    try:
        numbers = [None if value is None else float(value) for value in values]
    except (TypeError, ValueError, OverflowError):
        return None
    return numbers if all(number is None or math.isfinite(number) for number in numbers) else None


def _described(error: BaseException) -> str:
    """With the line of the user's own code that it came through."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    frames = [frame for frame in frames if "concurrent" not in Path(frame.filename).parts]
    place = f" (at {Path(frames[0].filename).name}:{frames[0].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, since clients stay tied to a loop, and in a thread, since a notebook's own is running."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True, name="rewards").start()
    return loop

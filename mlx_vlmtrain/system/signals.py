"""Handles requests to stop: Ctrl-C or a notebook's interrupt, SIGTERM, and the hang-up of a terminal or SSH link.

While a run trains, a signal is only noted (`deferred`). Work that can be abandoned with no loss is marked `stoppable`,
and ends at its next `stop_point`, such as the start of a micro-batch. Then the run saves.
"""

import signal
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from .console import say

_received: ContextVar[Collection[int]] = ContextVar("received", default=())
_is_stoppable = ContextVar("is_stoppable", default=False)


class StopRequested(BaseException):
    """A deferred signal has ended some work. Like KeyboardInterrupt, it passes through `except Exception`."""


@contextmanager
def handled_by(handler: Callable[[int, Any], Any]) -> Iterator[None]:
    """Gives SIGINT, SIGTERM and SIGHUP to `handler`. On any thread but the main one, this does nothing."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup it is ignored, and must stay so
        numbers.append(signal.SIGHUP)
    on_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in numbers if on_main_thread}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, signal.SIG_DFL if previous is None else previous)  # None: it was set outside Python


@contextmanager
def deferred() -> Iterator[Collection[int]]:
    """Notes signals in the collection that it yields, and does not act on them. A second Ctrl-C is raised."""
    received: set[int] = set()

    def handle(number: int, _: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        if not received:
            with suppress(RuntimeError):  # the signal came in the middle of another write to stderr
                say("Stopping as soon as the run can be saved. A second Ctrl-C stops at once, without saving.")
        received.add(number)

    with handled_by(handle), ExitStack() as undo:
        undo.callback(_received.reset, _received.set(received))
        yield received


def stop_requested() -> bool:
    return bool(_received.get())


@contextmanager
def stoppable(enabled: bool = True) -> Iterator[None]:
    """Lets a deferred signal end the block at a `stop_point`. The caller then has to ask whether one came."""
    token = _is_stoppable.set(enabled)
    try:
        with suppress(StopRequested):
            yield
    finally:
        _is_stoppable.reset(token)


def stop_point() -> None:
    if _is_stoppable.get() and stop_requested():
        raise StopRequested

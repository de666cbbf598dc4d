"""Requests to stop: Ctrl-C or a notebook's interrupt, SIGTERM, and the hang-up of a closed terminal or SSH link."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from .console import say


@contextmanager
def handled_by(handler: Callable[[int, Any], Any]) -> Iterator[None]:
    """Python gives signals to the main thread alone, so on any other this changes nothing."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as nohup leaves it
        numbers.append(signal.SIGHUP)
    on_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in numbers if on_main_thread}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, signal.SIG_DFL if previous is None else previous)  # None: it was set outside Python


@contextmanager
def deferred() -> Iterator[Callable[[], bool]]:
    """Yields a test of whether a stop was asked for, so work can end where it is safe. A second Ctrl-C is raised."""
    received: set[int] = set()

    def handle(number: int, _: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        if not received:
            with suppress(RuntimeError):  # the signal came in the middle of another write to stderr
                say("Stopping as soon as the run can be saved. A second Ctrl-C stops at once, without saving.")
        received.add(number)

    with handled_by(handle):
        yield lambda: bool(received)

"""Runs the model in a process of its own, so that the page answers at once whatever the model is doing.

The child is started as a command. `multiprocessing` would import the user's script again, or fork a process that may
have used Metal.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from ..errors import TrainingError

PATIENCE = 60  # seconds that a child has to save its run in, once it is told to stop


class Child:
    """Runs the `serve` of `module`, which calls `parent()`. Each line that it prints goes to `on_line`."""

    def __init__(self, module: str, on_line: Callable[[str], None]) -> None:
        ours, theirs = socket.socketpair()
        start = f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; from {module} import serve; serve()"
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", start, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                process_group=0,  # so that Ctrl-C reaches it once, through `stop`
                errors="replace",
            )
        self._connection, self._last_line = Connection(ours.detach()), ""
        self._reader = threading.Thread(target=self._read_lines, args=[on_line], daemon=True)
        self._reader.start()

    def send(self, message: Any) -> None:
        with suppress(OSError):  # `receive` says why
            self._connection.send(message)

    def receive(self) -> Any:
        """Returns the child's next message, or raises TrainingError if it has ended."""
        try:
            return self._connection.recv()
        except (EOFError, OSError):
            code = self._process.wait()
            self._reader.join(1)
            cause = (
                "It may have run out of memory: give --max-memory-gb." if code == -signal.SIGKILL else self._last_line
            )
            raise TrainingError(f"The model's process ended with code {code}. {cause}") from None

    def stop(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        """Waits for the child to end, so that its memory is free."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(PATIENCE)
        self.kill()
        self._process.wait()
        self._connection.close()
        assert self._process.stdin
        self._process.stdin.close()

    def _read_lines(self, on_line: Callable[[str], None]) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in filter(str.strip, lines):
                self._last_line = line.strip()
                on_line(line.rstrip())


def parent(arguments: Sequence[str]) -> Connection:
    """Returns a child's connection. The child gives way to the page, and stops if the parent is killed."""

    def stop_when_orphaned() -> None:
        os.read(0, 1)  # which returns when the parent's end closes
        os.kill(os.getpid(), signal.SIGTERM)

    os.nice(10)
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # which transformers would spend seconds importing
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    threading.Thread(target=stop_when_orphaned, daemon=True).start()
    return Connection(int(arguments[0]))

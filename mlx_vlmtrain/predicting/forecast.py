"""How long the remaining rows will take."""

import time


class Forecast:
    """Many prompts are read before the first answer ends, so the rate of finished rows starts far too low.

    Reading and writing are therefore timed apart.
    """

    def __init__(self, rows: int) -> None:
        self.rows = rows  # that will be computed
        self._last = time.monotonic()
        self._prompts = self._tokens = self._answers = 0
        self._reading = self._writing = 0.0

    def token(self, is_first: bool) -> None:
        now = time.monotonic()
        if is_first:
            self._prompts, self._reading = self._prompts + 1, self._reading + now - self._last
        else:
            self._tokens, self._writing = self._tokens + 1, self._writing + now - self._last
        self._last = now

    def answer(self) -> None:
        self._answers += 1

    def seconds_left(self) -> float | None:
        if not self._answers:
            return None
        # Answers in progress count as half written, once the first of them have made room for others.
        written = self._prompts if self._prompts == self._answers else (self._prompts + self._answers) / 2
        reading = self._reading / self._prompts * (self.rows - self._prompts)
        return max(reading + self._writing / written * (self.rows - written), 0.0)

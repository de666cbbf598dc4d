"""The prompts that wait for a lane, and the start that they have in common with the last one to get one."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import islice, takewhile

import numpy as np

from ..data.example import PlacedImage, TokenSequence
from ..data.prefixes import SHORTEST_SHARED

READ_AHEAD = 16  # prompts


class Waiting:
    """Reads only a little ahead, so `prompts` may be lazy and of any length."""

    def __init__(self, prompts: Iterable[TokenSequence], prefetch: Callable[[Iterable[PlacedImage]], None]) -> None:
        self._source, self._prefetch = enumerate(prompts), prefetch
        self._queue: deque[tuple[int, TokenSequence]] = deque()
        self._read()

    def __bool__(self) -> bool:
        return bool(self._queue)

    def take(self, most: int, slots: int, opening: TokenSequence | None) -> dict[int, TokenSequence]:
        """The next prompt, by index, and those after it that fit in `slots` and also begin with `opening`."""
        taken: dict[int, TokenSequence] = {}
        while self._queue and len(taken) < most:
            index, prompt = self._queue[0]
            is_repeat = taken.get(index - 1) is prompt  # which is computed once, however often it is answered
            slots -= 0 if is_repeat else prompt.length
            if (
                taken
                and not is_repeat
                and (slots < 0 or (opening and _common_start(opening, prompt).length < opening.length))
            ):
                break
            taken[index] = self._queue.popleft()[1]
            self._read()
        return taken

    def opening_shared_with(self, prompt: TokenSequence) -> TokenSequence | None:
        """What the next prompts have in common with this one, for as long as they show the same pictures."""
        starts = [_common_start(prompt, other) for _, other in self._queue]
        alike = takewhile(lambda start: start.length >= SHORTEST_SHARED and start.images == starts[0].images, starts)
        return min(alike, key=lambda start: start.length, default=None)

    def _read(self) -> None:
        for index, prompt in islice(self._source, READ_AHEAD - len(self._queue)):
            previous = {image.key for image in self._queue[-1][1].images} if self._queue else set()
            self._prefetch(image for image in prompt.images if image.key not in previous)
            self._queue.append((index, prompt))


def _common_start(first: TokenSequence, second: TokenSequence) -> TokenSequence:
    """It leaves `second` its last token at least, since the answer starts from that token's hidden state."""
    size = min(len(first.ids), len(second.ids) - 1)
    same = first.ids[:size] == second.ids[:size]
    size = size if same.all() else int(same.argmin())
    placeholders = np.flatnonzero(first.ids[:size] == first.image_token_id)  # one for each run of image tokens
    runs, images = 0, []
    for image, other in zip(first.images, second.images):
        if runs == len(placeholders):
            break
        if image.key != other.key:  # placeholders are equal only if they stand for the same picture
            size = int(placeholders[runs])
            break
        runs += len(image.geometry.runs)
        images.append(image)
    length = size - runs + sum(image.geometry.tokens for image in images)
    return replace(first, ids=first.ids[:size], is_target=first.is_target[:size], images=tuple(images), length=length)

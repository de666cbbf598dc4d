"""Applies mlx-lm's repetition penalty, top-k, top-p and min-p to a batch of logits.

The order is that of transformers: the penalty, the temperature, top-k, top-p, and min-p. mlx-lm's own sampler
has the temperature last, and draws from the global random state, so only its filters are used.
"""

from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from typing import TYPE_CHECKING, Any, NamedTuple

import mlx.core as mx
import numpy as np

PENALTY_WINDOW = 20  # how many of an answer's latest tokens the penalty covers, which is mlx-lm's default
SMALLEST_TOP_P = 1e-30  # float32 takes a much smaller one for 0, which would keep no token


def _imported_alone(package: str, module: str) -> Any:
    """Imports a module without running its package's `__init__`."""
    parent = find_spec(package)
    spec = parent and PathFinder.find_spec(f"{package}.{module}", parent.submodule_search_locations)
    if not (spec and spec.loader):
        raise ModuleNotFoundError(f"No module named '{package}.{module}'")
    spec.loader.exec_module(imported := module_from_spec(spec))
    return imported


if TYPE_CHECKING:
    from mlx_lm import sample_utils
else:
    # `import mlx_lm` lowers the process's hard limit on open files to 4096 for good, and fails if it is lower already.
    # It also imports PyTorch, where that is installed. This one module needs only MLX.
    sample_utils = _imported_alone("mlx_lm", "sample_utils")


class Filters(NamedTuple):
    """Says how a distribution over the next token is changed, apart from its temperature. The defaults leave it."""

    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    @property
    def truncates(self) -> bool:
        return self.top_p < 1 or self.top_k > 0 or self.min_p > 0

    @property
    def penalizes(self) -> bool:
        return self.repetition_penalty != 1

    def truncated(self, logits: mx.array) -> mx.array:
        """Returns float32 logits (rows, vocabulary) with -inf outside the support. Each row keeps its likeliest."""
        logits = logits - logits.max(axis=-1, keepdims=True)  # top-p takes their exponentials
        if 0 < self.top_k < logits.shape[-1]:
            logits = sample_utils.apply_top_k(logits, self.top_k)
        if self.top_p < 1:
            logits = sample_utils.apply_top_p(logits, max(self.top_p, SMALLEST_TOP_P))
        return sample_utils.apply_min_p(logits, self.min_p) if self.min_p else logits

    def penalized(self, logits: mx.array, recent: mx.array) -> mx.array:
        """Penalizes each row's `recent` tokens (rows, window), where -1 stands for none. It can be differentiated."""
        # mlx-lm penalizes the same tokens in all rows, and its gradient counts a token as often as it is listed. So it
        # is given the recent tokens' logits as one row, and each token's change is added once.
        is_repeat = mx.tril(recent[:, :, None] == recent[:, None, :], k=-1).any(axis=-1)
        places = mx.arange(len(logits))[:, None], mx.maximum(recent, 0)
        before = logits[places]  # (rows, window)
        penalty = sample_utils.make_repetition_penalty(self.repetition_penalty, before.size)
        after = penalty(mx.arange(before.size), before.reshape(1, -1)).reshape(before.shape)
        return logits.at[places].add(mx.where(is_repeat | (recent < 0), 0, after - before))


NO_FILTERS = Filters()


def recent_tokens(answer: np.ndarray) -> np.ndarray:
    """Returns what the penalty covered as each token of an answer was drawn, as (tokens, window)."""
    padded = np.concatenate([np.full(PENALTY_WINDOW, -1), answer]).astype(np.int32)
    return np.lib.stride_tricks.sliding_window_view(padded, PENALTY_WINDOW)[:-1]


def support_bytes(vocabulary: int) -> int:
    """Returns the size of one token's support, which has a bit for each token that could have been drawn instead."""
    return -(-vocabulary // 8)


def unpacked(support: mx.array, vocabulary: int) -> mx.array:
    """Does what `np.unpackbits` does to each row, and gives (rows, vocabulary) booleans."""
    bits = mx.array([128, 64, 32, 16, 8, 4, 2, 1], mx.uint8)
    return (support[..., None] & bits).astype(mx.bool_).flatten(-2)[:, :vocabulary]

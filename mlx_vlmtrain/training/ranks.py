"""The processes of a data-parallel run. Alone, every collective is the identity."""

import json
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import mlx.core as mx
import numpy as np

from ..errors import TrainingError
from ..models.tensors import Tensors

MESSAGE_FLOATS = 8 * 2**20
START_PATIENCE = 6  # times the usual wait: at the start, a rank may be downloading a model
_LAUNCHER_VARIABLES = {
    "MLX_JACCL_COORDINATOR": "jaccl",
    "MLX_HOSTFILE": "ring",
    "OMPI_COMM_WORLD_SIZE": "mpi",
    "NCCL_HOST_IP": "nccl",
}
_RESUME = "Run the same command again to continue from the last checkpoint."


def _backend() -> str | None:
    if hosts := os.environ.get("MLX_HOSTFILE"):
        try:
            if os.path.getsize(hosts) <= 1:  # how mlx.launch starts a single rank
                return None
        except OSError:
            pass  # MLX says what is wrong with it
    return next((backend for variable, backend in _LAUNCHER_VARIABLES.items() if variable in os.environ), None)


class Ranks:
    def __init__(self, timeout: float) -> None:
        self.rank, self.size, self._timeout = 0, 1, timeout
        self.on_stall: Callable[[str], None] = lambda message: None  # runs just before the process ends
        if backend := _backend():
            with self._deadline(1):
                # Without `strict`, a failure would leave each process training alone.
                self._group = mx.distributed.init(strict=True, backend=backend)
            self.rank, self.size = self._group.rank(), self._group.size()

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def sum_values(self, values: Sequence[float], patience: int = 1) -> list[float]:
        if self.size == 1:
            return list(values)
        return np.array(self._sum(mx.array([float(value) for value in values]), patience)).tolist()

    def sum_tensors(self, tensors: Tensors) -> Tensors:
        """Float32 tensors, joined into few messages."""
        if self.size == 1:
            return tensors
        groups: list[list[str]] = [[]]
        for name in sorted(tensors):
            if groups[-1] and sum(tensors[other].size for other in [*groups[-1], name]) > MESSAGE_FLOATS:
                groups.append([])
            groups[-1].append(name)
        for names in groups:
            total = self._sum(mx.concatenate([tensors[name].reshape(-1) for name in names]))
            for name, end in zip(names, accumulate(tensors[name].size for name in names)):
                tensors[name] = total[end - tensors[name].size : end].reshape(tensors[name].shape)
        return tensors

    def leaders_tensors(self, tensors: Tensors) -> Tensors:
        if self.size == 1:
            return tensors
        sent = {name: x.astype(mx.float32) if self.is_leader else mx.zeros(x.shape) for name, x in tensors.items()}
        return {name: x.astype(tensors[name].dtype) for name, x in self.sum_tensors(sent).items()}

    def gather(self, value: Any) -> list[Any]:
        """Every rank's JSON value. For the start of a run."""
        if self.size == 1:
            return [value]
        own = np.frombuffer(json.dumps(value).encode(), np.uint8)
        sizes = self.sum_values([len(own) * (rank == self.rank) for rank in range(self.size)], START_PATIENCE)
        table = np.zeros((self.size, int(max(sizes))), np.int32)
        table[self.rank, : len(own)] = own
        rows = np.array(self._sum(mx.array(table))).astype(np.uint8)
        return [json.loads(row[: int(size)].tobytes()) for row, size in zip(rows, sizes)]

    def _sum(self, x: mx.array, patience: int = 1) -> mx.array:
        mx.eval(x)  # so that the deadline covers the wait alone
        with self._deadline(patience):
            total = mx.distributed.all_sum(x, group=self._group, stream=mx.cpu)
            mx.eval(total)
        return total

    @contextmanager
    def _deadline(self, patience: int) -> Iterator[None]:
        """A collective has no time-out and cannot be cancelled, so a stalled one ends the process."""
        seconds = self._timeout * patience

        def give_up() -> None:
            message = f"Rank {self.rank} waited {seconds:g} s for another rank (see --rank-timeout). {_RESUME}"
            print(f"Error: {message}", file=sys.stderr, flush=True)
            try:
                self.on_stall(message)
            finally:
                os._exit(1)

        timer = threading.Timer(seconds, give_up)
        timer.daemon = True
        timer.start()
        try:
            yield
        except RuntimeError as error:
            raise TrainingError(f"Rank {self.rank} lost contact with another rank ({error}). {_RESUME}") from None
        finally:
            timer.cancel()

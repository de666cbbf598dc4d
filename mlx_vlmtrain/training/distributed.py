"""Connects the processes of a data-parallel run. In a single process, every collective returns its input."""

import faulthandler
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from typing import Any

import mlx.core as mx
import numpy as np

from ..data.batch_sampler import rank_share
from ..data.example import Example
from ..errors import TrainingError
from ..models.tensors import Tensors
from ..system.signals import StopRequested, stop_requested

MESSAGE_FLOATS = 8 * 2**20
START_PATIENCE = 6  # times the usual wait: at the start, a rank may be downloading a model
JOIN_GRACE_SECONDS = 60
_LAUNCHER_VARIABLES = {
    "MLX_JACCL_COORDINATOR": "jaccl",
    "MLX_HOSTFILE": "ring",
    "OMPI_COMM_WORLD_SIZE": "mpi",
    "NCCL_HOST_IP": "nccl",
}
_ADVICE = (
    "Look at the other ranks' messages and at the link between the machines. The same command, without --overwrite, "
    "continues from the last checkpoint."
)


class RankLost(TrainingError):
    """A collective failed. Nothing was applied, so this rank's state is still that of its last update."""


def _backend() -> str | None:
    hosts = os.environ.get("MLX_HOSTFILE", "")
    if os.path.isfile(hosts) and os.path.getsize(hosts) <= 1:  # how mlx.launch starts a single rank
        return None
    return next((backend for variable, backend in _LAUNCHER_VARIABLES.items() if variable in os.environ), None)


@contextmanager
def _alarm(seconds: float) -> Iterator[None]:
    """Raises from a wait that takes too long. `mx.distributed.init` holds the GIL, so only a signal ends its wait."""
    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            undo.callback(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, lambda *_: None))
            undo.callback(signal.setitimer, signal.ITIMER_REAL, *signal.setitimer(signal.ITIMER_REAL, seconds, 1))
        # For a back end that waits on through signals. This timer needs no GIL.
        faulthandler.dump_traceback_later(seconds + JOIN_GRACE_SECONDS, exit=True, file=2)
        undo.callback(faulthandler.cancel_dump_traceback_later)
        yield


class ProcessGroup:
    """Offers the collectives that training uses. Every rank has to call the same ones in the same order."""

    def __init__(self, timeout: float) -> None:
        self._backend, self._timeout = _backend(), timeout
        self.launched = self._backend is not None
        # The launcher's word, until `join`: rank 0 has to know itself even if the others never come.
        self.rank = int(os.getenv("OMPI_COMM_WORLD_RANK", os.getenv("MLX_RANK", "0"))) if self.launched else 0
        self.size = 1
        self.on_stall: Callable[[str], None] = lambda message: None  # runs just before the process ends

    def join(self) -> None:
        """Connects the ranks. Call it before slow work: in a ring, a rank gives up on its neighbour after 31 s."""
        if self._backend:
            started = time.monotonic()
            try:
                with _alarm(self._timeout):
                    # Without `strict`, a failure would leave each process training alone.
                    self._group = mx.distributed.init(strict=True, backend=self._backend)
            except RuntimeError as error:
                late = time.monotonic() - started >= self._timeout
                cause = f"waited {self._timeout:g} s; see --rank-timeout" if late else error
                raise RankLost(f"Rank {self.rank} could not reach the other ranks ({cause}). {_ADVICE}") from None
            self.rank, self.size = self._group.rank(), self._group.size()

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def sum_values(self, values: Sequence[float], patience: int = 1) -> list[float]:
        if self.size == 1:
            return list(values)
        return np.array(self._sum(mx.array([float(value) for value in values]), patience)).tolist()

    def any(self, condition: bool) -> bool:
        return bool(self.sum_values([condition])[0])

    def stop_if_requested(self) -> None:
        """Raises StopRequested on every rank if any has had a signal, so that all of them stop at the same place."""
        if self.any(stop_requested()):
            raise StopRequested

    def share_of(self, examples: Sequence[Example], indices: Sequence[int] | None = None) -> list[int]:
        """Returns the indices of the examples that this rank computes, out of `indices` or else out of all."""
        return rank_share(examples, range(len(examples)) if indices is None else indices, self.rank, self.size)

    def wait(self, patience: int = 1) -> None:
        """Returns when every rank has come this far."""
        self.sum_values([0], patience)

    def sum_tensors(self, tensors: Tensors) -> Tensors:
        """Sums float32 tensors over all ranks, joining them into few messages."""
        if self.size == 1:
            return tensors
        groups: list[list[str]] = [[]]
        floats = 0
        for name in sorted(tensors):
            floats += tensors[name].size
            if groups[-1] and floats > MESSAGE_FLOATS:
                groups.append([])
                floats = tensors[name].size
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

    def gather(self, value: Any, patience: int = 1) -> list[Any]:
        """Returns every rank's JSON value."""
        if self.size == 1:
            return [value]
        own = np.frombuffer(json.dumps(value).encode(), np.uint8)
        sizes = self.sum_values([len(own) * (rank == self.rank) for rank in range(self.size)], patience)
        table = np.zeros((self.size, int(max(sizes))), np.int32)
        table[self.rank, : len(own)] = own
        texts = np.array(self._sum(mx.array(table))).astype(np.uint8)
        return [json.loads(text[: int(size)].tobytes()) for text, size in zip(texts, sizes)]

    def _sum(self, x: mx.array, patience: int = 1) -> mx.array:
        mx.eval(x)  # so that the deadline covers the wait alone
        with self._deadline(patience):
            total = mx.distributed.all_sum(x, group=self._group, stream=mx.cpu)
            mx.eval(total)
        return total

    @contextmanager
    def _deadline(self, patience: int) -> Iterator[None]:
        """Ends the process if a collective stalls, since one has no time-out and cannot be cancelled."""
        seconds = self._timeout * patience

        def give_up() -> None:
            message = f"Rank {self.rank} waited {seconds:g} s for another rank (see --rank-timeout). {_ADVICE}"
            with ExitStack() as steps:  # last to first, and each even if the one before it fails
                steps.callback(os._exit, 1)
                steps.callback(print, f"\nError: {message}", file=sys.stderr, flush=True)
                self.on_stall(message)

        timer = threading.Timer(seconds, give_up)
        timer.daemon = True
        timer.start()
        try:
            yield
        except RuntimeError as error:
            raise RankLost(f"Rank {self.rank} lost contact with another rank ({error}). {_ADVICE}") from None
        finally:
            timer.cancel()

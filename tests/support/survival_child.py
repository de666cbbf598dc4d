"""Runs `lora` once for each job in the JSON of argv[1], with faults, and writes the exit codes to ../codes-RANK.json.

Each rank works in a folder of its own, as if on another machine. A job has `flags`, and may have `flags_of` (more, by
rank), `signal` ([rank, update or "load", name]), `poison` (updates at which the last rank's gradient is NaN) and
`file_limit` ([update, bytes]).
"""

import json
import os
import resource
import signal
import sys
from pathlib import Path

sys.modules["torch"] = None  # halves the time to start

from mlx_vlmtrain import lora  # noqa: E402
from mlx_vlmtrain.api.trainer import Trainer  # noqa: E402
from mlx_vlmtrain.cli import run_command  # noqa: E402
from mlx_vlmtrain.training.batch_source import DatasetSource  # noqa: E402
from mlx_vlmtrain.training.distributed import ProcessGroup  # noqa: E402
from mlx_vlmtrain.training.rl.rollouts import RolloutSource  # noqa: E402

import mlx.core as mx  # noqa: E402  # isort: skip

RANK = int(os.environ.get("MLX_RANK", 0))
job, now = {}, None


def reach(moment):
    global now
    now = moment
    if job.get("signal", [])[:2] == [RANK, moment]:
        os.kill(os.getpid(), getattr(signal, job["signal"][2]))
    if job.get("file_limit", [None])[0] == moment:
        resource.setrlimit(resource.RLIMIT_FSIZE, (job["file_limit"][1], resource.getrlimit(resource.RLIMIT_FSIZE)[1]))


def poison(ranks, tensors):
    if now in job.get("poison", ()) and ranks.rank == ranks.size - 1:
        tensors[min(tensors)] *= float("nan")


def before(owner, name, hook):
    original = getattr(owner, name)

    def hooked(*arguments):
        hook(*arguments)
        return original(*arguments)

    setattr(owner, name, hooked)


before(Trainer, "_load", lambda *_: reach("load"))
for source in (DatasetSource, RolloutSource):
    before(source, "batch", lambda _, step: reach(step))
before(ProcessGroup, "sum_tensors", poison)
mx.set_default_device(mx.cpu)
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may be running under nohup
Path(f"rank{RANK}").mkdir(exist_ok=True)
os.chdir(f"rank{RANK}")
codes, limit = [], resource.getrlimit(resource.RLIMIT_FSIZE)
for job in json.loads(sys.argv[1]):
    codes.append(run_command(lora.command, job["flags"] + job.get("flags_of", {}).get(str(RANK), [])))
    resource.setrlimit(resource.RLIMIT_FSIZE, limit)
Path(f"../codes-{RANK}.json").write_text(json.dumps(codes))
sys.exit(codes[-1])

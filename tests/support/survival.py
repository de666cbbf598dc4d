"""What the tests of stopping, resuming and ranks share. They run on the CPU, where a rerun is exact to the bit."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import mlx.core as mx
import pytest

from mlx_vlmtrain import Callback, TrainConfig, Trainer
from support.ours import metrics, write_rows
from support.rows import held_out_rows, ragged_rows

CHILD = str(Path(__file__).with_name("survival_child.py"))
PATIENCE = 120  # seconds, after which a process counts as hung
SETTINGS = {"batch_size": 2, "iters": 6, "lora_dropout": 0.2, "learning_rate": 0.01, "steps_per_save": 2}


@contextmanager
def cpu():
    before = mx.default_device()
    mx.set_default_device(mx.cpu)
    try:
        yield
    finally:
        mx.set_default_device(before)


class Runs:
    """One small run with shuffling, dropout and validation, as a Trainer or as flags, and its unbroken result."""

    def __init__(self, model, folder):
        self.model, self.data = str(model), write_rows(ragged_rows(), folder / "rows.jsonl")
        self.settings = {
            **SETTINGS,
            "val_data": write_rows(held_out_rows(), folder / "val.jsonl"),
            "cache_dir": folder / "cache",
            "output_path": "run",
        }
        self.unbroken = folder / "unbroken"
        self.trainer(output_path=self.unbroken).train()

    def trainer(self, *callbacks, data=None, **settings):
        return Trainer(self.model, data or self.data, TrainConfig(**self.settings | settings), callbacks=callbacks)

    def flags(self, **settings):
        words = []
        for name, value in {"model": self.model, "data": self.data, **self.settings, **settings}.items():
            words += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
        return words

    def assert_resumes(self, folder="run", **settings):
        assert self.trainer(output_path=folder, **settings).train().status == "finished"
        assert outcome(folder) == outcome(self.unbroken)


@pytest.fixture(scope="module")
def runs(tiny, tmp_path_factory):
    with cpu():
        yield Runs(tiny("qwen2_vl"), tmp_path_factory.mktemp("runs"))


class At(Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_update(self, metrics):
        if metrics["step"] == self.step:
            self.action()


def record(folder="run"):
    return json.loads(Path(folder, "run.json").read_text())


def files(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def outcome(folder):
    lines = [(line["step"], line.get("loss"), line.get("val_loss")) for line in metrics(folder, "step")]
    adapters = [Path(folder, place, "adapters.safetensors").read_bytes() for place in (".", "best")]
    return lines, record(folder)["progress"], record(folder)["error"], adapters


def saved_steps(folder="run"):
    return sorted(int(path.name[5:]) for path in Path(folder, "checkpoints").glob("step-*"))


def free_ports(count):
    """Consecutive, as mlx.launch wants them, and below the range from which outgoing connections take theirs."""
    for first in range(20000 + os.getpid() % 1000 * 10, 32000, count):
        try:
            with ExitStack() as stack:
                for port in range(first, first + count):
                    stack.enter_context(socket.socket()).bind(("127.0.0.1", port))
        except OSError:
            continue
        return list(range(first, first + count))
    raise AssertionError("no free ports")


@contextmanager
def children(jobs, size=1, absent=()):
    """Processes of survival_child.py. Several form a ring with no launcher, so that only they can end one another."""
    environment = dict(os.environ)
    if size > 1:
        Path("hosts.json").write_text(json.dumps([[f"127.0.0.1:{port}"] for port in free_ports(size)]))
        environment["MLX_HOSTFILE"] = str(Path("hosts.json").resolve())
    with ExitStack() as stack:
        started = []
        for rank in sorted(set(range(size)) - set(absent)):
            command, own = [sys.executable, CHILD, json.dumps(jobs)], environment | {"MLX_RANK": str(rank)}
            # Files, since a rank that blocks on a full pipe would stall the others.
            log = stack.enter_context(open(f"log-{rank}.txt", "w"))
            started.append(stack.enter_context(subprocess.Popen(command, env=own, stdout=log, stderr=log)))
            stack.callback(started[-1].kill)
        yield started


def exit_codes(jobs, size=1):
    """Of each rank, for each job."""
    with children(jobs, size) as started:
        for process in started:
            process.wait(PATIENCE)
    assert all(Path(f"codes-{rank}.json").exists() for rank in range(size)), [log(rank) for rank in range(size)]
    return [json.loads(Path(f"codes-{rank}.json").read_text()) for rank in range(size)]


def log(rank=0):
    return Path(f"log-{rank}.txt").read_text()

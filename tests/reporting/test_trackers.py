"""Callbacks, and the reporters against the real libraries."""

# ruff: noqa: F811 (the fixture is imported)

import json
import signal
import struct
import sys
from pathlib import Path

import pytest
from support.ours import metrics
from support.survival import PATIENCE, At, children, files, record, runs  # noqa: F401

from mlx_vlmtrain import Callback, InputError
from mlx_vlmtrain.reporting.trackers import TensorBoard


class Listener(Callback):
    def __init__(self):
        self.events, self.lines = [], []

    def on_start(self, run):
        self.events.append(f"start {run['step']}")

    def on_update(self, metrics):
        self.lines.append(metrics)

    on_validation = on_update

    def on_save(self, checkpoint):
        self.events.append(f"{checkpoint.name}, {len(files(checkpoint))} files")

    def on_end(self, status):
        self.events.append(status)


def test_callbacks_hear_of_everything_once(runs):
    listener = Listener()
    trainer = runs.trainer(listener, At(2, lambda: trainer.stop()), iters=4, steps_per_eval=4)
    trainer.train()
    trainer.train()
    assert listener.events == [
        "start 0",
        "step-000002, 5 files",
        "paused",
        "start 2",
        "step-000004, 5 files",
        "finished",
    ]
    assert listener.lines == metrics("run", "step")


def test_a_callback_that_fails_does_not_keep_the_end_from_others(runs):
    class Faulty(Callback):
        def on_end(self, status):
            raise KeyError(status)

    first, last = Listener(), Listener()
    with pytest.raises(KeyError, match="failed"):
        runs.trainer(first, Faulty(), At(1, lambda: 1 / 0), last).train()
    assert first.events == last.events == ["start 0", "failed"]


@pytest.mark.parametrize(("name", "module"), [("tensorboard", "tensorboardX"), ("wandb", "wandb")])
def test_a_missing_extra_is_named_before_any_work(runs, monkeypatch, name, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf"pip install '.\[{name}\]'"):
        runs.trainer(report_to=[name])


def charted(run, name):
    """Returns the (step, value) pairs that TensorBoard would show."""
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    board = EventAccumulator(f"{run}/tensorboard", tensor_size_guidance={"scalars": 0}).Reload()
    return [(event.step, event.tensor_proto.float_val[0]) for event in board.Tensors(name)]


def test_tensorboard_has_every_step_at_a_save_and_hides_those_that_a_resumed_run_repeats():
    first, resumed = TensorBoard(), TensorBoard()
    first.on_start({"output_path": "run", "step": 0})
    for step in range(1, 5):
        first.on_update({"step": step, "loss": 1.0})
        first.on_save(Path("checkpoint"))
        assert charted("run", "loss") == [(earlier, 1) for earlier in range(1, step + 1)]
    first.on_end("failed")
    resumed.on_start({"output_path": "run", "step": 2})
    resumed.on_update({"step": 3, "loss": 0.5})
    resumed.on_end("finished")
    assert charted("run", "loss") == [(1, 1), (2, 1), (3, 0.5)]


@pytest.mark.slow
def test_tensorboard_shows_each_step_once_after_a_kill_and_after_overwriting(runs):
    def assert_shows_the_metrics():
        for name in ("loss", "val_loss", "learning_rate"):
            shown = charted("rank0/run", name)
            assert shown == [(line["step"], pytest.approx(line[name])) for line in metrics("rank0/run", name)]

    with children([{"flags": runs.flags(report_to="tensorboard"), "signal": [0, 6, "SIGKILL"]}]) as (child,):
        assert child.wait(PATIENCE) == -signal.SIGKILL
    runs.assert_resumes("rank0/run", report_to=["tensorboard"])
    assert_shows_the_metrics()
    runs.trainer(output_path="rank0/run", report_to=["tensorboard"], overwrite=True, iters=2).train()
    assert_shows_the_metrics()


def wandb_history(file):
    """The rows in an offline run's log, which is LevelDB's: blocks of 32 KiB, in which a record may come in pieces."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if -at % 2**15 < 7:
            at += -at % 2**15
        _, size, kind = struct.unpack_from("<IHB", data, at)
        pieces, at = pieces + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # whole, or the last piece
            if items := Record.FromString(pieces).history.item:
                yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}
            pieces = b""


def test_wandb_gets_every_step_under_one_id_across_a_pause(runs, monkeypatch, tmp_path):
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off", "SILENT": "true"}
    for name, value in (settings | dict.fromkeys(["CACHE_DIR", "CONFIG_DIR", "DATA_DIR"], str(tmp_path))).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    import wandb

    try:
        trainer = runs.trainer(At(4, lambda: trainer.stop()), report_to=["wandb"])
        trainer.train()
        runs.assert_resumes(report_to=["wandb"])
    finally:
        wandb.teardown()
    logs = sorted(Path("run/wandb").glob("offline-run-*/*.wandb"))
    assert {file.name for file in logs} == {f"run-{record()['id']}.wandb"}
    rows = sorted((row for file in logs for row in wandb_history(file)), key=lambda row: row["_step"])
    for name in ("loss", "val_loss"):
        sent = [(row["_step"], row[name]) for row in rows if name in row]
        assert sent == [(line["step"], line[name]) for line in metrics("run", name)]

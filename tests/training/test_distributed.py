"""Real ranks on loopback, each in a folder of its own."""

# ruff: noqa: F811 (the fixture is imported)

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import mlx.core as mx
import pytest
from support.colours import shade_rows
from support.ours import adapter, assert_close, metrics, write_rows
from support.rows import ragged_rows, row
from support.survival import (  # noqa: F401
    CHILD,
    PATIENCE,
    children,
    exit_codes,
    files,
    free_ports,
    log,
    record,
    runs,
    saved_steps,
)

from mlx_vlmtrain import InputError
from mlx_vlmtrain.training import distributed as ranks


def assert_same_losses(folder, expected):
    for name in ("loss", "val_loss", "tokens"):
        ours, theirs = ([(line["step"], line[name]) for line in metrics(run, name)] for run in (folder, expected))
        assert ours == [(step, pytest.approx(value, abs=1e-4)) for step, value in theirs]
    # Adam would hide a gradient that is off by a factor.
    ours, theirs = ([line["grad_norm"] or 0 for line in metrics(run)] for run in (folder, expected))
    assert ours == pytest.approx(theirs, rel=1e-3)


@pytest.mark.slow
def test_ranks_share_a_teachers_work_and_give_one_ranks_losses(runs, tiny):
    asked = [{"prompt": own["messages"][:-1], "images": own["images"]} for own in ragged_rows()[:4]]
    taught = {"data": Path(write_rows(asked)).resolve(), "algorithm": "distill", "teacher": tiny("qwen2_vl", seed=1)}
    taught |= {"max_completion_length": 4, "lmbda": 0.5, "beta": 0.5, "iters": 6, "cache_dir": "cache"}
    jobs = [{"flags": runs.flags(**taught)}]
    assert exit_codes(jobs) == [[0]]
    os.rename("rank0", "alone")
    assert exit_codes(jobs, 2) == [[0]] * 2
    assert_same_losses("rank0/run", "alone/run")
    assert {line["on_policy"] for line in metrics("rank0/run")} == {0, 1} and not list(Path("rank1").rglob("*.journal"))


def launch(jobs, size=2):
    launcher = [Path(sys.executable).with_name("mlx.launch"), "--backend", "ring", "--hosts", "127.0.0.1"]
    command = [
        *launcher,
        "-n",
        str(size),
        "-p",
        str(free_ports(size)[0]),
        "--",
        sys.executable,
        CHILD,
        json.dumps(jobs),
    ]
    with (
        open("log-0.txt", "w") as file,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=file, stderr=file, start_new_session=True) as process,
    ):
        try:
            process.wait(PATIENCE)
        finally:
            with suppress(ProcessLookupError, PermissionError):  # as each system says that none is left
                os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.first_case
@pytest.mark.parametrize("size", [2, 3])
def test_several_ranks_give_one_ranks_losses(runs, size):
    texts = [row(f"How many {'more ' * number}are there?", f"{number} dogs") for number in range(4)]
    mixed = str(Path(write_rows([*texts, ragged_rows()[1]])).resolve())
    vision = {"data": mixed, "batch_size": 4, "iters": 4, "learning_rate": 1e-3}
    jobs = [
        {"flags": runs.flags(output_path="plain")},
        {"flags": runs.flags(output_path="vision", train_projector=True, train_vision=True, **vision)},
        {"flags": runs.flags(output_path="poisoned", iters=3), "poison": [2]},
        {"flags": runs.flags(output_path="fast", iters=3, fast=True)},
    ]
    assert exit_codes(jobs) == [[0] * 4]
    os.rename("rank0", "alone")
    assert [line["rows"] for line in metrics("alone/vision")] == [4, 1, 4, 1]  # so some ranks have no row
    assert exit_codes(jobs, size) == [[0] * 4] * size
    for name in ("plain", "vision", "poisoned", "fast"):
        assert_same_losses(f"rank0/{name}", f"alone/{name}")
        assert record(f"rank0/{name}")["ranks"] == size
    assert [line["step"] for line in metrics("rank0/poisoned", "skipped_rows")] == [2]
    assert not any(list(Path(f"rank{rank}").iterdir()) for rank in range(1, size))


@pytest.mark.slow
def test_several_ranks_make_one_ranks_choices_and_write_its_probe(runs):
    shades = {"data": str(Path(write_rows(shade_rows(range(24)))).resolve()), "batch_size": 4}
    jobs = [
        {"flags": runs.flags(output_path="probed", iters=3, probe=True, augment=True, fast=True, **shades)},
        {"flags": runs.flags(output_path="auto", iters=40, auto=True, max_minutes=600, learning_rate=1e-5, **shades)},
    ]
    assert exit_codes(jobs) == [[0, 0]]
    os.rename("rank0", "alone")
    assert exit_codes(jobs, 2) == [[0, 0]] * 2
    assert record("rank0/auto")["auto"]["trials"]
    assert record("rank0/auto")["auto"]["settings"] == record("alone/auto")["auto"]["settings"]
    for name in ("probed", "auto"):
        assert_same_losses(f"rank0/{name}", f"alone/{name}")


def test_ranks_start_stop_and_refuse_together(runs):
    Path("rank0").mkdir()
    runs.trainer(output_path="rank0/run", max_minutes=1e-9).train()  # one rank makes update 1
    other_data = str(Path(write_rows(ragged_rows()[:4])).resolve())
    expected = [
        (0, {"flags": runs.flags(), "flags_of": {1: ["--max-minutes", "1e-9"]}}),
        (130, {"flags": runs.flags(), "signal": [1, 5, "SIGTERM"]}),
        (2, {"flags": runs.flags(seed=1)}),  # which only rank 0 can see
        (0, {"flags": runs.flags()}),
        (0, {"flags": runs.flags()}),  # finished, as only rank 0 can see
        (2, {"flags": runs.flags(output_path="data"), "flags_of": {1: ["--data", other_data]}}),
        (2, {"flags": runs.flags(output_path="flag"), "flags_of": {1: ["--steps-per-eval", "1"]}}),
        (0, {"flags": runs.flags(output_path="early", learning_rate=0, steps_per_eval=1, early_stopping=1)}),
        (1, {"flags": runs.flags(output_path="nan"), "poison": [1, 2, 3, 4, 5]}),
    ]
    assert exit_codes([job for _, job in expected], 2) == [[code for code, _ in expected]] * 2
    assert_same_losses("rank0/run", runs.unbroken)
    assert all(words in log() for words in ("Paused at update 2", "Stopped after update 4", "already finished"))
    assert "On rank 0: run holds a run that differs from this one in --seed" in log(1)
    outcomes = {name: record(f"rank0/{name}") for name in ("run", "data", "flag", "early", "nan")}
    assert [each["status"] for each in outcomes.values()] == ["finished", "failed", "failed", "stopped early", "failed"]
    assert outcomes["run"]["error"] is None
    assert "Ranks 0 and 1 differ in the training data" in outcomes["data"]["error"]
    assert "Ranks 0 and 1 differ in --steps-per-eval" in outcomes["flag"]["error"]
    runs.assert_resumes("rank0/data")  # a start that failed does not claim the folder


@pytest.mark.parametrize(("size", "victim"), [(3, 1), (2, 0)])
@pytest.mark.first_case
def test_killing_one_rank_ends_the_rest(runs, size, victim):
    with children([{"flags": runs.flags(), "signal": [victim, 6, "SIGKILL"]}], size) as started:
        codes = [process.wait(PATIENCE) for process in started]
    assert codes == [-signal.SIGKILL if rank == victim else 1 for rank in range(size)]
    assert all(f"Error: Rank {rank} lost contact" in log(rank) for rank in range(size) if rank != victim)
    assert (record("rank0/run")["status"], saved_steps("rank0/run")[-1]) == (
        ("failed", 5) if victim else ("running", 4)
    )
    runs.trainer(output_path="rank0/run").train()
    assert_same_losses("rank0/run", runs.unbroken)


@pytest.mark.slow
def test_a_stalled_rank_ends_the_rest(runs):
    # The first job lets both ranks start at their own pace.
    short = {"flags": runs.flags(), "flags_of": {0: ["--rank-timeout", "4"]}, "signal": [1, 3, "SIGSTOP"]}
    with children([{"flags": runs.flags(output_path="first", iters=1)}, short], 2) as (leader, stalled):
        assert leader.wait(PATIENCE) == 1
        stalled.send_signal(signal.SIGCONT)
        assert stalled.wait(PATIENCE) == 1
    assert "Error: Rank 0 waited 4 s" in log() and "Rank 1 lost contact" in log(1)
    assert record("rank0/run")["status"] == "failed" and "--rank-timeout" in record("rank0/run")["error"]


def test_a_rank_that_never_starts_ends_the_rest_and_spares_the_run_that_is_there(runs):
    before = files(shutil.copytree(runs.unbroken, "rank0/run"))
    with children([{"flags": runs.flags(rank_timeout=0.5, overwrite=True)}], 2, absent=[1]) as (leader,):
        assert leader.wait(PATIENCE) == 1
    assert "Rank 0 could not reach the other ranks (waited 0.5 s" in record("rank0/run")["error"]
    assert files("rank0/run") | {"run.json": before["run.json"]} == before
    runs.assert_resumes("rank0/run")


@pytest.mark.slow
def test_under_mlx_launch_the_outcome_is_in_the_folder(runs):
    launch([{"flags": runs.flags(), "flags_of": {1: ["--data", "./absent.jsonl"]}}])
    assert "absent.jsonl" in log()
    assert record("rank0/run")["status"] in ("failed", "interrupted") and record("rank0/run")["error"]
    launch([{"flags": runs.flags(output_path="whole")}, {"flags": runs.flags(), "signal": [1, 6, "SIGKILL"]}])
    assert log().count("Finished at update 6") == 1
    assert (record("rank0/whole")["status"], record("rank0/whole")["error"]) == ("finished", None)
    assert_same_losses("rank0/whole", runs.unbroken)
    assert record("rank0/run")["status"] == "failed" and "lost contact" in record("rank0/run")["error"]
    assert saved_steps("rank0/run")[-1] == 5  # though the launcher sent SIGTERM meanwhile


def test_only_rank_0_has_the_model_of_a_run_that_was_finished_already(runs, monkeypatch):
    trainer = runs.trainer(output_path=runs.unbroken)
    trainer.train()
    monkeypatch.setattr(trainer._run.group, "rank", 1)
    with pytest.raises(InputError, match="which only rank 0 has"):
        _ = trainer.model


def test_tensors_travel_in_few_messages_of_bounded_size(monkeypatch):
    pair, sent = ranks.ProcessGroup(1), []
    pair.size = 2
    monkeypatch.setattr(ranks, "MESSAGE_FLOATS", 10)
    monkeypatch.setattr(pair, "_sum", lambda x: sent.append(x.size) or x * 2)
    tensors = {name: mx.arange(size * 2.0).reshape(2, size) for name, size in zip("edcba", (1, 2, 8, 2, 3))}
    summed = pair.sum_tensors(dict(tensors))
    assert sent == [10, 16, 6]
    assert all(mx.array_equal(summed[name], tensor * 2) for name, tensor in tensors.items())


@pytest.mark.parametrize(
    ("variables", "backend"),
    [
        ({"MLX_JACCL_COORDINATOR": "127.0.0.1:1", "MLX_RANK": "1"}, "jaccl"),
        ({"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "1"}, "mpi"),
    ],
)
def test_a_back_end_that_cannot_start_is_an_error_and_not_a_run_alone(monkeypatch, variables, backend):
    def unavailable(**options):
        raise RuntimeError(f"{options['backend']}, strict={options['strict']}")

    monkeypatch.setattr(mx.distributed, "init", unavailable)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ranks.RankLost, match=rf"Rank 1 could not reach the other ranks \({backend}, strict=True\)"):
        ranks.ProcessGroup(PATIENCE).join()


CHECKS = """
def uneven(completions, completion_ids, number, trainer_state):
    if number[0] == FAILING and trainer_state.global_step == 1:
        raise KeyError("total")
    return [sum(ids) % 97 / 97 if number[0] == 0 else 1 for ids in completion_ids]
"""


def test_two_ranks_sample_and_learn_as_one_though_one_has_only_equal_groups(runs):
    rows = [own | {"number": number} for number, own in enumerate(ragged_rows()[:2])]
    data = str(Path(write_rows(rows)).resolve())
    for name, failing in (("sound", None), ("broken", 1)):
        Path(f"{name}.py").write_text(f"FAILING = {failing}\n{CHECKS}")
    shared = {
        "lora_dropout": 0,
        "iters": 3,
        "group_size": 4,
        "max_completion_length": 5,
        "data": data,
        "val_data": data,
        "include_trained": True,
    }
    shared |= {"report_rows": 0, "learning_rate": 1e-3, "batch_size": 2}
    sound, broken = ({**shared, "reward_functions_file": Path(f"{name}.py").resolve()} for name in ("sound", "broken"))
    jobs = [
        {"flags": runs.flags(**settings, algorithm=algorithm, output_path=algorithm)}
        for algorithm, settings in (("grpo", broken), ("grpo", sound), ("ppo", sound))
    ]
    assert exit_codes(jobs, size=2) == [[1, 0, 0]] * 2
    assert all("The reward uneven failed on rows.jsonl:2" in log(rank) for rank in range(2))
    for algorithm in ("grpo", "ppo"):
        runs.trainer(**sound, algorithm=algorithm, output_path=algorithm).train()
        for key in ("reward", "val_reward"):
            assert [line[key] for line in metrics(f"rank0/{algorithm}", key)] == [
                line[key] for line in metrics(algorithm, key)
            ]
        assert_close(adapter(f"rank0/{algorithm}"), adapter(algorithm), 1e-3)

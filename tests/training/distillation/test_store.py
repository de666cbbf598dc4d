"""The teacher runs first and alone, and answers each question once."""

import gc
import json
import os
import weakref
from pathlib import Path

import numpy as np
import pytest
from support.ours import adapter, assert_close, metrics
from support.teaching import answers, distill, student, unlabelled, watch_requests

from mlx_vlmtrain import Callback, InputError, Trainer, loader
from mlx_vlmtrain.system.journal import Journal
from mlx_vlmtrain.training.distillation.store import TeacherAnswer


@pytest.fixture
def models(tiny):
    return tiny("qwen2_vl"), tiny("qwen2_vl", seed=1)


def store():
    (file,) = Path(os.environ["MLX_VLMTRAIN_CACHE"]).glob("teachers-v1/*.journal")
    return file


def test_the_two_models_are_never_in_memory_together(models, monkeypatch):
    loaded, alive, load_network = [], [], loader.load_network

    def watched(pretrained, *rest):
        alive.append([name for name, network in loaded if network()])
        network = load_network(pretrained, *rest)
        loaded.append((pretrained.folder, weakref.ref(network)))
        return network

    monkeypatch.setattr(loader, "load_network", watched)
    trainer = student(*models, unlabelled(range(3)))
    assert trainer.check().teacher["unanswered"] == 3 and not loaded
    assert trainer.model
    gc.disable()
    try:
        trainer.train()
    finally:
        gc.enable()
    assert [name for name, _ in loaded] == [models[0], models[1], models[0]] and alive == [[]] * 3


def test_a_second_student_reuses_the_answers(models, tiny, monkeypatch):
    asked = watch_requests(monkeypatch)
    first = distill(*models, unlabelled(range(3)))
    second = student(tiny("qwen2_5_vl"), models[1], unlabelled(range(4)), max_image_tokens=1, output_path="second")
    assert "alone on 1 row" in str(second.check()) and "answers to 3 rows are stored" in str(second.check())
    second.train()
    assert asked == [[1, 2, 3], [4]] and answers(second)[:3] == answers(first)
    distill(models[0], tiny("qwen2_vl"), unlabelled(range(3)), output_path="other teacher")
    distill(*models, unlabelled(range(3)), teacher_max_image_tokens=1, output_path="other size")
    assert asked[2:] == [[1, 2, 3]] * 2


@pytest.mark.parametrize("cache", [True, False])
def test_an_interrupted_teacher_continues(models, monkeypatch, capsys, on_cpu, cache):
    rows, put = unlabelled(range(4)), Journal.put

    def interrupted(journal, key, value):
        if len(journal.values()) == 3:  # its version, and two answers
            raise KeyboardInterrupt
        put(journal, key, value)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Journal, "put", interrupted)
        distill(*models, rows, cache=cache)
    assert "The same command" in capsys.readouterr().err
    with (store() if cache else next(Path("run").rglob("*.journal"))).open("ab") as file:
        file.write(b'\n["cut short", {"tok')
    asked = watch_requests(monkeypatch)
    continued = distill(*models, rows, cache=cache)
    unbroken = distill(*models, rows, cache_dir="fresh", output_path="unbroken")
    assert list(map(len, asked)) == [2, 4] and answers(continued) == answers(unbroken)
    # The teacher's batches differ, and so does its rounding, which Adam's step would magnify in the adapter.
    for ours, theirs in zip(continued._run.splits.train, unbroken._run.splits.train, strict=True):
        for part, expected in zip(ours.teacher_logprobs, theirs.teacher_logprobs, strict=True):
            np.testing.assert_allclose(np.sort(part), np.sort(expected), atol=1e-5)


def test_a_paused_run_samples_as_an_unbroken_one(models, on_cpu):
    class Pause(Callback):
        def on_update(self, metrics):
            if metrics["step"] == 2:
                paused.stop()

    rows, settings = unlabelled(range(3)), {"iters": 6, "lmbda": 0.5, "beta": 0.5, "top_p": 0.9, "batch_size": 2}
    paused = student(*models, rows, [Pause()], **settings)
    assert paused.train().step == 2
    distill(*models, rows, **settings)
    distill(*models, rows, **settings, output_path="unbroken")
    assert {line["on_policy"] for line in metrics("run")[2:]} == {0, 1}
    assert_close(adapter("run"), adapter("unbroken"), tolerance=0)


def test_max_minutes_pauses_the_teacher(models, monkeypatch):
    distill(*models, unlabelled(range(5, 6)))
    result = student(*models, unlabelled(range(3)), max_minutes=1e-9, overwrite=True).train()
    assert not result.finished and "teacher's answers so far stored" in str(result)
    assert json.loads(Path("run/run.json").read_text())["status"] == "paused"
    asked = watch_requests(monkeypatch)
    assert student(*models, unlabelled(range(3))).train().finished and list(map(len, asked)) == [2]
    for _ in range(2):
        assert Trainer.update("run", unlabelled(range(6, 9)), {"max_minutes": 1e-9}).train().output_path.name == "run-2"


def test_the_limit_on_an_answer_changes_no_stored_token(models, monkeypatch):
    asked, rows = watch_requests(monkeypatch), unlabelled(range(2))
    short = distill(*models, rows, max_completion_length=3, output_path="short")
    distill(*models, rows, output_path="long")
    again = distill(*models, rows, max_completion_length=3, output_path="again")
    assert len(asked) == 2 and answers(again) == answers(short)
    assert [line["tokens"] for name in ("short", "long") for line in metrics(name)] == [6, 6, 10, 10]
    assert [line["loss"] for line in metrics("again")] == pytest.approx([line["loss"] for line in metrics("short")])


def test_a_run_keeps_its_folder_and_needs_no_teacher_once_finished(models, monkeypatch):
    rows, settings = unlabelled(range(12)), {"output_path": None, "val_fraction": 0.3, "iters": None, "epochs": 1}
    trainer = student(*models, rows, **settings)
    folder = trainer.output_path
    assert trainer.train().output_path == folder == student(*models, rows, **settings).output_path
    store().unlink()
    asked, again = watch_requests(monkeypatch), student(*models, rows, **settings)
    assert again.train().output_path == folder and not asked


def test_another_teacher_is_another_run(models, tiny):
    distill(*models, unlabelled(range(2)))
    with pytest.raises(InputError, match="differs from this one in the teacher model"):
        distill(models[0], tiny("qwen2_vl"), unlabelled(range(2)))


def test_version_1_of_the_store(models):
    entry = {"tokens": [7], "top": ["BwAAAAkAAAA=", "AAAAvwAAgL8AAID/"]}
    answer = TeacherAnswer.of_entry(entry)
    assert answer.top.tokens.tolist() == [[7, 9]] and answer.top.logprobs.tolist() == [[-0.5, -1, float("-inf")]]
    assert answer.to_entry() == entry and TeacherAnswer.of_entry({"choices": [-1.0, -2.0]}).choices == [-1, -2]
    distill(*models, unlabelled(range(1)))
    with store().open("a") as file:
        file.write("\n" + json.dumps(["format_version", 2]))
    with pytest.raises(InputError, match="format version 2"):
        student(*models, unlabelled(range(1)))

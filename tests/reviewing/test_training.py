"""The Train button and the model's process, without a browser."""

import json
import os
import shutil
from pathlib import Path

import pytest
from support.colours import shade_rows
from support.editing import copied
from support.ours import train, write_rows
from support.reviewing import photos, sheet, until

from mlx_vlmtrain import TrainConfig
from mlx_vlmtrain.inference.constraints import OutputConstraint
from mlx_vlmtrain.media.images import image_source
from mlx_vlmtrain.reviewing.model_worker import Failure, ModelWorker, Request
from mlx_vlmtrain.reviewing.training_worker import Job, trainer_for

QUICK = {"auto": False, "epochs": 1, "report_rows": 0}


def test_a_round_can_be_stopped_and_goes_on_from_there(serve, tiny):
    truth = photos()
    page = serve(model=tiny("qwen2_vl"), config={"iters": 100_000})
    assert "Training needs" in page.reply("train")["error"]
    page.label_next(truth, 6)
    steps = []
    for _ in range(2):
        page("train")
        steps.append(until(lambda: page.state["training"].get("step")))
        assert "is training" in page.reply("rename_class", old="red", new="rose")["error"]
        until(lambda: page.state["training"]["step"] > 20)
        page("stop")
        until(lambda: page.state["training"].get("outcome") == "stopped")
    (record,) = Path("runs").glob("*/run.json")
    assert json.loads(record.read_text())["status"] == "interrupted" and steps[1] > 20 and not page.state["rounds"]


def test_an_adapter_suggests_its_own_classes_and_its_audit_finds_the_wrong_label(serve, tiny):
    train(tiny("qwen2_vl"), write_rows(shade_rows(range(30, 54))), probe=True, epochs=12, learning_rate=5e-3)
    truth = photos(12)
    rows = "".join(
        f"photos/{name},{'blue' if name == '00.png' else kind},train\n" for name, kind in list(truth.items())[:9]
    )
    Path("photos-labels.csv").write_text(f"image,answer,split\n{rows}")
    page = serve(adapter_path="run")
    assert (page.state["question"], [own["name"] for own in page.state["classes"]]) == (
        "Colour?",
        ["blue", "green", "red"],
    )
    until(lambda: not page.state["to_audit"])
    page("rename_class", old="red", new="rose")
    card = until(lambda: (card := page("next", view="suspects")["card"])["suggestion"] and card)
    assert (page.state["suspects"], card["name"], card["suggestion"]["answer"]) == (1, "00.png", "rose")
    page.label("00.png", "blue")
    assert page.state["suspects"] == 0


def test_labelling_goes_on_if_the_model_cannot_be_loaded(serve, tiny):

    model = copied(tiny("qwen2_vl"))
    truth = photos()
    (model / "model.safetensors").write_bytes(b"damaged")
    page = serve(model=model)
    assert "model.safetensors" in until(lambda: page.state["model_error"])
    page.label_next(truth, 5)
    page("train")
    assert "model.safetensors" in until(lambda: page.state["training"].get("error")) and len(sheet()) == 5


def job_for(serve, model, adapter=None, labels=10):
    truth, page = photos(), serve(prompt="Colour?")
    page.label_next(truth, labels)
    return Job(page.server.labels, Path("photos"), Path("round"), model and str(model), adapter, QUICK), page, truth


def test_the_first_round_from_an_adapter_trains_on_its_runs_data_too(serve, tiny):
    Path("table.csv").write_text(
        "file,kind\n" + "".join(f"old/{name},{kind}\n" for name, kind in photos(40, "old").items() if name >= "20")
    )
    before = train(
        tiny("qwen2_vl"), "table.csv", columns={"answer": "kind"}, prompt="Colour?", val_fraction=0.3, epochs=1
    ).check()
    after = trainer_for(job_for(serve, None, "run")[0], []).check()
    assert (after.rows, after.validation_rows) == (before.rows + 8, before.validation_rows + 2)


def test_an_adapters_held_out_pictures_stay_so_and_new_ones_are_trained_on(serve, tiny):
    def write_folders(count):
        for name, kind in photos(count, "new").items():
            os.renames(f"new/{name}", f"photos/{kind}/{name}")

    write_folders(12)
    run = train(tiny("qwen2_vl"), "photos", prompt="Colour?", val_fraction=0.3, iters=1)._run
    write_folders(42)
    serve(adapter_path="run").label("red/00.png", "red")
    splits = {Path(row["images"]).name: row["split"] for row in sheet()}
    for examples, split in ((run.splits.train, "train"), (run.splits.validation, "validation")):
        assert {splits[Path(own.images[0].source.name).name] for own in examples} == {split}
    assert list(splits.values()).count("train") >= 28


def test_a_copy_of_the_project_trains_on_its_own_labels(serve, tiny, monkeypatch):
    Path("here").mkdir()
    monkeypatch.chdir("here")
    job, page, truth = job_for(serve, tiny("qwen2_vl"))
    trainer_for(job._replace(folder=Path("runs/round")), []).train()
    shutil.copytree(".", "../there")
    monkeypatch.chdir("../there")
    page = serve()
    page.label_next(truth, 4)
    assert trainer_for(job._replace(folder=Path("runs/round"), labels=page.server.labels), []).check().rows == 12


def test_an_adapter_whose_rows_are_gone_is_trained_further(serve, tiny):
    train(tiny("qwen2_vl"), shade_rows(range(30, 36)), epochs=1)
    trainer = trainer_for(job_for(serve, None, "run")[0], [])
    assert (trainer.config.adapter_path, trainer.check().rows) == ("run", 8)


def test_a_first_round_that_was_stopped_starts_again_on_new_labels(serve, tiny):
    job, page, truth = job_for(serve, tiny("qwen2_vl"))
    assert trainer_for(job._replace(settings=QUICK | {"max_minutes": 1e-9}), []).train().status == "paused"
    page.label_next(truth, 4)
    assert trainer_for(job, []).train().step == 3


@pytest.mark.first_case
@pytest.mark.parametrize("settings", [{"probe": True}, {"train_projector": True}, {"train_vision": True}], ids=str)
def test_embeddings_do_not_depend_on_the_adapter_and_a_bad_picture_costs_only_its_own(tiny, settings):
    train(tiny("qwen2_vl"), shade_rows(range(9)), epochs=1, **settings)
    photos(2)
    Path("photos/00.png").write_text("broken")
    requests = [Request(name, (image_source(f"photos/{name}"),), "Colour?", "red") for name in ("00.png", "01.png")]
    base, tuned = (
        ModelWorker(str(tiny("qwen2_vl")), adapter, TrainConfig(cache=False), True) for adapter in (None, "run")
    )
    answers = tuned.answers(requests, "classes", OutputConstraint(choices=("a", "b")))
    results = [base.summaries(requests, True), tuned.summaries(requests, True), answers, tuned.suspicions(requests)]
    assert [[isinstance(own, Failure) for own in pair] for pair in results] == [[True, False]] * 4
    assert (results[0][1] == results[1][1]).all()

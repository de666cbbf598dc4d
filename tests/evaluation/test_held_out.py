"""No score counts a picture that the adapter, or one before it, trained on, unless it is asked to."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.editing import assert_refused
from support.ours import adapter, metrics, train
from support.rows import picture

from mlx_vlmtrain import Trainer, load


def write_table(numbers, file="rows.csv", wrong=()):
    for number in numbers:
        picture(28, 28, number).save(f"{number}.png")
    answers = {number: ("red", "blue")[(number + (number in wrong)) % 2] for number in numbers}
    Path(file).write_text("image,question,answer\n" + "".join(f"{n}.png,Colour?,{a}\n" for n, a in answers.items()))
    return file


def numbers_in(rows):
    return {int(Path(row.images[0].source.name).stem) for row in rows}


@pytest.fixture
def first(tiny):
    return train(tiny("qwen2_vl"), write_table(range(30)), iters=1, val_fraction=0.3, output_path="first")._run.splits


def test_a_chain_of_runs_never_validates_on_what_any_trained_on(tiny, first):
    second = train(None, write_table(range(20, 50)), adapter_path="first", iters=1, val_fraction=0.3, seed=1)
    shutil.rmtree("first")
    third = Trainer(None, write_table(range(60)[::-1]), {"adapter_path": "run", "val_fraction": 0.5, "seed": 2})
    trained = numbers_in(first.train) | numbers_in(second._run.splits.train)
    assert numbers_in(second._run.splits.validation).isdisjoint(numbers_in(first.train))
    assert numbers_in(third._run.splits.validation).isdisjoint(trained) and third.check().validation_rows


def test_evaluate_leaves_out_and_counts_the_rows_that_were_trained_on(first):
    model = load(adapter_path="first")
    scores = model.evaluate("rows.csv", max_tokens=1)
    assert numbers_in(scores.predictions) == numbers_in(first.validation)
    assert f"Left out {len(first.train)} rows that first trained on" in str(scores)
    asked = model.evaluate("rows.csv", max_tokens=1, include_trained=True)
    assert len(asked.predictions) == 30 and "flatter" in str(asked)
    picture(28, 28, min(numbers_in(first.train))).save("renamed.png")
    assert_refused(
        lambda: model.evaluate([{"image": "renamed.png", "question": "Other?", "answer": "x"}]), "trained on"
    )


def test_a_run_is_scored_and_compared_after_its_labels_are_corrected(tiny, first):
    held = numbers_in(first.validation)
    write_table([*range(30)[::-1], 30], wrong=(min(held), min(numbers_in(first.train))))
    scores = load(adapter_path="first").evaluate(max_tokens=1)
    assert numbers_in(scores.predictions) == held
    corrected = next(row for row in scores.predictions if numbers_in([row]) == {min(held)})
    assert corrected.references == (("blue", "red")[min(held) % 2],)
    other = train(tiny("qwen2_vl"), "rows.csv", iters=1, val_fraction=0.6, seed=5)
    fair = numbers_in(other._run.splits.validation) - numbers_in(first.train)
    assert other.model.compare("first", max_tokens=1).to_dict()["rows"] == len(fair) > 0


def test_early_stopping_leaves_the_best_adapter_in_the_runs_folder(tiny):
    settings = {"val_data": write_table(range(8, 12), "val.csv", wrong=range(12)), "steps_per_eval": 1}
    settings["metric_for_best_model"] = "loss"
    result = train(tiny("qwen2_vl"), write_table(range(8)), iters=40, learning_rate=0.05, early_stopping=2, **settings)
    losses = [line["val_loss"] for line in metrics("run", "val_loss")]
    assert json.loads(Path("run/run.json").read_text())["status"] == "stopped early" and losses[-1] > min(losses)
    np.testing.assert_equal(adapter("run"), adapter("run/best"))
    assert result.evaluate(max_tokens=1).tuned["loss"] == pytest.approx(min(losses), abs=1e-4)

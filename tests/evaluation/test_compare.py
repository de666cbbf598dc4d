"""Two trained runs are compared with each other, and the better one is scored by class and audited."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from support.colours import colour_rows
from support.ours import losses, train, write_rows
from support.rows import picture

from mlx_vlmtrain import InputError, audit, evaluate, load
from mlx_vlmtrain.adapters.tuning import adapters
from mlx_vlmtrain.api.model import spec_of
from mlx_vlmtrain.cli import run_command
from mlx_vlmtrain.evaluation.compare import pair_up


@pytest.fixture(scope="module")
def runs(tiny, tmp_path_factory):
    """`good` learns from rows of which 3 and 8 are wrong. `idle` learns nothing, from some of good's held-out rows."""
    folder = tmp_path_factory.mktemp("runs")
    held_out = write_rows(colour_rows(range(16, 30)), folder / "val.jsonl")
    data = write_rows(colour_rows(range(16), wrong=(3, 8)), folder / "train.jsonl")
    settings = {"val_data": held_out, "cache": False, "steps_per_eval": 100}
    train(tiny("qwen2_vl"), data, output_path=folder / "good", iters=24, learning_rate=5e-3, **settings)
    data = write_rows(colour_rows(range(16, 18)), folder / "other.jsonl")
    train(tiny("qwen2_vl"), data, output_path=folder / "idle", iters=1, lora_rank=2, cache=False)
    return folder


def test_a_missing_run_is_named_by_its_own_flag(runs, capsys):
    assert run_command(evaluate.command, ["--adapter-path", str(runs / "good"), "--against", str(runs)])
    assert "Give --against the folder" in capsys.readouterr().err


def test_two_runs_on_the_rows_that_neither_trained_on(runs, capsys):
    words = ["--adapter-path", str(runs / "good"), "--against", str(runs / "idle"), "--json"]
    assert run_command(evaluate.command, words) == 0
    printed = capsys.readouterr()
    result = json.loads(printed.out)
    assert result["rows"] == len(result["changed"]) == 12 and "Left out 2 rows" in result["caveats"][0]
    match = result["differences"]["exact_match"]
    assert (match["run"], match["against"]) == (1, 0) and match["interval"][0] > 0 and "good is better" in printed.err
    assert "--lora-rank (8 against 2)" in result["settings"]

    model = load(adapter_path=runs / "good")
    with pytest.raises(InputError, match="trained on all of these rows"):
        model.compare(runs / "idle", runs / "train.jsonl")
    model.save_adapter("loose")
    Path("loose/trained_on.json").unlink()  # as another trainer's adapter has none
    comparison = model.compare("loose", max_rows=4)
    assert "loose may have trained on some" in str(comparison) and "could be chance" in comparison._repr_html_()


def test_rows_that_share_a_place_are_paired_with_themselves(runs):
    Path("data").mkdir(), picture(56, 56).save("data/a.png")
    Path("data/a.json").write_text(json.dumps([{"question": question, "answer": "red"} for question in ("A?", "B?")]))
    pair = pair_up(
        spec_of(load(None, runs / "good", lazy=True)), spec_of(load(None, runs / "idle", lazy=True)), "data", {}
    )
    assert [[row.conversation.turns[0].text for row in rows.examples] for rows in pair.rows] == [["A?", "B?"]] * 2


def test_a_trainers_model_belongs_to_its_own_run(runs, tiny):
    trainer = train(tiny("qwen2_vl"), write_rows(colour_rows(range(2))), adapter_path=runs / "good", iters=1)
    assert {line["where"] for line in trainer.model.audit(max_tokens=1).rows} == {"rows.jsonl:1", "rows.jsonl:2"}


def test_classes_are_in_the_evaluation(runs):
    evaluation = load(adapter_path=runs / "good").evaluate(max_rows=6, choices=["red", "blue", "<b>"])
    assert evaluation.tuned["per_class"]["red"]["recall"] == 1
    assert evaluation.tuned["per_class"]["<b>"] == {"precision": None, "recall": None, "rows": 0}
    assert "precision" in str(evaluation) and "&lt;b&gt;" in evaluation._repr_html_()


@pytest.mark.parametrize(("iters", "strength"), [(1, 1), (60, 0.5)])
def test_the_audit_weakens_only_an_adapter_that_has_fitted_its_rows(tiny, iters, strength):
    rows = colour_rows(range(4))
    model = train(tiny("qwen2_vl"), write_rows(rows), iters=iters, learning_rate=5e-3).model
    before, found = losses(model, rows), {line["where"]: line["suspicion"] for line in model.audit(max_tokens=1).rows}
    np.testing.assert_array_equal(losses(model, rows), before)
    for adapter in adapters(model.network).values():
        adapter.lora_b *= strength
    expected = [1 - np.exp(-losses(model, [own]).max()) for own in rows]
    assert [found[f"rows.jsonl:{number}"] for number in (1, 2, 3, 4)] == pytest.approx(expected, abs=1e-4)


def test_the_audit_puts_the_wrong_labels_first(runs):
    assert run_command(audit.command, ["--adapter-path", str(runs / "good"), "--output-path", "audit"]) == 0
    with open("audit/suspects.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 16
    assert {(line["where"], line["given"], line["answer"]) for line in rows[:2]} == {
        ("train.jsonl:4", "blue", "red"),
        ("train.jsonl:9", "red", "blue"),
    }
    assert Path("audit/suspects.html").read_text().count("<img ") == 16

"""Scores by class and by confidence, continuing an evaluation, two runs against each other, and the audit."""

import csv
import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support
from support.ours import train, tuned, write_rows
from support.rows import picture, row

from mlx_vlmtrain import InputError, audit, evaluate, load
from mlx_vlmtrain.api.model import spec_of
from mlx_vlmtrain.cli import run_command
from mlx_vlmtrain.evaluation import scoring
from mlx_vlmtrain.evaluation.compare import pair_up
from mlx_vlmtrain.evaluation.scores import Prediction, by_class, by_confidence, class_names, paired_differences
from mlx_vlmtrain.inference.generator import Generator

COLOURS = {"red": (220, 20, 20), "blue": (20, 20, 220)}
NUMBERS = itertools.count()


def colour_rows(numbers, wrong=()):
    def one(number):
        name, other = list(COLOURS)[:: 1 if number % 2 else -1]
        image = Image.new("RGB", (56, 56), tuple(value + number for value in COLOURS[name]))
        return row([image, "Colour?"], other if number in wrong else name)

    return [one(number) for number in numbers]


def predicted(reference, answer, confidence=1.0):
    """Each has a question of its own, so that the rows are independent."""
    scores = {"tuned": {"exact_match": (reference == answer, 1), "anls": (reference == answer, 1)}}
    return Prediction(
        "", str(next(NUMBERS)), (reference,), (), {"tuned": answer}, scores, confidences={"tuned": confidence}
    )


def test_scores_by_class_are_scikit_learns():
    random, names = np.random.default_rng(0), ["a", "b", "c"]
    true, answers = random.choice(names, 50).tolist(), random.choice([*names, "junk"], 50).tolist()
    rows = list(map(predicted, true, answers))
    found = by_class(rows, "tuned", class_names(rows, ()))
    expected = precision_recall_fscore_support(true, answers, labels=names)
    for key, values in zip(("precision", "recall", "rows"), (expected[0], expected[1], expected[3])):
        assert [found["per_class"][name][key] for name in names] == pytest.approx(values)
    matrix = [[found["confusion"][name].get(answer, 0) for answer in (*names, "(other)")] for name in names]
    assert matrix == confusion_matrix(true, answers, labels=[*names, "junk"])[:3].tolist()
    assert class_names([predicted(f"text {number}", "") for number in range(9)], ()) == []
    mixed = [predicted("a", "a"), *(predicted(f"text {number}", "a") for number in range(9))]
    assert by_class(mixed, "tuned", class_names(mixed, ["a", "b"]))["confusion"] == {"a": {"a": 1}, "b": {}}


def test_accuracy_as_the_least_confident_are_set_aside():
    rows = [predicted("a", answer, confidence) for answer, confidence in zip("abab", (0.9, 0.2, 0.6, 0.6))]
    assert [tuple(line.values()) for line in by_confidence(rows)] == [(0.2, 4, 0.5), (0.6, 3, 2 / 3), (0.9, 1, 1)]


def test_an_interrupted_evaluation_keeps_its_work(tiny, monkeypatch):
    model, rows, answers, measured = tuned(tiny("qwen2_vl")), colour_rows(range(20)), Generator.answers, []
    whole = model.evaluate(rows, max_tokens=2)

    def counted(generator, engine, questions):
        if len(measured) == 3 * 16 and stops.pop():
            raise KeyboardInterrupt
        measured.extend(questions)
        return answers(generator, engine, questions)

    stops = [False, True]
    monkeypatch.setattr(Generator, "answers", counted)
    with pytest.raises(KeyboardInterrupt):
        model.evaluate(rows, max_tokens=2)
    assert model.evaluate(rows, max_tokens=2).to_dict() == whole.to_dict()
    assert len(measured) == 3 * 20


def test_an_evaluation_needs_no_room_for_its_journal(tiny, monkeypatch):
    model, rows = tuned(tiny("qwen2_vl")), colour_rows(range(2))
    whole = model.evaluate(rows, max_tokens=2).to_dict()
    monkeypatch.setattr(scoring, "_journal_file", lambda *_: Path("missing/journal"))
    assert model.evaluate(rows, max_tokens=2).to_dict() == whole


def test_the_paired_interval():
    first = [predicted("a", answer) for answer in "a" * 60 + "b" * 40]
    second = [predicted("a", answer) for answer in "a" * 50 + "b" * 50]
    found = paired_differences(first, second)
    assert found["exact_match"][:2] == (0.6, 0.5)
    assert found["exact_match"].interval == pytest.approx((0.0342, 0.1618), abs=1e-3)  # unpaired, it would cover 0
    assert found["anls"].interval == found["exact_match"].interval
    low, high = paired_differences(first, first)["exact_match"].interval
    assert low == -high < 0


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


def test_the_audit_takes_each_answer_of_a_conversation_and_keeps_text_as_text(tiny):
    found = tuned(tiny("qwen2_vl")).audit([row([picture(56, 56), "<script>"], "=cmd()", "And?", "red")], max_tokens=2)
    assert {(line["question"], line["given"]) for line in found.rows} == {("<script>", "=cmd()"), ("And?", "red")}
    found.save("audit")
    assert '"\'=cmd()"' in Path("audit/suspects.csv").read_text()
    assert "<script>" not in Path("audit/suspects.html").read_text()

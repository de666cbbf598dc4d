"""Confidence, scores, comparisons and the audit for each field, and the constraint that a run remembers."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from support.colours import SHADES, shade_rows
from support.ours import train
from support.predicting import lines, table
from support.reviewing import as_lora_reads, save_sheet

from mlx_vlmtrain import InputError, load
from mlx_vlmtrain.api.model import loaded_of
from mlx_vlmtrain.cli import evaluate, run_command
from mlx_vlmtrain.evaluation.held_out import held_out

READING = {"columns": {"answer": "colour+lot"}, "prompt": "Read."}
WRONG = 4  # the row whose colour is mislabelled


def write_table(folder, name, numbers):
    """A picture shows its colour. Nothing shows its lot."""
    text = "image,colour,lot\n"
    for number, row in zip(numbers, shade_rows(numbers)):
        row["images"][0].save(folder / f"{number}.png")
        text += f"{number}.png,{SHADES[(number + (number == WRONG)) % 3]},{1 + (number > 40 and number % 2)}\n"
    (folder / name).write_text(text)


@pytest.fixture(scope="module")
def home(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fields")
    write_table(folder, "train.csv", range(30))
    write_table(folder, "test.csv", range(41, 53))
    settings = READING | {"learning_rate": 1e-2, "cache_dir": folder / "cache", "lora_rank": 16}
    train(tiny("qwen2_vl"), folder / "train.csv", **settings, epochs=12, output_path=folder / "run")
    train(tiny("qwen2_vl"), folder / "train.csv", **settings, iters=1, output_path=folder / "early")
    return folder


def test_a_fields_confidence_is_the_probability_of_its_own_tokens(home):
    model = load(adapter_path=home / "run")
    (result,) = model.predict([home / "42.png"], "answers.jsonl", unconstrained=True)
    loaded = loaded_of(model)
    (example,) = held_out(loaded.spec, [{"image": home / "42.png", "answer": result["answer"]}], {}).examples
    sequence, decode = example.sequences[0], loaded.spec.example_builder.renderer.vocabulary.decode
    tokens = sequence.ids[sequence.is_target].tolist()
    forced = np.array(next(loaded.engine.log_probabilities([loaded.engine.pack([example])])))
    ends = np.array([0, *(len(decode(tokens[: at + 1])) for at in range(len(tokens)))])
    for name, value in json.loads(result["answer"]).items():
        start = decode(tokens).index(f'"{value}"')
        own = forced[(ends[1:] > start) & (ends[:-1] <= start + len(value) + 2)]
        assert result["field_confidence"][name] == pytest.approx(math.exp(own.sum()), rel=1e-3)
    assert lines("answers.jsonl")[0]["field_confidence"].keys() == {"colour", "lot"}


def test_the_csv_has_a_confidence_for_each_field_and_trains_again_once_corrected(home, capsys):
    results = load(adapter_path=home / "run").predict([home / "42.png", home / "43.png"], "answers.csv")
    rows = table("answers.csv")
    assert [float(row["confidence.lot"]) for row in rows] == [own["field_confidence"]["lot"] for own in results]
    save_sheet([rows[0] | {"lot": "9"}, rows[1] | {"checked": "x"}], "answers.csv")
    expected = [json.dumps(json.loads(results[0]["answer"]) | {"lot": "9"}), results[1]["answer"]]
    assert list(as_lora_reads("answers.csv").values()) == expected
    rows = held_out(loaded_of(load(adapter_path=home / "run")).spec, "answers.csv", {})
    assert [own.conversation.turns[-1].text for own in rows.examples] == expected
    assert "Not used" not in capsys.readouterr().err


def test_answers_keep_to_the_runs_schema_unless_they_are_freed_or_asked_something_else(home):
    model, pictures = load(adapter_path=home / "early"), [home / "42.png"]
    schema = loaded_of(model).spec.metadata.schema

    def answer(**options):
        return model.predict(pictures, max_tokens=9, **options)[0]["answer"]

    assert answer() == answer(json_schema=schema) != answer(unconstrained=True)
    assert answer().startswith("{") and answer(unconstrained=True) == model.generate(None, pictures, max_tokens=9)
    assert answer(prompt="Hello") == model.generate("Hello", pictures, max_tokens=9)
    with pytest.raises(InputError, match="contradicts"):
        answer(choices=["a", "b"], unconstrained=True)


def test_answers_keep_to_the_runs_classes(tiny):
    model = train(tiny("qwen2_vl"), shade_rows(range(9)), iters=1).model
    rows = shade_rows(range(20, 24))
    own, told, free = (
        model.evaluate(rows, **options) for options in ({}, {"choices": SHADES}, {"unconstrained": True})
    )
    assert own.to_dict()["base"]["exact_match"] == told.base["exact_match"] and "3 classes" in repr(own)
    assert {row.answers[name] for row in own.predictions for name in ("base", "tuned")} <= set(SHADES)
    assert not {row.answers["tuned"] for row in free.predictions} & set(SHADES)
    assert [result["answer"] for result in model.predict(rows)] == [row.answers["tuned"] for row in own.predictions]


def test_each_field_is_scored_and_compared_by_itself(home):
    model = load(adapter_path=home / "run")
    scores = model.evaluate(home / "test.csv")
    assert scores.tuned["fields"] == {"colour": 1, "lot": 0.5}
    assert scores.tuned["field_intervals"]["lot"] == pytest.approx([0.254, 0.746], abs=1e-3)  # Wilson's, for 6 of 12
    assert scores.tuned["by_field_confidence"][0] | {"least_confidence": 0} == {
        "least_confidence": 0,
        "fields": 24,
        "accuracy": 0.75,
    }
    comparison = model.compare(home / "early", home / "test.csv")
    fields = comparison.to_dict()["fields"]
    assert (fields["colour"]["run"], fields["lot"]["run"]) == (1, 0.5) and fields["colour"]["interval"][0] > 0
    assert "field colour" in repr(comparison) and "fields set aside" in repr(scores)


def test_the_audit_names_the_cell_and_that_cell_can_be_corrected(home):
    audit = load(adapter_path=home / "run").audit(output_path="audit")
    first = audit.rows[0]
    assert (Path(first["images"][0]).name, first["field"]) == (f"{WRONG}.png", "colour")
    assert first["field_suspicion"]["colour"] > 0.5 > first["field_suspicion"]["lot"]
    top, *others = table("audit/suspects.csv")
    assert float(top["suspicion.colour"]) == first["field_suspicion"]["colour"]
    save_sheet([top | {"colour": "green"}, *others], "audit/suspects.csv")
    expected = {f"{number}.png": json.dumps({"colour": SHADES[number % 3], "lot": "1"}) for number in range(30)}
    assert as_lora_reads("audit/suspects.csv") == expected


def test_a_model_with_no_adapter_scores_as_the_base_of_its_runs(home, tiny, capsys):
    expected = load(adapter_path=home / "run").evaluate(home / "test.csv", unconstrained=True, max_rows=3).base
    flags = ["--model", str(tiny("qwen2_vl")), "--columns", "answer=colour+lot", "--prompt", "Read.", "--max-rows", "3"]
    assert run_command(evaluate.command, flags) == 2
    assert run_command(evaluate.command, [*flags, "--data", str(home / "test.csv"), "--json"]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["base"]["loss"] == pytest.approx(expected["loss"], rel=1e-4)
    assert json.loads(printed.out)["base"]["cer"] == expected["cer"]
    assert "Give --data" in printed.err and "With no adapter" in printed.err and not list(Path().iterdir())

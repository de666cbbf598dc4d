"""Answers that keep to a schema, or to some choices."""

import json
from pathlib import Path

import jsonschema
import pytest
import torch
from support.oracle import Oracle
from support.ours import train
from support.rows import picture, ragged_rows, row

from mlx_vlmtrain import InputError, generate, load
from mlx_vlmtrain.cli import run_command
from mlx_vlmtrain.inference.constraints import Grammar

SCHEMA = {
    "type": "object",
    "properties": {"kind": {"$ref": "#/$defs/kind"}, "n": {"type": "integer", "minimum": 0, "maximum": 99}},
    "$defs": {"kind": {"enum": ["cat", "café"]}},
    "required": ["kind", "n"],
    "additionalProperties": False,
}
TIGHT = SCHEMA | {"x-guidance": {"whitespace_flexible": False}}  # a random model spends its tokens on spaces


@pytest.mark.parametrize("family", ["qwen2_vl", "idefics3", "llava"])
@pytest.mark.first_case
def test_every_finished_answer_validates(tiny, family):
    model, rows = load(tiny(family)), ragged_rows()
    results = model.predict(rows, json_schema=SCHEMA, max_tokens=200)
    assert not any(result["truncated"] for result in results)
    for result in results:
        jsonschema.validate(json.loads(result["answer"]), SCHEMA)
    alone = model.generate(rows[1]["messages"][:-1], rows[1]["images"], json_schema=SCHEMA)
    assert alone == results[1]["answer"]
    jsonschema.validate(json.loads(model.generate("Q", json_schema=TIGHT, temperature=2)), SCHEMA)
    assert all(result["truncated"] for result in model.predict(rows, json_schema=SCHEMA, max_tokens=3))


def test_a_schema_leaves_a_trained_answer_as_it_is(tiny):
    answer = '{\n  "kind": "cat",\n  "n": 7\n}'
    model = train(tiny("idefics3"), [row("Q", answer)], iters=60, learning_rate=1e-2).model
    assert model.generate("Q") == model.generate("Q", json_schema=SCHEMA) == answer


def test_the_schema_waits_for_the_reasoning_to_end(tiny):
    example_builder = load(tiny("qwen3_5"))._loaded.spec.example_builder
    vocabulary, stops = example_builder.renderer.vocabulary, example_builder.renderer.stop_ids
    grammar = Grammar(SCHEMA, vocabulary, example_builder.capacity.vocabulary, stops)
    follower, (word,), (brace,) = (
        grammar.grammar_state(thinks=True),
        *(vocabulary.encode(text).ids for text in ("red", "{")),
    )
    assert grammar.allowed([follower])[0, [word, brace, *stops]].tolist() == [True, True, *[False] * len(stops)]
    for token in vocabulary.encode("red</think>\n\n").ids:
        follower.advance(token)
    assert grammar.allowed([follower])[0, [word, brace]].tolist() == [False, True]


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_5", "idefics3"])
def test_the_confidence_of_a_choice_is_its_probability_among_them(tiny, family):
    model, oracle, choices = load(tiny(family)), Oracle(tiny(family)), ["red", "cat", "two", "red cat"]
    questions = [[picture(60, 60, seed), "What?"] for seed in range(3)]
    for question, result in zip(questions, model.predict([row(q, "x") for q in questions], choices=choices)):
        with torch.no_grad():
            chances = torch.stack([-oracle.row_loss(row(question, choice))[0] for choice in choices]).softmax(0)
        assert result["answer"] == choices[chances.argmax()] == model.generate("What?", question[0], choices=choices)
        assert result["confidence"] == pytest.approx(chances.max().item(), abs=1e-4)


def test_the_command_reads_a_schema_as_windows_saves_it(tiny, capsys):
    Path("schema.json").write_text(json.dumps(TIGHT), encoding="utf-16")
    assert (
        run_command(
            generate.command, ["--model", str(tiny("qwen2_vl")), "--prompt", "Q", "--json-schema", "schema.json"]
        )
        == 0
    )
    jsonschema.validate(json.loads(capsys.readouterr().out), SCHEMA)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"json_schema": {"total": 1.5}}, "an example and not a schema"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": "missing.json"}, "missing.json cannot be read"),
        ({"choices": ["a,b"]}, "two or more"),
        ({"choices": "ab"}, "a list of texts"),
        ({"choices": ["a", "b"], "json_schema": SCHEMA}, "Give one of them"),
        ({"choices": ["a", "b"], "thinking": True}, "no room to think"),
    ],
)
def test_what_cannot_be_kept_to_is_refused(tiny, options, cause):
    with pytest.raises(InputError, match=cause):
        load(tiny("qwen2_vl")).generate("Q", **options)

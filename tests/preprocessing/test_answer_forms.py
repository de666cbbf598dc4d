"""Which schema or classes a run records."""

import json

import pytest
from jsonschema import Draft202012Validator
from support.ours import train
from support.rows import picture, row

from mlx_vlmtrain import Trainer
from mlx_vlmtrain.preprocessing.answer_forms import common_schema


def schema_of(*values):
    return common_schema([json.dumps(value) for value in values])


def recorded(tiny, answers, questions=("Which?",), **settings):
    rows = [row([picture(28, 28, at), questions[at % len(questions)]], text) for at, text in enumerate(answers)]
    metadata = Trainer(tiny("qwen2_vl"), rows, {"val_fraction": 0, **settings})._run.spec.metadata
    return sorted(metadata.choices) or metadata.schema


def test_the_schema_has_every_field_in_its_order_with_the_types_that_were_seen():
    values = [
        {"a": 1, "c": [{"d": "x"}], "e": None},
        {"a": 1.5, "b": True, "c": [], "e": None},
        {"a": None, "c": [], "e": None},
    ] * 2
    schema = schema_of(*values)
    accepts = Draft202012Validator(schema).is_valid
    assert list(schema["properties"]) == ["a", "b", "c", "e"] and schema["required"] == ["a", "c", "e"]
    assert all(map(accepts, [*values, {"a": 2.5, "c": [{"d": "y"}] * 3, "e": "never seen filled"}]))
    assert not any(map(accepts, [{"a": "1", "c": [], "e": None}, values[0] | {"z": 1}, values[0] | {"c": [1]}]))


def test_keys_that_are_data_or_have_no_one_order_are_left_open():
    assert schema_of({"tea": 1}, {"tea": 1, "rice": 2}, {"salt": 1}) == {"type": "object"}
    assert schema_of({"a": 1, "b": 2}, {"b": 2, "a": 1}) == {"type": "object"}
    assert common_schema(['{"a": 1}', "words"]) is common_schema(['```json\n{"a": 1}\n```']) is schema_of([1]) is None


@pytest.mark.parametrize(
    ("answers", "questions", "expected"),
    [
        ("ababab", ["Which?"], ["a", "b"]),
        ("aaaaaaaaabbbcd", ["Which?"], None),  # more are likely to come, as among the names of shops
        ("ababab", ["Which?", "Who?"], None),
        ("aaaaaa", ["Which?"], None),
    ],
)
def test_only_a_closed_set_of_answers_to_one_question_is_kept_to(tiny, answers, questions, expected):
    assert recorded(tiny, answers, questions) == expected


def test_a_few_corrections_do_not_narrow_what_the_starting_adapter_knows(tiny):
    def start(answers):
        rows = [row([picture(28, 28, at), "Which?"], text) for at, text in enumerate(answers)]
        return train(tiny("qwen2_vl"), rows, iters=1, overwrite=True).output_path

    assert recorded(tiny, "aa", adapter_path=start("abc" * 3)) == ["a", "b", "c"]
    assert recorded(tiny, "adadad", adapter_path="run") == ["a", "b", "c", "d"]
    adapter = start(['{"a": 1, "b": 2}', '{"a": 1}'] * 2)
    assert list(recorded(tiny, ['{"a": 3}'] * 2, adapter_path=adapter)["properties"]) == ["a", "b"]

import pytest

from mlx_vlmtrain import InputError
from mlx_vlmtrain.reviewing.forms import Form

LINE = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "count": {"type": "integer"}},
    "required": ["name"],
}
SCHEMA = {  # as Pydantic writes one
    "$defs": {"Line": LINE},
    "type": "object",
    "required": ["total", "lines", "note"],
    "properties": {
        "total": {"type": "number", "minimum": 0},
        "paid": {"type": "boolean"},
        "unit": {"enum": ["EUR", "1", 2]},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "lines": {"type": "array", "items": {"$ref": "#/$defs/Line"}},
        "more": {},
    },
}
FORM = Form(SCHEMA, is_strict=True)


@pytest.mark.parametrize(
    "answer",
    [
        '{"total": 1.50, "note": null, "lines": []}',
        '{"total": 0, "paid": false, "unit": "1", "note": "007", "lines": [{"name": "é\\n\\"", "count": 2}]}',
        '{"total": 1e3, "unit": 2, "note": "null", "lines": [], "more": {"a": [1.10]}}',
    ],
)
def test_an_answer_comes_back_from_the_form_as_it_went_in(answer):
    assert FORM.answer_of(FORM.values_of(answer)) == answer


@pytest.mark.parametrize("answer", ['{"total": "1"}', '{"other": 1}', '{"lines": {}}', '{"total": 1', "words"])
def test_an_answer_that_the_form_cannot_hold_is_left_as_text(answer):
    assert FORM.values_of(answer) is None


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"total": "1,50"}, "total is '1,50', which is not a number"),
        ({"total": "-1"}, "total: -1 is less than"),
        ({"total": "1", "lines": [{"name": "a", "count": "1.5"}]}, "lines.0.count"),
        ({"note": "x"}, "total: it is blank"),
        ({"total": " ", "lines": [{}]}, "Every field is blank"),
    ],
)
def test_a_wrong_value_is_named(values, message):
    with pytest.raises(InputError, match=message):
        FORM.answer_of(values)


def test_a_schema_that_was_only_inferred_lets_a_field_be_blank():
    assert Form(SCHEMA, is_strict=False).answer_of({"note": "x"}) == '{"total": null, "note": "x", "lines": []}'


def test_a_schema_elsewhere_is_not_fetched():
    with pytest.raises(InputError, match="not fetched"):
        Form({"$ref": "https://example.com/schema.json"}, is_strict=True)

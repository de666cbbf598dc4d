import json

from hypothesis import given
from hypothesis import strategies as st

from mlx_vlmtrain.metrics.answers import json_fields
from mlx_vlmtrain.metrics.fields import by_field, field_spans

TEXTS = st.text('ab"\\{}[],: é`', max_size=4)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-99, 99) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS.filter(bool), inner, max_size=3),
    max_leaves=8,
)


@given(st.dictionaries(TEXTS.filter(bool), VALUES, min_size=1, max_size=3), st.sampled_from([None, 2]), st.booleans())
def test_each_field_that_is_scored_has_the_span_of_its_value(value, indent, is_fenced):
    text = json.dumps(value, indent=indent, ensure_ascii=False)
    text = f"```json\n{text}\n```" if is_fenced else text
    assert {name: json.dumps(json.loads(text[a:b])) for name, (a, b) in field_spans(text).items()} == json_fields(text)


def test_a_field_has_the_tokens_of_its_value_and_the_one_that_ends_it():
    pieces = [
        "<think>",
        '{"a": 1}',
        "</think>",
        ' {"',
        "a",
        '":',
        ' "',
        "",
        "é",
        '",',
        ' "b": [',
        "1",
        "2",
        "]}",
        "<end>",
    ]
    found = by_field('{"a": "é", "b": [12]}', pieces, range(len(pieces)))
    assert {name: own.tolist() for name, own in found.items()} == {"a": [6, 7, 8, 9], "b.0": [11, 12, 13]}
    assert by_field("words", ["words"], [0]) == by_field('{"a": 1', ['{"a": 1'], [0]) == {}

import pytest

from mlx_vlmtrain import InputError
from mlx_vlmtrain.metrics.answers import check_names, score_answer, total


@pytest.mark.parametrize(
    ("answer", "references", "exact", "anls", "cer"),
    [
        (" red\n", ["red"], 1, 1, (0, 3)),
        ("Red  Car", ["red car"], 0, 1, (3, 7)),
        ("STRASSE", ["straße"], 0, 1, (7, 6)),
        ("kitten", ["sitting"], 0, 4 / 7, (3, 7)),
        ("abxy", ["abcd"], 0, 0, (2, 4)),  # exactly half is not enough
        ("", ["abc"], 0, 0, (3, 3)),
        ("a long answer", ["a"], 0, 0, (12, 1)),
        ("two", ["2", "two"], 1, 1, (0, 3)),
        ("colour", ["hue", "color", "colours"], 0, 6 / 7, (1, 7)),
    ],
)
def test_text_scores(answer, references, exact, anls, cer):
    scores = score_answer(answer, references, {})
    assert scores == {"exact_match": (exact, 1), "anls": (pytest.approx(anls), 1), "cer": cer}


@pytest.mark.parametrize(
    ("answer", "exact", "valid", "right"),
    [
        ('{"b": {"c": [true, "x"]}, "a": 1.0}', 1, 1, 3),
        ('```json\n{"a": 1, "b": {"c": [true, "x"]}}\n```', 1, 1, 3),
        ('{"a": 1, "b": {"c": [true, "x"]}, "more": 0}', 0, 1, 3),
        ('{"a": "1", "b": {"c": [1, "x"]}}', 0, 1, 1),
        ('{"a": NaN}', 0, 0, 0),
        ('{"a": 1', 0, 0, 0),
        ("7", 0, 0, 0),
    ],
)
def test_json_scores(answer, exact, valid, right):
    scores = score_answer(answer, ['{"a": 1, "b": {"c": [true, "x"]}}'], {})
    found = [scores[name] for name in ("exact_match", "json_valid", "field_accuracy")]
    assert found == [(exact, 1), (valid, 1), (right, 3)]


def test_json_takes_the_best_reference():
    references = ['{"a": 1, "b": 2}', '{"a": 3, "c": 4}', "unreadable"]
    scores = total([score_answer('{"a": 3, "c": 5}', references, {})])
    assert scores["field_accuracy"] == 0.5 and scores["fields"] == {"a": 1, "c": 0}
    all_of_few, most_of_many = '{"a": 1}', '{"a": 1, "b": 2, "c": 3}'
    assert score_answer('{"a": 1, "b": 2}', [most_of_many, all_of_few], {})["field_accuracy"] == (1, 1)
    assert score_answer("unreadable", references, {})["exact_match"] == (1, 1)


def test_totals_are_ratios_of_sums_over_the_rows_that_have_them():
    scores = total([score_answer("ax", ["ab"], {}), score_answer('{"a": 1}', ['{"a": 1}'], {})])
    assert [scores[name] for name in ("cer", "exact_match", "json_valid", "rows")] == [0.1, 0.5, 1, 2]


@pytest.mark.parametrize(("right", "interval"), [(8, [0.4902, 0.9433]), (10, [0.7225, 1]), (0, [0, 0.2775])])
def test_wilson_intervals(right, interval):
    scores = total([{"exact_match": (row < right, 1)} for row in range(10)])
    assert scores["intervals"]["exact_match"] == pytest.approx(interval, abs=1e-4)


def test_a_large_sample_agrees_with_the_normal_interval_and_repeats():
    rows = [{"anls": (row % 2, 1)} for row in range(400)]  # 0.5 ± 1.96 * 0.5 / 20
    assert total(rows)["intervals"]["anls"] == pytest.approx([0.451, 0.549], abs=0.006)
    assert total(rows) == total(rows)


def test_own_metrics():
    own = {"length": lambda answer, references: len(answer) + len(references)}
    assert score_answer(" abc ", ["x", "y"], own)["length"] == (5, 1)
    with pytest.raises(InputError, match="'odd' returned None"):
        score_answer("a", ["a"], {"odd": lambda *_: None})
    with pytest.raises(InputError, match=r"'loss'.* built-in"):
        check_names({"loss": max})
    with pytest.raises(InputError, match=r"metrics.* functions"):
        check_names([max])

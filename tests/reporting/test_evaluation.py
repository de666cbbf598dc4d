import pytest

from mlx_vlmtrain.evaluation.scores import Prediction, Scores
from mlx_vlmtrain.metrics.answers import score_answer, total
from mlx_vlmtrain.reporting.evaluation import Evaluation
from mlx_vlmtrain.reporting.verdict import verdict_on


def test_the_table_copes_with_variants_whose_fields_differ():
    base, tuned = (total([score_answer(answer, ['{"a": 1}', '{"b": 2}'], {})]) for answer in ("?", '{"b": 2}'))
    name, cells = Evaluation(base, tuned, None, [], [], None, None, ()).table()[-1]
    assert (name, [value for value, _ in cells]) == ("field b", ["-", "1.000", "-"])


def verdict(rows, base, tuned, losses=(), teacher=None, **others):
    """`base` and `tuned` count the rows that each has right."""
    predictions = []
    for number in range(rows):
        right = {"base": number < base, "tuned": number < tuned}
        scores = {name: {"loss": (2.0 - own, 1), "exact_match": (own, 1)} for name, own in right.items()}
        for name, values in others.items():
            scores["base"][name], scores["tuned"][name] = ((value, 1) for value in values)
        predictions.append(Prediction("", str(number), ("a",), (), {"tuned": str(number)}, scores))
    totals = (total([row.scores[name] for row in predictions]) for name in ("base", "tuned"))
    return verdict_on(Scores(*totals, None, predictions, teacher=teacher), 0, losses)


@pytest.mark.parametrize(
    ("rows", "base", "tuned", "outcome"),
    [(40, 10, 30, "better"), (40, 30, 10, "worse"), (3, 0, 2, "unknown"), (400, 200, 200, "same")],
)
def test_the_verdict_follows_the_interval_of_the_difference(rows, base, tuned, outcome):
    found = verdict(rows, base, tuned)
    assert found.outcome == outcome and found.advice and (found.tone == "good") == (outcome == "better")


@pytest.mark.parametrize(("theirs", "advice"), [(0.9, "They need no labels"), (0.75, "need a better teacher")])
def test_a_student_is_not_told_to_label_more_pictures(theirs, advice):
    assert advice in verdict(40, 10, 30, teacher={"exact_match": theirs}).advice


def test_a_run_that_breaks_json_is_worse_and_the_cause_is_given():
    found = verdict(12, 0, 0, field_accuracy=(0, 0), json_valid=(1, 0))
    assert (found.outcome, found.tone) == ("worse", "bad") and "not valid JSON" in found.advice
    assert "too high" in verdict(40, 30, 10, losses=range(1, 20)).advice

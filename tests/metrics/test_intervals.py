"""An interval holds the true score as often as it says, for few rows and for rows that share a picture."""

import numpy as np
import pytest
from support.ours import tuned
from support.rows import picture

from mlx_vlmtrain.evaluation.scores import Prediction, Scores
from mlx_vlmtrain.metrics.answers import total
from mlx_vlmtrain.metrics.intervals import difference_interval, interval
from mlx_vlmtrain.reporting.evaluation import verdict_on

TRIALS = 400


@pytest.mark.parametrize("pictures", [3, 10, 40])
@pytest.mark.parametrize("share", [0.1, 0.5, 0.85])
@pytest.mark.parametrize("most_rows", [1, 12])
def test_intervals_cover_the_truth(pictures, share, most_rows):
    random, covered = np.random.default_rng(0), np.zeros(2)
    for _ in range(TRIALS):
        rows = random.integers(1, most_rows + 1, pictures).astype(float)
        # A picture's rows are mostly right, or mostly wrong.
        chances = random.beta(share / 2, (1 - share) / 2, pictures)
        first, second = (random.binomial(rows.astype(int), own).astype(float) for own in (chances, 0.7 * chances))
        low, high = interval(first, rows)
        least, most = difference_interval(np.stack([first, rows], 1), np.stack([second, rows], 1))
        covered += low <= share <= high, least <= 0.3 * share <= most
    assert (covered / TRIALS > 0.92).all()


def test_three_rows_that_all_score_0_are_no_certainty():
    scores = total([{"anls": (0.0, 1), "field_accuracy": (0, 4)}] * 3)
    assert all(low == 0 and high > 0.5 for low, high in scores["intervals"].values())


def test_rows_about_two_pictures_count_as_two(tiny):
    rows = [{"image": picture(28, 28, n % 2), "question": f"{n}?", "answer": "never said"} for n in range(20)]
    scores = tuned(tiny("qwen2_vl")).evaluate(rows, max_tokens=1)
    assert scores.tuned["intervals"]["exact_match"] == pytest.approx(interval(np.zeros(2), np.ones(2)))


def verdict(rows, base, tuned, losses=(), **others):
    """`base` and `tuned` count the rows that each has right."""
    predictions = []
    for number in range(rows):
        right = {"base": number < base, "tuned": number < tuned}
        scores = {name: {"loss": (2.0 - own, 1), "exact_match": (own, 1)} for name, own in right.items()}
        for name, values in others.items():
            scores["base"][name], scores["tuned"][name] = ((value, 1) for value in values)
        predictions.append(Prediction("", str(number), ("a",), (), {"tuned": str(number)}, scores))
    totals = (total([row.scores[name] for row in predictions]) for name in ("base", "tuned"))
    return verdict_on(Scores(*totals, None, predictions), 0, losses)


@pytest.mark.parametrize(
    ("rows", "base", "tuned", "outcome"),
    [(40, 10, 30, "better"), (40, 30, 10, "worse"), (3, 0, 2, "unknown"), (400, 200, 200, "same")],
)
def test_the_verdict_follows_the_interval_of_the_difference(rows, base, tuned, outcome):
    found = verdict(rows, base, tuned)
    assert found.outcome == outcome and found.advice and (found.tone == "good") == (outcome == "better")


def test_a_run_that_breaks_json_is_worse_and_the_cause_is_given():
    found = verdict(12, 0, 0, field_accuracy=(0, 0), json_valid=(1, 0))
    assert (found.outcome, found.tone) == ("worse", "bad") and "not valid JSON" in found.advice
    assert "too high" in verdict(40, 30, 10, losses=range(1, 20)).advice

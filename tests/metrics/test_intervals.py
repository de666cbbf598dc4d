"""An interval holds the true score as often as it says, for few rows and for rows that share a picture."""

import numpy as np
import pytest
from support.ours import tuned
from support.rows import picture

from mlx_vlmtrain.metrics.answers import total
from mlx_vlmtrain.metrics.intervals import difference_interval, interval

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

"""Scores are aggregated by class, by confidence, and between two models."""

import itertools

import numpy as np
import pytest
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

from mlx_vlmtrain.evaluation.scores import Prediction, Scores, by_class, by_confidence, class_names, paired_differences

NUMBERS = itertools.count()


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


def test_the_paired_interval():
    first = [predicted("a", answer) for answer in "a" * 60 + "b" * 40]
    second = [predicted("a", answer) for answer in "a" * 50 + "b" * 50]
    found = paired_differences(first, second)
    assert found["exact_match"][:2] == (0.6, 0.5)
    assert found["exact_match"].interval == pytest.approx((0.0342, 0.1618), abs=1e-3)  # unpaired, it would cover 0
    assert found["anls"].interval == found["exact_match"].interval
    low, high = paired_differences(first, first)["exact_match"].interval
    assert low == -high < 0


@pytest.mark.parametrize(
    ("tuned", "swapped", "uses"),  # rows right of ten, and the loss
    [
        ((3, 1), (2, 1), True),
        ((3, 1), (3, 1.11), True),
        ((3, 1), (3, 1.09), False),
        ((9, 0.001), (9, 0.015), False),
        ((3, 1), (5, 0.5), False),
    ],
)
def test_when_swapping_the_images_counts_as_hurting(tuned, swapped, uses):
    def prediction(row, images):
        variants = {"tuned": tuned, "swapped": swapped if images else tuned}
        scores = {name: {"exact_match": (row < v[0], 1), "loss": (v[1], 1)} for name, v in variants.items()}
        return Prediction("", "", (), images, {}, scores)

    rows = [prediction(row, images) for images in (("a picture",), ()) for row in range(10)]
    assert Scores({}, {}, {}, rows).uses_images is uses

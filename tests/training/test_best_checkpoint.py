"""The task's score picks the best checkpoint and stops a run, and the loss breaks ties."""

from pathlib import Path

import numpy as np
import pytest
from support.colours import colour_rows
from support.ours import adapter, metrics, train
from support.rows import picture, row

from mlx_vlmtrain import Trainer
from mlx_vlmtrain.evaluation.task_score import TaskScorer
from mlx_vlmtrain.metrics.intervals import optimism_of_best
from mlx_vlmtrain.runs.record import Progress


def test_the_highest_score_is_best_and_then_the_lowest_loss():
    progress, bests = Progress(), []
    for step, (loss, score) in enumerate([(1.0, 0.5), (2.0, 0.7), (0.5, 0.6), (1.5, 0.7), (1.8, 0.7)], 1):
        progress.step = step
        progress.note_validation(loss, score, score - 0.2)
        bests.append(progress.best_step)
    assert bests == [1, 2, 2, 4, 4] and progress.validations_since_best == 1


@pytest.mark.parametrize(
    ("answers", "name"),
    [(("red", "blue"), "exact_match"), (('{"a": 1, "b": 2}', '{"a": 1, "b": 3}'), "field_accuracy")],
)
def test_the_validation_score_is_the_one_that_evaluate_gives(tiny, answers, name):
    rows = [row([item["images"][0], "Colour?"], answers[n % 2]) for n, item in enumerate(colour_rows(range(10)))]
    wrong = row([picture(56, 56), "Colour?"], answers[0].replace("red", "green").replace("2", "7"))
    trainer = train(
        tiny("qwen2_vl"), rows[:8], val_data=[*rows[8:], wrong], iters=30, steps_per_eval=30, learning_rate=0.01
    )
    (line,) = metrics("run", "val_score")
    assert 0 < line["val_score"] == trainer.evaluate().tuned[name] < 1
    assert trainer.check().score == name


def scripted(monkeypatch, right):
    """Makes each validation in turn find so many rows right."""
    counts = iter(right)

    def scores(self, engine, indices):
        return np.column_stack(
            [np.roll(np.arange(len(indices)) < (count := next(counts)), count), np.ones(len(indices))]
        )

    monkeypatch.setattr(TaskScorer, "scores", scores)


@pytest.mark.parametrize(
    ("right", "settings", "ends", "kept"),
    [((4, 10, 9, 9), {}, 4, 4), ((4, 10, 9, 2), {}, 4, 2), ((4, 10, 9, 9), {"early_stopping": 1}, 3, 2)],
)
def test_the_best_is_kept_if_the_last_is_clearly_worse_or_the_run_stops_early(
    tiny, monkeypatch, right, settings, ends, kept
):
    scripted(monkeypatch, right)
    settings |= {"iters": 4, "steps_per_eval": 1, "steps_per_save": 1, "keep_checkpoints": 4, "output_path": "run"}
    result = Trainer(tiny("qwen2_vl"), colour_rows(range(8)), settings, val_data=colour_rows(range(8, 20))).train()
    assert (result.step, result.val_score) == (ends, right[kept - 1] / 12)
    np.testing.assert_equal(adapter("run"), adapter(f"run/checkpoints/step-{kept:06}"))
    np.testing.assert_equal(adapter("run/best"), adapter("run/checkpoints/step-000002"))
    is_chosen = kept != ends
    assert any("flatters" in caveat for caveat in result.evaluation.caveats) == is_chosen
    assert ("on the rows that chose it" in Path("run/report.html").read_text()) == is_chosen


def test_long_text_is_judged_by_its_loss_unless_the_score_is_asked_for(tiny):
    rows = [row([picture(56, 56, seed), "Describe."], f"{seed} dogs and a cat " * 5) for seed in range(3)]
    train(tiny("qwen2_vl"), rows[:2], val_data=rows[2:], iters=1)
    train(tiny("qwen2_vl"), rows[:2], val_data=rows[2:], iters=1, output_path="asked", metric_for_best_model="score")
    assert (len(metrics("run", "val_score")), len(metrics("asked", "val_score"))) == (0, 1)


def test_the_allowance_for_choosing_is_about_what_choosing_gains_by_luck():
    random = np.random.default_rng(0)
    trials = [np.stack([random.random((8, 20)) < 0.6, np.ones((8, 20))], axis=-1) for _ in range(60)]
    best = np.mean([scores[..., 0].mean(axis=1).max() for scores in trials])
    assert best > 0.72 and best - np.mean(list(map(optimism_of_best, trials))) == pytest.approx(0.6, abs=0.03)
    clear = np.stack([np.repeat([[0], [1]], 20, axis=1), np.ones((2, 20))], axis=-1)
    assert optimism_of_best(clear) == 0

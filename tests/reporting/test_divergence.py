from pathlib import Path

import numpy as np
import pytest
from support.colours import colour_rows
from support.ours import train

from mlx_vlmtrain import Callback
from mlx_vlmtrain.reporting.divergence import diverged_at

NOISE = np.random.default_rng(0).exponential(size=2000)


@pytest.mark.parametrize(
    "losses",
    [10 * 0.95 ** np.arange(2000) * NOISE.clip(0.5, 1.2), 0.01 + 0.5 * NOISE, [3, 2, 1, 1, 1, 12, 1, 1, 11, 1], []],
)
def test_noise_and_hard_batches_are_not_divergence(losses):
    assert diverged_at(list(losses)) is None


@pytest.mark.parametrize(("losses", "step"), [([2, 9, 14, 8], 3), ([9, 4, 1, *[0.3] * 10, 7, 9, 8, 5], 16)])
def test_a_loss_that_shoots_up_is_found_within_three_updates(losses, step):
    assert diverged_at(losses) == step


def test_a_run_says_so_as_it_happens_and_in_its_report(tiny, capsys):
    class Listener(Callback):
        def on_update(self, metrics):
            heard.extend([metrics["step"]] * ("diverged" in capsys.readouterr().err))

    heard = []
    train(tiny("qwen2_vl"), colour_rows(range(8)), [Listener()], train_type="full", learning_rate=3, iters=12)
    assert len(heard) == 1 and heard[0] < 8
    assert "diverged" in Path("run/report.html").read_text()

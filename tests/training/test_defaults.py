"""The settings that a run chooses for itself, and that it keeps them."""

import json
from pathlib import Path

import pytest
from support.colours import colour_rows
from support.ours import metrics, train

from mlx_vlmtrain import InputError, Trainer
from mlx_vlmtrain.training import defaults
from mlx_vlmtrain.training.defaults import batch_size_for, epochs_for, rate_for

ROWS = (1, 8, 80, 200, 700, 7_999, 8_000, 40_000, 10**6)


def test_few_rows_get_more_epochs_and_many_a_larger_batch():
    assert list(map(epochs_for, ROWS)) == [10, 10, 10, 6, 3, 3, 3, 3, 3]
    assert list(map(batch_size_for, ROWS)) == [4, 4, 4, 4, 4, 4, 8, 16, 32]


@pytest.mark.parametrize("steps", [1, 200, 500, 5000])
def test_the_rate_falls_with_width_and_is_under_the_published_one_for_wide_models(steps):
    rates = {width: rate_for(5e-4, width, steps, alpha=16) for width in (64, 576, 960, 2048, 3584, 4096, 8192)}
    assert list(rates.values()) == sorted(rates.values(), reverse=True) and rates[64] == 2e-3
    # The published rates are for an alpha of 32, which moves the weights twice as far.
    assert all(rate * 16 < 5e-4 * (2000 / width) ** 0.78 * 32 for width, rate in rates.items())
    assert rates[3584] <= 5e-4


def test_a_large_alpha_lowers_the_rate_and_a_small_one_does_not_raise_it():
    assert [rate_for(5e-4, 2000, 5000, alpha) for alpha in (4, 16, 160)] == [5e-4, 5e-4, 5e-5]


def test_what_is_given_stays_and_other_algorithms_keep_their_own(tiny):
    def used(**settings):
        config = Trainer(tiny("qwen2_vl"), colour_rows(range(6)), settings).config
        return config.epochs, config.batch_size, config.learning_rate

    assert used() == (10, 4, 2e-3)
    assert used(epochs=2, batch_size=3, learning_rate=0) == (2, 3, 0)
    assert used(train_type="full", iters=5) == (None, 4, 2e-5)
    assert used(algorithm="grpo", max_completion_length=4) == (3, 4, 1e-5)


def test_the_settings_that_a_run_chose_name_the_same_run(tiny):
    first = Trainer(tiny("qwen2_vl"), colour_rows(range(6)))
    assert Trainer(tiny("qwen2_vl"), colour_rows(range(6)), first.config).output_path == first.output_path
    assert Trainer(tiny("qwen2_vl"), colour_rows(range(6)), {"fast": False}).output_path == first.output_path


@pytest.mark.parametrize("folder", [None, "run"])
@pytest.mark.parametrize("version", [1, 2])
def test_a_paused_run_keeps_its_defaults_when_they_change(tiny, monkeypatch, folder, version):
    base, rows = tiny("qwen2_vl"), colour_rows(range(8))
    where = {"output_path": folder, "report_rows": 0}
    with monkeypatch.context() as earlier:
        earlier.setattr(defaults, "MOST_EPOCHS", 3)
        earlier.setattr(defaults, "MOST_RATE", 5e-4)
        earlier.setattr(defaults, "CLASS_SMOOTHING", 0.0)
        paused = Trainer(base, rows, where | {"max_minutes": 1e-9}).train()
    if version == 1:
        file = paused.output_path / "run.json"
        record = json.loads(file.read_text())
        for settings in (record["identity"], record["config"]):
            settings["learning_rate"] = None
            del settings["metric_for_best_model"]
            settings.pop("label_smoothing", None)
        del record["defaulted"]
        file.write_text(json.dumps(record | {"format_version": 1}))
    trainer = Trainer(base, rows, where)
    assert (trainer.output_path, trainer.train().step, paused.step) == (paused.output_path, 6, 1)
    assert max(line["learning_rate"] for line in metrics(paused.output_path)) == 5e-4
    anew = Trainer(base, rows, where | {"overwrite": True}).config
    assert (trainer.config.label_smoothing, anew.label_smoothing, anew.epochs) == (0, 0.05, 10)


def test_a_setting_that_was_given_is_not_taken_for_a_default(tiny):
    base, rows = tiny("qwen2_vl"), colour_rows(range(4))
    short = train(base, rows, epochs=1, output_path=None)
    assert Trainer(base, rows, {"val_fraction": 0}).output_path != short.output_path
    with pytest.raises(InputError, match="epochs"):
        Trainer(base, rows, {"val_fraction": 0, "output_path": Path(short.output_path)}).check()

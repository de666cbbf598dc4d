import math

import mlx.core as mx
import pytest
from support.oracle import Oracle
from support.ours import train
from support.predicting import pictures, scripted
from support.rows import ragged_rows

from mlx_vlmtrain import load
from mlx_vlmtrain.predicting import predictors


@pytest.fixture(scope="module")
def model(tiny):
    return load(tiny("qwen2_vl"))


@pytest.mark.parametrize("family", ["qwen2_vl", "idefics3"])
@pytest.mark.first_case
def test_answers_and_confidence_are_those_of_transformers(tiny, family):
    model, oracle, rows = load(tiny(family)), Oracle(tiny(family)), ragged_rows()
    for item, result in zip(rows, model.predict(rows, max_tokens=3), strict=True):
        messages, images = item["messages"][:-1], item["images"]
        tokens = oracle.greedy(messages, images, 3)
        assert (
            result["answer"]
            == oracle.tokenizer.decode(tokens).strip()
            == model.generate(messages, images, max_tokens=3)
        )
        assert result["truncated"] == (len(tokens) == 3)
    for item, result in zip(rows, model.predict(rows, max_tokens=1)):
        logits = oracle.logits(item["messages"][:-1], item["images"], add_generation_prompt=True)[-1]
        assert result["confidence"] == pytest.approx(logits.softmax(-1).max().item(), rel=1e-3)


def test_boxes_are_given_in_the_pictures_own_pixels(tiny, monkeypatch):
    (path,) = pictures(1)
    train(tiny("qwen3_vl"), [{"image": path, "boxes": [[0, 0, 9, 9]], "labels": ["cat"]}], box_format="xyxy", iters=1)
    scripted(monkeypatch, ['[{"bbox_2d": [0, 500, 250, 1000], "label": "cat"}]'])
    assert load(adapter_path="run").predict("pictures")[0]["boxes"] == [{"label": "cat", "bbox": [0, 28, 14, 56]}]


@pytest.mark.slow
def test_memory_does_not_grow_with_the_rows(model, monkeypatch, on_cpu):
    monkeypatch.setattr(predictors, "CHUNK_ROWS", 24)
    paths, peaks = pictures(96), []
    for count in (24, 96):
        mx.reset_peak_memory()
        model.predict(paths[:count], prompt="Colour?", max_tokens=2)
        peaks.append(mx.get_peak_memory())
    assert peaks[1] < 1.1 * peaks[0]


def test_the_estimate_is_right_from_the_first_answers(monkeypatch):
    """16 prompts of a second each are read, and their answers take 4 seconds together."""
    now = [0.0]
    monkeypatch.setattr(predictors.time, "monotonic", lambda: now[0])
    estimate = predictors.TimeEstimator(160)
    for is_first, seconds in [(True, 1)] * 16 + [(False, 4 / 64)] * 64:
        now[0] += seconds
        estimate.token(is_first)
    estimate.answer()
    assert math.isclose(estimate.seconds_left(), 9 * 20, rel_tol=0.25)  # the rate of finished rows would give 159 * 20

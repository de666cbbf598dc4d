import base64
import io
import json
import re

import numpy as np
import pytest
from PIL import Image
from support.checking import pretrained

from mlx_vlmtrain import TrainConfig, load
from mlx_vlmtrain.data.boxes import Annotation, Box
from mlx_vlmtrain.data.grounding import NO_OBJECTS
from mlx_vlmtrain.inference.engine import Engine
from mlx_vlmtrain.inference.sampler import SampledToken
from mlx_vlmtrain.metrics.answers import score_answer, total
from mlx_vlmtrain.metrics.boxes import score_boxes


def span(left, right, label="cat"):
    return Box(label, (left, 0, right, 1))


@pytest.mark.parametrize(
    ("found", "true", "hits"),
    [
        ([span(0, 0.3, " Cat")], [span(0, 0.6)], 1),
        ([span(0, 0.29)], [span(0, 0.6)], 0),
        ([span(0, 0.6, "dog")], [span(0, 0.6)], 0),
        ([span(0.6, 0)], [span(0, 0.6)], 0),
        ([span(0, 0.6)] * 2, [span(0, 0.6)], 1),
        ([span(0, 0.6)], [span(0, 0.6)] * 2, 1),
        ([span(0.1, 0.6), span(0, 0.4)], [span(0, 0.5), span(0.2, 0.7)], 2),  # the first must give way
    ],
)
def test_matches_are_one_to_one_by_label_and_overlap(found, true, hits):
    scores = score_boxes(found, Annotation(tuple(true)))
    assert (scores["precision"], scores["recall"]) == ((hits, len(found)), (hits, len(true)))


def test_crowds_are_ignored_and_empty_images_count():
    crowded = Annotation((span(0, 0.2),), crowds=(span(0.5, 1),))
    rows = [
        score_boxes([span(0, 0.2), span(0.5, 0.6), span(0.7, 0.8), span(0.7, 0.8, "dog")], crowded),
        score_boxes([span(0, 1)], Annotation(())),
        score_boxes([], Annotation(())),
    ]
    scores = total(rows)
    assert [scores[name] for name in ("precision", "recall", "f1", "empty_accuracy")] == [1 / 3, 1, 0.5, 0.5]


def test_whole_boxes_are_read_from_an_untidy_answer(tiny):
    image_processor = pretrained(tiny("qwen3_vl")).image_processor
    text = (
        'Sure.\n```json\n[{"label": "cat", "bbox_2d": [0, 0, 500, 1e3]}, {"bbox_2d": [1, NaN, 2, 3]}, {"bbox_2d": [1,'
    )
    assert image_processor.box_style.parse(text, image_processor.geometry(64, 64, None)) == [span(0, 0.5)]


def left_halves(*sizes):
    return [
        {"image": Image.new("RGB", size), "boxes": [[0, 0, size[0] / 2, size[1]]], "labels": ["cat"]} for size in sizes
    ]


def answering(model, monkeypatch, answers):
    """Makes `answers(prompts)` what the model generates."""
    vocabulary = model._loaded.spec.example_builder.renderer.vocabulary

    def sample(_, prompts, __):
        for index, answer in enumerate(answers(prompts)):
            yield from (SampledToken(index, token, None) for token in vocabulary.encode(answer).ids)
            yield SampledToken(index, 0, "stop")

    monkeypatch.setattr(Engine, "sample", sample)


def left_half(prompts):
    crops = [prompt.crops[0] for prompt in prompts]
    return [json.dumps([{"bbox_2d": [0, 0, crop.width // 2, crop.height], "label": "cat"}]) for crop in crops]


def test_swapped_answers_are_read_in_the_geometry_that_was_shown(tiny, monkeypatch):
    model = load(tiny("qwen2_5_vl"))
    answering(model, monkeypatch, left_half)
    model.add_adapters(TrainConfig())
    evaluation = model.evaluate(left_halves((60, 150), (170, 60)), TrainConfig(box_format="xyxy"))
    for scores in evaluation.to_dict().values():
        assert (scores["precision"], scores["recall"], scores["f1"]) == (1, 1, 1)
        assert not scores.keys() & {"json_valid", "field_accuracy", "fields"}


def test_the_gallery_draws_true_and_predicted_boxes(tiny, monkeypatch):
    answers = ['[{"bbox_2d": [600, 0, 1000, 1000], "label": "cat"}]', NO_OBJECTS]
    held_out = [*left_halves((64, 64)), {"image": Image.new("RGB", (64, 32)), "boxes": [], "labels": []}]
    model = load(tiny("qwen3_vl"))
    answering(model, monkeypatch, lambda prompts: [answers[prompt.images[0].info.height == 32] for prompt in prompts])
    model.add_adapters(TrainConfig())
    evaluation = model.evaluate(held_out, TrainConfig(box_format="xyxy"))
    page = evaluation._repr_html_()
    assert re.findall(r">(match|differs)<", page) == ["differs", "match"]
    drawn = re.findall(r'src="data:image/jpeg;base64,([^"]+)"', page[page.index(">differs<") :])[0]
    middle = np.array(Image.open(io.BytesIO(base64.b64decode(drawn))), int)[192]
    greenness = middle[:, 1] - middle[:, 0]
    assert greenness[189] > 30
    assert greenness[228:233].min() < -30
    first = json.loads(json.dumps(evaluation.predictions[0].to_dict()))
    assert first["boxes"]["tuned"] == [{"label": "cat", "corners": [0.6, 0, 1, 1]}]


def test_a_point_scores_by_its_distance():
    truth = Annotation((Box("tip", (0.5, 0.5) * 2),))
    guesses = [
        Box("tip", (0.53, 0.53) * 2),
        Box("tip", (0.54, 0.54) * 2),
        Box("top", (0.5, 0.5) * 2),
        Box("tip", (0.5, 0.5, 1, 1)),
    ]
    assert [score_boxes([guess], truth)["recall"][0] for guess in guesses] == [1, 0, 0, 0]


def test_scores_do_not_depend_on_how_an_accent_is_stored():
    for answer, reference in (("Cafe\u0301", "Café"), ('{"cafe\\u0301": "e\\u0301"}', '{"café": "é"}')):
        assert score_answer(answer, [reference], {})["exact_match"] == (True, 1)
    assert score_answer("Café", ["Cafe\u0301"], {})["cer"] == (0, 4)
    assert score_boxes([Box("cafe\u0301", (0, 0, 1, 1))], Annotation((Box("Café", (0, 0, 1, 1)),)))["recall"] == (1, 1)

"""--augment: fixed views of each training picture, in which the answer stays true."""

import re
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from support.colours import shade_rows
from support.ours import metrics, train
from support.rows import picture, row

from mlx_vlmtrain import Trainer
from mlx_vlmtrain.data.example import picture_of
from mlx_vlmtrain.data.grounding import read_boxes
from mlx_vlmtrain.models.features import Features
from mlx_vlmtrain.preprocessing.augment import VIEWS


def views_of(base, rows, **settings):
    """Returns each view's example and picture, without the pictures as they are."""
    run = Trainer(base, rows, {"augment": True, "val_fraction": 0, "cache": False, **settings})._run
    processor = run.spec.pretrained.image_processor
    return [(view, picture_of(view.images[0], processor)) for view in run.data.train[len(rows) :]], processor


def red_box(image):
    pixels = np.asarray(image, int)
    ys, xs = np.nonzero(pixels[..., 0] - pixels[..., 1] > 100)
    return np.array([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]) / (image.size * 2)


spans = st.tuples(st.integers(0, 70), st.integers(20, 100)).map(lambda span: (span[0], min(sum(span), 100)))


@settings(max_examples=10)
@given(spans, spans, st.integers(0, 99))
@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl"])
def test_a_box_moves_with_the_picture_and_stays_whole(tiny, family, across, down, seed):
    image, box = Image.new("RGB", (400, 300), "grey"), [4 * across[0], 3 * down[0], 4 * across[1], 3 * down[1]]
    inner = [box[0] + 2, box[1] + 2, box[2] - 3, box[3] - 3]  # so that the border is never red
    ImageDraw.Draw(image).rectangle(inner, "red")
    rows = [{"image": image, "boxes": [box], "labels": ["block"]}]
    views, processor = views_of(tiny(family), rows, box_format="xyxy", seed=seed)
    assert len(views) == VIEWS - 1
    for example, shown in views:
        (written,) = read_boxes(example.conversation.turns[-1].text, example.images[0], processor)
        assert written.corners == pytest.approx(red_box(shown), abs=0.02)
        assert np.ptp(red_box(shown)[::2]) == pytest.approx(
            example.images[0].view.zoom * np.ptp(box[::2]) / 400, abs=0.02
        )


def test_a_point_moves_with_the_picture(tiny):
    image = Image.new("RGB", (400, 300), "grey")
    ImageDraw.Draw(image).ellipse((70, 230, 90, 250), "red")
    views, _ = views_of(
        tiny("qwen2_vl"), [{"image": image, "points": [[80, 240]], "labels": ["dot"]}], box_format="xyxy"
    )
    for example, shown in views:
        centre = red_box(shown).reshape(2, 2).mean(axis=0)
        assert example.conversation.annotation.boxes[0].corners == pytest.approx([*centre, *centre], abs=0.01)


@pytest.mark.parametrize("size", [(300, 300), (120, 600), (600, 200)])
@pytest.mark.parametrize("are_classes", [True, False])
def test_nothing_is_cut_off_mirrored_or_recoloured(tiny, size, are_classes):
    def marked(number):
        image = Image.new("RGB", size, (128 + number,) * 3)
        corners = [(0, 0), (size[0] - 12, 0), (0, size[1] - 12), (size[0] - 12, size[1] - 12)]
        for (x, y), colour in zip(corners, colours):
            image.paste(tuple(255 * part for part in colour), (x, y, x + 12, y + 12))
        return row([image, "Which?"], f"kind {number % 2 if are_classes else number}")

    colours = [(1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 0)]
    views, _ = views_of(tiny("qwen2_vl"), [marked(number) for number in range(6)])
    assert max(abs(example.images[0].view.degrees) for example, _ in views) <= (8 if are_classes else 2)
    for example, shown in views:
        pixels = np.asarray(shown, int)
        for corner, colour in enumerate(colours):
            ys, xs = np.nonzero((np.abs(pixels - 255 * np.array(colour)) < 90).all(axis=-1))
            assert len(xs) > 0.7 * (12 * example.images[0].view.zoom * shown.width / size[0]) ** 2
            assert (xs.mean() > shown.width / 2, ys.mean() > shown.height / 2) == (corner % 2, corner // 2)


def test_a_picture_whose_answer_writes_places_is_not_moved(tiny):
    views, _ = views_of(tiny("qwen2_vl"), [row([picture(56, 56), "Where?"], "At [10, 20, 30, 40].")])
    assert {example.images[0].view[:4] for example, _ in views} == {(1, 0, 0, 0)}
    assert len({example.images[0].key for example, _ in views}) == VIEWS - 1


@pytest.mark.parametrize("fast", [False, True])
def test_each_view_is_encoded_once_and_validation_has_none(tiny, monkeypatch, fast):
    encoded, encode = [], Features._encode
    monkeypatch.setattr(Features, "_encode", lambda self, images: encoded.extend(images) or encode(self, images))
    rows, common = shade_rows(range(5)), {"augment": True, "fast": fast, "epochs": 2 * VIEWS}
    trainer = train(tiny("qwen2_vl"), rows[:3], val_data=rows[3:], **common)
    assert sorted(Counter(image.info.digest for image in encoded).values()) == [1, 1, VIEWS, VIEWS, VIEWS]
    assert not any(example.images[0].view for example in trainer._run.data.validation)
    assert {line["rows"] for line in metrics("run")} == {3}
    for limit in (1e-9, None):  # a resumed run sees the same views, from the cache
        train(tiny("qwen2_vl"), rows[:3], val_data=rows[3:], **common, output_path="again", max_minutes=limit)
    assert len(encoded) == 3 * VIEWS + 2
    assert [line["loss"] for line in metrics("again")] == pytest.approx([line["loss"] for line in metrics("run")])


def test_questions_about_one_picture_share_its_view(tiny):
    rows = [row([picture(56, 56, n // 2), f"Question {n}?"], "yes") for n in range(4)]
    data = Trainer(tiny("qwen2_vl"), rows, {"augment": True})._run.data
    assert {len({data.train[i].images[0].key for i in data.sampler.update(step)}) for step in range(1, 6)} == {2}


@pytest.mark.parametrize("settings", [{"algorithm": "dpo"}, {"algorithm": "dpo", "reference_model": True}])
def test_a_reference_sees_the_same_views(tiny, settings):
    pairs = [{"image": picture(56, 56, n), "prompt": "Colour?", "chosen": "red", "rejected": "blue"} for n in range(2)]
    settings = {name: tiny("qwen2_vl") if value is True else value for name, value in settings.items()}
    train(tiny("qwen2_vl"), pairs, augment=True, epochs=VIEWS, learning_rate=0, **settings)
    assert [line["loss"] for line in metrics("run")] == pytest.approx([np.log(2)] * VIEWS, abs=1e-4)


def test_check_shows_the_views(tiny):
    summary = Trainer(tiny("qwen2_vl"), shade_rows(range(9)), {"augment": True}).check()
    assert re.search(rf"Views +{VIEWS} of each.*turned.*{re.escape(summary.views_file)}", summary.text())
    assert Image.open(summary.views_file).width > Image.open(summary.views_file).height
    assert "▀" in summary.text(color=True) and summary._repr_html_().count("<img") == 2 * VIEWS
    assert not Trainer(tiny("qwen2_vl"), shade_rows(range(9))).check().views

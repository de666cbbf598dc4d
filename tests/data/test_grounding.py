"""Boxes and points are written in each family's convention, for the image as the model sees it."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.checking import altered, example, prepared, pretrained, run, summary, targets
from support.ours import metrics, train
from support.reader_samples import chat, encoded, jsonl

from mlx_vlmtrain import InputError
from mlx_vlmtrain.data.boxes import Box
from mlx_vlmtrain.data.grounding import NO_OBJECTS, box_notes, box_warnings, read_boxes
from mlx_vlmtrain.media.opening import open_image

BOX = [800, 200, 1200, 500]  # in 2000x1000


def picture(orientation=1, size=(2000, 1000), box=BOX):
    image, exif = Image.new("L", size), Image.Exif()
    image.paste(255, box)
    exif[0x0112] = orientation
    return encoded(image, "JPEG", exif=exif)


def row(image, boxes=(BOX,), **columns):
    return {"image": image, "boxes": list(boxes), "labels": ["cat"] * len(boxes), **columns}


def bright(image):
    return np.array(image.convert("L").point(lambda value: 255 * (value > 200)).getbbox()) / (image.size * 2)


def expected(family, turned, crop):
    corners = (0.5, 0.4, 0.8, 0.6) if turned else (0.4, 0.2, 0.6, 0.5)
    if family == "llava":  # the middle half of the long side
        return "cat: " + ("[0.500, 0.300, 0.800, 0.700]" if turned else "[0.300, 0.200, 0.700, 0.500]")
    sides = (crop.width, crop.height) * 2 if family == "qwen2_5_vl" else (1000,) * 4
    numbers = [round(value * side) for value, side in zip(corners, sides)]
    if family == "qwen2_vl":
        return "<|object_ref_start|>cat<|object_ref_end|><|box_start|>({},{}),({},{})<|box_end|>".format(*numbers)
    if family == "gemma4":
        x0, y0, x1, y1 = numbers
        return f'```json\n[{{"box_2d": {[y0, x0, y1, x1]}, "label": "cat"}}]\n```'
    return json.dumps([{"bbox_2d": numbers, "label": "cat"}])


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "idefics3", "llava", "gemma4"])
def test_each_family_writes_its_own_convention(tiny, family):
    folder, written = tiny(family), set()
    for orientation, budget in ((1, 1280), (1, 70), (6, 1280), (6, 70)):
        data = row(picture(orientation), width=2000, height=1000)
        item = example(folder, data, image_tokens=budget, box_format="xyxy")
        answer, (image,) = item.conversation.turns[-1].text, item.images
        assert answer == expected(family, orientation == 6, image.geometry.crops[0])
        assert answer in targets(folder, item)[0]
        (found,) = read_boxes(answer, image, pretrained(folder).image_processor)
        assert [found.label] == item.conversation.fields["labels"] == ["cat"]
        for corners in (found.corners, *item.conversation.fields["boxes"]):
            np.testing.assert_allclose(corners, bright(open_image(image.source)), atol=0.005)
        written.add(answer)
    assert len(written) == (4 if family == "qwen2_5_vl" else 2)


def test_pixels_follow_an_image_that_is_shrunk_to_fit(tiny):
    folder, data = tiny("qwen2_5_vl"), row(picture())
    whole = example(folder, data, box_format="xyxy")
    item = example(folder, data, length=whole.length - 20, box_format="xyxy")
    assert item.conversation.turns[-1].text == expected("qwen2_5_vl", False, item.images[0].geometry.crops[0])
    assert item.conversation.turns[-1].text != whole.conversation.turns[-1].text


@pytest.mark.parametrize("orientation", range(2, 9))
def test_every_exif_orientation(tiny, orientation):
    box, folder = [8, 16, 32, 24], tiny("qwen2_vl")
    data = row(picture(orientation, (96, 64), box), [box])
    assert "--box-frame" in prepared(folder, [data], box_format="xyxy").bad[0].fix
    item = example(folder, data, box_format="xyxy", box_frame="stored")
    seen = open_image(item.images[0].source)
    np.testing.assert_allclose(item.conversation.fields["boxes"], [bright(seen)], atol=0.02)
    size = {"width": seen.width, "height": seen.height}
    item = example(folder, data | size, box_format="xyxy", box_frame=None if orientation >= 5 else "upright")
    np.testing.assert_allclose(item.conversation.fields["boxes"], [np.divide(box, seen.size * 2)])


@pytest.mark.parametrize(
    ("form", "box"),
    [
        ("xywh", [800, 200, 400, 300]),
        ("cxcywh", [1000, 350, 400, 300]),
        ("xyxy-normalized", [0.4, 0.2, 0.6, 0.5]),
        ("xywh-normalized", [0.4, 0.2, 0.2, 0.3]),
        ("cxcywh-normalized", [0.5, 0.35, 0.2, 0.3]),
        ("xyxy-1000", [400, 200, 600, 500]),
    ],
)
def test_box_formats(tiny, form, box):
    item = example(tiny("qwen2_vl"), row(picture(), [box]), box_format=form)
    np.testing.assert_allclose(item.conversation.fields["boxes"], [[0.4, 0.2, 0.6, 0.5]])


def test_boxes_must_fit_their_image(tiny):
    image = picture()
    rows = [row(image, [[-1, 0, 2001, 1000]]), row(image, [[0, 0, 900, 1500]]), row(image, width=1000, height=500)]
    result = prepared(tiny("qwen2_vl"), rows, box_format="xyxy")
    assert [item.conversation.fields["boxes"] for item in result.examples] == [[[0, 0, 1, 1]]]
    assert "not within 2000x1000" in result.bad[0].cause
    assert "for 1000x500 pixels" in result.bad[1].cause


@pytest.mark.parametrize("pad", [False, True])
def test_llava_boxes_are_where_the_model_sees_them(tiny, pad):
    folder, edge = altered(tiny("llava"), do_pad=pad), [0, 0, 300, 300]
    result = prepared(folder, [row(picture(), [BOX, edge])], box_format="xyxy")
    (item,), image_processor = result.examples, pretrained(folder).image_processor
    lines, (image,) = item.conversation.turns[-1].text.splitlines(), item.images
    (seen,) = image_processor.crop(open_image(image.source), image.geometry)
    np.testing.assert_allclose(json.loads(lines[0].removeprefix("cat:")), bright(seen), atol=1.5 / seen.width)
    assert (len(lines), len(box_warnings(result.changes))) == ((2, 0) if pad else (1, 1))


def test_tags_in_prose_are_filled_in_place(tiny):
    objects = {"ref": ["a cat"], "bbox": [[0.4, 0.2, 0.6, 0.5]], "bbox_type": "norm1"}
    item = example(
        tiny("qwen3_vl"), chat("What is in <bbox>?", "It is <ref-object>.", image=picture(), objects=objects)
    )
    assert [turn.text for turn in item.conversation.turns] == ["What is in [400, 200, 600, 500]?", "It is a cat."]


@pytest.mark.parametrize(
    ("family", "size", "stops"), [("qwen2_5_vl", 90, 1), ("qwen2_5_vl", 84, 0), ("qwen3_vl", 90, 0)]
)
def test_boxes_in_free_text_stop_a_run_where_they_would_drift(tiny, tmp_path, capsys, family, size, stops):
    Image.new("RGB", (size, size)).save("a.png")
    data = jsonl(tmp_path / "d.jsonl", chat("Where?", "At [10, 20, 30, 40].", image="a.png"))
    assert run(tiny(family), data) == 2 * stops and ("--ignore written-boxes" in capsys.readouterr().err) == stops
    assert summary(capsys, tiny(family), data, "--ignore", "written-boxes")["rows"] == 1


def test_images_with_no_objects_train_unless_all_are_so(tiny):
    rows = [row(Image.new("RGB", (56, 56), color), []) for color in ("red", "blue")]
    conversation = example(tiny("qwen2_vl"), rows[0]).conversation
    assert (conversation.turns[-1].text, conversation.fields) == (NO_OBJECTS, {"boxes": [], "labels": []})
    with pytest.raises(InputError, match="the data has a box"):
        train(tiny("qwen2_vl"), rows)
    rows.append(row(Image.new("RGB", (56, 56), "green"), [[0, 0, 9, 9]]))
    train(tiny("qwen2_vl"), rows, epochs=1, batch_size=1, box_format="xyxy")
    assert all(line["loss"] > 0 for line in metrics("run"))


def test_a_box_may_pass_the_edge_by_one_percent(tiny):
    rows = [row(picture(), [[0, 0, right, 1000]]) for right in (2020, 2021)]
    result = prepared(tiny("qwen2_vl"), rows, box_format="xyxy")
    assert (len(result.examples), [bad.kind for bad in result.bad]) == (1, ["invalid box"])


def test_a_tiny_object_keeps_an_area(tiny):
    item = example(tiny("qwen3_vl"), row(picture(), [[800, 999.8, 800.2, 1000]]), box_format="xyxy")
    assert json.loads(item.conversation.turns[-1].text)[0]["bbox_2d"] == [400, 999, 401, 1000]


def test_prose_cannot_refer_to_a_box_that_is_cropped_away(tiny):
    objects = {"bbox": [[0, 0, 0.1, 0.1]], "bbox_type": "norm1"}
    (bad,) = prepared(tiny("llava"), [chat("What is in <bbox>?", "A cat.", image=picture(), objects=objects)]).bad
    assert "leaves out" in bad.cause


@pytest.mark.parametrize(
    ("family", "written"),
    [
        ("qwen2_vl", "<|object_ref_start|>tip<|object_ref_end|><|box_start|>(250,500)<|box_end|>"),
        ("qwen2_5_vl", '[{"point_2d": [28, 56], "label": "tip"}]'),
        ("qwen3_vl", '[{"point_2d": [250, 500], "label": "tip"}]'),
        ("llava", "tip: [0.250, 0.500]"),
    ],
)
def test_a_point_is_converted_as_a_box_is_and_read_back(tiny, family, written):
    given = {"image": Image.new("RGB", (120, 120)), "points": [[30, 60]], "labels": ["tip"]}
    found = example(tiny(family), given, box_format="xyxy")
    assert targets(tiny(family), found)[0].strip().startswith(written)
    assert read_boxes(written, found.images[0], pretrained(tiny(family)).image_processor) == [
        Box("tip", (0.25, 0.5) * 2)
    ]


def test_a_point_in_the_text_gets_the_warning_of_boxes(tiny):
    found = example(tiny("qwen2_5_vl"), chat("Q", '{"coordinate": [90, 60]}', image=Image.new("RGB", (120, 120))))
    assert box_notes(found, pretrained(tiny("qwen2_5_vl")).image_processor) == ["resized_text_points"]


def test_a_box_format_that_nothing_uses_is_an_error(tiny, capsys):
    Image.new("RGB", (30, 30)).save("a.png")
    assert run(tiny("qwen2_vl"), jsonl(Path("a.jsonl"), chat("Q", "A", image="a.png")), "--box-format", "xywh") == 2
    assert "--box-format" in capsys.readouterr().err

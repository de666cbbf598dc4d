"""A long row shrinks its images, then drops exchanges, and is never cut through an image or an answer."""

import io
import re
from dataclasses import replace

import pytest
from PIL import Image
from support.checking import altered, example, prepared, pretrained, targets
from support.ours import metrics, train
from support.reader_samples import chat
from support.rows import picture, row
from support.tiny import EVERY_FAMILY
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from mlx_vlmtrain import Trainer


def photo(width, height, shade=0):
    buffer = io.BytesIO()
    Image.new("L", (width, height), shade).save(buffer, "JPEG")
    return buffer.getvalue()


SCREENS = [photo(1920, 1080, shade) for shade in (0, 80, 160, 240)]


def image_tokens(item):
    return [image.geometry.tokens for image in item.images]


def test_four_full_hd_images_train_at_length_512(tiny):
    trainer = train(tiny("qwen2_vl"), [row([*SCREENS, "Which?"], "two")], max_seq_length=512, iters=1)
    summary = trainer.check()
    assert (summary.images, summary.changes["rows_with_shrunk_images"]) == (4, 1)
    assert summary.image_tokens["min"] >= 100
    assert summary.length["max"] <= 512
    assert metrics("run")[0]["tokens"] == 2


def test_four_full_hd_images_fit_with_the_published_settings(shared):
    item = example(shared / "qwen2-vl-2b", row([*SCREENS, "Which?"], "two"), length=512)
    assert image_tokens(item) == [8 * 15] * 4
    assert item.length <= 512


def test_a_camera_photo_keeps_to_each_budget(tiny):
    item = row([photo(3024, 4032), "Q"], "red")
    assert image_tokens(example(tiny("qwen2_vl"), item, image_tokens=255)) == [18 * 13]
    fitted = example(tiny("qwen2_vl"), item, length=512)
    assert 450 < fitted.length == len(fitted.sequences[0].expand().tokens) <= 512
    assert targets(tiny("qwen2_vl"), fitted) == ["red<|im_end|>"]


def test_the_grid_follows_exif_rotation(tiny):
    exif = Image.Exif()
    exif[0x0112] = 6
    picture(140, 56).save("turned.jpg", exif=exif)
    (image,) = example(tiny("qwen2_vl"), row(["Q"], "A") | {"images": ["turned.jpg"]}).images
    assert image.geometry.crops[0][:2] == (56, 140)


def test_large_images_shrink_and_small_ones_do_not(tiny):
    item = example(tiny("qwen2_vl"), row([picture(84, 56), SCREENS[0], picture(280, 280), "Q"], "A"), length=400)
    small, large, middling = image_tokens(item)
    assert (small, middling) == (6, 100)
    assert 200 < large < 300


def test_tiles_are_given_up_whole(tiny):
    folder = altered(tiny("idefics3"), size={"longest_edge": 192})
    item = row([picture(300, 300), "Q"], "A")
    assert example(folder, item).images[0].geometry.grid == (6, 6)
    assert example(folder, item, length=example(folder, item).length - 1).images[0].geometry.grid == (5, 5)


def test_images_shrink_before_exchanges_drop_with_their_images(tiny):
    folder = tiny("qwen2_vl")
    item = row([SCREENS[0], "Q"], "one", [SCREENS[1], "Q"], "two", [SCREENS[2], "Q"], "three")
    for length, kept in [(300, 3), (200, 2), (130, 1)]:
        result = prepared(folder, [item], length=length)
        (found,) = result.examples
        assert targets(folder, found) == [f"{word}<|im_end|>" for word in ("one", "two", "three")[:kept]]
        assert len(found.images) == len(found.conversation.images) == kept
        assert min(image_tokens(found)) >= 64
        assert found.length <= length
        assert result.changes["dropped_exchanges"] == 3 - kept


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_as_many_exchanges_are_kept_as_fit(tiny, family):
    folder, turns = tiny(family), [[picture(60, 60), "Q"], "one", "Q", "two", "Q", "three", "Q", "red", "Q", "blue"]
    whole = targets(folder, example(folder, row(*turns)))
    for kept in range(2, 6):
        exact = example(folder, row(*turns[: 2 * kept])).length
        assert targets(folder, example(folder, row(*turns), length=exact)) == whole[:kept]
        assert targets(folder, example(folder, row(*turns), length=exact - 1)) == whole[: kept - 1]


@pytest.mark.parametrize("family", EVERY_FAMILY)
@pytest.mark.parametrize("turns", [("red " * 90, "A"), ("Q", "red " * 90), ([SCREENS[0], "Q"], "A", "Q", "B")])
def test_a_row_that_cannot_fit_names_the_length_it_needs(tiny, family, turns):
    result = prepared(tiny(family), [row(*turns)], length=10)
    assert not result.examples
    needed = int(re.search(r"--max-seq-length (\d+) or more", result.bad[0].fix)[1])
    assert example(tiny(family), row(*turns), length=needed).length == needed
    assert prepared(tiny(family), [row(*turns)], length=needed - 1).bad[0].kind == "too long"


def test_an_image_shrinks_no_further_than_it_must(tiny):
    folder, item = tiny("qwen2_vl"), row([photo(1400, 140), "Q"], "A")  # a strip's sizes come in small steps
    exact = example(folder, item, image_tokens=3 * 35).length
    assert image_tokens(example(folder, item, length=exact)) == [3 * 32]
    assert image_tokens(example(folder, item, length=exact - 1)) == [3 * 31]


def test_other_answers_drop_with_their_exchange(tiny):
    whole = example(tiny("qwen2_vl"), row("Q", "one", "Q", "two"))
    conversation = replace(whole.conversation, other_answers=("2",))
    for length, kept in [(whole.length, ("2",)), (whole.length - 1, ())]:
        encoded = pretrained(tiny("qwen2_vl")).example_builder(length, 1280).encode(conversation, {})
        assert encoded.example.conversation.other_answers == kept


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ({"resized_width": 112, "resized_height": 60}, (56, 112)),
        ({"max_pixels": 8000}, smart_resize(200, 300, 28, 3136, 8000)),
        ({"min_pixels": 90000}, smart_resize(200, 300, 28, 90000, 10**7)),
    ],
)
@pytest.mark.parametrize("as_column", [False, True])
def test_a_row_sets_its_images_size(tiny, asked, expected, as_column):
    part = {"type": "image", "image": picture(300, 200)}
    given = chat([part], "A", **asked) if as_column else chat([part | asked], "A")
    (crop,) = example(tiny("qwen2_vl"), given).images[0].geometry.crops
    assert (crop.height, crop.width) == expected
    assert example(tiny("qwen2_vl"), given, image_tokens=4).images[0].geometry.tokens <= 4
    assert Trainer(tiny("idefics3"), [given]).check().changes["rows_with_unused_sizes"] == 1

"""What `check` tells people about their data."""

import random

import pytest
from PIL import Image, ImageDraw, ImageFont
from support.reader_samples import encoded
from support.rows import picture

from mlx_vlmtrain import Trainer
from mlx_vlmtrain.cli import demo
from mlx_vlmtrain.preprocessing.findings import line_height


@pytest.fixture
def check(tiny):
    def summarize(rows, val_data=None, **settings):
        return Trainer(tiny("qwen2_vl"), rows, settings, val_data=val_data).check()

    return summarize


def about(image, answer="yes", question="Q"):
    return {"image": image, "question": question, "answer": answer}


def said(found, words):
    return [warning for warning in found.warnings if words in warning]


def page(size=20, total="17.50", paper="white"):
    image, chance = Image.new("RGB", (1200, 1600), paper), random.Random(0)
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(size)
    for top in range(100, 1400, 2 * size):
        draw.text((80, top), " ".join(chance.choices(demo.ITEMS, k=16)), "black", font)
    draw.text((80, 1500), f"Total {total}", "black", font)
    return image


def test_different_answers_to_one_question(check):
    first, second = picture(40, 40, 0), picture(40, 40, 1)
    sound = [about(first), about(first, "no", "Other?"), about(second, "no")]
    assert not said(check(sound), "different answer")
    (warning,) = said(check([*sound, about(first, "no")]), "different answer")
    assert "row 1 has 'yes', and row 4 has 'no'" in warning
    assert not said(check([about(first, ["a", "b"]), about(first, ["b", "a"])]), "different answer")


def turned_with_exif(image):
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(image.rotate(90, expand=True), "JPEG", exif=exif)


COPIES = {
    "halved": lambda image: encoded(image.resize((image.width // 2, image.height // 2)), "WEBP"),
    "enlarged": lambda image: encoded(image.resize((image.width * 4 // 3, image.height * 4 // 3)), "JPEG"),
    "JPEG": lambda image: encoded(image, "JPEG", quality=40),
    "turned": turned_with_exif,
}


@pytest.mark.first_case
@pytest.mark.parametrize("how", COPIES)
def test_copies_of_training_pictures_do_not_validate(check, how):
    originals = [picture(301, 203, 0), demo.shelf_tag(0)["images"][0], page()]
    copies = [about(COPIES[how](image)) for image in originals]
    found = check([about(image) for image in [*originals, picture(301, 203, 1)]], copies)
    assert found.validation_rows == 0 and said(found, "3 of 3")


def test_pictures_that_are_only_alike_are_no_copies(check):
    assert check([about(page())], [about(page(total="11.50"))]).validation_rows == 1
    tags = [demo.shelf_tag(number) for number in range(60)]
    assert check(tags[:40], tags[40:]).validation_rows == 20


def test_shrinking_and_small_text(check):
    found = check([about(page()), about(picture(56, 56))], max_image_tokens=192)
    sizes = {"from": [1200, 1600], "to": [336, 448]}
    assert found.shrinking == {"images": 1, "median": sizes, "most": sizes}
    assert "1 image shrunk from 1200x1600 to 336x448" in found.text()
    enough = int(said(found, "too small to read")[0].split("that page ")[1].split()[0])
    assert not said(check([about(page())], max_image_tokens=enough + 30), "too small")
    assert not said(check([about(picture(1200, 1600)), about(page(60))], max_image_tokens=192), "too small")


@pytest.mark.parametrize(("size", "paper"), [(14, "white"), (30, "#d8d0c0")])
def test_the_height_of_lines_is_about_the_size_of_the_font(size, paper):
    assert 0.7 * size <= line_height(page(size, paper=paper)) <= 1.1 * size


def test_classes_and_those_that_validation_lacks(check):
    rows = [about(picture(30, 30, seed), label) for seed, label in enumerate(["cat"] * 8 + ["dog"] * 4 + ["owl"])]
    found = check(rows, [about(picture(30, 30, 20 + seed), label) for seed, label in enumerate(["cat", "dog", "fox"])])
    assert "Classes  3: cat (8), dog (4), owl (1)" in found.text()
    assert "'owl'" in said(found, "No validation row")[0] and "'fox'" in said(found, "No training row")[0]
    assert not check([about(picture(30, 30, seed), f"Text {seed}") for seed in range(9)]).classes


def test_later_frames_of_an_animation_are_not_dropped_in_silence(check):
    pages = [picture(30, 30, seed) for seed in range(3)]
    animation = encoded(pages[0], "GIF", save_all=True, append_images=pages[1:])
    assert said(check([about(animation)]), "first frame")

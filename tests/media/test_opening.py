import base64
import io
import os
import warnings

import numpy as np
import pillow_heif
import pytest
import xxhash
from PIL import Image, ImageOps
from support.reader_samples import PNG, encoded, write

from mlx_vlmtrain.errors import RowError
from mlx_vlmtrain.media.images import ImageInfo, image_source
from mlx_vlmtrain.media.opening import inspect_image, open_image
from mlx_vlmtrain.system import limits

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 64, 3), dtype=np.uint8))


def opened(data):
    source = image_source(data)
    image, info = open_image(source), inspect_image(source)
    assert (image.mode, image.size) == ("RGB", (info.width, info.height))
    return image


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_rotation_in_every_form(tmp_path, form, orientation):
    data = encoded(NOISE, form, exif=turned(orientation))
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert upright.size == ((48, 64) if orientation > 4 else (64, 48))
    path, text = write(tmp_path / "é a.gif", data), base64.b64encode(data).decode()
    loaded = Image.open(io.BytesIO(data))
    loaded.load()
    forms = [path, path.as_uri(), data, {"bytes": data}, f"data:image/x;base64,{text}", Image.open(io.BytesIO(data))]
    for value in (*forms, loaded):
        image = opened(value)
        assert image.tobytes() == upright.tobytes() == ImageOps.exif_transpose(image).tobytes()


@pytest.mark.parametrize("brand", [None, b"mif1"])  # either format may give this one as its main brand
@pytest.mark.parametrize("form", ["HEIC", "AVIF"])
def test_heic_and_avif_are_upright(form, brand):
    buffer, red = io.BytesIO(), Image.new("RGB", (64, 32), "red")
    if form == "HEIC":
        pillow_heif.from_pillow(red).save(buffer, exif=turned(6).tobytes())
    else:
        red.save(buffer, form, exif=turned(6))
    data = buffer.getvalue()
    image = opened(data[:8] + brand + data[12:] if brand else data)
    assert image.size == (32, 64)
    assert image.getpixel((5, 5))[0] > 240


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_is_white(mode):
    image = Image.new(mode, (2, 1))
    image.putpixel((0, 0), {"RGBA": (0, 0, 0, 255), "LA": (0, 255), "P": 1}[mode])
    if mode == "P":
        image.putpalette([0] * 6)
        image.info["transparency"] = 0
    for value in (image, encoded(image)):
        assert np.asarray(opened(value)).tolist() == [[[0, 0, 0], [255, 255, 255]]]


@pytest.mark.parametrize(
    ("mode", "stored", "form", "seen"),
    [
        ("CMYK", (0, 255, 255, 0), "JPEG", (255, 0, 0)),
        ("L", 9, "BMP", (9, 9, 9)),
        ("1", 1, "TIFF", (255, 255, 255)),
        ("I;16", 128 * 257, "PNG", (128, 128, 128)),
        ("I;16B", 128 * 257, "TIFF", (128, 128, 128)),
        ("I", 128 * 257, "TIFF", (128, 128, 128)),
        ("F", 0.2, "TIFF", (51, 51, 51)),
        ("RGB", (0, 0, 255), "GIF", (0, 0, 255)),
    ],
)
def test_colour_modes(mode, stored, form, seen):
    assert opened(encoded(Image.new(mode, (8, 8), stored), form)).getpixel((0, 0)) == seen


@pytest.mark.parametrize("size", [(1, 1), (2048, 9), (31, 639), (1, 30_000)])
def test_extreme_shapes(size):
    assert opened(encoded(Image.new("RGB", size), "JPEG")).size == size


@pytest.mark.parametrize("check", [open_image, inspect_image])
def test_broken_files(tmp_path, check):
    os.mkfifo(tmp_path / "pipe")
    cases = {tmp_path / "absent": "missing image", tmp_path: "unreadable image", tmp_path / "pipe": "unreadable image"}
    cases |= {write(tmp_path / "0.jpg", b""): "empty image", write(tmp_path / "1.jpg", "<html>"): "not an image"}
    for form, options in (("JPEG", {}), ("JPEG", {"progressive": True}), ("PNG", {}), ("WEBP", {}), ("TIFF", {})):
        data = encoded(NOISE, form, **options)
        cases[write(tmp_path / f"{form}{len(options)}", data[: len(data) * 3 // 4])] = "damaged image"
    for path, kind in cases.items():
        with pytest.raises(RowError, match=path.name) as caught:
            check(image_source(path))
        assert caught.value.kind == kind


@pytest.mark.parametrize("value", [None, 7, {}, "", "a\0b", "s3://bucket/a.png", "data:image/png;base64,@@", b""])
def test_values_that_are_no_image(value):
    with pytest.raises(RowError):
        image_source(value)


def test_sources_are_equal_by_path_or_bytes(tmp_path):
    assert image_source("x/../a.png", tmp_path) == image_source(tmp_path / "a.png")
    assert len({image_source(v) for v in (PNG, {"bytes": PNG, "path": "a"}, base64.b64encode(PNG).decode())}) == 1
    assert inspect_image(image_source(PNG)) == ImageInfo(xxhash.xxh3_128_hexdigest(PNG), 4, 2)


def test_a_100_megapixel_photo_is_fine():
    source = image_source(encoded(Image.new("L", (12_000, 8_400)), "JPEG"))
    with warnings.catch_warnings(action="error"):
        assert inspect_image(source).width == 12_000


def test_the_pixel_limit_is_exact(monkeypatch):
    monkeypatch.setattr(limits, "MAX_IMAGE_PIXELS", 8)
    assert opened(PNG).size == (4, 2)
    with pytest.raises(RowError, match="is 3x3; the limit"):
        opened(encoded(Image.new("L", (3, 3))))


def test_the_callers_image_is_left_as_it_was():
    image = Image.open(io.BytesIO(encoded(NOISE, "JPEG", exif=turned(6))))
    image.load()
    assert opened(image).size == (48, 64)
    assert (image.size, image.getexif()[0x0112]) == ((64, 48), 6)


def test_a_transparent_16_bit_grey_is_white():
    assert opened(encoded(Image.new("I;16", (1, 1), 257), transparency=257)).getpixel((0, 0)) == (255, 255, 255)


def test_base64_may_be_url_safe_and_unpadded():
    assert image_source("data:image/png;base64,-_8").read() == b"\xfb\xff"


def test_a_path_is_found_as_another_system_spells_it(tmp_path):
    write(tmp_path / "scans" / "e\u0301.png", PNG)
    assert image_source("scans\\\u00e9.png", tmp_path).read() == PNG


def test_two_dots_after_a_link_lead_to_its_targets_parent(tmp_path):
    write(tmp_path / "real" / "a.png", PNG)
    (tmp_path / "real" / "labels").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "real" / "labels")
    assert image_source("../a.png", tmp_path / "link").read() == PNG


@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("JPEG2000", {}),
        ("JPEG2000", {"no_jp2": True}),
        ("PPM", {}),
        ("TIFF", {"big_tiff": True}),
        ("WEBP", {"lossless": True}),
    ],
)
def test_rarer_formats_are_known_by_their_first_bytes(form, options):
    assert opened(encoded(NOISE, form, **options)).tobytes() == NOISE.tobytes()


def test_an_unloaded_image_gives_its_file_unless_a_draft_has_shrunk_it():
    data = encoded(NOISE, "JPEG")
    image = Image.open(io.BytesIO(data))
    assert image_source(image).read() == data
    image.draft(None, (32, 24))
    assert opened(image).size == (32, 24)

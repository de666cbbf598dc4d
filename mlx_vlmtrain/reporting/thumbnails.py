"""Small copies of images, as the model saw them."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from PIL import Image

from ..data.boxes.annotation import Box
from ..data.example import PlacedImage
from ..data.filming import Reel
from ..data.imaging import Imaging
from ..data.seeing import picture_of
from ..errors import InputError
from .outlines import LEGEND, outlined
from .strips import strip_of, told

LONGEST_SIDE = 384


class Thumbnail(NamedTuple):
    uri: str | None  # None if the image can no longer be read
    caption: str
    is_strip: bool = False


def thumbnail(image: PlacedImage, imaging: Imaging, boxes: Mapping[str, Sequence[Box]] | None = None) -> Thumbnail:
    try:
        if isinstance(image.geometry, Reel):
            return Thumbnail(_uri(strip_of(image, 2 * LONGEST_SIDE)), _video_caption(image.geometry), True)
        seen = _as_seen(image, imaging)
    except (InputError, OSError) as error:
        return Thumbnail(None, f"{image.source.name} can no longer be read: {error}")
    caption = f"{seen.width} × {seen.height} px, {image.geometry.tokens:,} tokens"
    seen.thumbnail((LONGEST_SIDE, LONGEST_SIDE), Image.Resampling.LANCZOS)
    if boxes:
        seen = outlined(seen, boxes, imaging.window(image.info.width, image.info.height), LONGEST_SIDE)
        caption += f"; {LEGEND}"
    return Thumbnail(_uri(seen), caption)


def _video_caption(reel: Reel) -> str:
    return f"{told(reel)}; {reel.crops[0].width} × {reel.crops[0].height} px, {reel.tokens:,} tokens"


def _uri(picture: Image.Image) -> str:
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _as_seen(image: PlacedImage, imaging: Imaging) -> Image.Image:
    """Tiles are put back together. Without a grid, the last crop is the whole picture."""
    crops = imaging.crop(picture_of(image, imaging), image.geometry)
    rows, columns = image.geometry.grid
    if not rows:
        return crops[-1]
    width, height = crops[0].size
    whole = Image.new("RGB", (columns * width, rows * height))
    for index, tile in enumerate(crops[: rows * columns]):
        whole.paste(tile, (index % columns * width, index // columns * height))
    return whole

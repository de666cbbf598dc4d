"""Small copies of images, as the model saw them."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from PIL import Image

from ..data.boxes import Box
from ..data.example import PlacedImage, picture_of
from ..data.image_processor import ImageProcessor
from ..data.video_processor import VideoGeometry
from ..errors import InputError
from .outlines import LEGEND, outlined
from .strips import strip_of, told

LONGEST_SIDE = 384


class Thumbnail(NamedTuple):
    uri: str | None  # None if the image can no longer be read
    caption: str
    is_strip: bool = False


def thumbnail(
    image: PlacedImage, image_processor: ImageProcessor, boxes: Mapping[str, Sequence[Box]] | None = None
) -> Thumbnail:
    try:
        if isinstance(image.geometry, VideoGeometry):
            return Thumbnail(_uri(strip_of(image, 2 * LONGEST_SIDE)), _video_caption(image.geometry), True)
        seen = _as_seen(image, image_processor)
    except (InputError, OSError) as error:
        return Thumbnail(None, f"{image.source.name} can no longer be read: {error}")
    caption = f"{seen.width} × {seen.height} px, {image.geometry.tokens:,} tokens"
    seen.thumbnail((LONGEST_SIDE, LONGEST_SIDE), Image.Resampling.LANCZOS)
    if boxes:
        seen = outlined(seen, boxes, image_processor.window(image.info.width, image.info.height), LONGEST_SIDE)
        caption += f"; {LEGEND}"
    return Thumbnail(_uri(seen), caption)


def _video_caption(video: VideoGeometry) -> str:
    return f"{told(video)}; {video.crops[0].width} × {video.crops[0].height} px, {video.tokens:,} tokens"


def _uri(picture: Image.Image) -> str:
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _as_seen(image: PlacedImage, image_processor: ImageProcessor) -> Image.Image:
    """Tiles are put back together. Without a grid, the last crop is the whole picture."""
    crops = image_processor.crop(picture_of(image, image_processor), image.geometry)
    rows, columns = image.geometry.grid
    if not rows:
        return crops[-1]
    width, height = crops[0].size
    whole = Image.new("RGB", (columns * width, rows * height))
    for index, tile in enumerate(crops[: rows * columns]):
        whole.paste(tile, (index % columns * width, index // columns * height))
    return whole

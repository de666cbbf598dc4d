"""Makes the copies of pictures, pages and frames that the page shows. A file's own bytes are never sent."""

import io
import os
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image

from ..errors import RowError
from ..ingest.kinds import kind_named
from ..media.documents import each_page
from ..media.image_sources import ImageSource, Video
from ..media.images import ImageInfo
from ..media.opening import inspect_image, open_frames, open_preview
from .items import Item

SIDES = {"small": 256, "screen": 1600, "zoom": 4096}  # the most pixels of a picture's longer side
FRAMES = 6  # of a clip
LOSSLESS_PIXELS = 128 * 128

Page = tuple[ImageSource, int | None]  # a picture or a page, or else a clip and one of its frames


def require_inside(item: Item, data: Path) -> None:
    """Refuses a link or a table's row that leads out of the data's folder. A table as the data names what it likes."""
    for file in (file for image in item.images for file in image.files) if data.is_dir() else ():
        if not Path(os.path.realpath(file.name)).is_relative_to(data.resolve()):
            fix = "copy it in, or give as --data a folder that holds it or a table that names it"
            raise RowError("outside the data", f"{item.name} is outside {data}, so it is not shown", fix)


def pages_of(item: Item, later_pages: bool) -> list[Page]:
    """Lists what an item shows. Only documents and clips are opened for that."""
    pages: list[Page] = []
    for image in item.images:
        if isinstance(image, Video):
            frames = np.linspace(0, _info(image, image.stamp()).frames - 1, FRAMES).round().astype(int)
            pages += [(image, frame) for frame in dict.fromkeys(frames.tolist())]
        elif later_pages and (kind_named(image.name) != "picture" or ".tif" in image.name[-20:].lower()):
            count = _info(image, image.stamp()).pages
            pages += [(page, None) for page in (each_page(image, count) if count > 1 else [image])]
        else:
            pages.append((image, None))
    return pages


def encoded(page: Page, size: str) -> tuple[bytes, str]:
    """Returns the page as a file that any browser shows, and its media type."""
    (source, frame), side = page, SIDES[size]
    picture = next(open_frames(source, [frame or 0])) if isinstance(source, Video) else open_preview(source, side)
    picture.thumbnail((side, side), Image.Resampling.BILINEAR)
    form, buffer = "png" if picture.width * picture.height <= LOSSLESS_PIXELS else "jpeg", io.BytesIO()
    picture.info.clear()  # such as a profile that no longer fits its pixels
    picture.save(buffer, form, quality=90)
    return buffer.getvalue(), f"image/{form}"


@lru_cache(256)
def _info(source: ImageSource, stamp: str) -> ImageInfo:
    return inspect_image(source)

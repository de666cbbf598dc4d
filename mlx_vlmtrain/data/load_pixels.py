"""This module loads the pixels that the model is given for a placed image or video."""

from collections.abc import Iterator

import numpy as np
from PIL import Image

from ..errors import InputError
from ..media.opening import open_frames, open_image
from ..media.videos import Video
from .example import PlacedImage
from .image_processor import ImageProcessor
from .video_processor import VideoGeometry


def pixels_of(image: PlacedImage, image_processor: ImageProcessor) -> list[np.ndarray]:
    """Decodes an image or a video, and returns a normalized array for each of its crops."""
    # Features are cached under the content that was checked, so they must be made from that content.
    if image.source.content_digest() != image.info.digest:
        raise InputError(f"{image.source.name} changed after it was checked. Restore it, or start a new run.")
    if isinstance(image.geometry, VideoGeometry):
        return image.geometry.video_processor.pixels(frames_of(image, image.geometry.frames), image.geometry)
    return image_processor.pixels(picture_of(image, image_processor), image.geometry)


def picture_of(image: PlacedImage, image_processor: ImageProcessor) -> Image.Image:
    """Decodes a still image. A PDF's page is drawn at just the size that its geometry needs."""
    return open_image(image.source, image_processor.seen_size(image.info.width, image.info.height, image.geometry))


def frames_of(video: PlacedImage, numbers: tuple[int, ...]) -> Iterator[Image.Image]:
    assert isinstance(video.source, Video)
    return open_frames(video.source, numbers)

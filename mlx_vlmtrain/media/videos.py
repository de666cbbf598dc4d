"""This module defines the handles on videos."""

from dataclasses import dataclass
from typing import IO

import xxhash

from .image_sources import ImageSource, remembered_digest

VIDEO_SUFFIXES = (
    *(".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".mts", ".m2ts"),
    *(".wmv", ".flv", ".3gp", ".ogv"),
)


class Video(ImageSource):
    """A video is a file or a list of frames. In a conversation, it stands wherever an image can."""

    __slots__ = ()
    fps: float | None  # the rate at which its row wants frames sampled, or at which a list's frames were


@dataclass(frozen=True, slots=True)
class VideoFile(Video):
    file: ImageSource
    fps: float | None = None
    start: float = 0  # seconds
    end: float | None = None

    @property
    def name(self) -> str:
        return self.file.name + self._part

    @property
    def files(self) -> tuple[ImageSource, ...]:
        return (self.file,)

    def open(self) -> IO[bytes]:
        return self.file.open()

    def stamp(self) -> str:
        return f"video {self.file.stamp()}{self._part}"

    def content_digest(self) -> str:
        whole = remembered_digest(self.file, self.file.stamp())
        return xxhash.xxh3_128_hexdigest(f"video {whole}{self._part}".encode())

    @property
    def _part(self) -> str:
        if self.end is None:
            return f"#t={self.start:.10g}" if self.start else ""
        return f"#t={self.start:.10g},{self.end:.10g}"


@dataclass(frozen=True, slots=True)
class FrameList(Video):
    frames: tuple[ImageSource, ...]
    fps: float | None = None

    @property
    def name(self) -> str:
        return self.frames[0].name + (f" to {self.frames[-1].name}" if self.frames[1:] else "")

    @property
    def files(self) -> tuple[ImageSource, ...]:
        return tuple(file for frame in self.frames for file in frame.files)

    def open(self) -> IO[bytes]:
        return self.frames[0].open()

    def stamp(self) -> str:
        return " ".join(["frames", *(frame.stamp() for frame in self.frames)])

    def content_digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(" ".join(frame.content_digest() for frame in self.frames).encode())

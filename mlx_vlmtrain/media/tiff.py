"""The pages of a TIFF. Each one's directory points to the next, so seeking to a page walks through all before it."""

from itertools import count
from typing import IO, Any, Literal, cast

from PIL import Image
from PIL.TiffImagePlugin import TiffImageFile

_NEW_SUBFILE_TYPE, _PREVIEW_OR_MASK = 254, 0b101  # a TIFF tag, and its bits for what is no page


def page_offsets(image: Image.Image) -> list[int | None]:
    """Returns where each page's directory is, or None for a file's only one. Previews and masks are no pages."""
    if not isinstance(image, TiffImageFile) or not image.is_animated:
        return [None]
    pages: list[int | None] = []
    for frame in count():
        try:
            image.seek(frame)
        except EOFError:
            break
        except (SyntaxError, ValueError, TypeError, OSError):
            if _is_page(image):  # a mask may be in a mode that Pillow lacks
                raise
        pages += [image.tag_v2.offset] * _is_page(image)
    return pages or [None]


def _is_page(image: TiffImageFile) -> bool:
    return not image.tag_v2.get(_NEW_SUBFILE_TYPE, 0) & _PREVIEW_OR_MASK


def starting_at(file: IO[bytes], offset: int | None) -> IO[bytes]:
    """Returns the file as it would be if the directory at `offset` were its first."""
    return file if offset is None else cast(IO[bytes], _WithOtherHeader(file, offset))


class _WithOtherHeader:
    def __init__(self, file: IO[bytes], offset: int) -> None:
        start = file.read(8)
        file.seek(0)
        order: Literal["little", "big"] = "little" if start.startswith(b"II") else "big"
        size = 8 if int.from_bytes(start[2:4], order) == 43 else 4  # BigTIFF's offsets are wider, and come later
        self._file, self._header = file, start[:size] + offset.to_bytes(size, order)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def read(self, size: int = -1) -> bytes:
        position = self._file.tell()
        data = self._file.read(size)
        replaced = self._header[position : position + len(data)]
        return replaced + data[len(replaced) :]

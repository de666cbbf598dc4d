"""A PDF's pages as a viewer shows them: turned, with their annotations and filled-in fields."""

import atexit
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import IO, Any

from PIL import Image

from ..errors import RowError
from ..system import limits
from .image_sources import ImageSource

Size = tuple[int, int]

DOTS_PER_INCH = 300  # a page has no pixels. This gives it a size, which the token budget then reduces
_LONGEST_SIDE = 6000  # pixels, for a poster
_POINTS_PER_INCH = 72
_lock = threading.Lock()  # PDFium is not thread-safe, even across documents
_open: dict[tuple[ImageSource, str], Any] = {}
_closing = ExitStack()


def has_header(file: IO[bytes]) -> bool:
    """Viewers accept a few stray bytes before the header."""
    start = file.read(1024)
    file.seek(0)
    return b"%PDF-" in start


@contextmanager
def opened(source: ImageSource) -> Iterator[Any]:
    """The latest document stays open, since opening one takes time for each of its pages."""
    import pypdfium2
    from pypdfium2 import raw

    name = source.name
    with _lock:
        try:
            key = source, source.stamp()
            if key not in _open:
                _open.clear()
                _closing.close()
                _open[key] = _loaded(_closing.enter_context(source.open()), name)
            yield _open[key]
        except pypdfium2.PdfiumError as error:
            if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
                fix = "open it with its password, and save a copy that has none"
                raise RowError("locked document", f"{name} is locked", fix) from None
            cause = f"{name} is truncated, damaged or has no pages ({str(error).rstrip('.')})"
            raise RowError("damaged document", cause, "copy or export the file again") from None


def _loaded(file: IO[bytes], name: str) -> Any:
    import pypdfium2
    from pypdfium2 import raw

    document = _closing.enter_context(closing(pypdfium2.PdfDocument(file)))
    atexit.unregister(_closing.close)
    atexit.register(_closing.close)  # last, so that it runs before pypdfium2 shuts PDFium down
    if document.get_formtype() == raw.FORMTYPE_XFA_FULL:
        cause = f"{name} is an XFA form, whose pages only Adobe's programs can draw"
        raise RowError("unreadable document", cause, "print it to a PDF from Acrobat")
    document.init_forms()
    if document.formenv:  # the tint that marks a field as one to click is no part of the page
        raw.FPDF_SetFormFieldHighlightAlpha(document.formenv, 0)
    return document


def page_size(document: Any, number: int, name: str) -> Size:
    """In pixels, as it is shown."""
    from pypdfium2 import raw

    with closing(document[number - 1]) as page:
        width, height = (side / _POINTS_PER_INCH for side in page.get_size())
        pictures = [picture.get_px_size() for picture in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE])]
    if max(width, height) > limits.MAX_PAGE_INCHES:
        cause = f"page {number} of {name} is {width:.0f} by {height:.0f} inches; the limit is {limits.MAX_PAGE_INCHES}"
        raise RowError("document too large", cause, "export it at a smaller page size")
    for across, down in pictures:
        if across * down > limits.MAX_IMAGE_PIXELS:
            allowed = f"{limits.MAX_IMAGE_PIXELS / 1e6:g} megapixels"
            cause = f"page {number} of {name} holds a picture of {across}x{down}; the limit is {allowed}"
            raise RowError("document too large", cause, "export it at a lower resolution")
    density = min(DOTS_PER_INCH, _LONGEST_SIDE / max(width, height))
    return max(round(width * density), 1), max(round(height * density), 1)


def draw(document: Any, number: int, size: Size) -> Image.Image:
    """In its own shape, and just large enough to cover `size`."""
    with closing(document[number - 1]) as page:
        width, height = page.get_size()
        # PDFium rounds sides up, so a hair less keeps an exact fit from gaining a pixel.
        scale = min(max(size[0] / width, size[1] / height), _LONGEST_SIDE / max(width, height)) * (1 - 1e-6)
        with closing(page.render(scale=scale)) as bitmap:
            return bitmap.to_pil().convert("RGB")

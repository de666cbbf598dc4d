"""True and predicted boxes, drawn on a thumbnail."""

from collections.abc import Mapping, Sequence

from PIL import Image, ImageDraw, ImageFont

from ..data.boxes import Box, Corners, clipped, into, is_point

_INKS = {"reference": "#17803f", "tuned": "#d9480f"}
LEGEND = "green: reference, orange: after"
_LABEL_SIZE, _LABEL_CHARACTERS = 15, 24
_POINT_RADIUS = 8


def outlined(picture: Image.Image, boxes: Mapping[str, Sequence[Box]], window: Corners, side: int) -> Image.Image:
    """`picture` shows `window` of the image. It is scaled to `side`, so that lines look the same on every one."""
    scale = side / max(picture.size)
    picture = picture.resize((max(round(picture.width * scale), 1), max(round(picture.height * scale), 1)))
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(_LABEL_SIZE)
    for kind, ink in _INKS.items():
        is_true = kind == "reference"
        for box in boxes[kind]:
            corners = clipped(into(window, box.corners))
            if corners is None:
                continue
            x0, y0, x1, y1 = (value * (size - 1) for value, size in zip(corners, picture.size * 2))
            if is_point(corners):
                x0, y0, x1, y1 = x0 - _POINT_RADIUS, y0 - _POINT_RADIUS, x1 + _POINT_RADIUS, y1 + _POINT_RADIUS
            # A wider line, and labels at opposite edges, keep both visible where they agree.
            shape = draw.ellipse if is_point(corners) else draw.rectangle
            shape((x0, y0, x1, y1), outline=ink, width=5 if is_true else 2)
            label = box.label[:_LABEL_CHARACTERS].partition("\n")[0]
            top = max(y0 - _LABEL_SIZE - 2, 0) if is_true else min(y1, picture.height - _LABEL_SIZE - 2)
            draw.rectangle((x0, top, x0 + font.getlength(label) + 6, top + _LABEL_SIZE + 2), fill=ink)
            draw.text((x0 + 3, top - 1), label, "white", font)
    return picture

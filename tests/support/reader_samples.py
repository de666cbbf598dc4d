"""Builds small samples of data, and summarises what is read from them."""

import io
import json
import re
from pathlib import Path

from PIL import Image

QA = {"image": "a.png", "question": "Q", "answer": "A"}


def encoded(image, form="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, form, **options)
    return buffer.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def jsonl(path, *rows):
    return write(path, "".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))


def chat(*contents, **columns):
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[i % 2], "content": content} for i, content in enumerate(contents)], **columns}


def outline(row):
    """Returns [(role, part, ...), ...], with each image as <its file name>."""
    return [
        (turn.role, *(part if isinstance(part, str) else f"<{Path(part.name).name}>" for part in turn.parts))
        for turn in row.turns
    ]


def answers(source):
    assert not source.bad
    return [row.turns[-1].text for row in source.rows]


def boxes(row, width=100, height=100):
    """Returns [(label, left, top, right, bottom), ...] in pixels of a picture of that size."""
    scale = row.annotation.scale
    factors = (width / scale, height / scale) * 2 if scale else (1,) * 4
    return [(label, *(round(x * f, 3) for x, f in zip(corners, factors))) for label, corners in row.annotation.boxes]


def tree(files, root="data"):
    """Writes a folder of these files. One with no content is a picture."""
    for name in files:
        content = files[name] if isinstance(files, dict) else None
        content = json.dumps(content) if isinstance(content, dict | list) else content
        write(Path(root, name), PNG if content is None else content)
    return Path(root)


def labelled(source):
    """Returns {picture's name: answer}."""
    assert not source.bad
    return {Path(row.images[0].name).name: row.turns[-1].text for row in source.rows}


def warnings(source):
    return "\n".join(source.unused_inputs.warnings())


def named(source):
    """Returns the names that the source's warnings quote."""
    return re.findall(r"'([^']*)'", warnings(source))


PNG = encoded(Image.new("RGB", (4, 2), "red"))

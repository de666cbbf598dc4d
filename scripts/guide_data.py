"""Draw the shelf tags and the shapes that the guides in docs/guides/ train on."""

import argparse
import json
import random
from itertools import product
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from mlx_vlmtrain.cli.demo import shelf_tag

TAGS = {"train": range(24), "valid": range(24, 32)}
NEW_TAGS = range(32, 35)
SHAPES = {"train": slice(64), "valid": slice(64, 88), "new": slice(88, 90)}
SIDE, MARGIN = 200, 10  # pixels
COLOURS = ("red", "green", "blue", "black", "orange", "purple", "brown", "teal")


def shapes(count: int) -> list[dict[str, Any]]:
    """Returns rows that each show one shape in a corner, with its box and label. No two are alike."""
    corners = (MARGIN, SIDE // 2 + MARGIN)
    looks = list(product(corners, corners, ("rectangle", "ellipse"), COLOURS, ("white", "ivory", "lightgray")))
    rows = []
    for left, top, label, colour, background in random.Random(0).sample(looks, count):
        box = [left, top, left + SIDE // 2 - 2 * MARGIN, top + SIDE // 2 - 2 * MARGIN]
        image = Image.new("RGB", (SIDE, SIDE), background)
        getattr(ImageDraw.Draw(image), label)(box, fill=colour)
        rows.append({"image": image, "boxes": [box], "labels": [label]})
    return rows


def write_split(folder: Path, split: str, rows: list[dict[str, Any]]) -> None:
    """Writes the rows as SPLIT.jsonl, with their pictures under images/."""
    (folder / "images").mkdir(parents=True, exist_ok=True)
    with (folder / f"{split}.jsonl").open("w") as file:
        for number, row in enumerate(rows):
            name = f"images/{split}-{number}.png"
            row["image"].save(folder / name)
            print(json.dumps(row | {"image": name}), file=file)


def write_tags(root: Path) -> None:
    """Writes the demo's tags with their fields, the same tags with their prices alone, and new tags as one PDF."""
    for split, numbers in TAGS.items():
        tags = [(tag["images"][0], json.loads(tag["messages"][-1]["content"])) for tag in map(shelf_tag, numbers)]
        write_split(root / "tags", split, [{"image": image, "answer": fields} for image, fields in tags])
        write_split(root / "prices", split, [{"image": image, "price": fields["price"]} for image, fields in tags])
    first, *rest = (shelf_tag(number)["images"][0] for number in NEW_TAGS)
    first.save(root / "inbox.pdf", save_all=True, append_images=rest)


def write_shapes(root: Path) -> None:
    rows = shapes(SHAPES["new"].stop)
    for split in ("train", "valid"):
        write_split(root / "shapes", split, rows[SHAPES[split]])
    (root / "new-shapes").mkdir(exist_ok=True)
    for number, row in enumerate(rows[SHAPES["new"]]):
        row["image"].save(root / "new-shapes" / f"{number}.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    write_tags(folder)
    write_shapes(folder)

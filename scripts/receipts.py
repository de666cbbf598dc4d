"""Draw receipts of uneven print quality, with a CSV file for each split that has a column for each field."""

import argparse
import csv
import random
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont
from small_print import GOODS

EACH = {"train": 48, "test": 100}
FIELDS = ("shop", "number", "date", "total")
SIDE = 512  # pixels
NAMES = ("Alder", "Birch", "Cedar", "Hazel", "Juniper", "Larch", "Maple", "Rowan", "Spruce", "Willow")
TRADES = ("Depot", "Hardware", "Market", "Stores", "Supplies", "Tools")


def receipt(seed: str) -> tuple[Image.Image, dict[str, str]]:
    """Each line has its own size and shade, and the whole is tilted, blurred and speckled as a photo of it would be."""
    rng = random.Random(seed)
    prices = [rng.randint(50, 4000) / 100 for _ in range(rng.randint(2, 4))]
    fields = {
        "shop": f"{rng.choice(NAMES)} {rng.choice(TRADES)}",
        "number": str(rng.randint(10_000, 99_999)),
        "date": f"{rng.randint(2011, 2029)}-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}",
        "total": f"{sum(prices):.2f}",
    }
    lines = [fields["shop"], f"Receipt no. {fields['number']}", f"Date {fields['date']}"]
    lines += [f"{goods}   {price:.2f}" for goods, price in zip(rng.sample(GOODS, 4), prices)]
    image = Image.new("L", (SIDE, SIDE), 245)
    draw, left, top = ImageDraw.Draw(image), rng.randint(60, 200), rng.randint(30, 90)
    for number, line in enumerate([*lines, f"Total {fields['total']}"]):
        draw.text((left, top + 48 * number), line, rng.randint(0, 130), ImageFont.load_default(rng.randint(11, 26)))
    image = image.rotate(rng.uniform(-4, 4), Image.Resampling.BILINEAR, fillcolor=245)
    pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(rng.uniform(0, 1.2))), float)
    pixels += np.random.default_rng(rng.getrandbits(32)).normal(0, 6, pixels.shape)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), fields


def write_receipts(root: Path) -> None:
    (root / "images").mkdir(parents=True, exist_ok=True)
    for split, count in EACH.items():
        with (root / f"{split}.csv").open("w", newline="") as file:
            table = csv.writer(file)
            table.writerow(["image", *FIELDS])
            for number in range(count):
                image, fields = receipt(f"{split} {number}")
                image.save(root / "images" / f"{split}-{number}.png")
                table.writerow([f"images/{split}-{number}.png", *fields.values()])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    write_receipts(parser.parse_args().folder)

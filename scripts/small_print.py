"""Draw delivery notes whose date is in print too small to read in a shrunk picture, with a CSV file for each split."""

import argparse
import csv
import random
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

EACH = {"train": 40, "test": 40}
SIZE, SMALL = (1024, 512), 10  # pixels
GOODS = ("bolts", "brackets", "cable", "clamps", "filters", "gaskets", "hinges", "hose", "rivets", "valves", "washers")


def delivery_note(seed: str) -> tuple[Image.Image, str]:
    rng = random.Random(seed)
    date = f"{rng.randint(2011, 2029)}-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}"
    image = Image.new("RGB", SIZE, rng.choice(("#ffffff", "#fbf8ef", "#f1f4f7")))
    draw = ImageDraw.Draw(image)
    draw.text((rng.randint(30, 80), 30), "Delivery note", "#222", ImageFont.load_default(44))
    for line, goods in enumerate(rng.sample(GOODS, 4)):
        draw.text((90, 130 + 56 * line), f"{rng.randint(2, 90)} x {goods}", "#333", ImageFont.load_default(32))
    place = rng.randint(60, 800), rng.randint(400, 470)
    draw.text(place, f"Packed on {date}", "#222", ImageFont.load_default(SMALL))
    return image, date


def write_small_print(root: Path) -> None:
    (root / "images").mkdir(parents=True, exist_ok=True)
    for split, count in EACH.items():
        with (root / f"{split}.csv").open("w", newline="") as file:
            table = csv.writer(file)
            table.writerow(["image", "question", "answer"])
            for number in range(count):
                image, date = delivery_note(f"{split} {number}")
                image.save(root / "images" / f"{split}-{number}.png")
                table.writerow([f"images/{split}-{number}.png", "On what date was it packed?", date])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    write_small_print(parser.parse_args().folder)

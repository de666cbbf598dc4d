"""Write scikit-learn's handwritten digits as folders of pictures, one folder a digit. Needs the `dev` extra.

The data is "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak, from the UCI repository.
"""

import argparse
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

EACH = {"train": 8, "val": 5}  # pictures of each digit


def write_digits(root: Path, each: dict[str, int] = EACH) -> None:
    digits = load_digits()
    for digit in range(10):
        indices = iter(np.random.default_rng(digit).permutation(np.flatnonzero(digits.target == digit)))
        for split, count in each.items():
            (folder := root / split / str(digit)).mkdir(parents=True, exist_ok=True)
            for _, index in zip(range(count), indices):
                Image.fromarray((255 - digits.images[index] * 255 / 16).astype(np.uint8)).save(folder / f"{index}.png")


def write_unsorted(root: Path, left_out: int = 0) -> None:
    """Writes 30 of each digit but the first `left_out` into one folder, under names that do not say which they are."""
    with TemporaryDirectory() as folder:
        write_digits(Path(folder), {"left out": left_out, "all": 30 - left_out})
        root.mkdir(parents=True, exist_ok=True)
        for file in Path(folder).glob("all/*/*.png"):
            shutil.copyfile(file, root / file.name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--unsorted", action="store_true", help="instead, one folder with no labels")
    parser.add_argument("--others", action="store_true", help="the same, without the pictures of train/ and val/")
    args = parser.parse_args()
    if args.unsorted or args.others:
        write_unsorted(args.folder, sum(EACH.values()) * args.others)
    else:
        write_digits(args.folder)

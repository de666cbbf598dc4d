"""Write scikit-learn's handwritten digits as folders of pictures, one folder a digit. Needs the `dev` extra.

The data is "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak, from the UCI repository.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

EACH = {"train": 8, "val": 5}  # pictures of each digit


def write_digits(root: Path) -> None:
    digits = load_digits()
    for digit in range(10):
        indices = iter(np.random.default_rng(digit).permutation(np.flatnonzero(digits.target == digit)))
        for split, count in EACH.items():
            (folder := root / split / str(digit)).mkdir(parents=True, exist_ok=True)
            for _, index in zip(range(count), indices):
                Image.fromarray((255 - digits.images[index] * 255 / 16).astype(np.uint8)).save(folder / f"{index}.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    write_digits(parser.parse_args().folder)

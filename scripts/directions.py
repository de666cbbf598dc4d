"""Write clips of a shape that moves left or right, as class folders. Each has a twin that is itself backwards."""

import argparse
import random
from pathlib import Path

import av
from PIL import Image, ImageDraw

SIDE, FRAMES, FPS = 256, 20, 10
COLOURS = ("red", "green", "blue", "orange", "purple", "black")


def moving_right(chance: random.Random) -> list[Image.Image]:
    size, colour, shape = chance.randint(44, 68), chance.choice(COLOURS), chance.choice(("ellipse", "rectangle"))
    top, start, end = chance.randint(8, SIDE - 76), chance.randint(4, 40), SIDE - size - chance.randint(4, 40)
    frames = [Image.new("RGB", (SIDE, SIDE), "white") for _ in range(FRAMES)]
    for index, frame in enumerate(frames):
        left = start + (end - start) * index / (FRAMES - 1)
        getattr(ImageDraw.Draw(frame), shape)((left, top, left + size, top + size), fill=colour)
    return frames


def write(path: Path, frames: list[Image.Image]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", FPS, {"qp": "0"})  # lossless, so twins differ in their order alone
        stream.width = stream.height = SIDE
        for frame in (*map(av.VideoFrame.from_image, frames), None):
            container.mux(stream.encode(frame))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder, chance = parser.parse_args().folder, random.Random(0)
    for split, twins in (("train", 24), ("validation", 12)):
        for number in range(twins):
            frames = moving_right(chance)
            write(folder / split / "right" / f"{number}.mp4", frames)
            write(folder / split / "left" / f"{number}.mp4", frames[::-1])

"""These helpers make pictures and conversations."""

import numpy as np
from PIL import Image


def picture(width, height, seed=0):
    """Returns smooth colour plus noise: no two seeds look alike, and no picture looks like its mirror image."""
    random = np.random.default_rng(seed)
    anchors = Image.fromarray(random.integers(0, 256, (3, 4, 3), dtype=np.uint8))
    smooth = np.asarray(anchors.resize((width, height), Image.Resampling.BICUBIC))
    return Image.fromarray((smooth + random.normal(0, 12, smooth.shape)).clip(0, 255).astype(np.uint8))


def row(*turns, system=None):
    """Returns a row whose turns alternate user and assistant. Each is a string, or a list of strings and images."""
    messages = [{"role": "system", "content": [_part(system)]}] if system else []
    images = []
    for index, turn in enumerate(turns):
        parts = [turn] if isinstance(turn, str) else turn
        messages.append({"role": "assistant" if index % 2 else "user", "content": [_part(part) for part in parts]})
        images += [part for part in parts if not isinstance(part, str)]
    return {"messages": messages, "images": images}


def _part(part):
    return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}


def ragged_rows():
    """Returns rows with 0, 1, 2 and 3 images, then a multi-turn row. The two-image row has a system turn."""
    return [
        row("How many are there?", "three"),
        # 5 x 3 merged patches for Qwen2.5-VL, whose tiny windows are 2 x 2.
        row([picture(140, 84, 1), "What colour is this?"], "red and green"),
        row(
            ["Compare", picture(60, 90, 2), "and", picture(120, 37, 3), "Which is first?"],
            "the left one",
            system="Answer in one word.",
        ),
        row([picture(45, 130, 4), picture(75, 50, 5), picture(100, 110, 6), "Describe these."], "a cat, a dog, 2 €"),
        row("Are you a helpful assistant?", "yes", [picture(88, 58, 7), "What is in the image?"], "a blue dog"),
    ]


def held_out_rows():
    """Returns rows like the first two ragged ones, which share no picture or question with them."""
    return [row("How many is this?", "three"), row([picture(140, 84, 11), "What colour is this?"], "red and green")]


def questions():
    photo, other = picture(140, 84, 1), picture(140, 84, 2)
    return [
        row([photo, "What colour is this?"], "red and green"),
        row([other, "What colour is this?"], "red and green"),
        row([photo, "How many are there?"], "three"),
        row([photo, "What colour is this?"], "red and blue"),
        row([photo, "How many are there?"], "three"),
        row([photo, "How many are there?"], "three", [other, "And here?"], "two"),
    ]

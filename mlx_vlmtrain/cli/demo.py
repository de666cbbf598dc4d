"""Has the built-in demo, which draws shelf tags and trains a model to read them into JSON."""

import json
import random
from dataclasses import replace
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from .. import Trainer, load
from ..api.model import spec_of
from ..api.trainer import TrainResult
from ..config import TrainConfig
from ..system.console import say

TRAINING_TAGS, HELD_OUT_TAGS, IMAGE_TOKENS, EPOCHS = 40, 12, 64, 3
PROMPT = "Read this shelf tag."
ITEMS = (
    *("apples", "bread", "butter", "carrots", "cheese", "coffee", "cream", "eggs", "flour", "garlic", "grapes"),
    *("honey", "jam", "lemons", "milk", "oats", "olives", "onions", "pasta", "rice", "salt", "soap", "sugar", "tea"),
)
COLOURS = ("#fff3b0", "#d8f3dc", "#ffe5ec", "#e0f2fe", "#ffffff")


def shelf_tag(number: int) -> dict[str, Any]:
    rng = random.Random(number)
    item, price = rng.choice(ITEMS), f"{rng.randint(100, 999) / 100:.2f}"
    image = Image.new("RGB", (rng.randint(280, 360), rng.randint(200, 250)), rng.choice(COLOURS))
    draw = ImageDraw.Draw(image)
    draw.rounded_rectangle((6, 6, image.width - 6, image.height - 6), 12, outline="#444", width=3)
    draw.text((rng.randint(22, 50), 26), item, "#222", ImageFont.load_default(rng.randint(44, 54)))
    draw.text((rng.randint(30, 70), 104), f"${price}", "#a00", ImageFont.load_default(rng.randint(60, 72)))
    question = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": PROMPT}]}
    answer = {"role": "assistant", "content": json.dumps({"item": item, "price": price})}
    return {"messages": [question, answer], "images": [image]}


def trainer(model: str | None, config: TrainConfig) -> Trainer:
    say("No --data was given, so this is the built-in demo: drawn shelf tags, to be read into JSON.")
    if config.max_image_tokens is None:
        image_processor = spec_of(load(model, config.adapter_path or None, lazy=True)).pretrained.image_processor
        config = replace(config, max_image_tokens=max(IMAGE_TOKENS, image_processor.fewest_image_tokens))
    if not (config.epochs or config.iters or config.auto):  # the tags are easy, and the demo should be short
        config = replace(config, epochs=EPOCHS)
    tags = [shelf_tag(number) for number in range(TRAINING_TAGS + HELD_OUT_TAGS)]
    own_validation = config.val_data or config.val_fraction is not None
    return Trainer(model, tags[:TRAINING_TAGS], config, val_data=None if own_validation else tags[TRAINING_TAGS:])


def before_and_after(trained: Trainer, result: TrainResult) -> str:
    if not trained.check().validation_rows:
        return "No tags were held out, so there are no answers to compare."
    scores = result.evaluation or trained.evaluate()
    lines = [
        f"Held-out tag: {row.references[0]}\n      before: {row.answers['base']!r}\n"
        f"       after: {row.answers['tuned']}"
        for row in scores.predictions
    ]
    before, after = scores.base["exact_match"], scores.tuned["exact_match"]
    return "\n".join([*lines, f"Held-out exact match: {before:.0%} before, {after:.0%} after. {scores.swap_finding}"])

"""Prints which models fit which Mac, in Markdown. It asks `check --for-metal`, so it runs anywhere, with no weights."""

import argparse
from pathlib import Path

from benchmarks.markdown import table
from PIL import Image

from mlx_vlmtrain import InputError, TrainConfig, Trainer
from mlx_vlmtrain.models.pretrained.pretrained import Pretrained

# A Mac's memory, and about 90% of the working set that Metal recommends for it, in GB.
LIMITS = {8: 5, 16: 10, 32: 20, 64: 45}
SETTINGS = {
    "16-bit": {},
    "8-bit": {"quantization_bits": 8},
    "4-bit": {"quantization_bits": 4},
    "4-bit, small": {"quantization_bits": 4, "max_image_tokens": 280},
}
PICTURE, ANSWER_TOKENS = (1200, 800), 128
MODELS = (
    *("smolvlm", "qwen3.5-0.8b", "qwen2-vl-2b", "qwen2.5-vl-3b", "gemma3-4b", "qwen3-vl-4b", "gemma4-e2b"),
    *("qwen3-vl-8b", "qwen3.5-9b", "gemma4-26b-a4b", "qwen3.8-27b", "qwen3-vl-30b-a3b", "gemma4-31b"),
    "qwen3.5-35b-a3b",
)


def rows_for(model: str) -> list[dict]:
    tokenizer = Pretrained(model).tokenizer
    answer = tokenizer.decode(
        tokenizer.encode("red and blue " * ANSWER_TOKENS, add_special_tokens=False)[:ANSWER_TOKENS]
    )
    pictures = (Image.new("RGB", PICTURE, colour) for colour in ("red", "green", "blue", "white"))
    return [{"image": picture, "question": "What is this?", "answer": answer} for picture in pictures]


def fits(model: str, rows: list[dict], limit: int, settings: dict) -> bool:
    config = TrainConfig(for_metal=True, max_memory_gb=limit, val_fraction=0, **settings)
    try:
        Trainer(model, rows, config).check()
    except InputError as error:
        if "even alone" not in str(error):
            raise
        return False
    return True


def line(model: str) -> list[str]:
    """Returns a model's row: the first settings that fit each Mac. What fits a smaller Mac is not tried again."""
    rows, cells, candidates = rows_for(model), [], list(SETTINGS)
    for limit in LIMITS.values():
        known = cells[-1] if cells else None
        cells.append(next((n for n in candidates if n == known or fits(model, rows, limit, SETTINGS[n])), ""))
    return [f"`{Path(model).name}`", *cells]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="aliases, hub ids or folders")
    print(table(["Model", *(f"{memory} GB" for memory in LIMITS)], map(line, parser.parse_args().models)))

"""Train on one small task, answer its test rows, and write the score and the time as JSON."""

import mlx_vlmtrain  # noqa: F401  # isort: skip  (first, so that a tuned BLAS loads before MLX)

import argparse
import json
import time
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from digits import write_digits
from PIL import Image, ImageDraw, ImageFont
from small_print import GOODS, write_small_print

from mlx_vlmtrain import Trainer, load
from mlx_vlmtrain.api.model import loaded_of
from mlx_vlmtrain.evaluation.held_out import held_out, untrained
from mlx_vlmtrain.evaluation.linear_probe import LinearProbe, label_of, projected
from mlx_vlmtrain.evaluation.scoring import EvalOptions, predictions_of
from mlx_vlmtrain.evaluation.task_score import TaskScorer
from mlx_vlmtrain.loader import LoadedModel
from mlx_vlmtrain.models.feature_store import open_store
from mlx_vlmtrain.models.features import Features

# Each task's training data and test data, within its folder, and the settings that read them.
TASKS: dict[str, tuple[str, str | None, dict[str, Any]]] = {
    "fruit": ("train", "test", {"prompt": "Which kind is this?"}),
    "digits": ("train", "val", {"prompt": "Which digit is this?"}),
    "print": ("train.csv", "test.csv", {}),
    "cells": ("train.csv", "test.csv", {}),
    "boxes": ("train.csv", None, {"val_fraction": 0.25}),
}
WRITERS = {"digits": write_digits, "print": write_small_print}
COLOURS = ("red", "green", "blue", "yellow", "pink")


def timed_training(trainer: Trainer) -> dict[str, Any]:
    """Keeps the tower's time apart, so that a run's time does not depend on which ran first."""
    encode, tower = Features._encode, []

    def timed(self: Features, images: Any) -> list[mx.array]:
        started = time.monotonic()
        encoded = encode(self, images)
        tower.append(time.monotonic() - started)
        return encoded

    Features._encode, started = timed, time.monotonic()  # type: ignore[method-assign]
    run = trainer.train()
    result = {"seconds": time.monotonic() - started - sum(tower), "tower_seconds": sum(tower)}
    if run.auto:
        result |= {
            "ratio": run.auto.ratio(),
            "chosen": " ".join(flag for flag, _ in run.auto.choices() if flag.startswith("--")),
        }
    return result | {"score": run.val_score, "val_loss": run.val_loss}


def test_scores(model: LoadedModel, test: Path, settings: dict[str, Any], run: Path) -> dict[str, float]:
    """`evaluate` would also run the base model and swapped pictures, and take their losses, in six times as long."""
    rows = untrained(held_out(model.spec, test, settings), model.spec)
    engine, examples = model.engine.for_inference(open_store(rows.config)), rows.examples
    scorer = TaskScorer(examples, model.spec.example_builder, None)
    part, whole = scorer.scores(engine, range(len(examples))).sum(axis=0)
    scores = {"score": part / whole, "rows": len(examples)}
    if probe := LinearProbe.load(run):
        with model.untuned(vision_only=True) as base:
            engine = base.for_inference(engine.store)
            means = np.array([projected(engine, row.images).astype(mx.float32).mean(axis=0) for row in examples])
        scores["probe"] = np.mean([answer == label_of(row) for answer, row in zip(probe.answers(means), examples)])
    return scores


def other_answers(model: LoadedModel, cache_dir: str) -> float:
    """Returns the share of 20 easy questions, none of them about the task, whose answer names the right word."""
    rows = []
    for word, colour in zip(GOODS, COLOURS * 2):
        image = Image.new("RGB", (512, 512), colour)
        ImageDraw.Draw(image).text((256, 256), word, "black", ImageFont.load_default(90), anchor="mm")
        for question, answer in (("What word is written?", word), ("What color is the background?", colour)):
            rows.append({"image": image, "question": question, "answer": answer})
    asked = held_out(model.spec, rows, {"cache_dir": cache_dir})
    found = predictions_of(model, asked.examples, asked.config, EvalOptions(max_tokens=12), ["tuned"])
    return float(np.mean([row.references[0] in row.answers["tuned"].lower() for row in found]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("tasks", type=Path)
    parser.add_argument("model")
    parser.add_argument("config", type=json.loads)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--base", action="store_true")
    args = parser.parse_args()
    root, (train, test, reading), output = (
        args.tasks / args.task.replace("boxes", "cells"),
        TASKS[args.task],
        args.folder / "output",
    )
    if args.task in WRITERS:
        WRITERS[args.task](root)
    if args.base:
        result, model = {}, load(args.model, max_image_tokens=args.config["max_image_tokens"])
    else:
        trainer = Trainer(args.model, root / train, args.config | reading | {"output_path": output, "report_rows": 0})
        result, model = timed_training(trainer), trainer.model
    if test:
        result |= test_scores(loaded_of(model), root / test, reading | {"cache_dir": args.config["cache_dir"]}, output)
    if args.task in ("digits", "fruit"):
        result["other_answers"] = other_answers(loaded_of(model), args.config["cache_dir"])
    (args.folder / "result.json").write_text(json.dumps(result))

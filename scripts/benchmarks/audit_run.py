"""Train on rows of which a tenth are wrong, and write how many of those each way of ranking puts in its top fifth."""

import mlx_vlmtrain  # noqa: F401  # isort: skip  (first, so that a tuned BLAS loads before MLX)

import argparse
import json
import random
from pathlib import Path
from typing import Any

import numpy as np
from digits import write_digits

from mlx_vlmtrain import TrainConfig, Trainer
from mlx_vlmtrain.api.model import loaded_of
from mlx_vlmtrain.cli.demo import IMAGE_TOKENS, ITEMS, TRAINING_TAGS, shelf_tag
from mlx_vlmtrain.data.example import Example
from mlx_vlmtrain.models.feature_store import open_store


def spoiled_rows(task: str, seed: int, folder: Path) -> tuple[list[dict[str, Any]], set[int]]:
    chance = random.Random(seed)
    if task == "digits":
        write_digits(folder / "digits")
        files = sorted((folder / "digits" / "train").glob("*/*.png"))
        rows = [{"image": str(file), "question": "Which digit is this?", "answer": file.parent.name} for file in files]
    else:
        tags = map(shelf_tag, range(TRAINING_TAGS))
        rows = [
            {"image": tag["images"][0], "question": "Read this shelf tag.", "answer": tag["messages"][1]["content"]}
            for tag in tags
        ]
    wrong = chance.sample(range(len(rows)), len(rows) // 10)
    for count, index in enumerate(wrong):
        rows[index]["answer"] = _mistaken(rows[index]["answer"], chance, is_item=task == "tags" and count % 2 == 0)
    return rows, set(wrong)


def _mistaken(answer: str, chance: random.Random, is_item: bool) -> str:
    """Another item, or one other digit."""
    if is_item:
        item = json.loads(answer)["item"]
        return answer.replace(f'"{item}"', f'"{chance.choice([other for other in ITEMS if other != item])}"')
    place = chance.choice([index for index, character in enumerate(answer) if character.isdigit()])
    return answer[:place] + chance.choice("0123456789".replace(answer[place], "")) + answer[place + 1 :]


def token_losses(trainer: Trainer, examples: list[Example]) -> list[np.ndarray]:
    engine = loaded_of(trainer.model).engine.for_inference(open_store(trainer.config))
    return [-np.array(next(engine.log_probabilities([engine.pack([example])]))) for example in examples]


def rankings(model: str, rows: list[dict[str, Any]], config: dict[str, Any], folder: Path) -> dict[str, list[float]]:
    settings = {"max_image_tokens": IMAGE_TOKENS, "val_fraction": 0, "report_rows": 0, "fast": True, **config}
    trainer = Trainer(model, rows, TrainConfig(output_path=folder / "output", **settings))
    trainer.train()
    examples = list(trainer._run.data.train)
    suspicion = {line["where"]: -line["rank"] for line in trainer.model.audit(rows, trainer.config).rows}
    return {
        "audit": [suspicion[str(example.conversation.where)] for example in examples],
        "whole": [float(own.max()) for own in token_losses(trainer, examples)],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("task", choices=["tags", "digits"])
    parser.add_argument("model")
    parser.add_argument("config", type=json.loads)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    spoiled, wrong = spoiled_rows(args.task, args.config["seed"], args.folder)
    scores = rankings(args.model, spoiled, args.config, args.folder)
    tops = {name: set(np.argsort(values)[::-1][: len(spoiled) // 5].tolist()) for name, values in scores.items()}
    caught = {name: len(top & wrong) for name, top in tops.items()}
    (args.folder / "caught.json").write_text(json.dumps({"wrong": len(wrong), **caught}))

"""Tune a teacher on digits unless that is done, train one student from it, and write the test score as JSON."""

import mlx_vlmtrain  # noqa: F401  # isort: skip  (first, so that a tuned BLAS loads before MLX)

import argparse
import json
from pathlib import Path
from typing import Any

from digits import write_digits

from mlx_vlmtrain import Trainer
from mlx_vlmtrain.api.model import loaded_of

from .quality_run import test_scores

TEACHER = "HuggingFaceTB/SmolVLM-500M-Instruct"
PROMPT = "Which digit is this?"
EACH = {"train": 8, "unlabelled": 22, "test": 12}


def student(model: str, teacher: Path, pictures: Path, config: dict[str, Any]) -> Trainer:
    """Returns a trainer of these pictures, with none of their labels. For sft, they have the teacher's answers."""
    rows = [{"image": str(file)} for file in sorted(pictures.glob("*/*.png"))]
    if config.get("algorithm"):
        return Trainer(model, rows, config | {"teacher": teacher})
    taught = Trainer(model, rows, config | {"algorithm": "distill", "teacher": teacher})._run.splits.train
    assert all(example.conversation.is_answered for example in taught), "Run distill first, which stores the answers."
    answers = [example.conversation.turns[-1].text for example in taught]
    return Trainer(model, [row | {"answer": answer} for row, answer in zip(rows, answers, strict=True)], config)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("root", type=Path)
    parser.add_argument("model")
    parser.add_argument("config", type=json.loads)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    digits, teacher = args.root / "distillation" / "digits", args.root / "distillation" / "teacher"
    write_digits(digits, EACH)
    reading = {"prompt": PROMPT, "cache_dir": str(args.root / "cache")}
    common = reading | {"fast": True, "max_image_tokens": 64, "report_rows": 0}
    if args.config is None:
        trainer = Trainer(TEACHER, digits / "train", common | {"probe": True, "output_path": teacher})
    else:
        settings = common | args.config | {"val_fraction": 0, "output_path": args.folder / "output"}
        trainer = student(args.model, teacher, digits / "unlabelled", settings)
    trainer.train()
    result = test_scores(loaded_of(trainer.model), digits / "test", reading, trainer.output_path)
    (args.folder / "result.json").write_text(json.dumps(result))

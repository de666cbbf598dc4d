"""Train on receipts, and write how many of the wrong fields are among the least confident fifth."""

import mlx_vlmtrain  # noqa: F401  # isort: skip  (first, so that a tuned BLAS loads before MLX)

import argparse
import json
from pathlib import Path

from receipts import FIELDS, write_receipts

from mlx_vlmtrain import Trainer
from mlx_vlmtrain.api.model import loaded_of
from mlx_vlmtrain.evaluation.held_out import held_out
from mlx_vlmtrain.evaluation.scores import field_outcomes
from mlx_vlmtrain.evaluation.scoring import EvalOptions, predictions_of


def wrong_in_lowest_fifth(outcomes: list[tuple[float, float]]) -> int:
    ranked = sorted(outcomes, key=lambda outcome: outcome[0])  # and not by rightness, which would break ties kindly
    return sum(not is_right for _, is_right in ranked[: len(ranked) // 5])


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("config", type=json.loads)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    write_receipts(args.folder)
    reading = {"prompt": "Read this receipt.", "columns": {"answer": "+".join(FIELDS)}}
    settings = args.config | reading | {"output_path": args.folder / "output", "report_rows": 0}
    trainer = Trainer(args.model, args.folder / "train.csv", settings)
    trainer.train()
    model = loaded_of(trainer.model)
    test = held_out(model.spec, args.folder / "test.csv", {"cache_dir": args.config.get("cache_dir")})
    rows = predictions_of(model, test.examples, test.config, EvalOptions(), ["tuned"])
    outcomes = field_outcomes(rows)
    by_row = [(row.confidences["tuned"], is_right) for row in rows for _, is_right in field_outcomes([row])]
    result = {"fields": len(outcomes), "wrong": sum(not is_right for _, is_right in outcomes)}
    result |= {"by_field": wrong_in_lowest_fifth(outcomes), "by_row": wrong_in_lowest_fifth(by_row)}
    (args.folder / "result.json").write_text(json.dumps(result))

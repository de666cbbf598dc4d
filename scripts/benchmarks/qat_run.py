"""Train on fruit, export in 4 bits, and write the adapter's and the export's losses and scores as JSON."""

import mlx_vlmtrain  # noqa: F401  # isort: skip  (first, so that a tuned BLAS loads before MLX)

import argparse
import json
import shutil
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlx_vlmtrain import Trainer, export_adapter, load
from mlx_vlmtrain.api.model import loaded_of
from mlx_vlmtrain.evaluation.held_out import held_out, untrained
from mlx_vlmtrain.evaluation.task_score import TaskScorer
from mlx_vlmtrain.inference.engine import Engine
from mlx_vlmtrain.loader import LoadedModel
from mlx_vlmtrain.models.feature_store import open_store

from .quality_run import TASKS, timed_training


def figures(scorer: TaskScorer, engine: Engine, *names: str) -> dict[str, float]:
    """Returns the `score` or the `loss` of all the scorer's rows."""
    ways = {"score": scorer.scores, "loss": scorer.losses}
    totals = {name: ways[name](engine, range(len(scorer.examples))).sum(axis=0) for name in names}
    return {name: part / whole for name, (part, whole) in totals.items()}


def scorer_of(model: LoadedModel, data: Path | None, settings: dict[str, Any]) -> TaskScorer:
    rows = untrained(held_out(model.spec, data, settings), model.spec)
    return TaskScorer(rows.examples, model.spec.example_builder, None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("fruit", type=Path)
    parser.add_argument("model")
    parser.add_argument("config", type=json.loads)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    (train, test, reading), output, export = TASKS["fruit"], args.folder / "output", args.folder / "export"
    trainer = Trainer(args.model, args.fruit / train, args.config | reading | {"output_path": output, "report_rows": 0})
    started = time.process_time()
    timed = timed_training(trainer)
    result = {"seconds": time.process_time() - started - timed["tower_seconds"], "val_loss": timed["val_loss"]}
    store, settings = open_store(trainer.config), {"cache_dir": args.config["cache_dir"]}
    del trainer

    export_adapter(output, "mlx", export, quantization_bits=4)
    adapter, exported = loaded_of(load(adapter_path=output)), loaded_of(load(export))
    validation = scorer_of(adapter, None, settings)
    result["export_val_loss"] = figures(validation, exported.engine.for_inference(store), "loss")["loss"]
    # The export's config is worded otherwise, which would keep it from the features that its unchanged tower has made.
    same_tower = replace(exported.engine, vision_settings=adapter.engine.vision_settings)
    tested = scorer_of(adapter, args.fruit / str(test), reading | settings)
    for side, engine in (("adapter", adapter.engine), ("export", same_tower)):
        found = figures(tested, engine.for_inference(store), "score", "loss")
        result |= {f"{side}_{name}": value for name, value in found.items()}
    shutil.rmtree(export)
    (args.folder / "result.json").write_text(json.dumps(result))

"""Label a pool whose classes are known, in the review page's order or at random, and score what each count gives."""

import mlx_vlmtrain  # noqa: F401  # isort: skip  (first, so that a tuned BLAS loads before MLX)

import argparse
import json
from pathlib import Path

import mlx.core as mx
import numpy as np
from digits import write_digits

from mlx_vlmtrain import Trainer, load
from mlx_vlmtrain.api.model import loaded_of
from mlx_vlmtrain.evaluation.held_out import held_out
from mlx_vlmtrain.evaluation.linear_probe import label_of, projected
from mlx_vlmtrain.evaluation.task_score import TaskScorer
from mlx_vlmtrain.models.feature_store import open_store
from mlx_vlmtrain.reviewing.embeddings import Embeddings, summary_of
from mlx_vlmtrain.reviewing.ordering import (
    FEWEST_FOR_DOUBT,
    SCORING_SHARE,
    Probe,
    kept_for_scoring,
    most_useful,
    random_order,
)

COUNTS = (20, 40, 80)
LAG = 2  # pictures that the page has loaded already when a label comes
# Fruit's larger folder is the pool, so that 80 labels are still a choice.
TASKS = {"fruit": ("test", "train", "Which kind is this?"), "digits": ("pool", "test", "Which digit is this?")}


def our_order(vectors: np.ndarray, labels: list[str], pool: list[int], count: int) -> list[int]:
    """Picks as the page does, which does not yet know the labels of the last few picks."""
    picks: list[int] = []
    while len(picks) < count:
        known, rest = picks[:-LAG], [index for index in pool if index not in picks]
        probe = Probe.fit(vectors[known], [labels[index] for index in known])
        sureness = probe.margins(vectors[rest]) if probe and len(known) >= FEWEST_FOR_DOUBT else None
        picks.append(rest[most_useful(vectors[rest], vectors[picks], sureness, 1)[0]])
    return picks


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("order", choices=["ours", "random"])
    parser.add_argument("tasks", type=Path)
    parser.add_argument("model")
    parser.add_argument("config", type=json.loads)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    root, (pool_name, test_name, prompt) = args.tasks / args.task, TASKS[args.task]
    if args.task == "digits":
        write_digits(root := args.folder / "digits", {"pool": 30, "test": 10})
    base = load(args.model, max_image_tokens=args.config["max_image_tokens"])
    reading = {"prompt": prompt, "cache_dir": args.config.get("cache_dir")}
    pool, test = (held_out(loaded_of(base).spec, root / name, reading) for name in (pool_name, test_name))
    rows, store = [*pool.examples, *test.examples], open_store(pool.config)
    labels, engine = list(map(label_of, rows)), loaded_of(base).engine.for_inference(store)
    order = random_order([str(row.conversation.where) for row in pool.examples], args.config["seed"])
    tested, embeddings = range(len(order), len(rows)), Embeddings(len(rows))
    for index in [*order, *tested]:
        tokens = np.array(projected(engine, rows[index].images).astype(mx.float32))
        embeddings.add({index: summary_of(tokens, embeddings.wants_tokens)})
    # In either order, a fifth of the labels go to the page's own score and are not trained on.
    picks, vectors, result = order[len(kept_for_scoring(order)) :], embeddings.vectors, {}
    if args.order == "ours":
        picks = our_order(vectors, labels, picks, round(COUNTS[-1] * (1 - SCORING_SHARE)))
    for count in COUNTS:
        chosen, data = picks[: round(count * (1 - SCORING_SHARE))], args.folder / f"labels-{count}"
        for index in chosen:
            (data / labels[index]).mkdir(parents=True, exist_ok=True)
            picture = Path(rows[index].images[0].source.name)
            (data / labels[index] / picture.name).symlink_to(picture)
        settings = {"val_fraction": 0, "report_rows": 0, "output_path": args.folder / f"run-{count}"}
        trainer = Trainer(base, data, args.config | reading | settings)
        trainer.train()
        model = loaded_of(trainer.model)
        scorer = TaskScorer(test.examples, model.spec.example_builder, None)
        part, whole = scorer.scores(model.engine.for_inference(store), range(len(tested))).sum(axis=0)
        probe = Probe.fit(vectors[chosen], [labels[index] for index in chosen])
        right = [answer == labels[index] for answer, index in zip(probe.answers(vectors[tested]), tested)]
        result[count] = {"tuned": part / whole, "probe": float(np.mean(right))}
    (args.folder / "result.json").write_text(json.dumps(result))

"""Train on one small task, answer its held-out rows, and write the scores as JSON."""

import mlx_vlmtrain  # noqa: F401  # isort: skip  (first, so that a tuned BLAS loads before MLX)

import argparse
import json
from pathlib import Path
from typing import Any

from digits import write_digits
from guide_data import shapes

from mlx_vlmtrain import TrainConfig, Trainer
from mlx_vlmtrain.api.model import loaded_of
from mlx_vlmtrain.cli.demo import IMAGE_TOKENS, TRAINING_TAGS, shelf_tag
from mlx_vlmtrain.evaluation.scores import Prediction, score_prediction
from mlx_vlmtrain.inference.sampler import SamplingParams
from mlx_vlmtrain.metrics.answers import total
from mlx_vlmtrain.models.feature_store import open_store

from .sides import read_lines


def task_of(name: str, folder: Path) -> tuple[Any, Any, dict[str, Any]]:
    """The data, the held-out data, and the task's own settings."""
    if name == "digits":
        write_digits(folder / "digits")
        return folder / "digits", None, {"prompt": "Which digit is this?"}
    if name == "tags":
        rows = [shelf_tag(number) for number in range(TRAINING_TAGS + 20)]
        return rows[:TRAINING_TAGS], rows[TRAINING_TAGS:], {}
    rows = shapes(48 + 24)
    # At 5e-4, neither method gets past chance in a run that a CPU can make.
    eager = {"learning_rate": 1e-3, "lr_schedule": "constant", "grad_clip": 0.05}
    return rows[:48], rows[48:], {"box_format": "xyxy", "prompt": "Find the shape.", **eager}


def tuned_scores(trainer: Trainer) -> dict[str, Any]:
    """`Trainer.evaluate` would also run the base model and swapped pictures, in three times as long."""
    model, examples = loaded_of(trainer.model), trainer._run.data.validation
    example_builder, engine = model.spec.example_builder, model.engine.for_inference(open_store(trainer.config))
    prompts = [example_builder.prompt(example.conversation.turns[:-1], example.images) for example in examples]
    sampling, scores = SamplingParams(max_tokens=2 * max(example.targets for example in examples)), []
    for example, completion in zip(examples, sorted(engine.complete(prompts, sampling))):
        answers = {"tuned": example_builder.renderer.vocabulary.decode(completion.text_tokens).strip()}
        prediction = Prediction("", "", (example.conversation.turns[-1].text,), example.images, answers, {})
        scores.append(score_prediction(prediction, "tuned", example, example_builder.image_processor, {}))
    return total(scores)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("task", choices=["tags", "digits", "shapes"])
    parser.add_argument("model")
    parser.add_argument("config", type=json.loads)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    data, held_out, reading = task_of(args.task, args.folder)
    common = {"max_image_tokens": IMAGE_TOKENS, "learning_rate": 5e-4, "label_smoothing": 0}
    common |= {"metric_for_best_model": "loss"}
    config = TrainConfig(steps_per_eval=10**6, report_rows=0, **common | reading | args.config)
    trainer = Trainer(args.model, data, config, val_data=held_out)
    validation = read_lines(trainer.train().output_path / "metrics.jsonl")[-1]
    (args.folder / "scores.json").write_text(json.dumps(validation | tuned_scores(trainer)))

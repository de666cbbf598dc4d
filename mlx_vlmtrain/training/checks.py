"""Finds mistakes in a run before its first update: settings that have no effect, and tokens that cannot train."""

from collections.abc import Iterator, Sequence

import mlx.core as mx
import numpy as np

from ..adapters.tuning import Tuning
from ..config import TrainConfig, changed_settings, usual_settings
from ..data.example import Example
from ..ingest import Used
from ..kernels.filters import Filters
from ..loader import ModelSpec
from ..models.pretrained.weights import attach_weights
from ..objectives import OBJECTIVES, algorithms_that_read
from ..objectives.base import Objective
from ..options import flag
from ..preprocessing.splits import Splits
from ..unused_inputs import UnusedInputs


def idle_settings(
    config: TrainConfig, objective: Objective, tuning: Tuning, splits: Splits, steps: int
) -> Iterator[str]:
    """Yields a warning for each setting that was given and can have no effect."""
    trained = {path.split(".")[0] for path in (*tuning.adapted, *tuning.whole)}
    is_constant, used = config.lr_schedule == "constant", splits.data.used_options
    of_others = {name for kind in OBJECTIVES.values() for name in kind.settings}.difference(objective.settings)
    has_videos = any(image.is_video for row in (*splits.train, *splits.validation) for image in row.images)
    has_guesses = any(example.conversation.is_unchecked for example in splits.data.examples)
    is_scored = config.metric_for_best_model == "score"
    # The settings, whether they are idle, and why.
    rules = [
        (["vision_learning_rate"], "tower" not in trained, "without --train-vision"),
        (["projector_learning_rate"], "projector" not in trained, "without --train-projector"),
        (["lora_rank", "lora_alpha"], tuning.kind == "full", "with --train-type full"),
        (["min_learning_rate"], is_constant, "with --lr-schedule constant"),
        *(([name], True, f"without --algorithm {algorithms_that_read(name)}") for name in of_others),
        (["epsilon", "epsilon_high"], objective.passes == 1, "while --ppo-epochs is 1"),
        (
            ["temperature", *Filters._fields],
            objective.needs_teacher and not config.lmbda,
            "without --lmbda, since the teacher gives its likeliest answer",
        ),
        (["epochs"], config.iters is not None, "beside --iters"),
        (["cache_dir", "cache_size_gb"], not config.cache, "with --no-cache"),
        (["steps_per_eval"], not splits.validation, "with no validation rows"),
        (["metric_for_best_model"], is_scored and not splits.validation, "with no validation rows"),
        (["augment"], all(image.is_video for row in splits.train for image in row.images), "with no still pictures"),
        (["fast"], not any(example.images for example in splits.train), "since no row has an image"),
        (["video_fps", "max_video_tokens"], not has_videos, "since no row has a video"),
        (["unchecked"], not has_guesses, "since no row is an unchecked answer of predict"),
        (["prompt"], Used.PROMPT not in used, "since every row has its own question"),
        (["system"], config.system and Used.SYSTEM not in used, "since every row has its own system message"),
        (["list_answers"], Used.LIST_ANSWERS not in used, "since no answer is a list of texts"),
        (["blank_images"], Used.BLANK_IMAGES not in used, "since no picture's cell is blank under a filled one"),
        (["first_option"], Used.FIRST_OPTION not in used, "since no answers are numbers of options"),
        (["box_frame"], Used.BOX_FRAME not in used, "since no row has boxes"),
        (["image_root"], Used.IMAGE_ROOT not in used, "since no image is given by its path"),
        (["encoding"], Used.ENCODING not in used, "since no text file is read"),
    ]
    for name, value in changed_settings(config).items():
        reasons = [reason for names, is_idle, reason in rules if name in names and is_idle]
        if value == "" and name != "system":  # an empty system message turns an adapter's off
            yield f"{flag(name)} is empty, so it is ignored. If it came from a shell variable, check that it is set."
        elif reasons and (value is not False or usual_settings()[name] is not False):
            yield f"{flag(name)} has no effect {reasons[0]}."
    if (config.warmup_steps or 0) > steps:
        yield (
            f"--warmup-steps {config.warmup_steps} is longer than the run's {steps} updates, so the learning rate "
            "never reaches its peak. Lower it."
        )


_ALIKE = 0.1  # of the usual distance between a row and the mean


def require_trained_tokens(spec: ModelSpec, examples: Sequence[Example], ignore: Sequence[str]) -> None:
    """Stops a run whose rows use a token that was added to the tokenizer and never trained.

    An adapter leaves the embedding frozen. Such a token's row in it is blank, so the model could not learn to write it.
    The embedding is read only if the rows use an added token that the family does not know.
    """
    pretrained, vocabulary = spec.pretrained, spec.example_builder.renderer.vocabulary
    assert spec.tuning
    if any(path == "decoder" or path.startswith("decoder.embed_tokens") for path in spec.tuning.whole):
        return
    added = {
        token_id: token
        for token, token_id in pretrained.tokenizer.get_added_vocab().items()
        if token not in pretrained.image_processor.content_tokens and token not in pretrained.template and token.strip()
    }
    candidates = np.array(sorted(added.keys() - vocabulary.control_ids), int)
    if not len(candidates):
        return
    used = np.concatenate([sequence.ids for example in examples for sequence in example.sequences])
    suspects = np.unique(used[np.isin(used, candidates)]).tolist()
    if not suspects:
        return
    embedding = attach_weights(pretrained).decoder.embed_tokens
    mx.eval(embedding.parameters())
    for token_id in _blank_rows(embedding.dense(), suspects):
        UnusedInputs(ignore).stop(
            added[token_id],
            f"The rows use {added[token_id]!r}, which was added to the tokenizer of {pretrained.name} and has never "
            "been trained. This run would leave its embedding as it is",
            "take the token out of the tokenizer, so that it is spelled with ordinary ones; or train the embedding "
            "with --train-type full and no --num-layers",
        )


def _blank_rows(table: mx.array, rows: Sequence[int]) -> list[int]:
    """Returns those that are zero, or the mean as transformers starts them, or like the table's spare last row."""
    sample = table[:: len(table) // 4096 + 1].astype(mx.float32)
    blanks = [mx.zeros_like(sample[0]), sample.mean(axis=0), table[-1].astype(mx.float32)]
    usual = mx.linalg.norm(sample - blanks[1], axis=1).mean()

    def is_blank(row: int) -> bool:
        others = mx.stack(blanks[:2] if row == len(table) - 1 else blanks)
        return bool(mx.linalg.norm(others - table[row], axis=1).min() < _ALIKE * usual)

    return list(filter(is_blank, rows))

"""Settings that were given and can have no effect. The run goes on, but the user should hear of it."""

from collections.abc import Iterator

from ..adapters.tuning import Tuning
from ..config import SAMPLING_ALGORITHMS, TrainConfig, changed_settings, uses_of_samples
from ..options import flag
from ..preprocessing.splits import Splits


def idle_settings(config: TrainConfig, tuning: Tuning, splits: Splits, steps: int) -> Iterator[str]:
    trained = {path.split(".")[0] for path in (*tuning.adapted, *tuning.whole)}
    is_constant, used = config.lr_schedule == "constant", splits.data.used_options
    sampling = ["group_size", "max_completion_length", "temperature", "epsilon", "epsilon_high", "ppo_epochs"]
    has_videos = any(image.is_video for row in (*splits.train, *splits.validation) for image in row.images)
    has_guesses = any(example.conversation.is_unchecked for example in splits.data.examples)
    # The settings, whether they are idle, and why.
    rules = [
        (["vision_learning_rate"], "tower" not in trained, "without --train-vision"),
        (["projector_learning_rate"], "projector" not in trained, "without --train-projector"),
        (["lora_rank", "lora_alpha"], tuning.kind == "full", "with --train-type full"),
        (["min_learning_rate"], is_constant, "with --lr-schedule constant"),
        (["beta"], config.algorithm in ("sft", "reward"), "without --algorithm dpo, orpo, grpo or ppo"),
        ([*sampling, "thinking"], config.algorithm not in SAMPLING_ALGORITHMS, "without --algorithm grpo or ppo"),
        (["gamma", "gae_lambda"], config.algorithm != "ppo", "without --algorithm ppo"),
        (["epsilon", "epsilon_high"], uses_of_samples(config) == 1, "while --ppo-epochs is 1"),
        (["epochs"], config.iters is not None, "beside --iters"),
        (["cache_dir", "cache_size_gb"], not config.cache, "with --no-cache"),
        (["steps_per_eval"], not splits.validation, "with no validation rows"),
        (["fast"], not any(example.images for example in splits.train), "since no row has an image"),
        (["video_fps", "max_video_tokens"], not has_videos, "since no row has a video"),
        (["unchecked"], not has_guesses, "since no row is an unchecked answer of predict"),
        (["prompt"], "prompt" not in used, "since every row has its own question"),
        (["system"], config.system and "system" not in used, "since every row has its own system message"),
        (["list_answers"], "list_answers" not in used, "since no answer is a list of texts"),
        (["blank_images"], "blank_images" not in used, "since no picture's cell is blank under a filled one"),
        (["first_option"], "first_option" not in used, "since no answers are numbers of options"),
        (["box_frame"], "box_frame" not in used, "since no row has boxes"),
        (["image_root"], "image_root" not in used, "since no image is given by its path"),
        (["encoding"], "encoding" not in used, "since no text file is read"),
    ]
    given = changed_settings(config)
    for name, value in given.items():
        reasons = [reason for names, is_idle, reason in rules if name in names and is_idle]
        if value == "" and name != "system":  # an empty system message turns an adapter's off
            yield f"{flag(name)} is empty, so it is ignored. If it came from a shell variable, check that it is set."
        elif reasons:
            yield f"{flag(name)} has no effect {reasons[0]}."
    if (config.warmup_steps or 0) > steps:
        yield (
            f"--warmup-steps {config.warmup_steps} is longer than the run's {steps} updates, so the learning rate "
            "never reaches its peak. Lower it."
        )

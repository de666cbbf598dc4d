"""Declares every setting once. The flags, the YAML keys, the help and the manual's reference all come from here."""

import os
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

from .arguments import checked_call, wrong_type
from .errors import InputError
from .options import checked, option
from .system.files import default_cache_dir

DEFAULT_MAX_SEQ_LENGTH = 4096
DEFAULT_MAX_IMAGE_TOKENS = 1280
DEFAULT_MAX_VIDEO_TOKENS = 2560  # with the text between its frames, a video then fits in a row
DEFAULT_CACHE_SIZE_GB = 20.0
DEFAULT_BETA = 0.1
ADAPTER_RATE, FULL_RATE = 5e-4, 2e-5  # training/defaults.py scales the first to the model, for sft and distill
# Each public file of objectives/ is an algorithm. They are listed and not imported, so --help does not wait for MLX.
ALGORITHMS = tuple(
    module.name
    for module in pkgutil.iter_modules([str(Path(__file__).with_name("objectives"))])
    if module.name != "base" and not module.name.startswith("_")
)
BUILT_IN_REWARDS = ("exact_match", "anls", "field_accuracy", "json_valid", "json_schema", "box_overlap")
FORM_REWARDS = ("json_valid", "json_schema")  # which need no reference
DTYPES = ("bfloat16", "float16", "float32")
EXPORT_FORMATS = ("peft", "hf", "mlx", "gguf")
SCHEDULES = ("cosine", "linear", "constant", "cosine_decay", "linear_schedule")  # the last two are mlx-vlm's names
BOX_FORMATS = (
    *("xyxy", "xywh", "cxcywh", "xyxy-normalized", "xywh-normalized", "cxcywh-normalized"),
    *("xyxy-1000", "xyxy-100"),
)

StrPath = str | os.PathLike[str]

data = partial(option, group="data")
tuning = partial(option, group="what is trained")
objective = partial(option, group="the objective")
teaching = partial(option, group="the teacher, for distill")
sampling = partial(option, group="sampled answers, for grpo, ppo and distill")
rewards = partial(option, group="rewards, for grpo and ppo")
schedule = partial(option, group="optimization")
run = partial(option, group="the run", shapes_result=False)
machine = partial(option, group="the machine", shapes_result=False)


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """Holds a run's settings as plain values. Each field is a flag of `lora` and a key of its YAML file.

    None leaves a setting to the run: it takes a starting adapter's value, or else the one in the help's brackets.
    Every count is in optimizer updates.
    """

    # fmt: off
    val_data: StrPath | None = data(None, "validation rows, in any form that --data takes", shapes_result=False)
    val_fraction: float | None = data(
        None, "share to hold out, by image (the data's validation split, else a tenth)", least=0, below=1)
    include_trained: bool = data(
        False, "also validate and score on rows whose pictures were trained on", shapes_result=False)
    columns: Mapping[str, str] = data({}, "role=column pairs, such as image=photo answer=total")
    prompt: str | None = data(None, "the question, for rows that have none")
    system: str | None = data(None, "the system message, for rows that have none")
    box_format: str | None = data(
        None, "how rows give boxes, in pixels; add -normalized for fractions, or -100 or -1000 to xyxy",
        choices=BOX_FORMATS)
    box_frame: str | None = data(
        None, "which picture boxes refer to if EXIF turns it (what a declared width and height show)",
        choices=("stored", "upright"))
    ignore: Sequence[str] = data(
        (), "columns, keys, files, later `pages` or all `answers` to do without; * stands for anything",
        shapes_result=False)
    list_answers: str | None = data(
        None, "what an answer that is a list of texts means (what its column's name suggests)",
        choices=("alternatives", "lines", "commas"), shapes_result=False)
    blank_images: str | None = data(
        None, "the picture of a sheet's row whose cell is blank", choices=("above", "none"), shapes_result=False)
    first_option: int | None = data(
        None, "the answer that means the first of a row's options (what the data shows)",
        choices=(0, 1), shapes_result=False)
    image_root: StrPath | None = data(None, "where relative image paths start (beside the data)", shapes_result=False)
    encoding: str | None = data(None, "of text files, such as cp1252 or shift_jis (detected)", shapes_result=False)
    subset: str | None = data(None, "a hub dataset's subset", aliases=("--hf-dataset-config",))
    split: str | None = data(None, "the split to train on (train)", aliases=("--train-split",))
    max_seq_length: int | None = data(None, "most tokens in a row", least=2, usual=DEFAULT_MAX_SEQ_LENGTH)
    max_image_tokens: int | None = data(None, "most tokens for an image", least=1, usual=DEFAULT_MAX_IMAGE_TOKENS)
    video_fps: float | None = data(None, "frames to take from each second of a video (the model's own)", above=0)
    max_video_tokens: int | None = data(None, "most tokens for a video", least=1, usual=DEFAULT_MAX_VIDEO_TOKENS)
    unchecked: str | None = data(
        None, "what to do with predict's unchecked answers, which never validate (stop; distill asks its teacher)",
        choices=("skip", "train"), shapes_result=False)
    augment: bool | None = data(None, "also train on a few fixed views of each training picture", usual=False)
    skip_bad_rows: bool = data(False, "go on with the rest instead of stopping", shapes_result=False)

    train_type: str | None = tuning(
        None, "adapters, or the whole decoder", choices=("lora", "dora", "full"), usual="lora")
    lora_rank: int | None = tuning(None, "rank of the adapters", least=1, usual=8)
    lora_alpha: float | None = tuning(None, "the adapters' scale is alpha / rank", above=0, usual=16.0)
    lora_dropout: float = tuning(0.0, "dropout before the decoder's adapters", least=0, below=1)
    target_modules: Sequence[str] = tuning((),
        "names or patterns of layers, or experts (all-linear: the decoder's, without its head or experts)")
    num_layers: int | None = tuning(None, "tune only this many of the decoder's top layers (all, as with -1)", least=-1)
    fast: bool | None = tuning(
        None, "run each picture once through the frozen decoder, and train on the text after it", usual=False)
    probe: bool | None = tuning(
        None, "for classes: fit a linear probe, and write it into the projector before tuning", usual=False)
    train_projector: bool = tuning(False, "also train the projector, whole")
    train_vision: bool = tuning(False, "also put adapters on the tower; with --train-type full, train it whole")
    quantization_bits: int | None = tuning(None, "quantize the decoder as it loads: QLoRA", choices=(4, 8))
    qat: bool = tuning(False, "train against the weights as export will quantize them for MLX")
    qat_bits: int | None = tuning(None, "bits of that export", choices=(4, 8), usual=4)
    dtype: str | None = tuning(
        None, "what a GPU computes in (the model's own)", choices=DTYPES)
    adapter_path: StrPath | None = tuning(
        None, "start from this adapter (ours, mlx-vlm's or PEFT's), keeping its type, rank, scale and layers",
        aliases=("--resume-adapter-file",), shapes_result=False)

    algorithm: str = objective(
        "sft",
        "sft learns from answers; distill from a teacher; dpo, orpo and reward (for a reward model) from pairs; grpo "
        "and ppo from rewards",
        choices=ALGORITHMS)
    label_smoothing: float | None = objective(
        None, "share of each answer's probability that sft leaves to other tokens (0.05 for classes, else 0)",
        least=0, below=1, usual=0.0)
    beta: float | None = objective(
        None, "DPO's temperature, the weight of ORPO's odds or of the KL term, or distill's mix from forward KL (0) to "
        "reverse KL (1); 0 for grpo and distill",
        least=0, usual=DEFAULT_BETA)
    reference_model: StrPath | None = objective(
        None, "DPO's reference (the model as it is before this run)", shapes_result=False)

    teacher: StrPath | None = teaching(None, "the model or the run to learn from", shapes_result=False)
    teacher_max_image_tokens: int | None = teaching(
        None, f"most tokens for an image, for the teacher (its run's, else {DEFAULT_MAX_IMAGE_TOKENS})", least=1,
        shapes_result=False)
    teacher_quantization_bits: int | None = teaching(
        None, "quantize the teacher's decoder as it loads (as its run did)", choices=(4, 8), shapes_result=False)
    choices: Sequence[str] = teaching(
        (), "every answer of the teacher is one of these (its run's classes)", is_text=True, shapes_result=False)
    json_schema: StrPath | None = teaching(
        None, "every answer of the teacher is JSON that this file's schema accepts (its run's)", shapes_result=False)
    lmbda: float = teaching(
        0.0, "share of the updates that are on the student's own samples, with both models in memory", least=0, most=1)

    max_completion_length: int = sampling(512, "most tokens in a sampled answer, or in a teacher's", least=1)
    thinking: bool = sampling(False, "let a thinking model or teacher reason before it answers (if its answers do)")
    temperature: float = sampling(1.0, "of the sampling", above=0)
    top_p: float = sampling(1.0, "sample from the likeliest tokens that have this much probability", above=0, most=1)
    top_k: int = sampling(0, "sample from this many of the likeliest tokens; 0 for all", least=0)
    min_p: float = sampling(0.0, "leave out tokens under this share of the likeliest's probability", least=0, most=1)
    repetition_penalty: float = sampling(1.0, "above 1, makes an answer's latest tokens less likely again", above=0)

    reward_functions: Sequence[str | Callable[..., Any]] = rewards(
        (), f"{', '.join(BUILT_IN_REWARDS)}, or the file's (what suits the answers)", shapes_result=False)
    reward_functions_file: StrPath | None = rewards(
        None, "Python that defines f(prompts, completions, **columns)", shapes_result=False)
    reward_model: StrPath | None = rewards(None, "a run of --algorithm reward", shapes_result=False)
    reward_weights: Sequence[float] = rewards(
        (), "one for each function, and last the model's (1 each)", shapes_result=False)
    reward_schema: StrPath | None = rewards(None, "the file that json_schema checks against", shapes_result=False)
    group_size: int = rewards(8, "answers sampled for each prompt", least=1)
    epsilon: float = rewards(0.2, "how far a token's probability may move on one sample, as a share", above=0)
    epsilon_high: float | None = rewards(None, "the same, upward (--epsilon)", above=0)
    ppo_epochs: int | None = rewards(None, "optimizer steps on each update's samples (1; 2 for ppo)", least=1)
    gamma: float = rewards(1.0, "PPO's discount", least=0, most=1)
    gae_lambda: float = rewards(1.0, "PPO's trust in later rewards over its value head", least=0, most=1)

    auto: bool = schedule(False, "choose the picture size, rate, length and --fast by short trials on the data")
    epochs: int | None = schedule(
        None, "passes over the data (3; for sft and distill, up to 10 with few rows)", least=1)
    iters: int | None = schedule(None, "updates, instead of --epochs", least=1)
    batch_size: int | None = schedule(
        None, "rows or prompts an update, over all ranks (4; for sft and distill, up to 32 with many rows)", least=1)
    learning_rate: float | None = schedule(
        None, f"peak rate (for sft and distill, by the model's width; {FULL_RATE:g} for full; each other's own)",
        least=0)
    projector_learning_rate: float | None = schedule(
        None, "peak rate of the projector (a tenth of --learning-rate; all of it for full)", least=0)
    vision_learning_rate: float | None = schedule(
        None, "peak rate of the tower (a fifth of --learning-rate)", least=0)
    lr_schedule: str = schedule("cosine", "decay after the warm-up", choices=SCHEDULES)
    min_learning_rate: float | None = schedule(None, "rate of the last update (a tenth of the peak)", least=0)
    warmup_steps: int | None = schedule(None, "updates of linear warm-up (5%, up to 100)", least=0)
    weight_decay: float = schedule(0.0, "AdamW's decay", least=0)
    grad_clip: float = schedule(1.0, "largest gradient norm; 0 for no limit", least=0)
    group_by_image: bool = schedule(True, "put rows about one image in one update, so its tokens are computed once")
    metric_for_best_model: str | None = schedule(
        None, "what picks the best checkpoint of sft or distill, and stops it early (score, except for long text)",
        choices=("score", "loss"))
    seed: int = schedule(0, "for the order of rows, the held-out share, adapters and dropout", least=0, below=2**32)

    output_path: StrPath | None = run(None, "the run's folder (under runs/, named from the model, data and settings)")
    report_rows: int = run(12, "held-out rows that report.html answers and scores; 0 for none", least=0)
    overwrite: bool = run(False, "start again in a folder that holds a run")
    steps_per_eval: int | None = run(None, "updates between validations (an epoch, up to 200)", least=1)
    steps_per_save: int = run(100, "updates between checkpoints; one is also written every 5 minutes", least=1)
    keep_checkpoints: int = run(3, "how many of the latest checkpoints to keep", least=2)
    early_stopping: int | None = run(None, "stop after this many validations without a new best", least=1)
    max_minutes: float | None = run(None, "save and stop after this long; the same command continues", above=0)
    report_to: Sequence[str] = run((), "tensorboard, wandb or both")

    max_memory_gb: float | None = machine(
        None, "most memory for weights and training (what the device allows)", above=0)
    cache: bool = machine(True, "keep image features, image checks and answers on disk")
    cache_dir: StrPath | None = machine(None, "where (~/.cache/mlx_vlmtrain)")
    cache_size_gb: float = machine(DEFAULT_CACHE_SIZE_GB, "most disk for image features and --fast's prefixes", above=0)
    for_metal: bool = machine(False, "for check: predict a Mac's memory, within --max-memory-gb, on any machine")
    wire_memory: bool = machine(True, "on a Mac, keep the model from being paged out")
    relax_gpu_watchdog: bool = machine(False, "on a Mac, avoid 'Impacting Interactivity' aborts; the desktop may lag")
    rank_timeout: float = machine(600.0, "seconds to wait for another rank before giving up", above=0)
    # fmt: on

    def __post_init__(self) -> None:
        for spec in fields(self):
            object.__setattr__(self, spec.name, checked(spec, getattr(self, spec.name)))
        if self.val_data and self.val_fraction:
            raise InputError("--val-data and --val-fraction both choose validation rows. Give one of them.")
        if self.train_type == "full" and (self.quantization_bits or self.target_modules or self.lora_dropout):
            raise InputError(
                "--train-type full trains the whole decoder in float32. Drop --quantization-bits, --target-modules "
                "and --lora-dropout, or use lora." + (" The bits of --qat are --qat-bits." if self.qat else "")
            )
        if self.num_layers == 0:
            raise InputError("--num-layers is 0, which would tune no layer. Give 1 or more, or leave it out for all.")
        for index, item in enumerate(self.reward_functions):
            if isinstance(item, str) and item in self.reward_functions[:index]:
                raise InputError(
                    f"--reward-functions has {item} twice. Name it once, and weigh it with --reward-weights."
                )
        if self.reward_weights and not any(self.reward_weights):
            raise InputError(
                "--reward-weights are all 0, so no answer would be better than another. Change one of them."
            )
        unknown = set(self.report_to) - {"tensorboard", "wandb"}
        if unknown:
            raise InputError(f"--report-to takes tensorboard and wandb, not {', '.join(sorted(unknown))}.")


# The fields check their own values, and take numbers as text too.
TrainConfig.__init__ = checked_call(TrainConfig.__init__, "TrainConfig", check_types=False)  # type: ignore[method-assign]


def as_config(config: TrainConfig | Mapping[str, Any] | None) -> TrainConfig:
    if isinstance(config, TrainConfig):
        return config
    if not isinstance(config, Mapping | None):
        raise wrong_type("config", config, "a TrainConfig, or a dict of its fields")
    return TrainConfig(**{str(name).replace("-", "_"): value for name, value in (config or {}).items()})


def cache_folder(config: TrainConfig) -> Path | None:
    return Path(config.cache_dir or default_cache_dir()).expanduser() if config.cache else None


def has_own_rewards(config: TrainConfig) -> bool:
    """Tells whether a function of the user's scores the answers, and so reads the rows' columns."""
    return bool(config.reward_functions_file) or any(item not in BUILT_IN_REWARDS for item in config.reward_functions)


def rewards_need_answers(config: TrainConfig) -> bool:
    """Tells whether its rewards are sure to compare answers with the rows' own."""
    if config.reward_functions:
        return any(item in BUILT_IN_REWARDS and item not in FORM_REWARDS for item in config.reward_functions)
    return not (config.reward_functions_file or config.reward_model or config.reward_schema)


def changed_settings(config: TrainConfig) -> dict[str, Any]:
    """Returns the settings that differ from those of `TrainConfig()`."""
    defaults = vars(type(config)())
    return {name: value for name, value in vars(config).items() if value != defaults[name]}


def usual_settings(config: TrainConfig | None = None) -> dict[str, Any]:
    """Returns every setting, with its usual value in place of None if it has one."""
    given = vars(config or TrainConfig())
    return given | {
        spec.name: spec.metadata["option"].usual for spec in fields(TrainConfig) if given[spec.name] is None
    }

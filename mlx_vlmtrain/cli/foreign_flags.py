"""Accepts the settings of mlx-lm, mlx-vlm and TRL that mean the same here, and says what to write for the others."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ..errors import InputError
from ..system.console import warn

_SAME = {
    "fine_tune_type": "train_type",
    "save_every": "steps_per_save",
    "lora_layers": "num_layers",
    "train_mode": "algorithm",
    "steps": "iters",
    "adapter_file": "output_path",
    "reference_model_path": "reference_model",
    "num_generations": "group_size",
    "num_iterations": "ppo_epochs",
    "reward_funcs": "reward_functions",
}
_NOT_NEEDED = {
    "validation uses all its rows": ("val_batches", "test_batches"),
    "every update is reported": ("steps_per_report", "print_every"),
    "memory is planned from --max-memory-gb": ("grad_checkpoint", "clear_cache_threshold"),
    "nothing is padded": ("pad_to_multiple",),
    "the model's template marks the answers": ("assistant_id", "apply_chat_template"),
    "no code that comes with a model is run": ("trust_remote_code",),
}
_ONLY_ANSWERS = "Only answers are ever trained here. Leave it out."
_USUAL_ADAM = "AdamW has its usual constants here, with bias correction. Leave it out."
_COLUMNS = "Name the columns with `columns`, as in question=NAME answer=NAME."
_PROJECT = "Write report_to as wandb, and put the project's name in WANDB_PROJECT."
# Each of these has the values that ask for what happens here anyway, and the advice for any other value.
_DIFFERENT: dict[str, tuple[tuple[Any, ...], str]] = {
    "train": ((True,), "`lora` always trains. To only score an adapter, run `evaluate`."),
    "test": ((False,), "Leave it out, and after training run `evaluate --data` on the test rows."),
    "mask_prompt": ((True,), _ONLY_ANSWERS),
    "train_on_completions": ((True,), _ONLY_ANSWERS),
    "optimizer": (("adamw", "adam"), "The optimizer is AdamW here. Leave it out."),
    "betas": (([0.9, 0.999],), _USUAL_ADAM),
    "beta1": ((0.9,), _USUAL_ADAM),
    "beta2": ((0.999,), _USUAL_ADAM),
    "optimizer_eps": ((1e-8,), _USUAL_ADAM),
    "bias_correction": ((True,), _USUAL_ADAM),
    "warmup_init": ((0,), "The warm-up starts from 0 here. Leave it out."),
    "quantization_group_size": ((64,), "Groups have 64 weights here. Leave it out."),
    "grpo_loss_type": (("dapo",), "The loss is a mean over the update's tokens here, as TRL's is. Leave it out."),
    "loss_type": (
        ("dapo", "sigmoid"),
        "Each algorithm has one loss here: dapo for grpo, and sigmoid for dpo. Leave it out.",
    ),
    "importance_sampling_level": (("token",), "Each token has its own ratio here. Leave it out."),
    "advantage_epsilon": ((1e-4,), "It is 1e-4 here. Leave it out."),
    "task": (("vlm",), "Only vision-language models are trained here."),
    "validation_split": (("validation",), "Give those rows as val_data."),
    "dry_run": ((False,), "Run `check` with the same settings."),
    "resume_state": ((), "Leave it out: the same command continues a run."),
    "max_iters": ((), "Write iters, or max_minutes."),
    "image_resize_shape": ((), "Pictures keep their shape here. Bound their size with max_image_tokens."),
    "hf_dataset": ((), f"Write data as owner/name, with subset and split. {_COLUMNS}"),
    **dict.fromkeys(("custom_prompt_format", "dataset_config", "chat_feature", "text_feature"), (({},), _COLUMNS)),
    **dict.fromkeys(("prompt_feature", "completion_feature"), ((), _COLUMNS)),
    **dict.fromkeys(("wandb", "project_name"), ((False,), _PROJECT)),
    **dict.fromkeys(("export_model_path", "export_quantize"), ((False,), "Run `export` after training.")),
}
_ACCUMULATION = ("grad_accumulation_steps", "gradient_accumulation_steps")
_NOT_NEEDED_NAMES = {name: reason for reason, names in _NOT_NEEDED.items() for name in names}
NAMES = (
    *_SAME,
    *_NOT_NEEDED_NAMES,
    *_DIFFERENT,
    *_ACCUMULATION,
    "full_finetune",
    "lora_parameters",
    "optimizer_config",
)
_ONLY_IN_MLX_LM = ("train", "fine_tune_type", "lora_parameters", "save_every", "mask_prompt", "test", "lora_layers")


def is_mlx_lm(names: Iterable[str]) -> bool:
    """Tells whether these settings are mlx-lm's, where `adapter_path` is the output and not the starting adapter."""
    return any(name in _ONLY_IN_MLX_LM for name in names)


def rename_adapter_path(argv: Sequence[str]) -> list[str]:
    flags = [word.partition("=")[0] for word in argv]
    if "--output-path" in flags or not is_mlx_lm(name[2:].replace("-", "_") for name in flags if name[:2] == "--"):
        return list(argv)
    return [
        word.replace(name, "--output-path", 1) if name == "--adapter-path" else word for name, word in zip(flags, argv)
    ]


def translated(
    given: Mapping[str, Any],
    where: str,
    spelled: Callable[[str], str],
    defaults: Mapping[str, Any],
    faults: Sequence[str] = (),
) -> dict[str, Any]:
    """Returns the settings under our names. It raises one error for all that it cannot take, and for `faults`."""
    values, faults, unneeded = dict(given), list(faults), []
    try:
        _flatten(values, faults, where)
    except (AttributeError, TypeError, ValueError):
        faults.append(f"{where}: lora_parameters, optimizer_config or lr_schedule is not as mlx-lm writes it.")
    if values.get("report_to", ()) is None:
        del values["report_to"]
    for name in [name for name in values if name in NAMES]:
        value = values.pop(name)
        if value is None:
            continue
        if name == "full_finetune" and _parsed(value) not in (True, False):
            faults.append(f"{where} has {spelled(name)} {value!r}. Write true or false.")
        elif name in _SAME or name == "full_finetune":
            ours, value = (_SAME[name], value) if name in _SAME else ("train_type", "full" if _parsed(value) else None)
            if value is not None and values.setdefault(ours, value) != value:
                faults.append(f"{where} has both {spelled(name)} and {spelled(ours)}, which differ. Keep one.")
        elif name in _NOT_NEEDED_NAMES:
            unneeded.append(f"{spelled(name)} ({_NOT_NEEDED_NAMES[name]})")
        elif name in _ACCUMULATION:
            if _parsed(value) != 1:
                faults.append(
                    f"{where} has {spelled(name)} {value}. {_batch_advice(value, {**defaults, **values}, spelled)}"
                )
        elif name not in _DIFFERENT or _parsed(value) not in _DIFFERENT[name][0]:
            fix = _DIFFERENT[name][1] if name in _DIFFERENT else "It belongs in a YAML file."
            faults.append(f"{where} has {spelled(name)} {value!r}. {fix}")
    if faults:
        raise InputError("\n".join(faults))
    if unneeded:
        warn(f"Not needed here: {', '.join(unneeded)}.")
    return values


def _parsed(value: Any) -> Any:
    """Parses a number or a boolean that came as text, as they do from flags, and as 1e-8 does from YAML."""
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return {"true": True, "yes": True, "false": False, "no": False}.get(value.lower(), value.lower())


def _batch_advice(steps: Any, values: Mapping[str, Any], spelled: Callable[[str], str]) -> str:
    fix = f"Here {spelled('batch_size')} is the rows of a whole update, which is split to fit memory."
    steps, size, iters = map(_parsed, (steps, values.get("batch_size", 4), values.get("iters")))
    if not (isinstance(steps, int | float) and isinstance(size, int | float) and steps >= 1):
        return f"{fix} Leave it out."
    updates = f" and {spelled('iters')} {max(iters // steps, 1):.0f}" if isinstance(iters, int | float) else ""
    return f"{fix} In its place, write {spelled('batch_size')} {size * steps:.0f}{updates}."


def _flatten(values: dict[str, Any], faults: list[str], where: str) -> None:
    """Replaces mlx-lm's nested settings in `values` with flat ones."""
    if isinstance(values.get("lora_parameters"), Mapping):
        lora = dict(values.pop("lora_parameters"))
        rank, alpha = lora.pop("rank", 8), lora.pop("alpha", None)  # where both are given, mlx-lm reads the scale
        alpha = float(lora.pop("scale")) * int(rank) if "scale" in lora else alpha
        ours = {"lora_rank": rank, "lora_alpha": alpha, "lora_dropout": lora.pop("dropout", None)}
        ours["target_modules"] = lora.pop("keys", None)
        values |= {name: value for name, value in ours.items() if value is not None and name not in values}
        faults += [f"{where} has the unknown key {key!r} in lora_parameters." for key in lora]
    if isinstance(values.get("optimizer_config"), Mapping):
        adam = values.pop("optimizer_config").get(str(values.get("optimizer", "adam")).lower()) or {}
        values |= {"optimizer_eps" if name == "eps" else name: value for name, value in adam.items()}
    if isinstance(values.get("lr_schedule"), Mapping):
        _flatten_schedule(values, faults, where)
    elif values.get("lr_schedule", "") is None:
        values["lr_schedule"] = "constant"


def _flatten_schedule(values: dict[str, Any], faults: list[str], where: str) -> None:
    schedule = values.pop("lr_schedule")
    name, warmup = schedule.get("name"), schedule.get("warmup", 0)
    numbers = [float(x) for x in schedule.get("arguments")]
    if name == "cosine_decay":
        peak, steps, floor, *_ = (*numbers, 0)
    elif name == "linear_schedule":
        peak, floor, steps = numbers
    else:
        faults.append(f"{where} has the lr_schedule {name!r}. Write cosine, linear or constant.")
        return
    if values.setdefault("iters", steps + warmup) not in (steps, steps + warmup):
        faults.append(
            f"{where} has an lr_schedule of {steps:g} steps, and iters {values['iters']}. Here the decay ends with the "
            "run: write lr_schedule as cosine or linear, with warmup_steps and min_learning_rate."
        )
    if float(schedule.get("warmup_init", 0)):
        warn(f"{where}: the warm-up starts from 0 here, and not from warmup_init.")
    values |= {"lr_schedule": name, "learning_rate": peak, "min_learning_rate": floor, "warmup_steps": warmup}

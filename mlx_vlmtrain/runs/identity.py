"""What makes a run the same run: a rerun must match it, and it names the default folder."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import xxhash

from ..config import TrainConfig, changed_settings
from ..inference.schema import read_schema
from ..loader import ModelSpec
from ..models.pretrained.digests import sample_digest
from ..options import flag
from ..preprocessing.digests import data_digest
from ..preprocessing.splits import Splits
from ..system.own_files import HEAD_FILE
from ..training.job import Job
from ..training.rewards.panel import CompositeReward

DEFAULT_PARENT = Path("runs")
# Every identity has these. Any other setting is there only if it is used, so that a new one changes no old identity.
_ALWAYS_LISTED = (
    *("val_fraction", "columns", "prompt", "system", "box_format", "box_frame", "subset", "split", "max_seq_length"),
    *("max_image_tokens", "train_type", "lora_rank", "lora_alpha", "lora_dropout", "target_modules", "train_projector"),
    *("train_vision", "quantization_bits", "dtype", "algorithm", "beta", "epochs", "iters", "batch_size"),
    *("learning_rate", "projector_learning_rate", "vision_learning_rate", "lr_schedule", "min_learning_rate"),
    *("warmup_steps", "weight_decay", "grad_clip", "group_by_image", "seed"),
)


def identity_of(job: Job) -> dict[str, Any]:
    pretrained, start, reference = job.spec.pretrained, job.spec.adapter, job.course.reference
    weights = [[len(part.train.rows), part.train.weight] for part in job.splits.parts]
    return {
        "model": pretrained.weights_digest,
        "reference model": reference.spec.pretrained.weights_digest if reference and reference.spec else None,
        "loss terms": job.terms_description and _digest(job.terms_description),
        "model settings": _digest(pretrained.raw_config, pretrained.image_settings.values),
        "starting adapter": start and sample_digest([start.weights_file]),
        **data_identity(job.splits, job.config),
        **({"source weights": weights} if any(weight != 1 for _, weight in weights) else {}),
        **(_rewards(job.practice.panel, job.config) if job.practice else {}),
        **_result_settings(job.config),
    }


def data_identity(splits: Splits, config: TrainConfig) -> dict[str, str]:
    return {
        "training data": data_digest(splits.train, config),
        "validation data": data_digest(splits.validation, config),
    }


def start_identity(spec: ModelSpec, config: TrainConfig) -> dict[str, Any]:
    """Returns the part of an identity that is known before the rows are divided."""
    start = spec.adapter and sample_digest([spec.adapter.weights_file])
    return {"model": spec.pretrained.weights_digest, "starting adapter": start, **_result_settings(config)}


def _rewards(panel: CompositeReward, config: TrainConfig) -> dict[str, Any]:
    """Users' functions count by name alone, so that a run can go on once one is corrected."""
    found: dict[str, Any] = {"rewards": panel.description()}
    if panel.model and panel.model.spec.adapter:
        files = [panel.model.spec.adapter.weights_file, panel.model.spec.adapter.folder / HEAD_FILE]
        found["reward model"] = _digest(panel.model.spec.pretrained.weights_digest, sample_digest(files))
    if config.reward_schema:
        found["reward schema"] = _digest(read_schema(config.reward_schema))
    return found


def differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """Between two identities. A setting that one lacks has its default."""
    defaults, found = vars(TrainConfig()), []
    for name in {**first, **second}:
        old, new = first.get(name, defaults.get(name)), second.get(name, defaults.get(name))
        if old != new:
            found.append(f"{flag(name) if name in defaults else f'the {name}'} ({old} against {new})")
    return found


def default_folder(model: str, data: str | None, identity: Mapping[str, Any]) -> Path:
    name = f"{Path(model).name}-{Path(data or 'rows').stem}-{_digest(identity)[:8]}"
    return DEFAULT_PARENT / re.sub(r"[^\w.]+", "-", name.lower())


def command_line(model: str, data: Sequence[str], config: TrainConfig) -> str:
    """The command that repeats a run."""
    words = ["python", "-m", "mlx_vlmtrain.lora"]
    for name, value in [("model", model), *(("data", source) for source in data), *changed_settings(config).items()]:
        if value is None or name == "overwrite":
            continue
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
            continue
        if isinstance(value, dict):
            value = tuple(f"{role}={column}" for role, column in value.items())
        items = [str(item) for item in (value if isinstance(value, tuple) else [value])]
        if any(item.startswith("-") for item in items):  # as a word of its own, it would be taken for a flag
            words += [f"{flag(name)}={item}" for item in items]
        else:
            words += [flag(name), *items]
    return shlex.join(words)


def _result_settings(config: TrainConfig) -> dict[str, Any]:
    """The settings that decide what is learned, as JSON holds them."""
    shaping = {spec.name for spec in fields(config) if spec.metadata["option"].shapes_result}
    used = sorted(shaping.intersection(changed_settings(config)))
    values = {name: getattr(config, name) for name in (*_ALWAYS_LISTED, *used)}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


def _digest(*values: Any) -> str:
    return xxhash.xxh3_64_hexdigest(repr(values).encode())

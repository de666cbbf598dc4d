"""Says what makes a run the same run. A rerun must match this identity, and it names the default folder."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import xxhash

from ..config import TrainConfig, changed_settings, usual_settings
from ..loader import ModelSpec
from ..models.tensors import sample_digest
from ..objectives import objective_named
from ..options import flag
from ..preprocessing.digests import data_digest
from ..preprocessing.splits import Splits

DEFAULT_PARENT = Path("runs")
TEACHER = "teacher model"  # a key of a distilled run's identity
# Every identity has these. Any other setting is there only if it is used, so that a new one changes no old identity.
_ALWAYS_LISTED = (
    *("val_fraction", "columns", "prompt", "system", "box_format", "box_frame", "subset", "split", "max_seq_length"),
    *("max_image_tokens", "train_type", "lora_rank", "lora_alpha", "lora_dropout", "target_modules", "train_projector"),
    *("train_vision", "quantization_bits", "dtype", "algorithm", "beta", "epochs", "iters", "batch_size"),
    *("learning_rate", "projector_learning_rate", "vision_learning_rate", "lr_schedule", "min_learning_rate"),
    *("warmup_steps", "weight_decay", "grad_clip", "group_by_image", "seed"),
)


def data_identity(splits: Splits, config: TrainConfig) -> dict[str, str]:
    return {
        "training data": data_digest(splits.train, config),
        "validation data": data_digest(splits.validation, config),
    }


def teacher_digest(spec: ModelSpec) -> str:
    """Tells a teacher from any other, wherever its files lie."""
    pretrained, metadata, adapter = spec.pretrained, spec.metadata, spec.adapter
    scale = adapter and (adapter.config.get("lora_parameters"), adapter.config.get("lora_alpha"))
    tuning = adapter and (sample_digest([adapter.weights_file]), scale, adapter.qat and adapter.qat.bits)
    base = pretrained.weights_digest, pretrained.raw_config, pretrained.image_settings.values
    return digest_values(base, tuning, metadata.quantization_bits, metadata.dtype)


def start_identity(spec: ModelSpec, config: TrainConfig) -> dict[str, Any]:
    """Returns the part of an identity that is known before the rows are divided."""
    start = spec.adapter and sample_digest([spec.adapter.weights_file])
    return {"model": spec.pretrained.weights_digest, "starting adapter": start, **result_settings(config)}


def differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """Describes how two identities differ. A setting that one lacks has its default."""
    defaults, found = usual_settings(), []
    for name in {**first, **second}:
        old, new = first.get(name, defaults.get(name)), second.get(name, defaults.get(name))
        if old != new:
            found.append(f"{flag(name) if name in defaults else f'the {name}'} ({old} against {new})")
    return found


def default_folder(model: str, data: str | None, identity: Mapping[str, Any]) -> Path:
    name = f"{Path(model).name}-{Path(data or 'rows').stem}-{digest_values(identity)[:8]}"
    return DEFAULT_PARENT / re.sub(r"[^\w.]+", "-", name.lower())


def command_line(model: str, data: Sequence[str], config: TrainConfig) -> str:
    """Returns the command that repeats a run."""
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


def result_settings(config: TrainConfig) -> dict[str, Any]:
    """Returns the settings that decide what is learned, as JSON holds them."""
    shaping = {spec.name for spec in fields(config) if spec.metadata["option"].shapes_result}
    settings, usual = usual_settings(config), usual_settings()
    # To turn off what is usually off, as --no-fast does, says only that the run may not choose it.
    left_off = {name for name in shaping if settings[name] == usual.get(name) == 0}
    used = sorted(shaping.intersection(changed_settings(config)) - left_off)
    if config.beta is None:
        settings["beta"] = objective_named(config.algorithm).default_beta
    values = {name: settings[name] for name in (*_ALWAYS_LISTED, *used)}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


def digest_values(*values: Any) -> str:
    return xxhash.xxh3_64_hexdigest(repr(values).encode())

"""Defines the flags that several commands share, and reads a TrainConfig from flags and from a YAML file."""

import argparse
import re
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from ..arguments import suggestion
from ..config import ALGORITHMS, TrainConfig
from ..errors import InputError
from ..options import flag, item_type, value_type
from ..sources import source_from
from ..system.console import warn
from ..system.files import require_version
from ..system.macos import relax_gpu_watchdog
from . import foreign_flags

FORMAT_VERSION = 1
# For training, --help lists these first, and then the groups in this order.
COMMON = (
    *("output_path", "prompt", "auto", "epochs", "batch_size", "learning_rate", "lora_rank", "quantization_bits"),
    *("max_image_tokens", "fast"),
)
GROUPS = (
    "data",
    "what is trained",
    "optimization",
    "the run",
    "the machine",
    "the objective",
    "the teacher, for distill",
    "sampled answers, for grpo, ppo and distill",
    "rewards, for grpo and ppo",
)
_METAVARS = {int: "N", float: "X", str: "TEXT", Mapping: "ROLE=COLUMN", Sequence: "NAME"}
# These are TrainConfig's settings that `generate` and `predict` take too.
FILTERS = ("top_p", "top_k", "min_p", "repetition_penalty")
# These are the arguments of `load`.
LOADING = ("model", "adapter_path", "max_image_tokens", "quantization_bits", "dtype", "video_fps", "max_video_tokens")
# These are TrainConfig's settings for reading rows, and for the machine.
READING = (
    *("columns", "prompt", "system", "subset", "split", "algorithm", "box_format", "box_frame", "image_root"),
    *("encoding", "skip_bad_rows", "cache", "cache_dir", "cache_size_gb", "max_memory_gb", "wire_memory"),
    *("ignore", "list_answers", "blank_images", "first_option"),
)


class _StoreOnce(argparse.Action):
    """Stores a flag's value, and warns if the flag is repeated. argparse's own action drops the first silently."""

    earlier: Any = None

    def __call__(self, parser: Any, namespace: Any, value: Any, name: str | None = None) -> None:
        value = "--" if value == [] else value  # Python 3.11 takes that out of --prompt=--
        if self.earlier not in (None, value):
            warn(f"{name} is given twice. {value!r} is used, and {self.earlier!r} is not.")
        self.earlier = value
        setattr(namespace, self.dest, value)


class _ForeignFlag(argparse.Action):
    """Stores another trainer's flag as text, or as True if it has no value."""

    def __call__(self, parser: Any, namespace: Any, words: Any, name: str | None = None) -> None:
        setattr(namespace, self.dest, " ".join(words) if words else True)


class _RelaxWatchdog(argparse.Action):
    """Acts as it is parsed, which is before Metal starts."""

    def __call__(self, *_: Any, **__: Any) -> None:
        relax_gpu_watchdog()


def add_watchdog_flag(parser: argparse.ArgumentParser) -> None:
    """Gives lora's --relax-gpu-watchdog to a command that does not train."""
    (text,) = (spec.metadata["option"].help for spec in fields(TrainConfig) if spec.name == "relax_gpu_watchdog")
    parser.add_argument("--relax-gpu-watchdog", action=_RelaxWatchdog, nargs=0, default=argparse.SUPPRESS, help=text)


def parser_for(name: str, description: str | None) -> argparse.ArgumentParser:
    # Without abbreviations, a new flag cannot break an old command line.
    parser = argparse.ArgumentParser(
        f"mlx-vlmtrain {name}", usage="%(prog)s [options]", description=description, allow_abbrev=False
    )
    parser.register("action", None, _StoreOnce)
    return parser


def add_model_flags(parser: argparse.ArgumentParser, needs_adapter: bool = False) -> None:
    parser.add_argument(
        "--adapter-path",
        metavar="RUN",
        required=needs_adapter,
        help="a run's folder, a checkpoint, or an adapter of mlx-vlm or PEFT",
    )
    parser.add_argument("--model", help="alias, hub id or folder (the adapter's base)")
    add_watchdog_flag(parser)


def add_loading_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("loading (as the adapter was trained, else as for lora)").add_argument
    add("--max-image-tokens", type=int, metavar="N", help="most tokens for an image")
    add("--video-fps", type=float, metavar="X", help="frames to take from each second of a video")
    add("--max-video-tokens", type=int, metavar="N", help="most tokens for a video")
    add("--quantization-bits", type=int, choices=(4, 8), help="quantize the decoder as it loads")
    add("--dtype", help="what a GPU computes in")


def add_answer_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--max-tokens", type=int, metavar="N", default=512, help="most tokens in an answer (512)")
    parser.add_argument(
        "--thinking", "--enable-thinking", action="store_true", help="let a thinking model reason first"
    )
    add_constraint_flags(parser)
    add = partial(parser.add_argument_group("sampling").add_argument, type=float, metavar="X")
    add("--temperature", default=0.0, help="0 is greedy (0)")
    add("--seed", type=int, metavar="N", default=0, help="for sampling (0)")
    for spec in fields(TrainConfig):
        if spec.name in FILTERS:
            kind, text = value_type(spec), f"{spec.metadata['option'].help} ({spec.default})"
            add(flag(spec.name), type=kind, metavar=_METAVARS[kind], default=spec.default, help=text)


def warn_of_unused_seed(given: Mapping[str, Any]) -> None:
    if given["seed"] and not given["temperature"]:
        warn("--seed has no effect without --temperature.")


def add_constraint_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json-schema", metavar="FILE", help="every finished answer is JSON that this schema accepts")
    parser.add_argument("--choices", action="extend", nargs="+", metavar="ANSWER", help="every answer is one of these")


def add_unconstrained_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--unconstrained", action="store_true", help="do not keep to the run's own schema or classes")


def add_ignore_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ignore", action="extend", nargs="+", default=[], help="files beside the adapter to do without"
    )


def add_config_flags(parser: argparse.ArgumentParser, only: Collection[str] | None = None) -> None:
    """Adds a flag for each setting. One that is not given stays out of the result, so a YAML file can fill it."""
    groups = {title: parser.add_argument_group(title) for title in GROUPS}  # an empty one is not printed
    chosen = [spec for spec in fields(TrainConfig) if only is None or spec.name in only]
    for spec in sorted(chosen, key=lambda spec: (*COMMON, spec.name).index(spec.name)):
        rules, kind = spec.metadata["option"], value_type(spec)
        default = rules.usual if spec.default is None else spec.default
        shown = isinstance(default, int | float | str) and default is not False
        text = rules.help + (f" ({'on' if default is True else default})" if shown else "")
        settings: dict[str, Any] = {"help": text.replace("%", "%%"), "default": argparse.SUPPRESS, "dest": spec.name}
        if kind is bool:
            settings["action"] = "store_true" if spec.default is False else argparse.BooleanOptionalAction
        else:
            is_path = "PathLike" in str(spec.type)
            plain = "PATH" if is_path else _METAVARS[float if item_type(spec) is float else kind]
            choices = rules.choices if rules.choices is ALGORITHMS else rules.choices[:3]
            settings["metavar"] = "|".join(map(str, choices)) or plain
            if kind in (Mapping, Sequence):
                settings |= {"nargs": "+", "action": "extend"}
        is_common = spec.name in COMMON and only is None
        (parser if is_common else groups[rules.group]).add_argument(flag(spec.name), *rules.aliases, **settings)


def parse_training(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> dict[str, Any]:
    """Returns the settings that the flags and the YAML file give. Where both give one, the flag wins."""
    optional: dict[str, Any] = {"default": argparse.SUPPRESS}
    parser.add_argument("--model", "--model-path", help="alias (qwen2-vl, smolvlm, ...), hub id or folder", **optional)
    parser.add_argument(
        "--data",
        "--dataset",
        action="append",
        help="file, folder or hub dataset; repeat it to mix (a demo)",
        **optional,
    )
    parser.add_argument(
        "--update", metavar="RUN", help="train this run again on its data as it is now, and compare the two", **optional
    )
    add_config_flags(parser)
    parser.add_argument("-c", "--config", metavar="FILE.yaml", help="any of these flags as keys; flags win")
    parser.description = (
        f"{parser.description} Plain LoRA needs only the first group of flags. Defaults are in brackets."
    )
    for name in foreign_flags.NAMES:
        parser.add_argument(flag(name), nargs="*", action=_ForeignFlag, help=argparse.SUPPRESS, **optional)
    given = vars(parser.parse_args(foreign_flags.rename_adapter_path(sys.argv[1:] if argv is None else argv)))
    file = given.pop("config")
    from_file = read_yaml(Path(file)) if file else {}
    given = foreign_flags.translated(given, "The command", flag, from_file)
    for name, rival in (("epochs", "iters"), ("val_data", "val_fraction"), ("val_fraction", "val_data")):
        if name in given:
            from_file.pop(rival, None)
    if "data" in given:
        given["data"] = data_of(given["data"])
    return {**from_file, **given}


def data_of(words: Sequence[str]) -> Any:
    """Turns the values of --data into the API's `data`. One such as {path: a.csv, weight: 2} has its own settings."""
    items = []
    for word in words:
        try:
            items.append(yaml.safe_load(word) if re.match(r"""\{\s*["']?\w+["']?:\s""", word) else word)
        except yaml.YAMLError as error:
            raise InputError(f"--data {word} cannot be read as YAML: {error}") from None
    return _data(items, "--data") if items else None


def _data(items: list[Any], where: str) -> Any:
    return items[0] if len(items) == 1 and isinstance(items[0], str) else [source_from(item, where) for item in items]


def read_yaml(file: Path) -> dict[str, Any]:
    try:
        text = file.read_bytes()
        loaded = yaml.safe_load(text) or {}
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"{file} cannot be read as YAML: {error}") from None
    if not isinstance(loaded, dict):
        raise InputError(f"{file} should hold `key: value` lines, such as `epochs: 2`.")
    require_version(loaded.pop("format_version", FORMAT_VERSION), FORMAT_VERSION, file)
    names = {"model": "model", "model_path": "model", "data": "data", "dataset": "data", "update": "update"}
    for spec in fields(TrainConfig):
        names |= {key.lstrip("-").replace("-", "_"): spec.name for key in (spec.name, *spec.metadata["option"].aliases)}
    if foreign_flags.is_mlx_lm(str(key).replace("-", "_") for key in loaded):
        names["adapter_path"] = "output_path"
    written = [key.value for key, _ in yaml.compose(text, yaml.SafeLoader).value] if loaded else []  # with repeats
    values, unknown = {}, []
    for key, value in loaded.items():
        plain = str(key).replace("-", "_")
        if plain.startswith("no_") and plain[3:] in names and isinstance(value, bool):
            plain, value = plain[3:], not value
        name = names.get(plain, plain)
        if plain not in names and plain not in foreign_flags.NAMES:
            unknown.append(f"{file} has the unknown key {key!r}. {suggestion(plain, names, 0.75) or 'See --help.'}")
        elif name in values or written.count(key) > 1:
            warn(f"{file} gives {key} twice. Only the last, {value!r}, is used.")
        values[name] = value
    values = foreign_flags.translated(values, str(file), str, {}, unknown)
    if not isinstance(values.get("model"), str | None):
        raise InputError(f"{file}: model must be text, not {values['model']!r}.")
    if values.get("data") is not None:
        items = values["data"]
        values["data"] = _data(items if isinstance(items, list) and items else [items], f"{file}: data")
    return values

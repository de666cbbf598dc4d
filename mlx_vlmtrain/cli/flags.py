"""TrainConfig as command-line flags and as a YAML file."""

import argparse
import re
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields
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
from . import foreign_flags as habits

FORMAT_VERSION = 1
# What --help lists first, for training, and the order of the rest.
COMMON = (
    *("output_path", "prompt", "epochs", "batch_size", "learning_rate", "lora_rank", "quantization_bits"),
    *("max_image_tokens", "fast"),
)
GROUPS = (
    "data",
    "what is trained",
    "optimization",
    "the run",
    "the machine",
    "the objective",
    "rewards, for grpo and ppo",
)
_METAVARS = {int: "N", float: "X", str: "TEXT", Mapping: "ROLE=COLUMN", Sequence: "NAME"}


class _Store(argparse.Action):
    """argparse's own would drop a flag's earlier value without a word."""

    earlier: Any = None

    def __call__(self, parser: Any, namespace: Any, value: Any, name: str | None = None) -> None:
        value = "--" if value == [] else value  # Python 3.11 takes that out of --prompt=--
        if self.earlier not in (None, value):
            warn(f"{name} is given twice. {value!r} is used, and {self.earlier!r} is not.")
        self.earlier = value
        setattr(namespace, self.dest, value)


class _Habit(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, words: Any, name: str | None = None) -> None:
        setattr(namespace, self.dest, " ".join(words) if words else True)


def parser_for(name: str, description: str | None) -> argparse.ArgumentParser:
    # Without abbreviations, a new flag cannot break an old command line.
    parser = argparse.ArgumentParser(
        f"mlx-vlmtrain {name}", usage="%(prog)s [options]", description=description, allow_abbrev=False
    )
    parser.register("action", None, _Store)
    return parser


def add_config_flags(parser: argparse.ArgumentParser, only: Collection[str] | None = None) -> None:
    """Flags that are not given stay out of the result, so a YAML file or a default can fill them."""
    groups = {title: parser.add_argument_group(title) for title in GROUPS}  # an empty one is not printed
    chosen = [spec for spec in fields(TrainConfig) if only is None or spec.name in only]
    for spec in sorted(chosen, key=lambda spec: (*COMMON, spec.name).index(spec.name)):
        rules, kind = spec.metadata["option"], value_type(spec)
        default = rules.usual if spec.default is None else spec.default
        shown = isinstance(default, int | float | str) and default is not False
        text = rules.help + (f" ({'on' if default is True else default})" if shown else "")
        settings: dict[str, Any] = {"help": text.replace("%", "%%"), "default": argparse.SUPPRESS, "dest": spec.name}
        if kind is bool:
            settings["action"] = argparse.BooleanOptionalAction if spec.default else "store_true"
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
    """What the YAML file and the flags give, with the flags winning."""
    optional: dict[str, Any] = {"default": argparse.SUPPRESS}
    parser.add_argument("--model", "--model-path", help="alias (qwen2-vl, smolvlm, ...), hub id or folder", **optional)
    parser.add_argument(
        "--data",
        "--dataset",
        action="append",
        help="file, folder or hub dataset; repeat it to mix (a demo)",
        **optional,
    )
    add_config_flags(parser)
    parser.add_argument("-c", "--config", metavar="FILE.yaml", help="any of these flags as keys; flags win")
    parser.description = (
        f"{parser.description} Plain LoRA needs only the first group of flags. Defaults are in brackets."
    )
    for name in habits.NAMES:  # other trainers' flags. One with no value is a switch
        parser.add_argument(flag(name), nargs="*", action=_Habit, help=argparse.SUPPRESS, **optional)
    given = vars(parser.parse_args(habits.with_our_meanings(sys.argv[1:] if argv is None else argv)))
    file = given.pop("config")
    from_file = read_yaml(Path(file)) if file else {}
    given = habits.translated(given, "The command", flag, from_file)
    for name, rival in (("epochs", "iters"), ("val_data", "val_fraction"), ("val_fraction", "val_data")):
        if name in given:
            from_file.pop(rival, None)
    if "data" in given:
        given["data"] = data_of(given["data"])
    return {**from_file, **given}


def data_of(words: Sequence[str]) -> Any:
    """What some --data flags give. One that is written as {path: a.csv, weight: 2} has settings of its own."""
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
    names = {"model": "model", "model_path": "model", "data": "data", "dataset": "data"}
    for spec in fields(TrainConfig):
        names |= {key.lstrip("-").replace("-", "_"): spec.name for key in (spec.name, *spec.metadata["option"].aliases)}
    if habits.is_mlx_lm(str(key).replace("-", "_") for key in loaded):
        names["adapter_path"] = "output_path"
    written = [key.value for key, _ in yaml.compose(text, yaml.SafeLoader).value] if loaded else []  # with repeats
    values, unknown = {}, []
    for key, value in loaded.items():
        plain = str(key).replace("-", "_")
        if plain.startswith("no_") and plain[3:] in names and isinstance(value, bool):
            plain, value = plain[3:], not value
        name = names.get(plain, plain)
        if plain not in names and plain not in habits.NAMES:
            unknown.append(f"{file} has the unknown key {key!r}. {suggestion(plain, names, 0.75) or 'See --help.'}")
        elif name in values or written.count(key) > 1:
            warn(f"{file} gives {key} twice. Only the last, {value!r}, is used.")
        values[name] = value
    values = habits.translated(values, str(file), str, {}, unknown)
    if not isinstance(values.get("model"), str | None):
        raise InputError(f"{file}: model must be text, not {values['model']!r}.")
    if values.get("data") is not None:
        items = values["data"]
        values["data"] = _data(items if isinstance(items, list) and items else [items], f"{file}: data")
    return values

"""TrainConfig as command-line flags and as a YAML file."""

import argparse
from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml

from ..arguments import suggestion
from ..config import TrainConfig
from ..errors import InputError
from ..options import flag, value_type
from ..system.console import warn
from ..system.files import require_version

FORMAT_VERSION = 1
_METAVARS = {int: "N", float: "X", str: "TEXT", Mapping: "ROLE=COLUMN", Sequence: "NAME"}


class _Store(argparse.Action):
    """argparse's own would drop a flag's earlier value without a word."""

    earlier: Any = None

    def __call__(self, parser: Any, namespace: Any, value: Any, name: str | None = None) -> None:
        if self.earlier not in (None, value):
            warn(f"{name} is given twice. {value!r} is used, and {self.earlier!r} is not.")
        self.earlier = value
        setattr(namespace, self.dest, value)


def parser_for(name: str, description: str | None) -> argparse.ArgumentParser:
    # Without abbreviations, a new flag cannot break an old command line.
    parser = argparse.ArgumentParser(
        f"mlx-vlmtrain {name}", usage="%(prog)s [options]", description=description, allow_abbrev=False
    )
    parser.register("action", None, _Store)
    return parser


def add_config_flags(parser: argparse.ArgumentParser, only: Collection[str] | None = None) -> None:
    """Flags that are not given stay out of the result, so a YAML file or a default can fill them."""
    groups: dict[str, Any] = {}
    for spec in fields(TrainConfig):
        if only is not None and spec.name not in only:
            continue
        rules, kind = spec.metadata["option"], value_type(spec)
        if rules.group not in groups:
            groups[rules.group] = parser.add_argument_group(rules.group)
        shown = isinstance(spec.default, int | float | str) and spec.default is not False
        text = rules.help + (f" ({'on' if spec.default is True else spec.default})" if shown else "")
        settings: dict[str, Any] = {"help": text.replace("%", "%%"), "default": argparse.SUPPRESS, "dest": spec.name}
        if kind is bool:
            settings["action"] = argparse.BooleanOptionalAction if spec.default else "store_true"
        else:
            is_path = "PathLike" in str(spec.type)
            settings["metavar"] = "|".join(map(str, rules.choices[:3])) or ("PATH" if is_path else _METAVARS[kind])
            if kind in (Mapping, Sequence):
                settings |= {"nargs": "+", "action": "extend"}
        groups[rules.group].add_argument(flag(spec.name), *rules.aliases, **settings)


def parse_training(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> dict[str, Any]:
    """What the YAML file and the flags give, with the flags winning."""
    parser.add_argument("--model", default=argparse.SUPPRESS, help="alias (qwen2-vl, smolvlm, ...), hub id or folder")
    parser.add_argument("--data", "--dataset", default=argparse.SUPPRESS, help="file, folder or hub dataset (a demo)")
    parser.add_argument("-c", "--config", metavar="FILE.yaml", help="any of these flags as keys; flags win")
    add_config_flags(parser)
    given = vars(parser.parse_args(argv))
    file = given.pop("config")
    from_file = read_yaml(Path(file)) if file else {}
    for name, rival in (("epochs", "iters"), ("val_data", "val_fraction"), ("val_fraction", "val_data")):
        if name in given:
            from_file.pop(rival, None)
    return {**from_file, **given}


def read_yaml(file: Path) -> dict[str, Any]:
    try:
        text = file.read_bytes()
        loaded = yaml.safe_load(text) or {}
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"{file} cannot be read as YAML: {error}") from None
    if not isinstance(loaded, dict):
        raise InputError(f"{file} should hold `key: value` lines, such as `epochs: 2`.")
    require_version(loaded.pop("format_version", FORMAT_VERSION), FORMAT_VERSION, file)
    names = {"model": "model", "data": "data", "dataset": "data"}
    for spec in fields(TrainConfig):
        names |= {key.lstrip("-").replace("-", "_"): spec.name for key in (spec.name, *spec.metadata["option"].aliases)}
    written = [key.value for key, _ in yaml.compose(text, yaml.SafeLoader).value] if loaded else []  # with repeats
    values = {}
    for key, value in loaded.items():
        plain = str(key).replace("-", "_")
        if plain.startswith("no_") and plain[3:] in names and isinstance(value, bool):
            plain, value = plain[3:], not value
        if plain not in names:
            raise InputError(f"{file} has the unknown key {key!r}. {suggestion(plain, names) or 'See --help.'}")
        name = names[plain]
        if name in ("model", "data") and not isinstance(value, str | None):
            raise InputError(f"{file}: {key} must be text, not {value!r}.")
        if name in values or written.count(key) > 1:
            warn(f"{file} gives {key} twice. Only the last, {value!r}, is used.")
        values[name] = value
    return values

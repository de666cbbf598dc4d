"""The subsets and splits that a dataset's README.md declares, as on the Hugging Face hub."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ...errors import InputError
from .columns import listed


@dataclass(frozen=True)
class Subset:
    name: str
    patterns: dict[str, list[str]]  # by split; empty when the card names only a folder
    folder: str
    class_names: dict[str, list[str]]


def declared_subset(folder: Path, wanted: str | None, data: str) -> Subset | None:
    readme = folder / "README.md"
    if not readme.is_file():
        return None
    with readme.open(encoding="utf-8-sig", errors="replace") as file:
        front = re.match(r"\s*---\n(.*?)\n---", file.read(1 << 22), re.DOTALL)
    if front is None or "configs:" not in front[1]:
        return None
    try:
        card = yaml.safe_load(front[1])
        configs = {str(config.get("config_name", "default")): config for config in card.get("configs") or []}
        if not configs:
            return None
        name = wanted or _default(configs)
        if name not in configs:
            problem = f"has no subset {wanted!r}" if wanted else f"has {len(configs)} subsets"
            raise InputError(f"{data} {problem}. Fix: give --hf-dataset-config one of {listed(configs)}.")
        config = configs[name]
        subset = Subset(name, _patterns(config.get("data_files")), config.get("data_dir", ""), _classes(card, name))
        paths = [Path(subset.folder, pattern) for patterns in subset.patterns.values() for pattern in patterns]
        if any(path.is_absolute() or ".." in path.parts for path in (Path(subset.folder), *paths)):
            raise InputError(f"{readme} names files outside its folder. Fix: make its data_files relative to it.")
        return subset
    except (yaml.YAMLError, AttributeError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{readme}: its `configs` cannot be read. Fix: correct them, or give a data file.") from error


def _default(configs: dict[str, Any]) -> str:
    marked = (name for name, config in configs.items() if config.get("default") or len(configs) == 1)
    return next(marked, "default")


def _patterns(files: Any) -> dict[str, list[str]]:
    if not files:
        return {}
    if isinstance(files, list) and isinstance(files[0], dict):
        files = {entry["split"]: entry["path"] for entry in files}
    by_split = files if isinstance(files, dict) else {"train": files}
    return {str(split): [paths] if isinstance(paths, str) else list(paths) for split, paths in by_split.items()}


def _classes(card: dict[str, Any], subset: str) -> dict[str, list[str]]:
    infos = card.get("dataset_info") or []
    found: dict[str, list[str]] = {}
    for info in infos if isinstance(infos, list) else [infos]:
        if info.get("config_name", subset) == subset:
            found |= _class_labels(info.get("features", []), "")
    return found


def _class_labels(feature: Any, column: str) -> dict[str, list[str]]:
    """By column, or by `column.key` inside one."""
    if isinstance(feature, list):
        inner = (_class_labels(item, f"{column}.{item['name']}" if column else item["name"]) for item in feature)
        return {key: names for found in inner for key, names in found.items()}
    if not isinstance(feature, dict):
        return {}
    if "class_label" in feature:
        names = feature["class_label"]["names"]
        names = [names.get(str(i), names.get(i)) for i in range(len(names))] if isinstance(names, dict) else names
        return {column: [str(name) for name in names]}
    kind = next((key for key in ("dtype", "sequence", "list", "struct") if key in feature), None)
    return _class_labels(feature[kind], column) if kind else {}

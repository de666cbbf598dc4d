"""The subsets and splits that a dataset's README.md declares, as on the Hugging Face hub."""

from dataclasses import dataclass
from pathlib import Path

import yaml

from ..errors import InputError
from .columns import listed
from .formats.arrow import class_names
from .source import ClassNames, ReadOptions

CARD_FILE = "README.md"


@dataclass(frozen=True)
class Subset:
    patterns: dict[str, list[str]]  # by split; empty when the card names only a folder
    folder: str
    class_names: ClassNames


def declared_subset(folder: Path, options: ReadOptions, data: str) -> Subset | None:
    readme = folder / CARD_FILE
    text = readme.read_text(encoding="utf-8-sig", errors="replace") if readme.is_file() else ""
    if not text.lstrip().startswith("---") or "configs:" not in text:  # spares importing `datasets`, which is slow
        return None
    try:
        subset = _subset(text, options, data)
        paths = [Path(subset.folder, path) for path in sum(subset.patterns.values(), [""])] if subset else []
    except InputError:
        raise
    except (yaml.YAMLError, AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{readme}: its header cannot be read ({error}). Fix: correct it, or give a file.") from error
    if any(path.is_absolute() or ".." in path.parts for path in paths):
        raise InputError(f"{readme} names files outside its folder. Fix: make its data_files relative to it.")
    return subset


def _subset(text: str, options: ReadOptions, data: str) -> Subset | None:
    from datasets.data_files import sanitize_patterns
    from datasets.info import DatasetInfosDict
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCard

    card = DatasetCard(text, ignore_metadata_errors=True).data
    # from_dataset_card_data refuses a config with no name, as people write it for a local folder.
    configs = MetadataConfigs({str(item.get("config_name", "default")): item for item in card.get("configs") or []})
    if not configs:
        return None
    trained = options.trained_subset if options.trained_subset in configs else None
    name = options.subset or trained or configs.get_default_config_name()
    if name not in configs:
        problem = f"has no subset {name!r}" if name else f"has {len(configs)} subsets"
        raise InputError(f"{data} {problem}. Fix: give --hf-dataset-config one of {listed(configs)}.")
    infos = DatasetInfosDict.from_dataset_card_data(card) if "class_label" in text else {}
    info = infos.get(name, None if "default" in configs else infos.get("default"))  # one with no name holds for all
    files = configs[name].get("data_files")
    patterns = sanitize_patterns(files) if files else {}
    return Subset(patterns, configs[name].get("data_dir", ""), class_names(info.features if info else None))

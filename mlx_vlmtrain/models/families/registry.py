"""The model families. A new one is a folder, and its name here."""

import re
from importlib import import_module
from pathlib import Path

from rapidfuzz.distance import JaroWinkler

from ..family import Family

_FOLDERS = (
    "qwen2_vl",
    "qwen2_5_vl",
    "qwen3_vl",
    "qwen3_vl_moe",
    "qwen3_5",
    "qwen3_5_moe",
    "gemma3",
    "gemma4",
    "paddleocr_vl",
    "glm_ocr",
    "idefics3",
    "idefics2",
    "llava",
    "lfm2_vl",
    "mistral3",
)
FAMILIES: tuple[Family, ...] = tuple(import_module(f"{__package__}.{folder}").FAMILY for folder in _FOLDERS)
BY_MODEL_TYPE = {model_type: family for family in FAMILIES for model_type in family.model_types}
ALIASES = {alias: repository for family in FAMILIES for alias, repository in family.aliases.items()}


def nearest_supported(model_type: str, name: str) -> str:
    """Which supported models to try, by how alike their types and names are."""
    wanted = [re.sub(r"[^a-z0-9]", "", text.lower()) for text in (model_type, Path(name).name)]

    def likeness(family: Family) -> float:
        names = (re.sub(r"[^a-z0-9]", "", text) for text in (*family.model_types, *family.aliases))
        return max(JaroWinkler.similarity(own, other) for own in names for other in wanted)

    near = [family for family in sorted(FAMILIES, key=likeness, reverse=True)[:3] if likeness(family) >= 0.8]
    choices = ", ".join(f"{next(iter(family.aliases))} ({family.model_types[0]})" for family in near)
    others = f"The supported types are {', '.join(BY_MODEL_TYPE)}."
    return f"The nearest that are: --model {choices}. {others}" if near else others

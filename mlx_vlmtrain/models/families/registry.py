"""The model families. A new one is a folder, and its name here."""

from importlib import import_module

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

"""The model families. A new one is a folder, and its name here."""

from . import idefics2, idefics3, llava, qwen2_5_vl, qwen2_vl, qwen3_5, qwen3_vl

FAMILIES = tuple(folder.FAMILY for folder in (qwen2_vl, qwen2_5_vl, qwen3_vl, qwen3_5, idefics3, idefics2, llava))
BY_MODEL_TYPE = {model_type: family for family in FAMILIES for model_type in family.model_types}
ALIASES = {alias: repository for family in FAMILIES for alias, repository in family.aliases.items()}

"""The families that llama.cpp runs. A new one is a file that has a `RECIPE`, and its name here."""

from importlib import import_module

from ....models.pretrained.pretrained import Pretrained
from ..recipe import Recipe
from ..refusal import no_gguf

_FAMILIES = (
    "idefics3",
    "paddleocr_vl",
    "glm_ocr",
    "qwen2_vl",
    "qwen2_5_vl",
    "qwen3_vl",
    "qwen3_vl_moe",
    "qwen3_5",
    "qwen3_5_moe",
    "gemma3",
    "gemma4",
    "lfm2_vl",
    "mistral3",
)
RECIPES: dict[str, type[Recipe]] = {name: import_module(f"{__package__}.{name}").RECIPE for name in _FAMILIES}


def recipe_for(pretrained: Pretrained) -> Recipe:
    recipe = RECIPES.get(pretrained.family.model_types[0])
    if recipe is None:
        raise no_gguf(pretrained, f"{pretrained.model_type} is not among the families {', '.join(RECIPES)}")
    return recipe(pretrained)


def ollama_format(pretrained: Pretrained) -> str | None:
    return RECIPES.get(pretrained.family.model_types[0], Recipe).ollama_format

"""What llama.cpp calls each family that it runs."""

from typing import NamedTuple

from ...errors import InputError
from ...models.pretrained.pretrained import Pretrained


class Recipe(NamedTuple):
    architecture: str  # of the decoder
    projector: str
    # The export that Ollama runs rightly. With two files, it gives a picture's tokens no rows and columns.
    ollama_format: str | None


_RECIPES = {
    "idefics3": Recipe("llama", "idefics3", "gguf"),
    "qwen2_vl": Recipe("qwen2vl", "qwen2vl_merger", None),
    "qwen2_5_vl": Recipe("qwen2vl", "qwen2.5vl_merger", "hf"),
    "qwen3_vl": Recipe("qwen3vl", "qwen3vl_merger", "hf"),
    "qwen3_5": Recipe("qwen35", "qwen3vl_merger", "hf"),
}


def recipe_for(pretrained: Pretrained) -> Recipe:
    recipe, decoder = _RECIPES.get(pretrained.family.model_types[0]), pretrained.config.text_config.model_type
    if recipe is None:
        raise no_gguf(pretrained, f"llama.cpp does not convert the vision side of {pretrained.model_type}")
    return recipe._replace(architecture="qwen2") if decoder == "qwen2" and recipe.architecture == "llama" else recipe


def ollama_format(pretrained: Pretrained) -> str | None:
    recipe = _RECIPES.get(pretrained.family.model_types[0])
    return recipe.ollama_format if recipe else None


def no_gguf(pretrained: Pretrained, cause: str) -> InputError:
    return InputError(f"{pretrained.name} cannot be exported as GGUF: {cause}. Use --format hf or --format mlx.")

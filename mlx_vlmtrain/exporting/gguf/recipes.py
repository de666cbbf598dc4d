"""What llama.cpp calls each family that it runs."""

from typing import NamedTuple

from ...errors import InputError
from ...models.pretrained.pretrained import Pretrained


class Recipe(NamedTuple):
    architecture: str  # of the decoder
    projector: str


_RECIPES = {
    "idefics3": Recipe("llama", "idefics3"),
    "qwen2_vl": Recipe("qwen2vl", "qwen2vl_merger"),
    "qwen2_5_vl": Recipe("qwen2vl", "qwen2.5vl_merger"),
    "qwen3_vl": Recipe("qwen3vl", "qwen3vl_merger"),
    "qwen3_5": Recipe("qwen35", "qwen3vl_merger"),
}


def recipe_for(pretrained: Pretrained) -> Recipe:
    recipe, decoder = _RECIPES.get(pretrained.family.model_types[0]), pretrained.config.text_config.model_type
    if recipe is None:
        raise no_gguf(pretrained, f"llama.cpp does not convert the vision side of {pretrained.model_type}")
    return recipe._replace(architecture="qwen2") if decoder == "qwen2" and recipe.architecture == "llama" else recipe


def no_gguf(pretrained: Pretrained, cause: str) -> InputError:
    return InputError(f"{pretrained.name} cannot be exported as GGUF: {cause}. Use --format hf or --format mlx.")

"""Mistral Small 3.1 and later, and Ministral 3, take Pixtral's tower at any size, under a Llama-style decoder."""

import math
from bisect import bisect_right
from typing import Any

from ....data.image_processor import Crop, Geometry, ImageProcessor
from ....errors import InputError
from ...family import DebugSize, Family, ImageSettings, Naming, PathRename, WeightPrefix
from ..llava import FAMILY as LLAVA
from .gguf import Mistral3Recipe
from .network import build

_MINISTRAL = "mistralai/Ministral-3-{}-Instruct-2512-BF16"  # without the suffix, the weights are FP8


class PixtralImageProcessor(ImageProcessor):
    """Keeps an image's shape and only ever shrinks it. Each line of its tokens ends with a mark."""

    image_token = "[IMG]"
    content_tokens = frozenset(("[THINK]", "[/THINK]"))
    markup_tokens = r"\[/?(IMG_\w+|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_\w+|ARGS|CALL_ID)\]|<SPECIAL_\d+>"

    def __init__(self, config: Any, settings: ImageSettings) -> None:
        from transformers import PixtralImageProcessorPil

        super().__init__(PixtralImageProcessorPil(**settings.values))
        self._settings = settings
        self._side = config.vision_config.patch_size * config.spatial_merge_size  # pixels a token

    def geometry(self, width: int, height: int, budget: int | None) -> Geometry:
        edge = self._longest_edge()
        if budget and math.prod(self._grid(width, height, edge)) > budget:
            edges = range(1, edge)
            edge = edges[bisect_right(edges, budget, key=lambda own: math.prod(self._grid(width, height, own))) - 1]
        down, across = self._grid(width, height, edge)
        return Geometry((Crop(across * self._side, down * self._side, down * across),), lines=down)

    def markup(self, geometry: Geometry, before: str, after: str) -> str:
        return "[IMG_BREAK]".join([self.image_token] * geometry.lines) + "[IMG_END]"

    def budget_settings(self, budget: int) -> dict[str, Any]:
        # Other programs have one setting for all images, so it is the one under which a square image fits.
        return {"size": {"longest_edge": min(self._longest_edge(), math.isqrt(budget) * self._side)}}

    def _grid(self, width: int, height: int, edge: int) -> tuple[int, int]:
        """Returns the tokens down and across of an image that is fitted within `edge` pixels."""
        excess = max(height / edge, width / edge, 1)
        down, across = (max(math.ceil(math.floor(length / excess) / self._side), 1) for length in (height, width))
        return down, across

    def _longest_edge(self) -> int:
        edge = self.processor.size.get("longest_edge")
        if not self.processor.do_resize or type(edge) is not int or edge < 1:
            raise InputError(
                f"{self._settings.file} does not resize images to a longest edge. Set do_resize to true, and size to "
                '{"longest_edge": 1540}, as in the published model.'
            )
        return edge


def _for_export(config: dict[str, Any], naming: Naming) -> None:
    if naming == "mlx":
        vision = config["vision_config"]
        vision["rope_theta"] = vision["rope_parameters"]["rope_theta"]


FAMILY = Family(
    model_types=("mistral3",),
    aliases={
        "ministral3": _MINISTRAL.format("3B"),
        "ministral3-3b": _MINISTRAL.format("3B"),
        "ministral3-8b": _MINISTRAL.format("8B"),
        "ministral3-14b": _MINISTRAL.format("14B"),
        "mistral-small-3.1": "mistralai/Mistral-Small-3.1-24B-Instruct-2503",
    },
    image_processor=PixtralImageProcessor,
    network=build,
    prefixes=(
        *(prefix for prefix in LLAVA.prefixes if prefix.ours != "tower"),
        WeightPrefix("tower", "vision_tower", "model.vision_tower", "vision_tower.vision_model"),
    ),
    decoders=("mistral", "ministral3"),
    renames=(PathRename("mlp", "feed_forward", under="tower"),),
    for_export=_for_export,
    gguf_recipe=Mistral3Recipe,
    projector_output="linear_2",
    list_order=150,
    debug_size=DebugSize(
        vision=LLAVA.debug_size.vision,
        images={"size": {"longest_edge": 112}, "patch_size": 14},
        text={
            "model_type": "ministral3",
            "max_position_embeddings": 64,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 100.0,
                "factor": 4.0,
                "original_max_position_embeddings": 16,
                "llama_4_scaling_beta": 0.1,
            },
        },
    ),
)

"""An image keeps its shape and is only ever shrunk to fit. Each line of its tokens ends with a mark."""

import math
from bisect import bisect_right
from typing import Any

from ....data.image_processor import Crop, Geometry, ImageProcessor
from ....errors import InputError
from ...family import ImageSettings


class LinedImageProcessor(ImageProcessor):
    image_token = "[IMG]"
    content_tokens = frozenset(("[THINK]", "[/THINK]"))
    markup_tokens = r"\[/?(IMG_\w+|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_\w+|ARGS|CALL_ID)\]|<SPECIAL_\d+>"

    def __init__(self, config: Any, settings: ImageSettings) -> None:
        from transformers.models.pixtral.image_processing_pil_pixtral import PixtralImageProcessorPil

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
        """Tokens down and across."""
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

"""Gemma 3 takes one square crop through SigLIP, under a decoder whose layers mostly see a sliding window."""

from typing import Any

from ....data.image_processor import Crop, Geometry, ImageProcessor
from ....errors import InputError
from ...family import DebugSize, Family, ImageSettings, Naming
from ..llava import FAMILY as LLAVA
from .gguf import Gemma3Recipe
from .network import build


class Gemma3ImageProcessor(ImageProcessor):
    """Resizes every image to one square, whatever its shape."""

    image_token = "<image_soft_token>"
    template_token = "<start_of_image>"
    end_of_turn = "<end_of_turn>"
    markup_tokens = r"<(start|end)_of_image>|<mask>"

    def __init__(self, config: Any, settings: ImageSettings) -> None:
        from transformers import Gemma3ImageProcessorPil

        super().__init__(Gemma3ImageProcessorPil(**settings.values))
        self._settings, self._side = settings, config.vision_config.image_size
        self.fewest_image_tokens = config.mm_tokens_per_image

    def geometry(self, width: int, height: int, budget: int | None) -> Geometry:
        size, file = self.processor.size, self._settings.file
        if self.processor.do_pan_and_scan:
            raise InputError(f"{file} turns on do_pan_and_scan, which is not supported. Set it to false.")
        if (size.get("width"), size.get("height")) != (self._side,) * 2:
            raise InputError(
                f"{file} makes {size.get('width')}x{size.get('height')} px images, but the tower in "
                f"{self._settings.config_file} is for {self._side} px. Set size to that."
            )
        return Geometry((Crop(self._side, self._side, self.fewest_image_tokens),))

    def markup(self, geometry: Geometry, before: str, after: str) -> str:
        return f"\n\n<start_of_image>{self.image_token}<end_of_image>\n\n"


def _for_export(config: dict[str, Any], naming: Naming) -> None:
    """Copies some settings to the names and places where mlx-vlm reads them."""
    if naming == "mlx":
        text = config["text_config"]
        text["mm_tokens_per_image"] = config["mm_tokens_per_image"]
        full, sliding = (text["rope_parameters"][f"{kind}_attention"] for kind in ("full", "sliding"))
        text["rope_global_base_freq"], text["rope_local_base_freq"] = full["rope_theta"], sliding["rope_theta"]
        text["rope_scaling"] = None if full["rope_type"] == "default" else dict(full)
        text["sliding_window_pattern"] = [*text["layer_types"], "full_attention"].index("full_attention") + 1


FAMILY = Family(
    model_types=("gemma3",),
    aliases={
        "gemma3": "google/gemma-3-4b-it",
        "gemma3-4b": "google/gemma-3-4b-it",
        "gemma3-12b": "google/gemma-3-12b-it",
        "gemma3-27b": "google/gemma-3-27b-it",
    },
    image_processor=Gemma3ImageProcessor,
    network=build,
    prefixes=LLAVA.prefixes,
    decoders=(),
    has_windows=True,
    overflows_float16=True,
    mlx_ties_head=False,
    for_export=_for_export,
    gguf_recipe=Gemma3Recipe,
    projector_output="mm_input_projection_weight",
    list_order=70,
    debug_size=DebugSize(
        vision={**LLAVA.debug_size.vision, "vision_use_head": False},
        images={"size": {"height": 56, "width": 56}},
        text={"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 12},
        other={"mm_tokens_per_image": 16},
    ),
)

"""PaddleOCR-VL takes SigLIP at any size, under a small ERNIE decoder with Qwen2-VL's positions."""

import re
from collections.abc import Sequence
from typing import Any

from ....data.boxes import Box, Corners
from ....data.image_processor import BoxStyle, Geometry
from ....data.render import Renderer
from ...family import DebugSize, Family, ImageSettings, PathRename, WeightPrefix
from ...gguf_recipe import GgufRecipe, Names
from ..qwen2_vl import FAMILY as QWEN2_VL
from ..qwen2_vl.gguf import Qwen2VLRecipe
from ..qwen2_vl.processing import GridImageProcessor
from .files import PARTS, join_for_mlx, split_joined
from .network import build

_CORNERS = re.compile(r"<\|LOC_(\d{1,9})\|>" * 8)
_MARKS = re.compile(r"<\|(TEXT|LOC)_\w+\|>")  # some answers also fence the text and the corners
_HUB, _TRANSFORMERS = "visual.vision_model", "model.visual.vision_model"


class SpottingBoxes(BoxStyle):
    """Writes each line of text and then its four corners, from 0 to 1000, as versions from 1.5 answer `Spotting:`."""

    def write_box(self, corners: Corners, geometry: Geometry) -> str:
        x0, y0, x1, y1 = (self.rounded(corners, geometry) * 2)[:4]  # a point is a box with no size
        return "".join(f"<|LOC_{number}|>" for number in (x0, y0, x1, y0, x1, y1, x0, y1))

    def write(self, boxes: Sequence[Box], geometry: Geometry) -> str:
        return "\n".join(box.label + self.write_box(box.corners, geometry) for box in boxes)

    def parse(self, text: str, geometry: Geometry) -> list[Box]:
        """Reads the lines of an answer. A slanted one gives the upright box around it."""
        boxes, start = [], 0
        for match in _CORNERS.finditer(text):
            numbers = [int(number) for number in match.groups()]
            xs, ys = numbers[::2], numbers[1::2]
            label, start = _MARKS.sub("", text[start : match.start()]).strip(), match.end()
            boxes.append(Box(label, self.fractions([min(xs), min(ys), max(xs), max(ys)], geometry)))
        return boxes


class PaddleImageProcessor(GridImageProcessor):
    """Sizes an image as Qwen does, within limits of its own."""

    image_token = "<|IMAGE_PLACEHOLDER|>"
    markup_tokens = r"<\|((IMAGE|VIDEO|AUDIO)_(START|END|PLACEHOLDER)|(image|video)_pad|(begin|end)_of_sentence)\|>"
    box_style = SpottingBoxes()
    processor_type = "PaddleOCRVLImageProcessor"

    def __init__(self, config: Any, settings: ImageSettings) -> None:
        from transformers import PaddleOCRVLImageProcessorPil
        from transformers.models.paddleocr_vl.image_processing_pil_paddleocr_vl import smart_resize

        super().__init__(config, settings, PaddleOCRVLImageProcessorPil, smart_resize)


class PaddleRecipe(Qwen2VLRecipe):
    architecture = "paddleocr"
    projector = "paddleocr"
    tokenizer = "scored_pieces"
    tower_sizes = GgufRecipe.tower_sizes  # its config has SigLIP's names

    def __init__(self, name: str, config: Any, renderer: Renderer) -> None:
        super().__init__(name, config, renderer)
        table = self.vision.image_size // self.vision.patch_size * self.vision.patch_size
        self.warnings = (
            f"llama.cpp smooths the tower's table of positions for a picture with a side under {table} px, and "
            "transformers does not, so its answers can differ. Try some such pictures there.",
        )

    def vision_names(self) -> Names:
        return super().vision_names() | {r"projector\.pre_norm": "mm.input_norm", r"projector\.linear_([12])": r"mm.\1"}


FAMILY = Family(
    model_types=("paddleocr_vl",),
    aliases={
        "paddleocr-vl": "PaddlePaddle/PaddleOCR-VL",
        "paddleocr-vl-1.5": "PaddlePaddle/PaddleOCR-VL-1.5",
        "paddleocr-vl-1.6": "PaddlePaddle/PaddleOCR-VL-1.6",
    },
    image_processor=PaddleImageProcessor,
    network=build,
    prefixes=(
        WeightPrefix("decoder", "model", "model.language_model", "language_model.model"),
        WeightPrefix("lm_head", "lm_head", "lm_head", "language_model.lm_head"),
        WeightPrefix("tower", _HUB, _TRANSFORMERS, "visual"),
        WeightPrefix(
            "tower.encoder.layers", f"{_HUB}.encoder.layers", f"{_TRANSFORMERS}.encoder.layers", "visual.layers"
        ),
        WeightPrefix("projector", "mlp_AR", "model.projector", "visual.projector"),
    ),
    renames=tuple(PathRename(f".{part}", ".qkv", under="tower", namings=("mlx",)) for part in PARTS),
    decoders=(),
    from_files=split_joined,
    to_files=lambda tensors, naming: join_for_mlx(tensors) if naming == "mlx" else tensors,
    for_export=lambda config, naming: config.pop("auto_map", None),  # it names code that an export does not hold
    unused_tensors=r"\.packing_position_embedding\.|\.vision_model\.head\.",
    mlx_config_is_flat=True,
    mlx_ties_head=False,
    mlx_vision_types={"paddleocr_vl_vision": "paddleocr_vl"},
    gguf_recipe=PaddleRecipe,
    projector_output="linear_2",
    list_order=90,
    debug_size=DebugSize(
        vision={
            **{"hidden_size": 72, "intermediate_size": 64, "num_hidden_layers": 2},
            **{"num_attention_heads": 1, "image_size": 56},
        },
        images={},
        text=QWEN2_VL.debug_size.text,
    ),
)

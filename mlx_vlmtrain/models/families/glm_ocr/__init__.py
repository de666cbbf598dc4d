"""GLM-OCR has a Qwen-style tower under a small GLM-4 decoder."""

from typing import Any

from ...family import DebugSize, Family, ImageSettings, Naming, WeightPrefix
from ...network import Tensors
from ..qwen2_vl import FAMILY as QWEN2_VL
from ..qwen2_vl.processing import GridImageProcessor
from .gguf import GlmOcrRecipe
from .network import build

_DRAFT_LAYERS = "num_nextn_predict_layers"


class GlmImageProcessor(GridImageProcessor):
    """Sizes an image as Qwen does, but counts it as a video of two equal frames."""

    image_token = "<|image|>"
    end_of_turn = "<|user|>"  # it stops by opening the next turn
    # The template is that of a model that reasons. Told not to, it adds words that the published prompts lack, and
    # it writes an empty block of reasoning into every finished answer.
    switches_thinking = False
    template_writes_answers = False
    markup_tokens = (
        r"<\|((begin|end)_of_(image|video|audio)|video|system|assistant|observation)\|>|\[[gs]?MASK\]|<[se]op>"
    )

    def __init__(self, config: Any, settings: ImageSettings) -> None:
        from transformers import Glm46VImageProcessorPil
        from transformers.models.glm46v.image_processing_pil_glm46v import smart_resize

        def resize(height: int, width: int, step: int, least: float, most: float) -> tuple[int, int]:
            frames = self.counted_frames
            return smart_resize(frames, height, width, frames, step, round(least * frames), round(most * frames))

        super().__init__(config, settings, Glm46VImageProcessorPil, resize)
        self.counted_frames = self.processor.temporal_patch_size

    def budget_settings(self, budget: int) -> dict[str, Any]:
        return {"size": super().budget_settings(budget)["size"]}  # its processor has no other name for the limits


def _without_draft_layers(tensors: Tensors, config: Any) -> Tensors:
    """Drops the layers for speculative decoding, which files hold after the decoder's own."""
    text = config.text_config
    count = getattr(text, _DRAFT_LAYERS, 0)
    drafts = tuple(f"decoder.layers.{text.num_hidden_layers + index}." for index in range(count))
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(drafts)}


def _for_export(config: dict[str, Any], naming: Naming) -> None:
    config["text_config"][_DRAFT_LAYERS] = 0  # they are not loaded, and so not written


FAMILY = Family(
    model_types=("glm_ocr",),
    aliases={"glm-ocr": "zai-org/GLM-OCR"},
    image_processor=GlmImageProcessor,
    network=build,
    prefixes=(
        WeightPrefix("decoder", "model.language_model", "model.language_model", "language_model.model"),
        WeightPrefix("lm_head", "lm_head", "lm_head", "language_model.lm_head"),
        WeightPrefix("tower", "model.visual", "model.visual", "vision_tower"),
        *(
            WeightPrefix(f"projector.{part}", f"model.visual.{part}", f"model.visual.{part}", f"vision_tower.{part}")
            for part in ("downsample", "merger")
        ),
    ),
    decoders=(),
    convolutions=r"patch_embed\.proj|downsample",
    from_files=_without_draft_layers,
    for_export=_for_export,
    mlx_ties_head=False,
    gguf_recipe=GlmOcrRecipe,
    projector_output="merger.down_proj",
    list_order=100,
    debug_size=DebugSize(
        vision={"depth": 2, "hidden_size": 64, "intermediate_size": 64, "num_heads": 1, "out_hidden_size": 128},
        images={},
        text=QWEN2_VL.debug_size.text,
    ),
)

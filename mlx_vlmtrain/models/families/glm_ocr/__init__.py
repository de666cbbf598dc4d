"""GLM-OCR: a Qwen-style tower under a small GLM-4 decoder."""

from typing import Any

from ...family import DebugSize, Family, Naming, Prefix, Tensors
from ..qwen2_vl import FAMILY as QWEN2_VL
from .network import build
from .processing import GlmImageProcessor

_DRAFT_LAYERS = "num_nextn_predict_layers"


def _without_draft_layers(tensors: Tensors, config: Any) -> Tensors:
    """They are stored after the decoder's own, and only guess tokens ahead."""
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
        Prefix("decoder", "model.language_model", "model.language_model", "language_model.model"),
        Prefix("lm_head", "lm_head", "lm_head", "language_model.lm_head"),
        Prefix("tower", "model.visual", "model.visual", "vision_tower"),
        *(
            Prefix(f"projector.{part}", f"model.visual.{part}", f"model.visual.{part}", f"vision_tower.{part}")
            for part in ("downsample", "merger")
        ),
    ),
    decoders=(),
    from_files=_without_draft_layers,
    for_export=_for_export,
    mlx_ties_head=False,
    debug_size=DebugSize(
        vision={"depth": 2, "hidden_size": 64, "intermediate_size": 64, "num_heads": 1, "out_hidden_size": 128},
        images={},
        text=QWEN2_VL.debug_size.text,
    ),
)

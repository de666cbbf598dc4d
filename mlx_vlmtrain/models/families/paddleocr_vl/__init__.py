"""PaddleOCR-VL: SigLIP at any size, under a small ERNIE decoder with Qwen2-VL's positions."""

from ...family import DebugSize, Family, Prefix, Spelling
from ..qwen2_vl import FAMILY as QWEN2_VL
from .files import PARTS, join_for_mlx, split_joined
from .network import build
from .processing import PaddleImageProcessor

_HUB, _TRANSFORMERS = "visual.vision_model", "model.visual.vision_model"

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
        Prefix("decoder", "model", "model.language_model", "language_model.model"),
        Prefix("lm_head", "lm_head", "lm_head", "language_model.lm_head"),
        Prefix("tower", _HUB, _TRANSFORMERS, "visual"),
        Prefix("tower.encoder.layers", f"{_HUB}.encoder.layers", f"{_TRANSFORMERS}.encoder.layers", "visual.layers"),
        Prefix("projector", "mlp_AR", "model.projector", "visual.projector"),
    ),
    spellings=tuple(Spelling(f".{part}", ".qkv", under="tower", namings=("mlx",)) for part in PARTS),
    decoders=(),
    from_files=split_joined,
    to_files=lambda tensors, naming: join_for_mlx(tensors) if naming == "mlx" else tensors,
    for_export=lambda config, naming: config.pop("auto_map", None),  # it names code that an export does not hold
    unused_tensors=r"\.packing_position_embedding\.|\.vision_model\.head\.",
    mlx_config_is_flat=True,
    mlx_ties_head=False,
    mlx_vision_types={"paddleocr_vl_vision": "paddleocr_vl"},
    debug_size=DebugSize(
        vision={
            **{"hidden_size": 72, "intermediate_size": 64, "num_hidden_layers": 2},
            **{"num_attention_heads": 1, "image_size": 56},
        },
        images={},
        text=QWEN2_VL.debug_size.text,
    ),
)

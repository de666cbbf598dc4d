"""LFM2-VL and LFM2.5-VL take SigLIP 2 at any shape, under a decoder whose layers are mostly short convolutions."""

from typing import Any

from ...family import DebugSize, Family, Naming, PathRename, WeightPrefix
from ...network import Tensors
from .gguf import Lfm2Recipe
from .network import build
from .processing import Lfm2ImageProcessor

_TOWER = "model.vision_tower"


def _from_files(tensors: Tensors, config: Any) -> Tensors:
    """Puts the decoder's convolutions in our axis order, and drops a norm that the config turns off.

    The tower has no convolution by which to tell a PyTorch file from an MLX one, so their own shape has to tell.
    """
    spare = () if config.projector_use_layernorm else ("projector.layer_norm.",)  # early MLX conversions hold it anyway
    return {
        name: tensor.swapaxes(1, 2) if name.endswith(".conv.weight") and tensor.shape[1:2] == (1,) else tensor
        for name, tensor in tensors.items()
        if not name.startswith(spare)
    }


def _for_export(config: dict[str, Any], naming: Naming) -> None:
    config["vision_config"]["vision_use_head"] = False  # SigLIP's pooling head is never run, and is not exported
    if naming == "mlx":  # it reads settings that transformers has dropped
        text = config["text_config"]
        text["block_dim"], text["block_ff_dim"] = text["hidden_size"], text["intermediate_size"]
        config["image_token_index"], config["vision_feature_layer"] = config["image_token_id"], -1


FAMILY = Family(
    model_types=("lfm2_vl",),
    aliases={
        "lfm2.5-vl": "LiquidAI/LFM2.5-VL-450M",
        "lfm2.5-vl-450m": "LiquidAI/LFM2.5-VL-450M",
        "lfm2.5-vl-1.6b": "LiquidAI/LFM2.5-VL-1.6B",
        "lfm2.5-vl-3b": "LiquidAI/LFM2.5-VL-3B",
        "lfm2-vl-450m": "LiquidAI/LFM2-VL-450M",
        "lfm2-vl-1.6b": "LiquidAI/LFM2-VL-1.6B",
        "lfm2-vl-3b": "LiquidAI/LFM2-VL-3B",
    },
    image_processor=Lfm2ImageProcessor,
    network=build,
    prefixes=(
        WeightPrefix("decoder", "model.language_model", "model.language_model", "language_model.model"),
        WeightPrefix("lm_head", "lm_head", "lm_head", "language_model.lm_head"),
        WeightPrefix("tower", f"{_TOWER}.vision_model", _TOWER, "vision_tower"),
        WeightPrefix(
            "projector", "model.multi_modal_projector", "model.multi_modal_projector", "multi_modal_projector"
        ),
    ),
    decoders=("lfm2",),
    renames=(
        PathRename("decoder.norm", "decoder.embedding_norm"),
        PathRename("input_layernorm", "operator_norm"),
        PathRename("post_attention_layernorm", "ffn_norm"),
        PathRename("q_norm", "q_layernorm"),
        PathRename("k_norm", "k_layernorm"),
        PathRename("self_attn.o_proj", "self_attn.out_proj"),
        PathRename("mlp", "feed_forward"),
        PathRename("gate_proj", "w1"),
        PathRename("down_proj", "w2"),
        PathRename("up_proj", "w3"),
    ),
    unused_tensors=r"vision_tower\.(vision_model\.)?head\.",
    from_files=_from_files,
    for_export=_for_export,
    gguf_recipe=Lfm2Recipe,
    projector_output="linear_2",
    list_order=140,
    debug_size=DebugSize(
        vision={
            "hidden_size": 64,
            "intermediate_size": 64,
            "num_attention_heads": 1,
            "num_hidden_layers": 2,
            "num_patches": 16,
        },
        images={"tile_size": 64, "min_image_tokens": 2, "max_image_tokens": 4},
        text={"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
        other={"projector_hidden_size": 64},
    ),
)

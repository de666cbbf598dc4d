"""LFM2-VL and LFM2.5-VL: SigLIP 2 at any shape, under a decoder whose layers are mostly short convolutions."""

from typing import Any

from ...family import DebugSize, Family, Naming, Prefix, Spelling, Tensors
from .network import build
from .processing import ThumbnailImageProcessor

_TOWER = "model.vision_tower"


def _from_files(tensors: Tensors, config: Any) -> Tensors:
    """With no patch convolution to tell whose axes a file has, the decoder's convolutions tell for themselves."""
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
    image_processor=ThumbnailImageProcessor,
    network=build,
    prefixes=(
        Prefix("decoder", "model.language_model", "model.language_model", "language_model.model"),
        Prefix("lm_head", "lm_head", "lm_head", "language_model.lm_head"),
        Prefix("tower", f"{_TOWER}.vision_model", _TOWER, "vision_tower"),
        Prefix("projector", "model.multi_modal_projector", "model.multi_modal_projector", "multi_modal_projector"),
    ),
    decoders=("lfm2",),
    spellings=(
        Spelling("decoder.norm", "decoder.embedding_norm"),
        Spelling("input_layernorm", "operator_norm"),
        Spelling("post_attention_layernorm", "ffn_norm"),
        Spelling("q_norm", "q_layernorm"),
        Spelling("k_norm", "k_layernorm"),
        Spelling("self_attn.o_proj", "self_attn.out_proj"),
        Spelling("mlp", "feed_forward"),
        Spelling("gate_proj", "w1"),
        Spelling("down_proj", "w2"),
        Spelling("up_proj", "w3"),
    ),
    unused_tensors=r"vision_tower\.(vision_model\.)?head\.",
    from_files=_from_files,
    for_export=_for_export,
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

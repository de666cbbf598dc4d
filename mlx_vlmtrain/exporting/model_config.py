"""config.json, as transformers and as mlx-vlm need it."""

import copy
import json
from typing import Any

from ..models.layers.basic import Quantization
from ..models.pretrained.pretrained import Pretrained

Config = dict[str, Any]
_OF_THE_SOURCE = ("quantization", "quantization_config", "skip_vision", "_name_or_path")


def transformers_config(pretrained: Pretrained, dtype: str, tied: bool) -> Config:
    """In the base's own form, so that whatever read the base reads this."""
    config = copy.deepcopy(pretrained.raw_config)
    pretrained.family.for_export(config, "hub")
    return _describing(config, dtype, tied)


def mlx_vlm_config(pretrained: Pretrained, dtype: str, tied: bool, quantization: Quantization | None) -> Config:
    """With every value spelled out, in the older form too.

    mlx-vlm has other defaults than transformers, and takes them without a word for what it does not find.
    """
    config = json.loads(pretrained.config.to_json_string(use_diff=False))
    text, vision = config["text_config"], config["vision_config"]
    rope = text["rope_parameters"]
    if "rope_theta" in rope:  # or each kind of layer has its own
        is_plain = rope["rope_type"] == "default" and "mrope_section" not in rope
        text["rope_theta"] = rope["rope_theta"]
        text["rope_scaling"] = None if is_plain else rope | {"type": rope["rope_type"]}
    pretrained.family.for_export(config, "mlx")
    if pretrained.family.mlx_config_is_flat:
        config = config.pop("text_config") | config
    vision["model_type"] = pretrained.family.mlx_vision_types.get(vision["model_type"], vision["model_type"])
    config = _describing(config, dtype, tied)
    if quantization:
        config["quantization"] = config["quantization_config"] = quantization._asdict()
    return config


def _describing(config: Config, dtype: str, tied: bool) -> Config:
    """Makes `config` say what the exported weights are."""
    sections = [value for key, value in config.items() if key.endswith("_config") and isinstance(value, dict)]
    for section in (config, *sections):
        for key in _OF_THE_SOURCE:
            section.pop(key, None)
        section.update({key: dtype for key in ("dtype", "torch_dtype") if section.get(key)})
    if not config.get("torch_dtype"):
        config["dtype"] = dtype
    # Readers differ in which of the two places they trust.
    for section in filter(None, (config, config.get("text_config"))):
        section["tie_word_embeddings"] = tied
    return config

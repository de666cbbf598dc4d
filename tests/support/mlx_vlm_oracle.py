"""This module runs mlx-vlm on our files. It imports it late, since that is slow and patches transformers."""

from pathlib import Path

import mlx.core as mx
import numpy as np

_EXTRA_INPUTS = {"image_grid_thw", "pixel_attention_mask", "image_position_ids", "mm_token_type_ids", "token_type_ids"}
_EXTRA_INPUTS |= {"spatial_shapes", "image_sizes"}


def mlx_vlm_logits(folder, inputs, adapter_path=None):
    """Returns (tokens, vocabulary) logits for one row of `Oracle.encode`'s inputs.

    They equal transformers', except on Idefics2 images: there mlx-vlm has other patch positions and another GELU.
    """
    from mlx_vlm.utils import apply_lora_layers, load_model

    model = load_model(Path(folder))
    if adapter_path is not None:
        model = apply_lora_layers(model, str(adapter_path))
    model.eval()
    arrays = {key: mx.array(value.numpy()) for key, value in inputs.items()}
    extras = {key: arrays[key] for key in arrays.keys() & _EXTRA_INPUTS}
    output = model(arrays["input_ids"], arrays.get("pixel_values"), mask=None, **extras)
    return np.array(output.logits[0].astype(mx.float32))


def convert(folder, out, bits=None, quantize_tower=False):
    """Convert as mlx-community does. Older converters quantized the tower too, which `quantize_tower` imitates."""
    from mlx_vlm.convert import convert

    def everything(path, module):
        return True

    convert(
        str(folder),
        str(out),
        quantize=bits is not None,
        q_bits=bits or 4,
        quant_predicate=everything if quantize_tower else None,
    )
    return Path(out)

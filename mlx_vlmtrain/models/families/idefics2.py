"""Idefics2 takes crops of any shape, and a perceiver resamples each to a fixed number of tokens."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from PIL import Image

from ...data.image_processor import Crop, Geometry, ImageProcessor
from ...kernels.activations import Activation
from ...kernels.attention import attend
from ..family import DebugSize, Family, ImageSettings
from ..layers.basic import GatedMLP, Linear, Parts, RMSNorm
from ..layers.vision import SiglipTower
from ..network import Network
from .idefics3 import FAMILY as IDEFICS3
from .idefics3.processing import BOUNDARY
from .llava import build_decoder


class Idefics2ImageProcessor(ImageProcessor):
    """Makes one crop of an image, or its four quarters and then the whole.

    Crops are never padded, so none needs a patch mask.
    """

    image_token = "<image>"
    end_of_turn = "<end_of_utterance>"
    markup_tokens = BOUNDARY

    def __init__(self, config: Any, settings: ImageSettings) -> None:
        from transformers import Idefics2ImageProcessorPil

        super().__init__(Idefics2ImageProcessorPil(**settings.values))
        self.fewest_image_tokens = config.perceiver_config.resampler_n_latents
        self._patch = config.vision_config.patch_size

    def geometry(self, width: int, height: int, budget: int | None) -> Geometry:
        split = self.processor.do_image_splitting and min(width, height) > 1
        split = split and (not budget or 5 * self.fewest_image_tokens <= budget)
        return Geometry(tuple(self._crop(x1 - x0, y1 - y0) for x0, y0, x1, y1 in _boxes(width, height, split)))

    def crop(self, image: Image.Image, geometry: Geometry) -> list[Image.Image]:
        boxes = _boxes(*image.size, split=len(geometry.crops) > 1)
        return [self.resize(image.crop(box), crop.width, crop.height) for box, crop in zip(boxes, geometry.crops)]

    def seen_size(self, width: int, height: int, geometry: Geometry) -> tuple[int, int]:
        parts = 2 if len(geometry.crops) > 1 else 1
        return parts * geometry.crops[0].width, parts * geometry.crops[0].height

    def markup(self, geometry: Geometry, before: str, after: str) -> str:
        # Neighbouring images share a boundary, and a word after one gets a space.
        opening = "" if before.endswith(BOUNDARY) else BOUNDARY
        space = " " if after[:1].strip() not in ("", "<") else ""
        return opening + (self.image_token + BOUNDARY) * len(geometry.crops) + space

    def budget_settings(self, budget: int) -> dict[str, Any]:
        return {"do_image_splitting": False} if budget < 5 * self.fewest_image_tokens else {}

    def _crop(self, width: int, height: int) -> Crop:
        if self.processor.do_resize:
            least, most = self.processor.size["shortest_edge"], self.processor.size["longest_edge"]
            aspect = width / height
            if max(width, height) > most:
                width, height = (most, int(most / aspect)) if width >= height else (int(most * aspect), most)
            width, height = max(width, least), max(height, least)
        return Crop(max(width, self._patch), max(height, self._patch), self.fewest_image_tokens)


def _boxes(width: int, height: int, split: bool) -> list[tuple[int, int, int, int]]:
    x, y = width // 2, height // 2
    quarters = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)]
    return [*(quarters if split else []), (0, 0, width, height)]


class PerceiverLayer(nn.Module):
    """Lets the latents attend to a crop's patches and to themselves."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        width, self.dim = config.hidden_size, config.resampler_head_dim
        queries, keys = config.resampler_n_heads * self.dim, config.num_key_value_heads * self.dim
        self.self_attn = Parts(
            q_proj=Linear(width, queries),
            k_proj=Linear(width, keys),
            v_proj=Linear(width, keys),
            o_proj=Linear(queries, width),
        )
        self.mlp = GatedMLP(width, 4 * width, width, config.hidden_act)
        self.input_latents_norm = RMSNorm(width, config.rms_norm_eps)
        self.input_context_norm = RMSNorm(width, config.rms_norm_eps)
        self.post_attention_layernorm = RMSNorm(width, config.rms_norm_eps)

    def __call__(self, latents: mx.array, patches: mx.array, probe: Activation | None = None) -> mx.array:
        asking = self.input_latents_norm(latents)
        seen = mx.concatenate([self.input_context_norm(patches), asking], axis=1)
        q = self.self_attn.q_proj(asking).reshape(*asking.shape[:2], -1, self.dim)  # (crops, latents, heads, dim)
        k = self.self_attn.k_proj(seen).reshape(*seen.shape[:2], -1, self.dim)
        v = self.self_attn.v_proj(seen).reshape(k.shape)
        latents = latents + self.self_attn.o_proj(attend(q, k, v).flatten(2))
        added = self.mlp(self.post_attention_layernorm(latents))
        return latents + (probe(added) if probe else added)


class Connector(nn.Module):
    takes_probe = True  # it ends in a norm, so a probe is merged into the last MLP before that

    def __init__(self, config: Any) -> None:
        super().__init__()
        text, perceiver = config.text_config, config.perceiver_config
        self.modality_projection = GatedMLP(
            config.vision_config.hidden_size, text.intermediate_size, text.hidden_size, text.hidden_act
        )
        self.perceiver_resampler = Parts(
            latents=mx.zeros((perceiver.resampler_n_latents, perceiver.hidden_size)),
            layers=[PerceiverLayer(perceiver) for _ in range(perceiver.resampler_depth)],
            norm=RMSNorm(perceiver.hidden_size, perceiver.rms_norm_eps),
        )

    def __call__(self, x: mx.array, probe: Activation | None = None) -> mx.array:
        resampler, patches = self.perceiver_resampler, self.modality_projection(x)
        latents = mx.broadcast_to(resampler.latents.astype(x.dtype), (len(x), *resampler.latents.shape))
        for layer in resampler.layers:
            latents = layer(latents, patches, probe if layer is resampler.layers[-1] else None)
        return resampler.norm(latents)


def build(config: Any) -> Network:
    return Network(SiglipTower(config.vision_config), Connector(config), build_decoder(config.text_config))


FAMILY = Family(
    model_types=("idefics2",),
    aliases={"idefics2": "HuggingFaceM4/idefics2-8b"},
    image_processor=Idefics2ImageProcessor,
    network=build,
    prefixes=IDEFICS3.prefixes,
    mlx_ties_head=False,
    mlx_vision_types={"idefics2_vision": "idefics2"},
    projector_output="perceiver_resampler.layers.-1.mlp.down_proj",
    list_order=120,
    debug_size=DebugSize(
        vision=IDEFICS3.debug_size.vision,
        images={"size": {"shortest_edge": 28, "longest_edge": 70}},
        other={
            "perceiver_config": {
                "hidden_size": 128,
                "resampler_n_latents": 12,
                "resampler_depth": 1,
                "resampler_n_heads": 2,
                "num_key_value_heads": 1,
            }
        },
    ),
)

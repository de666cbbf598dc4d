"""This module describes LFM2-VL to llama.cpp."""

from ...gguf_recipe import LAYER, GgufRecipe, Keys, Names, with_patches_as_convolution
from ...network import Tensors
from .network import mlp_width


class Lfm2Recipe(GgufRecipe):
    architecture = "lfm2"
    projector = "lfm2"
    float32_matrices = (*GgufRecipe.float32_matrices, "shortconv.conv")
    warnings = (
        "llama.cpp b9222 cuts LFM2-VL's pictures into tiles by a rule of its own: when a side is over 1024 pixels, and "
        "into as many as ten, whatever the budget. If training had large pictures, try some held-out ones there.",
    )

    @property
    def key_heads(self) -> list[int]:
        """Returns 0 for each convolution layer, which is how llama.cpp recognises one."""
        return [0 if kind == "conv" else self.text.num_key_value_heads for kind in self.text.layer_types]

    @property
    def mlp_width(self) -> int:
        return mlp_width(self.text)

    @property
    def norm_eps(self) -> float:
        return self.text.norm_eps

    def decoder_names(self) -> Names:
        return super().decoder_names() | {
            r"decoder\.norm": "token_embd_norm",
            LAYER + r"conv\.(conv|in_proj|out_proj)": r"blk.\1.shortconv.\2",
        }

    def vision_names(self) -> Names:
        return super().vision_names() | {r"projector\.layer_norm": "mm.input_norm", r"projector\.linear_(\d)": r"mm.\1"}

    def decoder_keys(self) -> Keys:
        if self.text.conv_bias:
            raise self.refusal("llama.cpp's convolutions have no conv_bias")
        return super().decoder_keys() | {"shortconv.l_cache": self.text.conv_L_cache}

    def vision_keys(self, budget: int) -> Keys:
        config = self.config
        if config.projector_hidden_act != "gelu" or not config.projector_bias:
            raise self.refusal("llama.cpp assumes GELU and biases in its projector")
        return super().vision_keys(budget) | {
            "image_size": 16 * self.vision.patch_size,  # needed, but not used
            "projector.scale_factor": config.downsample_factor,
        }

    def image_flags(self, budget: int) -> str:
        """Returns limits that llama.cpp applies to a whole picture or a thumbnail, and not to tiles."""
        settings = self.image_processor.budget_settings(budget)
        return f"--image-min-tokens {settings['min_image_tokens']} --image-max-tokens {settings['max_image_tokens']}"

    def decoder_tensors(self, tensors: Tensors) -> Tensors:
        result = super().decoder_tensors(tensors)
        return {name: own.squeeze(1) if ".shortconv.conv." in name else own for name, own in result.items()}

    def vision_tensors(self, tensors: Tensors) -> Tensors:
        return with_patches_as_convolution(super().vision_tensors(tensors), self.vision.patch_size)

"""LFM2-VL, with tiles so small that the usual test pictures come both whole and tiled."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers.image_processing_utils import BaseImageProcessor

from support import configs, oracle
from support.templates import body
from support.tokenizer import byte_level

TEMPLATE = (
    body("<image>")
    + r"""
{{- bos_token }}
{%- for turn in messages %}
    {{- '<|im_start|>' ~ turn.role ~ '\n' ~ body(turn) ~ '<|im_end|>\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\n' if add_generation_prompt }}"""
)


def byte_tokenizer(specials, pattern, **named):
    """With no class of its own, as Liquid and Mistral publish theirs. It adds BOS."""
    pieces = byte_level(specials)
    made = Tokenizer(models.BPE(pieces["vocab"], pieces["merges"]))
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    made.pre_tokenizer, made.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    made.add_special_tokens(specials)
    bos = named["bos_token"]
    made.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, specials.index(bos))])
    return transformers.TokenizersBackend(tokenizer_object=made, **named)


def tokenizer():
    names = ["pad", "startoftext", "endoftext", "im_start", "im_end", "image_start", "image_end", "img_thumbnail"]
    names += [f"img_row_{row}_col_{column}" for row in range(1, 11) for column in range(1, 10 // row + 1)]
    pattern = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
        r"|\s+(?!\S)|\s+"
    )
    named = {"bos_token": "<|startoftext|>", "eos_token": "<|im_end|>", "pad_token": "<|pad|>"}
    return byte_tokenizer([*(f"<|{name}|>" for name in names), "<image>"], pattern, **named)


def files(tokenizer, tied=True, layer_norm=True, conv_bias=False, pooling_head=False, **images):
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    text = configs.decoder(
        tokenizer,
        model_type="lfm2",
        num_hidden_layers=3,
        layer_types=["conv", "full_attention", "conv"],
        block_dim=64,
        block_ff_dim=160,  # two thirds of it, rounded up, is 128
        intermediate_size=160,
        block_multiple_of=64,
        conv_bias=conv_bias,
        norm_eps=1e-5,
        tie_word_embeddings=tied,
        **ids,
    )
    del text["hidden_act"], text["rms_norm_eps"]
    vision = {"model_type": "siglip2_vision_model", "num_patches": 36, "patch_size": 8}
    vision |= {} if pooling_head else {"vision_use_head": False}
    return {
        "config": {
            "architectures": ["Lfm2VlForConditionalGeneration"],
            "image_token_id": tokenizer.convert_tokens_to_ids("<image>"),
            "projector_hidden_size": 128,
            "projector_use_layernorm": layer_norm,
            "tie_word_embeddings": tied,
            "text_config": text,
            "vision_config": configs.TOWER | vision,
        },
        "preprocessor_config": {
            "image_processor_type": "Lfm2VlImageProcessorFast",
            "processor_class": "Lfm2VlProcessor",
            "encoder_patch_size": 8,
            "tile_size": 32,  # their number is left as published, since mlx-vlm's converter resets it
            "min_image_tokens": 6,
            "max_image_tokens": 16,
            "resample": 3,
            **configs.HALF_COLOURS,
            **images,
        },
        "generation_config": ids,
    }


def adjust(model):
    model.model.language_model.embedding_norm.weight[::2] *= -1  # or the tied head repeats the last token


class _TorchBackend(BaseImageProcessor):
    """The three things that transformers' processor asks of torchvision, from torch alone."""

    def __init__(self, **settings):
        super().__init__(**settings)
        self._set_attributes(**settings)

    def process_image(self, image, **_):
        return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous()

    def resize(self, image, size, resample, antialias=True):
        mode = {2: "bilinear", 3: "bicubic"}[resample]
        return torch.nn.functional.interpolate(image, (size.height, size.width), mode=mode, antialias=antialias)

    def rescale_and_normalize(self, images, do_rescale, factor, do_normalize, mean, std):
        return (images * factor - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[:, None, None]


@cache
def without_torchvision(module, name):
    """A class from transformers' own source, run without what needs torchvision. mlx-vlm cannot patch this copy."""
    spec = find_spec(f"transformers.models.{module}")
    needless = r"(?m)^(from .*(torchvision|TorchvisionBackend)| *@(auto_docstring|requires)).*$"
    source = re.sub(needless, "", Path(spec.origin).read_text())
    names = {"__name__": __name__, "__package__": spec.parent, "TorchvisionBackend": _TorchBackend}
    exec(source.replace("from .image_processing_", "from .image_processing_pil_"), names)
    return names[name]


class Oracle(oracle.Oracle):
    def load_processors(self, folder, **changes):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        images = without_torchvision("lfm2_vl.image_processing_lfm2_vl", "Lfm2VlImageProcessor")
        self.image_processor = images.from_pretrained(folder, **changes)
        whole = without_torchvision("lfm2_vl.processing_lfm2_vl", "Lfm2VlProcessor")
        self.processor = whole(self.image_processor, self.tokenizer, self.tokenizer.chat_template)

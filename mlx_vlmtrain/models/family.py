"""What a model family must provide."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import mlx.core as mx

from ..data.image_processor import ImageProcessor
from ..data.video_processor import VideoProcessor
from .network import Network

Naming = Literal["hub", "transformers", "mlx"]
Tensors = dict[str, mx.array]


class Prefix(NamedTuple):
    """One part of a network, as each kind of file names it."""

    ours: str
    hub: str  # the published models
    transformers: str  # transformers in memory, and so PEFT adapters
    mlx: str  # mlx-vlm, and so our adapters
    also: tuple[str, ...] = ()


class Spelling(NamedTuple):
    """A run of names within a path that some files write in another way."""

    ours: str
    theirs: str
    under: str = "decoder"  # our name of the part that it is in
    namings: tuple[Naming, ...] = ("hub", "transformers", "mlx")

    def changed(self, path: str, old: str, new: str) -> str:
        return f"{path}.".replace(f"{old}.", f"{new}.", 1)[:-1] if _is_under(path, self.under) else path


class ImageSettings(NamedTuple):
    values: dict[str, Any]
    file: str  # for messages
    config_file: str
    has_token: Callable[[str], bool] = lambda token: False  # among those that were added to the tokenizer


class DebugSize(NamedTuple):
    """Config values for a tiny model under a decoder of width 128, which `check --self-test` runs."""

    vision: Mapping[str, Any]
    images: Mapping[str, Any]
    text: Mapping[str, Any] = {}
    other: Mapping[str, Any] = {}
    fixed_weights: Mapping[str, float] = {}  # by how their names end; the rest are random


@dataclass(frozen=True)
class Family:
    model_types: tuple[str, ...]
    aliases: Mapping[str, str]
    image_processor: Callable[[Any, ImageSettings], ImageProcessor]  # from transformers' config
    network: Callable[[Any], Network]
    prefixes: tuple[Prefix, ...]
    debug_size: DebugSize
    # For each of its model types that takes video.
    video_processor: Mapping[str, Callable[[Any, ImageSettings], VideoProcessor]] = field(default_factory=dict)
    decoders: tuple[str, ...] = ("llama", "mistral", "qwen2")  # text model types that it computes, besides its own
    has_windows: bool = False  # its decoder computes the sliding window that its config gives
    spellings: tuple[Spelling, ...] = ()
    # For files that cut tensors up in another way. Both take and give our names and axes; the first, a config too.
    from_files: Callable[[Tensors, Any], Tensors] = lambda tensors, config: tensors
    to_files: Callable[[Tensors, Naming], Tensors] = lambda tensors, naming: tensors
    for_export: Callable[[dict[str, Any], Naming], None] = lambda config, naming: None  # changes a config.json
    unused_tensors: str = r"(?!)"  # in the files, but no part of the network
    one_added_in_mlx: str = r"(?!)"  # our tensors that MLX conversions store plus one
    float32_tensors: str = r"(?!)"  # our tensors that 16 bits would spoil
    overflows_float16: bool = False  # its published models' activations pass 65504
    mlx_config_is_flat: bool = False  # mlx-vlm reads the decoder's settings from the top level of config.json
    mlx_ties_head: bool = True  # if not, mlx-vlm needs a head in the files even where it equals the embedding
    mlx_vision_types: Mapping[str, str] = field(default_factory=dict)  # transformers' name for the tower -> mlx-vlm's

    def computes_decoder(self, model_type: str) -> bool:
        """Some configs give their decoder the type of the whole model."""
        return model_type in self.decoders or model_type.startswith(self.model_types)

    def our_name(self, name: str) -> str | None:
        """Our path for a tensor or module in any naming."""
        matches = [
            (prefix, part.ours)
            for part in self.prefixes
            for prefix in (part.hub, part.transformers, part.mlx, *part.also)
            if _is_under(name, prefix)
        ]
        if not matches:
            return None
        prefix, ours = max(matches, key=lambda match: len(match[0]))
        path = ours + name[len(prefix) :]
        for spelling in self.spellings:
            path = spelling.changed(path, spelling.theirs, spelling.ours)
        return path

    def their_name(self, name: str, naming: Naming) -> str:
        for spelling in self.spellings:
            name = spelling.changed(name, spelling.ours, spelling.theirs) if naming in spelling.namings else name
        part = max((part for part in self.prefixes if _is_under(name, part.ours)), key=lambda part: len(part.ours))
        return getattr(part, naming) + name[len(part.ours) :]

    def is_unused(self, name: str) -> bool:
        return bool(re.search(rf"\.position_ids$|\.inv_freq$|{self.unused_tensors}", name))

    def needs_float32(self, name: str) -> bool:
        """So does a tensor that MLX conversions store plus one: rounding it again would lose its small values."""
        return bool(re.search(self.float32_tensors, name) or self.mlx_offset(name))

    def mlx_offset(self, name: str) -> int:
        return 1 if re.search(self.one_added_in_mlx, name) else 0


def _is_under(name: str, prefix: str) -> bool:
    return name == prefix or name.startswith(prefix + ".")

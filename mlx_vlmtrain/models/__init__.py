"""This package loads published models and holds their networks: shared layers, and a folder for each model family.

The names in `__all__` are those from which another package declares a family. docs/adding-a-family.md shows how.
"""

from ..data.boxes import Box
from ..data.image_processor import BoxStyle, Crop, Geometry, ImageProcessor
from ..data.render import Renderer
from ..data.video_processor import Clip, VideoGeometry, VideoProcessor
from ..kernels.attention import attend
from .family import DebugSize, Family, ImageSettings, PathRename, WeightPrefix
from .gguf_recipe import GgufRecipe
from .layers.basic import MLP, Embedding, GatedMLP, LayerNorm, Linear, Parts, RMSNorm, activation
from .layers.decoder import Decoder, DecoderLayer, LayerContext, SelfAttention
from .layers.rotary import Rotary, Rotation, inverse_frequencies
from .layers.vision import EncoderTower, PatchEmbedding, SiglipTower, Tower
from .network import Network

__all__ = [
    "MLP",
    "Box",
    "BoxStyle",
    "Clip",
    "Crop",
    "DebugSize",
    "Decoder",
    "DecoderLayer",
    "Embedding",
    "EncoderTower",
    "Family",
    "GatedMLP",
    "Geometry",
    "GgufRecipe",
    "ImageProcessor",
    "ImageSettings",
    "LayerContext",
    "LayerNorm",
    "Linear",
    "Network",
    "Parts",
    "PatchEmbedding",
    "PathRename",
    "RMSNorm",
    "Renderer",
    "Rotary",
    "Rotation",
    "SelfAttention",
    "SiglipTower",
    "Tower",
    "VideoGeometry",
    "VideoProcessor",
    "WeightPrefix",
    "activation",
    "attend",
    "inverse_frequencies",
]

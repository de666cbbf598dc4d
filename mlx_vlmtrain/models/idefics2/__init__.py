"""Idefics2: crops of any shape, each resampled to a fixed number of tokens."""

from ..family import Family
from ..idefics3.network import PREFIXES
from .layout import ResampledLayout
from .network import build

FAMILY = Family(
    model_types=("idefics2",),
    aliases={"idefics2": "HuggingFaceM4/idefics2-8b"},
    layout=ResampledLayout,
    network=build,
    prefixes=PREFIXES,
)

"""Predict MLX's peak memory from shapes alone."""

import mlx.nn as nn
from mlx.utils import tree_flatten

from ..data.collate import Packing
from ..data.layout import Crop
from ..models.layers.basic import Linear
from ..models.network import Network


def _bytes(tree: dict) -> int:
    return sum(array.nbytes for _, array in tree_flatten(tree))


def _linears(module: nn.Module) -> list[Linear]:
    return [part for part in module.modules() if isinstance(part, Linear)]


class Footprint:
    def __init__(self, network: Network) -> None:
        """`network` has its tuning applied, and need not be evaluated."""
        self._network, self._size, self._cut = network, network.dtype.size, network.frozen_cut()
        self.weights, self.trained = _bytes(network.parameters()), _bytes(network.trainable_parameters())

    @property
    def resident(self) -> int:
        return self.weights + 2 * self.trained

    def working(self, packing: Packing, recompute: bool) -> int:
        return len(packing.tokens) * 10000

    def feature_bytes(self, crop: Crop) -> int:
        return 0

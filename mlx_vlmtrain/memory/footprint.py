"""Predicts MLX's peak memory from shapes alone.

The multipliers count the arrays of each width that are alive at the peak. They were fitted to `mx.get_peak_memory` on
the CPU, and scripts/bench.py measures the error.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from ..adapters.fusing import Layer, is_left_packed, linear_of
from ..adapters.lora import DoRALinear, LoRALinear
from ..adapters.qat import fake_quantized, quantizer_of
from ..data.collate import Packing
from ..data.example import PlacedImage, TokenSequence
from ..data.image_processor import Crop
from ..kernels import device
from ..kernels.attention import computed_sizes
from ..kernels.cross_entropy import CHUNK_TOKENS, LOGIT_COPIES
from ..kernels.device import UPDATE_BYTES
from ..kernels.quantized import UNPACKED_VALUES
from ..models.layers.decoder import DecoderLayer, SelfAttention
from ..models.layers.vision import PATCHES_PER_CALL
from ..models.network import Network
from ..models.pretrained.weights import linears


class Cost(NamedTuple):
    """Counts the values that one layer holds in training."""

    entering: float  # kept even with gradient checkpointing
    kept: float  # from the forward pass to the backward
    passing: float  # alive only during the layer's own turn


class _Kind(NamedTuple):
    """Holds what sets the memory of one decoder layer apart from another's."""

    mixer: type
    window: object
    hidden: float  # the values of its MLP, for a token
    projected: int  # the summed output width of the linears in its mixer

    @classmethod
    def of(cls, layer: DecoderLayer) -> "_Kind":
        projected = sum(linear.outputs for linear in linears(layer.mixer).values())
        return cls(type(layer.mixer), getattr(layer.mixer, "window", None), layer.hidden_values, projected)


def _sizes(tree: dict) -> list[int]:
    return [array.nbytes for _, array in tree_flatten(tree)]


def _quantizing_bytes(layer: Layer) -> int:
    """Predicts the float copies of a layer's weight that exist while QAT merges, rounds and quantizes it."""
    linear, quantizer = linear_of(layer), quantizer_of(layer)
    if is_left_packed(layer, quantizer.quantization):
        return 0
    dense = linear.dense()
    copies = dense.nbytes * bool(linear.quantization)
    if isinstance(layer, LoRALinear):
        copies += 4 * dense.size * (1 + (dense.dtype.size < 4) + 2 * isinstance(layer, DoRALinear))
    is_cast = isinstance(layer, LoRALinear) or dense.dtype != quantizer.dtype
    return copies + dense.size * quantizer.dtype.size * is_cast


def _stack(costs: Sequence[Cost], checkpointing: bool) -> float:
    """Returns the most values that a stack of layers holds at once, with or without gradient checkpointing."""
    if not costs:
        return 0
    if checkpointing:
        return sum(cost.entering for cost in costs) + max(cost.kept + 1.35 * cost.passing for cost in costs)
    return sum(cost.kept for cost in costs) + max(cost.passing for cost in costs)


class Footprint:
    """Predicts the bytes that a network needs. `resident` is what stays between updates: weights and optimizer."""

    def __init__(
        self, network: Network, dropout: bool = False, is_sampled: bool = False, loss_copies: float = 0
    ) -> None:
        """`network` has its tuning applied, and need not be evaluated. `loss_copies` is from the objective."""
        self._network, self.value_bytes, self._cut = network, network.dtype.size, network.frozen_cut()
        self._dropout = dropout
        copies = loss_copies * 4 / self.value_bytes or LOGIT_COPIES
        self._logit_copies = copies + 2 * is_sampled + 2 * bool(network.logit_cap)  # each makes two more
        trained = _sizes(network.trainable_parameters())
        self.weights, self.trained = sum(_sizes(network.parameters())), sum(trained)
        rounded = fake_quantized(network)
        self.weights += sum(quantizer_of(layer).kept_bytes(layer) for layer in rounded)
        self._quantizing = max(map(_quantizing_bytes, rounded), default=0)  # one layer at a time
        self.resident = self.weights + 2 * self.trained  # AdamW's two moments
        self._updating = self.trained + 4 * min(self.trained, max([UPDATE_BYTES, *trained]))
        packed = [linear.inputs * linear.outputs for linear in linears(network).values() if linear.quantization]
        self.quantized, self.is_quantization_aware = bool(packed), bool(fake_quantized(network))
        packed += [linear.inputs * linear.outputs for linear in map(linear_of, rounded)]
        piece = min(max(packed, default=0), UNPACKED_VALUES)
        self._unpacking = 16 * piece if device.prefers_dense_product(CHUNK_TOKENS) else 0

        self._width = network.decoder.embed_tokens.inputs
        layers = network.decoder.layers
        lowest = network.lowest_trained_layer()
        self._trimmed = len(layers) - network.decoder.trimmed_from  # the last layers, which compute the outputs alone
        kinds = [_Kind.of(layer) for layer in layers]
        self._kinds = dict(zip(kinds, layers))  # layers of one kind mix alike, so one answers for them all
        self._layers = [
            (self._kinds[kind].mixer, *self._token_costs(layer, kind.projected))
            for kind, layer in zip(kinds[lowest:], layers[lowest:])
        ]
        self.logit_bytes = network.decoder.embed_tokens.outputs * 4  # of one token, in float32
        self._feature_width = self._width * network.tower.output_width // network.tower.width
        blocks = network.tower.active_blocks()
        self._blocks = len(blocks)
        self._tower_hidden = max(linear.outputs for linear in linears(blocks[0].mlp).values()) if blocks else 0
        self._block_extras = self._adapter_values(blocks[0]) if blocks else 0

    def training_bytes(self, packing: Packing, checkpointing: bool) -> int:
        """Predicts what a micro-batch's forward and backward pass needs above `resident`."""
        crops = [crop for image in packing.images for crop in image.geometry.crops]
        encoding = max((self._encoding(image.geometry.crops) for image in packing.images), default=0)
        features = sum(map(self.feature_bytes, crops))
        activations = self._decoder(packing, checkpointing) + self._trained_vision(crops, checkpointing)
        # The gradients of earlier micro-batches stay; the new ones come as the activations go.
        backward = max(activations + self.trained * (1 if checkpointing else 0.3), self.trained)
        step = self.trained + self._unpacking + backward
        if self.value_bytes < 4 and not checkpointing:
            step += self.trained / 2  # the 16-bit copies that the products read
        kv_caches = sum(map(self.prefix_bytes, packing.prefixes))
        if device.prefers_stacked_attention() and len(packing.prefixes) > 1:
            step += kv_caches  # laid end to end
        freezing = max((self._prefix_pass_bytes(prefix) for prefix in packing.prefixes), default=0)
        before = self.trained + max(encoding, freezing, self._quantizing) + features
        peak = max(max(step + 2 * features, before) + kv_caches, self._updating)
        return int(peak * device.memory_margin()) + device.memory_reserve(self.weights)

    def head_bytes(self, packing: Packing) -> int:
        """Predicts what the head holds for one chunk of targets."""
        targets, vocabulary = len(packing.labels), self._network.decoder.embed_tokens.outputs
        logits = min(targets, CHUNK_TOKENS) * vocabulary * self._logit_copies * self.value_bytes
        # A head that trains holds this chunk's gradient beside the sum of the earlier chunks'.
        own = sum(_sizes(self._network.head.trainable_parameters()))
        return int(logits + own * (2 if targets > CHUNK_TOKENS else 1))

    def inference_bytes(self, packing: Packing) -> int:
        """Predicts what a micro-batch needs above `resident` with no gradient."""
        encoding = self.encoding_bytes(packing.images)
        return self.forward_bytes(*packing.attention_sizes(), encoding, self.losses_bytes(len(packing.labels)))

    def forward_bytes(self, queries: np.ndarray, keys: np.ndarray, encoding: float, head: float) -> int:
        """Predicts a pass with no gradient over segments of these sizes. A layer's arrays go as the next one's come."""
        slots = int(queries.sum())
        features = 2 * slots * self._feature_width * self.value_bytes  # apart, and laid end to end
        layer = max(self._passing_values(kind, queries, keys) for kind in self._kinds) * self.value_bytes
        casts = self.trained / 2 if self.value_bytes < 4 else 0  # the 16-bit copies that the products read
        passing = max(encoding, layer, head, self._quantizing)
        return int((features + casts + self._unpacking + passing) * device.memory_margin())

    def losses_bytes(self, targets: int) -> float:
        """Predicts what the head holds with no gradient."""
        logits = min(targets, CHUNK_TOKENS) * self.logit_bytes * self._logit_copies
        return logits + 3 * targets * self._width * self.value_bytes

    def encoding_bytes(self, images: Iterable[PlacedImage]) -> float:
        """Predicts the encoding of the most costly of these images, with no gradient."""
        tower = max((self._encoding(geometry.crops) for geometry in {image.geometry for image in images}), default=0)
        return 1.3 * tower  # there it is often the peak, so its estimate needs room for error

    def kv_cache_bytes(self, tokens: int) -> list[int]:
        """Returns the size of each layer's KV cache for a sequence of this length."""
        return [layer.mixer.kv_cache_bytes(tokens, self.value_bytes) for layer in self._network.decoder.layers]

    def prefix_bytes(self, prefix: TokenSequence) -> int:
        """Returns the size of a frozen prefix's entry in the cache."""
        return sum(self.kv_cache_bytes(prefix.length))

    def _prefix_pass_bytes(self, prefix: TokenSequence) -> float:
        length = np.array([prefix.length])
        passing = self.forward_bytes(length, length, self.encoding_bytes(prefix.images), 0) / device.memory_margin()
        return passing + self.prefix_bytes(prefix)  # its layers' keys and values exist twice as they are joined

    def _passing_values(self, kind: _Kind, queries: np.ndarray, keys: np.ndarray) -> float:
        mixer, slots = self._kinds[kind].mixer, int(queries.sum())
        scratch = mixer.mixing_values(queries, keys, 1)[1]
        if isinstance(mixer, SelfAttention) and not mixer.window.size:  # a window is taken in blocks
            sizes = computed_sizes(queries, keys) if device.prefers_stacked_attention() else (queries, keys)
            scratch = max(scratch, device.unfused_attention_values(mixer.heads, mixer.dim, *sizes))
        mixing = 3 * slots * kind.projected + scratch
        return slots * (4 * self._width + self._network.decoder.input_values) + max(5 * slots * kind.hidden, mixing)

    def feature_bytes(self, crop: Crop) -> int:
        """Returns the size of the crop's entry in the feature cache."""
        if self._cut == "tower":
            tower = self._network.tower
            return self._patches(crop) // tower.patches_per_output * tower.output_width * self.value_bytes
        return crop.tokens * self._feature_width * self.value_bytes if self._cut == "projector" else 0

    def held_bytes(self, crop: Crop) -> int:
        """Returns the size of the crop as a batch carries it, which is as features or as pixels."""
        return self.feature_bytes(crop) or 3 * crop.width * crop.height * self.value_bytes

    def _token_costs(self, layer: DecoderLayer, projected: int) -> tuple[float, float]:
        """Returns the values that a token keeps and that it needs in passing, without attention's scores or a state."""
        width, hidden = self._width, layer.hidden_values
        mixing = layer.mixer.projection_copies * (projected - width)
        kept = 3 * hidden + layer.width_copies * width + mixing + self._adapter_values(layer)
        return kept, 5.9 * hidden + 4.4 * width + mixing / 2

    def _adapter_values(self, layer: nn.Module) -> float:
        adapters = [module for module in layer.modules() if isinstance(module, LoRALinear)]
        masked = sum(adapter.linear.inputs for adapter in adapters) * 1.25 if self._dropout else 0
        return masked + sum(adapter.linear.outputs for adapter in adapters if isinstance(adapter, DoRALinear))

    def _decoder(self, packing: Packing, checkpointing: bool) -> float:
        queries, keys = packing.attention_sizes()
        slots = len(packing.tokens)
        costs, mixing = [], {}
        for index, (mixer, token_kept, token_passing) in enumerate(self._layers):
            share = len(packing.output_slots) / slots if index >= len(self._layers) - self._trimmed else 1
            if (id(mixer), share) not in mixing:
                mixing[id(mixer), share] = mixer.mixing_values(queries, keys, share)
            mixing_kept, mixing_passing = mixing[id(mixer), share]
            entering = slots * self._width * (share if index > len(self._layers) - self._trimmed else 1)
            kept = 2 * entering * (1 - share) + slots * share * token_kept + mixing_kept
            passing = slots * share * token_passing + mixing_passing
            costs.append(Cost(entering, kept, passing))
        head = self.head_bytes(packing) / self.value_bytes + 4 * len(packing.labels) * self._width  # with gradients
        at_the_head = sum(cost.entering if checkpointing else cost.kept for cost in costs) + head
        inputs = slots * self._network.decoder.input_values
        return (inputs + max(_stack(costs, checkpointing), at_the_head)) * self.value_bytes

    def _patches(self, crop: Crop) -> int:
        size = self._network.tower.patch_size
        return (crop.width // size) * (crop.height // size)

    def _encoding(self, crops: Sequence[Crop]) -> float:
        """Predicts the frozen tower's pass, which runs one block at a time."""
        tower, largest = self._network.tower, max(map(self._patches, crops))
        together = len(crops) * device.images_per_encoding()
        patches = min(together * largest, max(PATCHES_PER_CALL, largest))
        pixels = together * largest * 3 * tower.patch_size**2
        scores = device.forward_attention_values(largest)
        return (pixels + patches * (4 * self._tower_hidden + 4 * tower.width) + scores) * self.value_bytes

    def _trained_vision(self, crops: Sequence[Crop], checkpointing: bool) -> float:
        if self._cut == "projector" or not crops:
            return 0
        tower, sizes = self._network.tower, np.array([self._patches(crop) for crop in crops])
        patches, tokens = int(sizes.sum()), sum(crop.tokens for crop in crops)
        # A projector's linears that read the tower's width see every patch; the others see tokens.
        values: float = 2 * patches * tower.output_width + sum(
            3 * linear.outputs * (patches if linear.inputs == tower.width else tokens)
            for linear in linears(self._network.projector).values()
        )
        if self._cut == "pixels":
            held, brief = device.attention_values(tower.heads, sizes, sizes)
            kept = patches * (5 * self._tower_hidden + 9 * tower.width + self._block_extras) + held
            block = Cost(patches * tower.width, kept, patches * 4.4 * (self._tower_hidden + tower.width) + brief)
            values += _stack([block] * self._blocks, checkpointing)
        return values * self.value_bytes

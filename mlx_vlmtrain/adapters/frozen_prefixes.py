"""This module computes and stores the base model's KV cache of each row's image prefix, for --fast."""

import mlx.core as mx
import xxhash
from mlx.utils import tree_flatten

from ..data.collate import Packing, PrefixKVCache, pack
from ..data.example import TokenSequence
from ..data.image_processor import ImageProcessor
from ..kernels import device
from ..models.feature_store import digest_arrays
from ..models.features import Features, feature_key
from ..models.layers.decoder import SelfAttention
from ..models.layers.stream import JOINED, Recurrence, Stream, joined
from ..models.network import Network
from .qat import recipe_of
from .tuning import without_adapters


class _RecordingStream(Stream):
    """Runs one sequence, and records each layer's keys and values, or its recurrent state."""

    def __init__(self, packing: Packing) -> None:
        super().__init__(packing.offsets, [None], packing.output_slots, image_slots=packing.image_slots)
        self.kv_cache: PrefixKVCache = {}

    def store_kv(self, layer: int, k: mx.array, v: mx.array) -> None:
        self.kv_cache[layer] = k, v

    def recur(self, layer: int, recurrence: Recurrence, *inputs: mx.array) -> mx.array:
        outputs, self.kv_cache[layer] = recurrence(None, *inputs)
        return outputs


class FrozenPrefixes:
    """Gives the KV cache of each image prefix, and stores it beside the image features.

    It stores at most `allowance` bytes, which leaves room for the features, since those cost more to compute again.
    """

    def __init__(self, network: Network, image_processor: ImageProcessor, features: Features, allowance: int) -> None:
        self._network, self._image_processor, self._features = network, image_processor, features
        self._store, self._allowance = features.store, allowance
        self._admitted: set[str] = set()
        mixers = {index: layer.mixer for index, layer in enumerate(network.decoder.layers) if layer.mixer.has_kv_cache}
        shapes = {layer: (own.key_heads, own.dim) for layer, own in mixers.items() if isinstance(own, SelfAttention)}
        self._attention_layers = list(shapes) if len(set(shapes.values())) == 1 else []  # stored as one array
        apart = [layer for layer in mixers if layer not in self._attention_layers]
        self._parts = [JOINED, *apart] if self._attention_layers else apart  # the keys of a stored cache
        self.identity = ""  # with a store, the digest of the weights
        if self._store:
            with without_adapters(network):  # so that runs with other adapters find the same entries
                self.identity = digest_arrays(array for _, array in sorted(tree_flatten(network.decoder.parameters())))
            self.identity += digest_arrays(network.probe) if network.probe else ""
            self.identity += repr(recipe) if (recipe := recipe_of(network)) else ""

    def __contains__(self, prefix: TokenSequence) -> bool:
        return self._store is not None and self._key(prefix) in self._store

    def of(self, prefix: TokenSequence) -> PrefixKVCache:
        """Returns a prefix's KV cache from the store, or computes it, and stores it if the allowance has room."""
        if self._store is None:
            return self._compute(prefix)
        key = self._key(prefix)
        stored = self._store.get(key)
        kv_cache = dict(zip(self._parts, zip(stored[::2], stored[1::2]))) if stored else self._compute(prefix)
        arrays = [array for part in self._parts for array in kv_cache[part]]
        size = sum(array.nbytes for array in arrays)
        if key not in self._admitted and (stored or size <= self._allowance):
            self._admitted.add(key)
            self._allowance -= size
        if key in self._admitted and not stored:
            self._store.put(key, arrays)
        return kv_cache

    def _compute(self, prefix: TokenSequence) -> PrefixKVCache:
        """Computes a prefix alone, so that it is the same to the bit whichever others of its batch were stored."""
        batch = self._features.batch(pack([prefix], self._image_processor))
        recording = _RecordingStream(batch.packing)
        with without_adapters(self._network), device.gradient_free():
            self._network(batch, recording)  # never evaluated, so the last layer makes only its keys and values
        pairs = joined(recording.kv_cache, self._attention_layers)
        kv_cache = {part: (mx.contiguous(first), mx.contiguous(second)) for part, (first, second) in pairs.items()}
        mx.eval(kv_cache)
        return kv_cache

    def _key(self, prefix: TokenSequence) -> str:
        return prefix_key(self.identity, self._features.identity, prefix)


def prefix_key(identity: str, features_identity: str, prefix: TokenSequence) -> str:
    images = [feature_key(features_identity, image) for image in prefix.images]
    return xxhash.xxh3_128_hexdigest(repr(("prefix", identity, images, prefix.ids.tolist())).encode())

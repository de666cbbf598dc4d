"""This module runs the frozen part of the vision side once for each image, outside the gradient."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cache, partial
from importlib.metadata import version
from itertools import islice

import mlx.core as mx
import numpy as np
import PIL
import xxhash
from mlx.utils import tree_flatten

from ..data.collate import Batch, Cut, Packing
from ..data.example import PlacedImage, pixels_of
from ..data.image_processor import ImageProcessor
from ..data.video_processor import VideoGeometry
from ..kernels import device
from ..media.prefetch import Job
from .feature_store import FeatureStore, digest_arrays
from .network import Network

_EVERY_BYTE = np.arange(256, dtype=np.uint8).repeat(3).reshape(256, 3)
_version = cache(version)


class Features:
    """Turns images into the output of the vision side's stage `cut`, and caches that in `store`.

    It is valid for as long as the weights before `cut` stay as they are.
    """

    def __init__(
        self,
        network: Network,
        image_processor: ImageProcessor,
        cut: Cut,
        store: FeatureStore | None,
        settings: tuple[object, ...],
    ) -> None:
        self._network, self._image_processor, self.cut = network, image_processor, cut
        self.store = None if cut == "pixels" else store
        self._prefetcher = image_processor.prefetcher
        self._held: dict[Hashable, list[mx.array]] = {}
        self.identity = ""  # with a store, all that its keys cover besides an image
        if self.store:
            frozen = [network.tower, network.projector] if cut == "projector" else [network.tower]
            weights = digest_arrays(
                array for module in frozen for _, array in sorted(tree_flatten(module.parameters()))
            )
            scales = [getattr(part, "scale", None) for module in frozen for part in module.modules()]  # of adapters
            settings = (*settings, PIL.__version__)
            quantizers = (getattr(part, "fake_quantizer", None) for module in frozen for part in module.modules())
            settings += tuple({own.dtype for own in quantizers if own})  # QAT rounds a tuned vision side to it
            if network.probe and network.is_probed_inside and cut == "projector":
                weights += digest_arrays(network.probe)
            self.identity = repr((weights, scales, settings, cut, network.dtype, device.on_gpu()))

    def batch(self, packing: Packing) -> Batch:
        """Returns the batch of the packed sequences, with their images' features."""
        found = self.of(packing.images)
        return Batch(packing, [crop for image in packing.images for crop in found[image.key]], self.cut)

    def expect(self, images: Iterable[PlacedImage]) -> None:
        """Gives the decoding threads all that will be needed next, in that order, in place of what they had."""
        self._prefetcher.expect(self._jobs(images))

    def decode_ahead(self, images: Iterable[PlacedImage]) -> None:
        """Adds images to what the decoding threads have, if they were not expected."""
        for job in self._jobs(images):
            self._prefetcher.add(job)

    def hold(self, images: Sequence[PlacedImage]) -> None:
        """Keeps these images' features in memory, in place of those that were kept before."""
        self._held = {image.key: self._held[image.key] for image in images if image.key in self._held}
        self._held = self.of(images)

    def of(self, images: Sequence[PlacedImage]) -> dict[Hashable, list[mx.array]]:
        """Returns the features of each distinct image, as one array for each crop."""
        found: dict[Hashable, list[mx.array]] = {}
        missing = []
        for key, image in {image.key: image for image in images}.items():
            crops = self._held.get(key) or (self.store.get(self.key(image)) if self.store else None)
            if crops:
                found[key] = crops
                self._prefetcher.discard(key)
            else:
                missing.append(image)
                self._prefetcher.add(self._job(image))
        size = device.images_per_encoding()
        for start in range(0, len(missing), size):
            group = missing[start : start + size]
            encoded = iter(self._encode(group))
            for image in group:
                found[image.key] = list(islice(encoded, len(image.geometry.crops)))
                if self.store:
                    self.store.put(self.key(image), found[image.key])
        return found

    def _encode(self, images: Sequence[PlacedImage]) -> list[mx.array]:
        pixels = [crop for image in images for crop in self._normalized(image)]
        with device.gradient_free():
            encoded = self._network.encode(pixels, "pixels", self.cut)
        mx.eval(encoded)
        return encoded

    def _jobs(self, images: Iterable[PlacedImage]) -> Iterator[Job]:
        """Yields a job for each image whose features are not at hand."""
        for key, image in {image.key: image for image in images}.items():
            if key not in self._held and not (self.store and self.key(image) in self.store):
                yield self._job(image)

    def _job(self, image: PlacedImage) -> Job:
        return Job(image.key, image.pixel_bytes, partial(pixels_of, image, self._image_processor))

    def _normalized(self, image: PlacedImage) -> list[mx.array]:
        """Returns an image's crops as the tower takes them. They reach the device as bytes, and are looked up there.

        The device's own arithmetic could round otherwise than NumPy's, which made the table.
        """
        geometry = image.geometry
        own = geometry.video_processor.image_processor if isinstance(geometry, VideoGeometry) else self._image_processor
        table = mx.array(own.normalized(_EVERY_BYTE)).astype(self._network.dtype)  # (256, 3)
        crops = map(mx.array, self._prefetcher.take(self._job(image)))
        return [mx.take_along_axis(table, crop.reshape(-1, 3), axis=0).reshape(crop.shape) for crop in crops]

    def key(self, image: PlacedImage) -> str:
        """Returns an image's key in the store, which covers all that its features depend on."""
        return feature_key(self.identity, image)


def feature_key(identity: str, image: PlacedImage) -> str:
    made_by = [_version("pypdfium2")] if image.info.is_drawn else [_version("av")] if image.info.fps else []
    made_by += ["tone-mapped"] * image.info.is_hdr
    return xxhash.xxh3_128_hexdigest(repr((identity, image.key, *made_by)).encode())

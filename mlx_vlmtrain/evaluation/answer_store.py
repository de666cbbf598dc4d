"""This module caches a model's greedy answers and its log-probabilities on disk, in one file for each set of weights.

A result is one appended line with a checksum. So runs share a file with no lock, and damage costs only its own lines.
"""

import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import mlx.core as mx
import xxhash
from mlx.utils import tree_flatten

from ..adapters.qat import recipe_of
from ..adapters.tuning import adapters, trained_tensors
from ..config import TrainConfig, cache_folder
from ..kernels import device
from ..loader import LoadedModel, ModelSpec
from ..models.families.registry import FAMILIES
from ..models.feature_store import digest_arrays
from ..system.cache import make_cache_folder
from ..system.console import warn

FORMAT_VERSION = 1
FOLDER_NAME = f"answers-v{FORMAT_VERSION}"
SHARE_OF_CACHE, MOST_BYTES = 0.01, 10**9  # for all the files: a share of --cache-size-gb, up to what is quick to read
SAVE_SECONDS = 1.0
_LIBRARIES = ("mlx", "transformers", "tokenizers", "llguidance", "numpy", "pillow", "pillow-heif", "pypdfium2", "av")


class AnswerStore:
    """Maps keys to JSON values, for the weights that `name` stands for. With no name or no cache, it has no file."""

    def __init__(self, config: TrainConfig | None = None, name: str | None = None) -> None:
        self._cache_dir = cache_folder(config) if config and name else None
        self._path = self._cache_dir and self._cache_dir / FOLDER_NAME / f"{name}.txt"
        self._capacity = min(SHARE_OF_CACHE * config.cache_size_gb * device.GB, MOST_BYTES) if config else 0
        self._name, self._has_room, self._saved_at = name, False, time.monotonic()
        self._entries: dict[str, str] = {}
        self._unsaved: list[str] = []
        if self._path:
            with suppress(OSError), self._path.open(encoding="ascii", errors="replace") as file:
                for line in file:
                    text, _, checksum = line.rstrip("\n").rpartition(" ")
                    if checksum == digest_of(name, text):
                        key, _, self._entries[key] = text.partition(" ")
                os.utime(self._path)

    def get(self, key: str) -> Any:
        return json.loads(self._entries.get(key, "null"))

    def put(self, key: str, value: Any, is_lasting: bool = True) -> None:
        """Keeps a value, which also goes to the file if it `is_lasting`."""
        self._entries[key] = json.dumps(value, separators=(",", ":"))
        if self._path and is_lasting:
            text = f"{key} {self._entries[key]}"
            self._unsaved.append(f"\n{text} {digest_of(self._name, text)}")  # the last line may have been cut short
        if time.monotonic() > self._saved_at + SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        """Writes what is new. A full cache or disk ends the writing with a warning."""
        data, self._unsaved, self._saved_at = "".join(self._unsaved).encode(), [], time.monotonic()
        if not (data and self._path and self._cache_dir):
            return
        mx.synchronize()  # Metal may report a failure only after the values have been read
        try:
            make_cache_folder(self._cache_dir, FOLDER_NAME, len(data))
            if not self._has_room:
                _make_room(self._path, self._capacity)
                self._has_room = True
            with self._path.open("ab", buffering=0) as file:
                if file.tell() + len(data) > self._capacity / 2:
                    raise OSError("it is full; raise --cache-size-gb")
                file.write(data)
        except OSError as error:
            warn(f"The cache of answers {self._path.parent} takes no more ({error}). Later commands answer again.")
            self._path = None

    def remove(self) -> None:
        if self._path:
            with suppress(OSError):
                self._path.unlink()


OpenStore = Callable[[], AbstractContextManager[AnswerStore]]  # opens the store of a model's weights as they are now


def _make_room(own: Path, capacity: float) -> None:
    """Leaves half of the capacity to one file, by removing the least recently used of the others.

    That file starts afresh if it is nearly full itself, or it would never take another result.
    """
    stats = {}
    for file in own.parent.glob("[!.]*.txt"):
        with suppress(FileNotFoundError):  # another run shares the folder
            stats[file] = file.stat()
    if own in stats and stats.pop(own).st_size > 0.4 * capacity:
        own.unlink(missing_ok=True)
    used = 0
    for file in sorted(stats, key=lambda file: stats[file].st_mtime, reverse=True):
        used += max(stats[file].st_size, 4096)  # a file takes a whole block
        if used > capacity / 2:
            file.unlink(missing_ok=True)


def base_store(spec: ModelSpec, config: TrainConfig) -> AnswerStore:
    """Opens the store that a base model has once it is loaded. It needs no weights."""
    return AnswerStore(config, digest_of(_environment(), spec.base_stamp()))


def is_as_stored(model: LoadedModel) -> bool:
    """Tells whether a model is wholly known from its base's files, its trained tensors and this package's code."""
    spec = model.spec
    return FAMILIES.is_built_in(spec.pretrained.family) and model.origin.stamp == spec.base_stamp()


@contextmanager
def opened_stores(model: LoadedModel, config: TrainConfig, variants: Sequence[str]) -> Iterator[list[AnswerStore]]:
    """Yields the store of each variant, "base" or "tuned", for as long as no weight changes.

    No digest can cover what a user's own code does to a network. The stores of such a model only let work that was
    interrupted continue, and are removed when it ends.
    """
    is_known = is_as_stored(model)
    if not config.cache:
        stores = [AnswerStore() for _ in variants]
    elif is_known:
        stores = [
            AnswerStore(config, digest_of(_environment(), model.origin.stamp, _tuning_digest(model)))
            if variant == "tuned" and model.spec.tuning
            else base_store(model.spec, config)
            for variant in variants
        ]
    else:
        facts = _environment(), model.spec.base_stamp(), model.digest()
        stores = [AnswerStore(config, digest_of(*facts, variant)) for variant in variants]
    try:
        yield stores
    except RuntimeError:  # which is how the device fails, so the last results may be wrong
        stores = []
        raise
    finally:
        for store in stores:
            store.save()
    for store in () if is_known else stores:
        store.remove()


@contextmanager
def lasting_store(model: LoadedModel, config: TrainConfig) -> Iterator[AnswerStore]:
    """Yields a model's own store if its results can outlast this work, and else one in memory."""
    with opened_stores(model, config, ["tuned"]) if is_as_stored(model) else nullcontext([AnswerStore()]) as (store,):
        yield store


def in_memory() -> AbstractContextManager[AnswerStore]:
    return nullcontext(AnswerStore())


def digest_of(*facts: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(facts).encode())


def _tuning_digest(model: LoadedModel) -> str:
    """Digests all that a tuned model has beside its base: trained tensors, adapters' scales, a probe and QAT."""
    network, tuning = model.engine.network, model.spec.tuning
    whole = tuple(f"{path}." for path in tuning.whole) if tuning else ()
    tensors = {name: x for name, x in tree_flatten(network.parameters()) if f"{name}.".startswith(whole)}
    tensors = dict(sorted((tensors | trained_tensors(network)).items()))
    scales = [float(adapter.scale) for adapter in adapters(network).values()]
    return digest_of(
        list(tensors), scales, recipe_of(network), digest_arrays([*tensors.values(), *(network.probe or ())])
    )


def _environment() -> tuple[object, ...]:
    return _software(), device.name(), os.environ.get("MLX_ENABLE_TF32")


@cache
def _software() -> str:
    """Digests the libraries' versions and this package's source, which in a Git clone changes under one version."""
    versions = {}
    for name in _LIBRARIES:
        with suppress(PackageNotFoundError):  # av is optional
            versions[name] = version(name)
    files = sorted(Path(__file__).parents[1].rglob("[!.]*.py"))
    return digest_of(versions, [xxhash.xxh3_64_intdigest(file.read_bytes()) for file in files])

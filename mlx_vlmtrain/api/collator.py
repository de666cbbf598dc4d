"""Rows to batches, for people who write their own loop."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ..config import DEFAULT_CACHE_SIZE_GB, StrPath
from ..data.collate import Batch, pack
from ..data.prepare import prepare_all
from ..data.readers import ReadOptions, read
from ..models.feature_store import open_store
from ..models.features import Features
from ..system.console import counted, warn
from ..system.files import default_cache_dir
from .model import Model


class Collator:
    """Call it with rows in any layout that `Trainer` reads. It keeps to the model's budgets."""

    def __init__(
        self, model: Model, *, image_root: StrPath | None = None, cache: bool = True, cache_dir: StrPath | None = None
    ) -> None:
        self._model = model
        self._options = ReadOptions(system=model._record.system, image_root=Path(image_root) if image_root else None)
        self._cache_dir = Path(cache_dir or default_cache_dir()).expanduser() if cache else None
        self._features: Features | None = None

    def __call__(self, rows: Iterable[Mapping[str, Any]]) -> Batch:
        model = self._model
        prepared = prepare_all(read(list(rows), self._options), model._encoder, self._cache_dir)
        if dropped := prepared.changes["dropped_exchanges"]:
            warn(f"Dropped {counted(dropped, 'exchange')} to fit {model._encoder.max_seq_length} tokens.")
        cut = model.network.frozen_cut()
        if self._features is None or self._features.cut != cut:
            store = open_store(self._cache_dir, DEFAULT_CACHE_SIZE_GB)
            self._features = Features(model._pretrained, model.network, cut, store)
        sequences = [sequence for example in prepared.examples for sequence in example.sequences]
        return self._features.batch(pack(sequences, model._encoder.imaging))

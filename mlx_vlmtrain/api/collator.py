"""Makes batches of rows, for people who write their own loop."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from ..arguments import checked_call
from ..config import StrPath, TrainConfig, as_config, cache_folder
from ..data.collate import Batch
from ..ingest import Purpose, read
from ..models.feature_store import open_store
from ..objectives import objective_named
from ..preprocessing.loading import read_as_trained
from ..preprocessing.prepare import prepare_all
from ..system.console import counted, warn
from .model import Model, loaded_of


class Collator:
    """Turns rows, in any layout that `Trainer` reads, into a `Batch` that keeps to the model's budgets.

    Rows are read as the model's adapter read its own, except where `config` differs. A preference pair gives two
    sequences: the chosen, then the rejected.
    """

    @checked_call
    def __init__(
        self,
        model: Model,
        config: TrainConfig | Mapping[str, Any] | None = None,
        *,
        image_root: StrPath | None = None,
        cache: bool = True,
        cache_dir: StrPath | None = None,
    ) -> None:
        self._model, config = loaded_of(model), as_config(config)
        self._config = replace(
            config,
            image_root=image_root or config.image_root,
            cache=bool(cache) and config.cache,
            cache_dir=cache_dir or config.cache_dir,
        )
        self._engine = self._model.engine.for_training(open_store(self._config))
        self._expects_pairs = objective_named(config.algorithm).needs_pairs
        self._warned: set[str] = set()

    def __call__(self, rows: Iterable[Mapping[str, Any]]) -> Batch:
        spec = self._model.spec
        options = replace(read_as_trained(spec.metadata, self._config), purpose=Purpose.COLLATE)
        source = read([rows] if isinstance(rows, Mapping) else rows, options)
        prepared = prepare_all(source, spec.example_builder, cache_folder(self._config))
        for warning in source.unused_inputs.warnings():
            if warning not in self._warned:
                self._warned.add(warning)
                warn(warning)
        if dropped := prepared.changes["dropped_exchanges"]:
            warn(f"Dropped {counted(dropped, 'exchange')} to fit {spec.example_builder.max_seq_length} tokens.")
        if not (self._expects_pairs or options.wants_pairs) and any(row.rejected for row in source.rows):
            warn("Each pair gives two sequences, so the mean of their losses would train the rejected answer too.")
            self._expects_pairs = True
        return self._engine.batch(self._engine.pack(prepared.examples, share_prefixes=False))

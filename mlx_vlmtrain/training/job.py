"""Everything that is decided before the first update. It needs no weights, and `check` is this and no more."""

import copy
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import xxhash

from ..adapters.adapter_file import Record, find_adapter
from ..adapters.adapter_loading import SavedAdapter, apply_adapter, read_adapter
from ..adapters.tuning import Tuning, apply_tuning, materialize
from ..api.model import Model, base_of, record_of, tuning_from
from ..cli.flags import command_line
from ..config import StrPath, TrainConfig, cache_folder, changed_settings, result_settings
from ..data.example import examples_digest
from ..data.plan import Plan
from ..data.splits import load_splits
from ..errors import InputError
from ..models.network import Network
from ..models.pretrained.pretrained import Pretrained
from ..models.pretrained.weights import load_network, outline
from ..options import flag
from ..system.console import warn
from .memory.footprint import Footprint
from .memory.planning import MemoryPlan
from .objectives.objective import OBJECTIVES
from .objectives.reference import OtherReference
from .objectives.terms import LossTerm, Terms
from .schedule import Schedule

_INHERITED = ("quantization_bits", "dtype", "max_image_tokens", "max_seq_length", "system")
_SAMPLE_BYTES = 2**16


class Setup:
    def __init__(
        self, model: StrPath | None, data: Any, val_data: Any, config: TrainConfig, terms: Sequence[LossTerm] = ()
    ) -> None:
        files = find_adapter(config.adapter_path) if config.adapter_path else None
        saved = files.record if files else Record()
        self.pretrained = base_of(model, saved)
        # What an adapter was trained with holds, unless the user says otherwise.
        inherited = {name: getattr(saved, name) for name in _INHERITED}
        given = changed_settings(config)
        self.config = config = replace(config, **{k: v for k, v in inherited.items() if v and k not in given})
        self.pretrained.gpu_dtype = config.dtype
        self.encoder = self.pretrained.encoder(config.max_seq_length, config.max_image_tokens)

        network = outline(self.pretrained, config.quantization_bits)
        self.start = read_adapter(files, self.pretrained, network) if files else None
        self.tuning = self._choose_tuning(network)
        self._tune(network)

        self.splits = load_splits(data, val_data, self.encoder, config, cache_folder(config))
        self.train, self.validation = self.splits.train, self.splits.validation
        if config.early_stopping and not self.validation:
            raise InputError("--early-stopping needs validation rows. Give --val-data or --val-fraction.")
        self.objective = OBJECTIVES[config.algorithm](config.beta)
        self.terms = Terms(terms)
        # On copies, since the terms themselves may hold another run's training until this one starts.
        trial_terms = Terms(copy.deepcopy(terms))
        trial_terms.build(self.pretrained.config.text_config.hidden_size, config.seed)
        for term, count in zip(terms, trial_terms.counts(self.train)):
            if not count:
                warn(f"{type(term).__name__} applies to no training row. It reads the columns {list(term.fields)}.")
        self.plan = Plan(self.train, config.batch_size, config.seed, config.group_by_image)
        self.total_steps = config.iters or config.epochs * self.plan.updates_per_epoch
        self.schedule = Schedule(config, self.tuning.kind, self.total_steps)
        everything, footprint = [*self.train, *self.validation], Footprint(network, bool(config.lora_dropout))
        self.memory = MemoryPlan(footprint, self.pretrained.imaging, everything, config, all_slots=bool(terms))
        self.other_reference = None
        if config.reference_model:
            self.other_reference = OtherReference.prepare(config, self.pretrained, everything, footprint.resident)

        self.identity = {
            "model": _weights_digest(self.pretrained),
            "reference model": self.other_reference and _weights_digest(self.other_reference.pretrained),
            "loss terms": _digest(trial_terms.describe(everything)) if terms else None,
            "model settings": _digest(self.pretrained.raw_config, self.pretrained.image_settings.values),
            "starting adapter": files and _sample_digest([files.weights_file]),
            "training data": examples_digest(self.train),
            "validation data": examples_digest(self.validation),
            **result_settings(config),
        }
        data_name = str(data) if isinstance(data, str | Path) else None
        self.command = command_line(str(model or self.pretrained.name), data_name, config)
        names = [Path(self.pretrained.name).name, Path(data_name or "rows").stem, _digest(self.identity)[:8]]
        default = Path("runs") / re.sub(r"[^\w.]+", "-", "-".join(names).lower())
        self.output_path = Path(config.output_path or default).expanduser()

    def load_model(self) -> Model:
        """As it is before the first update. Fresh and resumed runs both start here, so they train the same tensors."""
        config = self.config
        network = load_network(self.pretrained, config.quantization_bits)
        self._tune(network)
        materialize(network)
        record = record_of(
            self.pretrained, config.quantization_bits, config.max_image_tokens, config.max_seq_length, config.system
        )
        self.start_terms(self.start.files.config_file.parent if self.start else None)
        return Model(self.pretrained, network, record, self.tuning, self.terms)

    def start_terms(self, adapter_folder: Path | None) -> None:
        self.terms.build(self.pretrained.config.text_config.hidden_size, self.config.seed)
        if adapter_folder:
            self.terms.load(adapter_folder)

    def _tune(self, network: Network) -> None:
        if self.start:
            apply_adapter(self.start, self.pretrained, network, self.tuning, self.config.seed)
        else:
            apply_tuning(network, self.tuning, self.config.seed)

    def _choose_tuning(self, network: Network) -> Tuning:
        if self.start is None:
            return tuning_from(self.config, self.pretrained, network)
        saved = self.start.tuning
        _refuse_conflicts(self.config, self.start)
        asked = tuning_from(replace(self.config, train_type=saved.kind), self.pretrained, network)
        added = [path for path in asked.adapted if self.config.target_modules or path.startswith("tower.")]
        return replace(
            saved,
            dropout=self.config.lora_dropout,
            adapted=tuple(sorted({*saved.adapted, *added})),
            whole=tuple(sorted({*saved.whole, *asked.whole})),
        )


def _refuse_conflicts(config: TrainConfig, start: SavedAdapter) -> None:
    saved, given = start.tuning, changed_settings(config)
    for name, value in (
        ("train_type", saved.kind),
        ("lora_rank", saved.rank),
        ("lora_alpha", saved.scale * saved.rank),
    ):
        if given.get(name, value) != value:
            raise InputError(
                f"{flag(name)} is {given[name]}, but the adapter {start.files.config_file} has {value}. Drop the flag."
            )


def _digest(*values: Any) -> str:
    return xxhash.xxh3_64_hexdigest(repr(values).encode())


def _weights_digest(pretrained: Pretrained) -> str:
    return pretrained.revision or _sample_digest(sorted(pretrained.folder.glob("*.safetensors")))


def _sample_digest(files: Iterable[Path]) -> str:
    """Of pieces spread over each file: enough to tell weights apart without reading gigabytes."""
    digest = xxhash.xxh3_64()
    for file in files:
        size = file.stat().st_size
        with file.open("rb") as stream:
            for offset in range(0, size, max(size // 256, _SAMPLE_BYTES)):
                stream.seek(offset)
                digest.update(stream.read(_SAMPLE_BYTES))
    return digest.hexdigest()

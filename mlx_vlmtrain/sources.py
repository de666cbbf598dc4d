"""This module defines `DataSource`, which is one of several datasets in a run, with settings of its own."""

import json
import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from pathlib import Path
from typing import Any

from .arguments import checked_call, suggestion
from .config import StrPath, TrainConfig
from .errors import InputError

MAX_WEIGHT = 1000
_OTHER_NAMES = {"path": "data", "dataset": "data", "hf_dataset_config": "subset", "train_split": "split"}


@dataclass(frozen=True)
class DataSource:
    """Gives one dataset of a mix its own weight and settings.

    `data` is anything that `Trainer` takes as data. In an epoch, each of its rows is seen `weight` times, which may be
    a fraction. The other settings are those of TrainConfig, and hold for this source in place of the run's.
    """

    data: Any
    _: KW_ONLY
    name: str | None = None
    weight: float = 1.0
    val_data: StrPath | None = None
    prompt: str | None = None
    system: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    box_format: str | None = None
    box_frame: str | None = None
    ignore: Sequence[str] = ()
    list_answers: str | None = None
    blank_images: str | None = None
    first_option: int | None = None
    image_root: StrPath | None = None
    encoding: str | None = None
    subset: str | None = None
    split: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.weight, bool) or not (math.isfinite(self.weight) and 0 < self.weight <= MAX_WEIGHT):
            raise InputError(f"A source's weight must be above 0 and at most {MAX_WEIGHT}, not {self.weight!r}.")
        own = {spec.name: getattr(self, spec.name) for spec in fields(TrainConfig) if spec.name in vars(self)}
        checked = TrainConfig(**own)
        for name in own:
            object.__setattr__(self, name, getattr(checked, name))


DataSource.__init__ = checked_call(DataSource.__init__, "DataSource")  # type: ignore[method-assign]


def own_settings(source: DataSource) -> dict[str, Any]:
    """Returns the settings of a source that differ from their defaults."""
    defaults = vars(DataSource(None))
    return {name: value for name, value in vars(source).items() if name != "data" and value != defaults[name]}


def as_sources(data: Any) -> list[DataSource]:
    """Returns a source for each item of a list of paths or sources. Any other data, such as rows, is one source."""
    items = data if isinstance(data, list | tuple) and data else [data]
    if not all(isinstance(item, DataSource | str | os.PathLike) for item in items):
        if any(isinstance(item, DataSource) for item in items):
            raise InputError("The data is a list of both sources and rows. Put the rows in a DataSource of their own.")
        return [DataSource(data)]
    return [item if isinstance(item, DataSource) else DataSource(item) for item in items]


def source_names(sources: Sequence[DataSource]) -> list[str]:
    """Returns for each source the shortest name that tells it from the others."""
    paths = [os.fsdecode(item.data) if _is_path(item.data) else "the data" for item in sources]
    choices = [
        [item.name or Path(os.path.abspath(path)).name, item.name or path, f"{item.name or path} {number}"]
        for number, (item, path) in enumerate(zip(sources, paths), 1)
    ]
    counts = [Counter(names) for names in zip(*choices)]
    return [next(name for name, count in zip(names, counts) if count[name] == 1) for names in choices]


def source_from(item: Any, where: str) -> DataSource:
    """Builds a source from a path, or from the keys that a YAML file gives."""
    if isinstance(item, str):
        return DataSource(item)
    if not isinstance(item, dict):
        raise InputError(f"{where} must be text, or a list of sources that each have a `path`, not {item!r}.")
    keys = (str(key).replace("-", "_") for key in item)
    values = {_OTHER_NAMES.get(key, key): value for key, value in zip(keys, item.values()) if value is not None}
    known = ["path", *(spec.name for spec in fields(DataSource))]
    for key in values.keys() - known:
        hint = suggestion(key, known) or f"A source takes {', '.join(name for name in known if name != 'data')}."
        raise InputError(f"{where}: a source has the unknown key {key!r}. {hint}")
    if not isinstance(values.get("data"), str):
        raise InputError(f"{where}: the source {item!r} has no `path`. Give it a file, a folder or a hub dataset.")
    try:
        return DataSource(**values)
    except InputError as error:
        raise InputError(f"{where}: {values['data']}: {error}") from None


def written_sources(sources: Sequence[DataSource]) -> list[dict[str, Any]]:
    """Returns the sources as JSON values, or an empty list if any of them is rows in memory."""
    if not all(_is_path(source.data) for source in sources):
        return []
    return [{"data": os.fsdecode(source.data), **own_settings(source)} for source in sources]


def as_word(written: Mapping[str, Any]) -> str:
    """Returns one of `written_sources` as --data takes it on the command line."""
    return written["data"] if len(written) == 1 else json.dumps(written, ensure_ascii=False)


def _is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)

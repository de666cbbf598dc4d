"""Reads rows that are Python objects: dicts, a DataFrame, a Dataset, Arrow batches, or a dict of such splits."""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from ..errors import InputError
from .columns import KNOWN, plain
from .source import ClassNames, Reading, Table, numbered
from .splits import WHOLE, Splits
from .values import SpelledNumber

BATCH_ROWS = 16  # few, since each row may hold photos


def object_splits(data: Any) -> Splits:
    by_split = data if isinstance(data, Mapping) else {WHOLE: data}
    if any(plain(key) in KNOWN for key in by_split):
        raise InputError("The data is a single dict of columns. Fix: give a list with a dict for each row.")
    return {str(split): partial(_tables, rows, str(split)) for split, rows in by_split.items()}


def _tables(rows: Any, split: str, reading: Reading) -> list[Table]:
    # Whoever holds a Dataset or a DataFrame has imported its library already.
    datasets, pandas = sys.modules.get("datasets"), sys.modules.get("pandas")
    if datasets and isinstance(rows, datasets.Dataset):
        if rows.format["type"] == "custom":  # set_transform makes the rows
            return [Table(numbered(rows, split))]
        encoded = batch_rows(rows.with_format("arrow").iter(BATCH_ROWS), rows.features)
        return [Table(numbered(encoded, split), uniform=True, class_names=class_names(rows.features))]
    if pandas and isinstance(rows, pandas.DataFrame):
        return [Table(numbered(rows.to_dict("records"), split), is_sheet=True)]
    if isinstance(rows, str | bytes | Mapping) or not (isinstance(rows, Iterable) or hasattr(rows, "__getitem__")):
        raise InputError(
            f"Data of type {type(rows).__name__} cannot be read. "
            "Fix: give a path, a hub id, a list of dicts or a datasets.Dataset."
        )
    features = getattr(rows, "features", None)  # a datasets.IterableDataset has them
    if datasets and isinstance(rows, datasets.IterableDataset) and re.search(r"\b(Video|Pdf)\(", repr(features)):
        rows = rows.decode(False)  # its decoders need other packages, and do not give the file
    return [Table(numbered(rows, split), class_names=class_names(features))]


def class_names(feature: Any, column: str = "") -> ClassNames:
    """Returns the names of each ClassLabel in a `datasets.Features`, by column or by `column.key`."""
    if isinstance(feature, Mapping):
        found: ClassNames = {}
        for key, inner in feature.items():
            found |= class_names(inner, f"{column}.{key}" if column else key)
        return found
    if hasattr(feature, "feature"):  # a list
        return class_names(feature.feature, column)
    return {column: list(map(str, feature.names))} if getattr(feature, "names", None) else {}


def batch_rows(batches: Iterable[Any], features: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields the rows of Arrow batches as dicts, with their images still encoded."""
    with_json = {name: feature for name, feature in features.items() if "Json(" in repr(feature)}
    for batch in batches:
        for start in range(0, batch.num_rows, BATCH_ROWS):
            for row in batch.slice(start, BATCH_ROWS).to_pylist():
                yield row | {name: _decode_json(row[name], with_json[name]) for name in with_json if name in row}


def _decode_json(value: Any, feature: Any) -> Any:
    """Decodes the cells that `datasets` stores as JSON text. Its own decoding makes 0.30000000000000004 of 0.3."""
    if isinstance(value, list):
        return [_decode_json(item, getattr(feature, "feature", None)) for item in value]
    if isinstance(value, dict) and isinstance(feature, Mapping):
        return {key: _decode_json(item, feature.get(key)) for key, item in value.items()}
    if isinstance(value, str) and type(feature).__name__ == "Json":
        with suppress(ValueError, RecursionError):  # plain text is stored as it is
            return json.loads(value, parse_float=SpelledNumber)
    return value

"""Rows that the caller holds: an iterable of dicts, a DataFrame, a Dataset, or a dict of these by split."""

import re
import sys
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from ...errors import InputError
from ..columns import KNOWN, plain
from ..source import Reading, Table, numbered
from ..splits import WHOLE, Splits
from . import arrow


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
        encoded = arrow.batch_rows(rows.with_format("arrow").iter(arrow.BATCH_ROWS), rows.features)
        return [Table(numbered(encoded, split), uniform=True, class_names=arrow.class_names(rows.features))]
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
    return [Table(numbered(rows, split), class_names=arrow.class_names(features))]

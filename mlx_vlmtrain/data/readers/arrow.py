"""Parquet files, Arrow files and `datasets` objects, read in small batches with their images still encoded."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ...errors import InputError
from .. import limits
from .source import Record, Table

_BATCH_ROWS = 16  # of photos, perhaps


def arrow_file_table(path: Path, name: str, *, parquet: bool) -> Table:
    class_names: dict[str, list[str]] = {}

    def records() -> Iterator[Record]:
        import pyarrow as pa

        try:
            with pa.OSFile(str(path)) as file:
                schema, batches = _parquet(file, name) if parquet else _ipc(file)
                features = _features(schema)
                class_names.update(_class_names(features))
                yield from _numbered(_rows(batches, features), f"{name} ")
        except InputError:
            raise
        except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
            raise InputError(f"{path} is damaged ({str(error).strip()}). Fix: write or download it again.") from error

    return Table(records(), path.parent, uniform=True, class_names=class_names)


def _parquet(file: Any, name: str) -> tuple[Any, Iterable[Any]]:
    import pyarrow.parquet as pq

    reader = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    largest = 1
    for index in range(reader.num_row_groups):
        group = reader.metadata.row_group(index)
        rows = max(group.num_rows, 1)
        largest = max(largest, group.total_byte_size // rows)
        most_values = max((group.column(i).num_values for i in range(group.num_columns)), default=0)
        if largest > limits.MAX_PACKED_ROW_BYTES or most_values // rows > limits.MAX_ROW_VALUES:
            raise InputError(
                f"{name} has rows over the limit of {limits.MAX_PACKED_ROW_BYTES // limits.MB} MB or "
                f"{limits.MAX_ROW_VALUES:,} values. Fix: split them, and keep images in files."
            )
    batch_rows = max(1, min(_BATCH_ROWS, 32 * limits.MB // largest))
    return reader.schema_arrow, reader.iter_batches(batch_rows, use_threads=False)


def _ipc(file: Any) -> tuple[Any, Iterable[Any]]:
    import pyarrow as pa

    is_stream = file.read(6) != b"ARROW1"
    file.seek(0)
    if is_stream:
        reader = pa.ipc.open_stream(file)
        return reader.schema, reader
    reader = pa.ipc.open_file(file)
    return reader.schema, map(reader.get_batch, range(reader.num_record_batches))


def dataset_table(dataset: Any, prefix: str = "") -> Table:
    """A datasets.Dataset."""
    features = dataset.features.to_dict()
    if dataset.format["type"] == "custom":  # set_transform makes the rows
        return Table(_numbered(dataset, prefix))
    batches = dataset.with_format("arrow").iter(_BATCH_ROWS)
    return Table(_numbered(_rows(batches, features), prefix), uniform=True, class_names=_class_names(features))


def iterable_table(rows: Iterable[Any], prefix: str = "") -> Table:
    features = getattr(rows, "features", None)  # a datasets.IterableDataset has them
    names = _class_names(features.to_dict()) if features is not None and hasattr(features, "to_dict") else {}
    return Table(_numbered(rows, prefix), class_names=names)


def _numbered(rows: Iterable[Any], prefix: str) -> Iterator[Record]:
    return ((f"{prefix}row {number}", row) for number, row in enumerate(rows, 1))


def _rows(batches: Iterable[Any], features: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    with_json = {name: feature for name, feature in features.items() if "'Json'" in repr(feature)}
    for batch in batches:
        for start in range(0, batch.num_rows, _BATCH_ROWS):
            for row in batch.slice(start, _BATCH_ROWS).to_pylist():
                yield row | {name: _decode_json(row[name], with_json[name]) for name in with_json if name in row}


def _decode_json(value: Any, feature: Any) -> Any:
    """`datasets` stores values of mixed type, such as content that is a string or a list, as JSON text."""
    if isinstance(feature, list) and feature:
        feature = {"feature": feature[0]}
    if not isinstance(feature, dict):
        return value
    if isinstance(value, str) and feature.get("_type") == "Json":
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            return value  # plain text is stored as it is
    if isinstance(value, list):
        return [_decode_json(item, feature.get("feature")) for item in value]
    if isinstance(value, dict):
        return {key: _decode_json(item, feature.get(key)) for key, item in value.items()}
    return value


def _features(schema: Any) -> dict[str, Any]:
    try:
        return dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    except (TypeError, KeyError):  # not written by `datasets`
        return {}


def _class_names(features: Mapping[str, Any]) -> dict[str, list[str]]:
    found = {}
    for column, feature in features.items():
        feature = feature[0] if isinstance(feature, list) and feature else feature
        feature = feature.get("feature", feature) if isinstance(feature, dict) else None
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and feature.get("names"):
            found[column] = feature["names"]
        elif isinstance(feature, dict) and "_type" not in feature:  # a struct, such as `objects`
            found |= {f"{column}.{key}": names for key, names in _class_names(feature).items()}
    return found

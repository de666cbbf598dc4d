"""Reads Parquet and Arrow files, in small batches and with their images still encoded."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from ...errors import InputError
from ...system import limits
from ..in_memory import BATCH_ROWS, batch_rows, class_names
from ..source import Record, numbered
from .data_file import DataFile, FileFormat

_NEEDED = re.compile("'(ClassLabel|Json)'")


def _read(file: DataFile) -> Iterator[Record] | None:
    is_marked = file.start.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"))
    suffix = file.path.suffix.lower()
    if suffix in FORMAT.suffixes and not is_marked and not file.start.startswith((b"{", b"[")):
        raise InputError(f"{file.path} is not a {suffix[1:].title()} file. Fix: write or download it again.")
    return _records(file) if is_marked else None


def _records(file: DataFile) -> Iterator[Record]:
    """Yields the rows through pyarrow. `datasets` would copy the file to its cache, and decode batches of any size."""
    import pyarrow as pa

    try:
        with pa.OSFile(str(file.path)) as stream:
            schema, batches = _parquet(stream, file.name) if file.start.startswith(b"PAR1") else _ipc(stream)
            features = _features(schema)
            file.class_names.update(class_names(features))
            yield from numbered(batch_rows(batches, features), file.name)
    except InputError:
        raise
    except (pa.ArrowException, OSError, TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{file.path} is damaged ({str(error).strip()}). Fix: write or download it again.") from error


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
    rows_at_once = max(1, min(BATCH_ROWS, 32 * limits.MB // largest))
    return reader.schema_arrow, reader.iter_batches(rows_at_once, use_threads=False)


def _ipc(file: Any) -> tuple[Any, Iterable[Any]]:
    import pyarrow as pa

    is_stream = file.read(6) != b"ARROW1"
    file.seek(0)
    if is_stream:
        reader = pa.ipc.open_stream(file)
        return reader.schema, reader
    reader = pa.ipc.open_file(file)
    return reader.schema, map(reader.get_batch, range(reader.num_record_batches))


def _features(schema: Any) -> Any:
    """Returns the features that change how a cell is read. `datasets` is slow to import, and fails on new types."""
    info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
    needed = {name: kind for name, kind in (info.get("features") or {}).items() if _NEEDED.search(repr(kind))}
    if not needed:
        return {}
    from datasets import Features

    return Features.from_dict(needed)  # from_arrow_schema forgets the names of a class column that was cast


FORMAT = FileFormat(_read, (".parquet", ".arrow"), embeds_images=True)

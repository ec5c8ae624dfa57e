"""Writes a job's rows as a Parquet file, and reads them back to resume it, a few megabytes at a time."""

import json
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tripod.jobs.journal import Journal
from tripod.jobs.layout import Layout, Row

_TYPES = {
    **dict.fromkeys(("rank", "index", "frame"), pa.int32()),
    "score": pa.float32(),
    "fallback": pa.bool_(),
    "region": pa.list_(pa.int32()),
    "seconds": pa.float64(),
    # With a fixed size, the file of an empty shard could not have the schema of the others.
    "embedding": pa.list_(pa.float32()),
}
_ORIGIN_KEY = b"tripod.origin"
_ROW_GROUP_BYTES = 8 << 20
_ROWS_READ = 256


def _schema(layout: Layout) -> pa.Schema:
    return pa.schema([(column, _TYPES.get(column, pa.string())) for column in layout.columns()])


def pack(journal: Journal, path: Path, layout: Layout) -> None:
    """Write a journal's rows to `path`. Embeddings have no columns for their model, so the file's metadata names it."""
    schema, batches, held_bytes = _schema(layout), [], 0
    with path.open("wb") as file, pq.ParquetWriter(file, schema) as writer:
        for rows in journal.batches():
            batches.append(pa.RecordBatch.from_pylist(rows, schema))
            if (held_bytes := held_bytes + batches[-1].nbytes) >= _ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(batches))
                batches, held_bytes = [], 0
        if batches:
            writer.write_table(pa.Table.from_batches(batches))
        if layout.embed:
            writer.add_key_value_metadata({_ORIGIN_KEY: json.dumps(journal.origin)})


def unpack(path: Path, layout: Layout) -> Iterator[Row]:
    """Yield the rows that `pack` wrote. Raises `ValueError` for any other file."""
    try:
        with path.open("rb") as opened, pq.ParquetFile(opened, pre_buffer=False) as file:
            if not file.schema_arrow.equals(_schema(layout)):
                raise ValueError("its columns differ")
            origin = json.loads((file.metadata.metadata or {}).get(_ORIGIN_KEY, "{}"))
            for batch in file.iter_batches(_ROWS_READ, use_threads=False):
                for row in batch.to_pylist():
                    yield {key: value for key, value in row.items() if value is not None} | origin
    except pa.ArrowException as error:
        raise ValueError("it is no Parquet file, or is damaged") from error

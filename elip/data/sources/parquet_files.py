"""Access to Parquet files, and to the image bytes in their columns."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from elip.errors import ElipError, first_line

PARQUET_BATCH = 128
"""Rows held at a time, small because a row may hold a photo."""


@contextmanager
def parquet_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except pa.ArrowException as error:
        raise ElipError(
            f"{path} is not a whole Parquet file: {first_line(error)} Download or write it again."
        ) from error


def open_parquet(path: Path | str) -> pq.ParquetFile:
    # Without a buffer size, Arrow loads a row group's whole column, which may be gigabytes of photos.
    return pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)


def holds_bytes(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0 and holds_bytes(kind.field("bytes").type)
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def image_bytes(column: pa.Array) -> pa.Array:
    return pc.struct_field(column, "bytes") if pa.types.is_struct(column.type) else column

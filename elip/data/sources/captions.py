"""A source's captions in batches, for pools too large to be handled row by row. No image is opened."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from elip.data.options import ForCaptions, ForUrlSubset, SourceOptions
from elip.data.sources.cells import MAX_CAPTION_CHARACTERS, captions_in
from elip.data.sources.columns import Columns
from elip.data.sources.delimited import find_layout, read_delimited, read_records
from elip.data.sources.folders import shard_splits, sort_files
from elip.data.sources.listing import visible_files
from elip.data.sources.parquet import parquet_columns, read_parquet
from elip.data.sources.parquet_files import open_parquet, parquet_errors
from elip.data.sources.reader import Source, as_list, find_sources, read_source, reader_of
from elip.data.sources.reading import Reading
from elip.data.sources.rows import is_parquet
from elip.storage.paths import is_dir
from elip.text import printable

CAPTIONS_PER_BATCH = 32_768
_SCHEMA = pa.schema({"caption": pa.large_string(), "image": pa.large_string()})


def read_captions(
    sources: Source | Sequence[Source], options: SourceOptions | None = None, *, to_download: bool = False
) -> Iterator[pa.RecordBatch]:
    """Batches with the column `caption`. `to_download` adds `image`, and leaves out the test split."""
    options, reading = (ForUrlSubset if to_download else ForCaptions).like(options), Reading()
    schema = _SCHEMA if to_download else _SCHEMA.remove(1)
    for path, split in _files(find_sources(sources, options), reading):
        if to_download and split == "test" and options.split_column != "":
            reading.skip("files of the test split", path)
            continue
        for batch in _read(path, options, schema, to_download, reading):
            reading.splits[split] += len(batch)
            yield batch
    reading.report(as_list(sources))


def _files(sources: dict[Path, str], reading: Reading) -> Iterator[tuple[Path, str]]:
    for path, split in sources.items():
        shards = sort_files(visible_files(path))[2] if is_dir(path) else []
        if shards and is_parquet(shards[0]):
            found = shard_splits(path, visible_files(path, reading), shards, reading)
            yield from ((shard, own or split) for shard, own in found)
        else:
            yield path, split


def _read(
    path: Path, options: SourceOptions, schema: pa.Schema, to_download: bool, reading: Reading
) -> Iterator[pa.RecordBatch]:
    def plain_columns(columns: Columns) -> list[str]:
        """The columns that can be read as they are, without looking at each row, or None."""
        if len(columns.captions) != 1 or columns.is_class:
            return []
        if to_download and (columns.split or columns.grade or not columns.image):
            return []
        return [columns.captions[0], columns.image][: len(schema)]

    reader = None if is_dir(path) else reader_of(path, options)
    if reader is read_parquet:
        with parquet_errors(path):
            file = open_parquet(path)
            names = plain_columns(parquet_columns(file, path, options, reading)[0])
            if names and all(file.schema_arrow.field(name).type in (pa.string(), pa.large_string()) for name in names):
                for batch in file.iter_batches(CAPTIONS_PER_BATCH, columns=names, use_threads=False):
                    columns = [batch[name].fill_null("") for name in names]
                    yield _with_lists_opened(pa.record_batch(columns, schema.names).cast(schema), path)
                return
    elif reader is read_delimited:
        layout = find_layout(path, options)
        if places := [layout.names.index(name) for name in plain_columns(layout.columns)]:
            records = (cells for _, cells in read_records(path, options, layout, reading))
            yield from (_with_lists_opened(batch, path) for batch in _in_batches(records, places, schema))
            return
    rows = (row for row in read_source(path, options, reading) if not (to_download and row.split == "test"))
    yield from _in_batches(((printable(row.caption), printable(row.image.file)) for row in rows), [0, 1], schema)


def _with_lists_opened(batch: pa.RecordBatch, path: Path) -> pa.RecordBatch:
    """Only the few cells that may hold a list, or be too long, are looked at one by one."""
    texts = batch["caption"]
    may_be_sequence = pc.or_(
        pc.ends_with(texts, "]"), pc.or_(pc.starts_with(texts, "("), pc.starts_with(texts, "array("))
    )
    is_odd = pc.or_(may_be_sequence, pc.greater(pc.binary_length(texts), MAX_CAPTION_CHARACTERS))
    if not pc.any(is_odd).as_py():
        return batch
    odd = batch.filter(is_odd).to_pylist()
    opened = [row | {"caption": text} for row in odd for text in captions_in(row["caption"], str(path))]
    return pa.concat_batches([batch.filter(pc.invert(is_odd)), pa.RecordBatch.from_pylist(opened, batch.schema)])


def _in_batches(records: Iterable[Sequence[str]], places: list[int], schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    for batch in batched(records, CAPTIONS_PER_BATCH):
        columns = [[record[at] if at < len(record) else "" for record in batch] for at in places[: len(schema)]]
        yield pa.record_batch(columns, schema=schema)

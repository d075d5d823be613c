"""Listing the sources of training data. Shards are listed side by side, and a killed command keeps its lists."""

import json
import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from elip.data.arrays import sample
from elip.data.collection import ROW_SCHEMA, Collection, collection_of, row_batches
from elip.data.options import ForPixels, SourceOptions
from elip.data.sources import Source, as_list, read_rows
from elip.data.sources.folders import shard_splits, sort_files
from elip.data.sources.listing import visible_files
from elip.data.sources.reader import counted_rows, find_sources, no_rows
from elip.data.sources.reading import Reading
from elip.data.sources.rows import is_parquet, is_tar
from elip.data.splits import with_test_folders
from elip.data.work import IN_MEMORY, Arrays, Work, get_file_version
from elip.errors import ElipError
from elip.runtime.progress import log, num_threads
from elip.runtime.workers import workers
from elip.storage.paths import is_dir

MIN_SHARDS_FOR_WORKERS = 4


class Part(NamedTuple):
    source: Path
    path: Path
    """The source itself, or one of its shards."""
    split: str

    @property
    def is_shard(self) -> bool:
        return (is_tar(self.path.name) or is_parquet(self.path.name)) and not is_dir(self.path)


def read_for_training(
    sources: Source | Sequence[Source],
    exclude: Sequence[Source],
    options: SourceOptions,
    seed: int,
    work: Work = IN_MEMORY,
) -> Collection:
    batches = list(_list_sources(sources, options, work))
    if exclude:
        excluded = read_rows(exclude, replace(ForPixels.like(options), split_column=""))
        batches += row_batches(row._replace(split="exclude", caption="") for row in excluded)
    collection = collection_of(batches)
    if options.split_column != "":
        collection = with_test_folders(collection)
    usable = collection.in_split("", "train", "validation")
    if not usable.any():
        raise ElipError(
            f"Every image of {', '.join(map(str, as_list(sources)))} is a test image or excluded. "
            "Give training data, or ignore the source's splits with --split-column ''."
        )
    if unlisted := int(collection.in_split("unlisted").sum()):
        log.warning(f"Left out {unlisted:,} images that none of the split lists names.")
    usable = sample(usable, options.limit, seed)
    # Test images stay, without their captions, so that their copies can be kept out of training.
    return collection if usable.all() else collection.subset(usable | collection.in_split("test", "exclude"), usable)


def find_parts(sources: Source | Sequence[Source], options: SourceOptions, account: Reading) -> list[Part]:
    """Returns the sources, with each directory of shards replaced by its shards."""
    parts = []
    for source, split in find_sources(sources, options).items():
        files = visible_files(source, own := Reading()) if is_dir(source) else []
        if names := sort_files(files)[2]:
            parts += [Part(source, path, stated or split) for path, stated in shard_splits(source, files, names, own)]
            account.add(own)
        else:
            parts.append(Part(source, source, split))
    return parts


def _list_sources(sources: Source | Sequence[Source], options: SourceOptions, work: Work) -> Iterator[pa.RecordBatch]:
    account = Reading()
    parts = find_parts(sources, options, account)
    shards = [part for part in parts if part.is_shard]
    versions = [get_file_version(part.path.stat()) for part in shards]
    threads = num_threads() if len(shards) >= MIN_SHARDS_FOR_WORKERS * work.num_processes and work.folder else 1
    with workers(threads) if threads > 1 else nullcontext(operator.call) as call:
        listed = work.given(shards, versions, options, Path.cwd()).run(
            "Listing shards", "rows", shards, lambda part: call(_list_shard, part, options), threads
        )
    rows: Counter[Path] = Counter()
    for part in parts:
        own = Reading()
        if part.is_shard:
            arrays = next(listed)
            vars(own).update(json.loads(arrays["reading"].tobytes()))
            yield from pa.ipc.open_stream(pa.py_buffer(arrays["rows"])).read_all().to_batches()
        else:
            yield from _list_part(part, options, own)
        account.add(own)
        rows[part.source] += sum(own.splits.values())
    for source in (source for source, count in rows.items() if not count):
        raise no_rows(source)
    account.report(as_list(sources))


def _list_part(part: Part, options: SourceOptions, reading: Reading) -> Iterator[pa.RecordBatch]:
    rows = counted_rows(part.path, part.split, options, reading)
    # Rows that deny a class are dropped, or their images would be reported as lacking a caption. Test rows stay, so
    # that their images are kept out of training.
    return row_batches(row for row in rows if not row.is_negative or row.grade or row.split == "test")


def _list_shard(part: Part, options: SourceOptions) -> Arrays:
    stream, reading = pa.BufferOutputStream(), Reading()
    with pa.ipc.new_stream(stream, ROW_SCHEMA) as writer:
        for batch in _list_part(part, options, reading):
            writer.write_batch(batch)
    stored = {"rows": stream.getvalue(), "reading": json.dumps(vars(reading)).encode()}
    return {name: np.frombuffer(content, np.uint8) for name, content in stored.items()}

"""Distinct images, distinct captions, and which belong together."""

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import batched, repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse
from xxhash import xxh3_128_digest

from elip.data.arrays import links, number_values, one_hot
from elip.data.sources import ImageRef, Row
from elip.errors import ElipError, first_few
from elip.runtime.progress import log
from elip.text import caption_key, normalize_text, printable

ROWS_PER_BATCH = 4096
MAX_PHOTOS_PER_ITEM = 1000
MAX_CAPTIONS_PER_IMAGE = 10_000
SPLIT_ORDER = ("", "train", "unlisted", "validation", "test", "exclude")
"""An image that rows put in several splits goes to the last, so that it cannot leak into training."""

_TEXT, _HASH = pa.large_string(), pa.binary(16)
FILES = pa.dictionary(pa.int32(), pa.large_binary())
ROW_SCHEMA = pa.schema(
    {
        **{"file": FILES, "member": _TEXT, "position": pa.int64(), "size": pa.int32()},
        **dict.fromkeys(("origin", "item"), pa.dictionary(pa.int32(), _TEXT)),
        **{"uid": pa.dictionary(pa.int32(), _TEXT), "split": pa.int8(), "key": _HASH},
        **{"caption": _TEXT, "caption_key": _HASH, "grade": pa.float32()},
    }
)
"""A row takes about 100 bytes beside its caption: a shard's name is stored once, and keys are hashes."""
_NO_CAPTION = xxh3_128_digest(b"")
_NO_MATCH = "No row of the sources is a match. Check --grade-column and --min-grade."


class Judgements(NamedTuple):
    """What a click log, or a table of grades, says beyond which pairs match. Its captions are queries."""

    grades: sparse.csr_array
    """[queries, images]: a match's clicks or grade, or `REJECTED`."""
    splits: np.ndarray
    """[queries], as places in `SPLIT_ORDER`. Judgements are split by query, since all splits search one catalogue."""

    def in_split(self, *splits: str) -> np.ndarray:
        return np.isin(self.splits, [SPLIT_ORDER.index(split) for split in splits])


@dataclass(frozen=True)
class Collection:
    """Held in Arrow and NumPy arrays, since Python objects for millions of rows would not fit."""

    images: pa.Table
    """In the order first seen: the fields of `ImageRef`, `origin`, `item`, `uid` and `split`."""
    captions: pa.Array
    relevance: sparse.csr_array
    """[captions, images], boolean. Many-to-many."""
    judgements: Judgements | None = None

    def __len__(self) -> int:
        return len(self.images)

    def refs(self, images: np.ndarray | None = None) -> Iterator[ImageRef]:
        table = self.images.select(ImageRef._fields)
        for batch in (table if images is None else table.take(images)).to_batches(ROWS_PER_BATCH):
            numbers, places = np.unique(batch["file"].indices, return_inverse=True)
            files = list(map(os.fsdecode, batch["file"].dictionary.take(numbers).to_pylist()))
            rest = batch["member"].to_pylist(), batch["position"].to_numpy().tolist(), batch["size"].to_numpy().tolist()
            yield from map(ImageRef, map(files.__getitem__, places.tolist()), *rest, strict=True)

    def names(self, images: np.ndarray | None = None) -> Iterator[str]:
        return (printable(str(ref)) for ref in self.refs(images))

    def name(self, image: int) -> str:
        return next(self.names(np.array([image])))

    def origin(self, image: int) -> str:
        """The file and row that first named the image."""
        return self.images["origin"][image].as_py() or self.name(image)

    def describe(self, problems: dict[int, str]) -> str:
        """The first few problems, each with its row and image, to end a message with."""
        lines = (f"{self.origin(n)}: {self.name(n) or 'no image'}: {problems[n]}" for n in sorted(problems))
        return first_few(lines, len(problems))

    def in_split(self, *splits: str) -> np.ndarray:
        return np.isin(self.images["split"].to_numpy(), [SPLIT_ORDER.index(split) for split in splits])

    def has_caption(self) -> np.ndarray:
        return np.bincount(self.relevance.indices, minlength=len(self)) > 0

    def items(self) -> np.ndarray:
        """For each image, the first photo of its item, or itself."""
        items = self.images["item"].combine_chunks()
        _, firsts, numbers = np.unique(items.indices, return_index=True, return_inverse=True)
        has_none = pc.equal(items.dictionary, "").to_numpy(zero_copy_only=False)[items.indices]
        return np.where(has_none, np.arange(len(self)), firsts[numbers])

    def subset(self, keep: np.ndarray, captioned: np.ndarray | None = None) -> Collection:
        """The images marked in `keep` with their captions, or with only those of the images in `captioned`."""
        relevance = self.relevance if captioned is None else sparse.csr_array(self.relevance.multiply(captioned))
        relevance = relevance[:, np.flatnonzero(keep)]
        relevance.eliminate_zeros()
        judged = self.judgements and self.judgements._replace(grades=self.judgements.grades[:, np.flatnonzero(keep)])
        return Collection(self.images.filter(keep), self.captions, relevance, judged).with_captions()

    def with_captions(self, keep: np.ndarray | bool = True) -> Collection:
        """All the images, and those of the marked captions that have an image."""
        used = np.flatnonzero((np.diff(self.relevance.indptr) > 0) & keep)
        judged = self.judgements and Judgements(self.judgements.grades[used], self.judgements.splits[used])
        return Collection(self.images, self.captions.take(used), self.relevance[used], judged)


def collect(rows: Iterable[Row], merge_captions: bool = True) -> Collection:
    return collection_of(list(row_batches(rows)), merge_captions)


def row_batches(rows: Iterable[Row]) -> Iterator[pa.RecordBatch]:
    for batch in batched(map(_flatten, rows, repeat(str(Path.cwd())), strict=False), ROWS_PER_BATCH):
        columns = zip(zip(*batch, strict=True), ROW_SCHEMA.types, strict=True)
        arrays = [pa.array(values, getattr(kind, "value_type", kind)).cast(kind) for values, kind in columns]
        yield pa.record_batch(arrays, schema=ROW_SCHEMA)


def collection_of(batches: list[pa.RecordBatch], merge_captions: bool = True) -> Collection:
    """It empties `batches`, so that their memory is freed as it goes."""
    if not batches:
        raise ElipError(_NO_MATCH)
    columns = {name: pa.chunked_array([batch[name] for batch in batches]) for name in ROW_SCHEMA.names}
    batches.clear()
    image_of_row, first_rows = number_values(columns.pop("key"))
    splits = np.zeros(len(first_rows), dtype=np.int8)
    grades, split_of_row = columns.pop("grade").to_numpy(), columns.pop("split").to_numpy()
    is_plain = np.isnan(grades)
    np.maximum.at(splits, image_of_row, split_of_row * is_plain)
    names = *ImageRef._fields, "origin", "item", "uid"
    images = pa.table({name: _take(columns.pop(name), first_rows) for name in names} | {"split": splits})

    captioned = pc.not_equal(columns["caption_key"], pa.scalar(_NO_CAPTION, _HASH)).to_numpy()
    keys = columns.pop("caption_key").filter(captioned)
    caption_of_row, first_rows = number_values(keys) if merge_captions else (np.arange(len(keys)),) * 2
    del keys
    captions = _take(columns.pop("caption"), np.flatnonzero(captioned)[first_rows])
    pa.default_memory_pool().release_unused()
    relevance = links(caption_of_row, image_of_row[captioned], (len(captions), len(images)))
    collection = Collection(images, captions, relevance)
    items = collection.items()
    photos = np.bincount(items)
    # An image gets the captions of all its item's photos. In a click log, a popular one is shown for many more queries.
    counts = np.bincount(
        items[relevance.indices if is_plain.all() else image_of_row[captioned & is_plain]], minlength=1
    )
    if counts.max() > MAX_CAPTIONS_PER_IMAGE:
        raise ElipError(
            f"{collection.origin(int(counts.argmax()))}: {collection.name(int(counts.argmax()))} has {counts.max():,} "
            f"captions, and the limit is {MAX_CAPTIONS_PER_IMAGE:,}. Check the image and item columns, or keep fewer."
        )
    if photos.max() > MAX_PHOTOS_PER_ITEM:
        first = int(photos.argmax())
        raise ElipError(
            f"{collection.origin(first)}: the item '{images['item'][first].as_py()}' has {photos.max():,} photos, "
            f"and the limit is {MAX_PHOTOS_PER_ITEM:,}. Leave the item empty where it is unknown, "
            "or pass --item-column ''."
        )
    if not is_plain.all():
        judged = (np.nan_to_num(grades, nan=1), split_of_row, items[image_of_row])
        return _with_judgements(collection, caption_of_row, *(column[captioned] for column in judged))
    if photos.max() == 1:
        return collection
    # A caption of one photo of an item describes all its photos.
    return Collection(
        images, captions, sparse.csr_array(relevance @ one_hot(items) @ one_hot(items).T).sorted_indices()
    )


def _with_judgements(
    collection: Collection, queries: np.ndarray, grades: np.ndarray, splits: np.ndarray, items: np.ndarray
) -> Collection:
    """Each array has a value for each row. Of the rows that judge one query and one item, the best grade counts."""
    order = np.argsort(-grades, kind="stable")
    best = order[np.unique((queries.astype(np.int64) * len(collection) + items)[order], return_index=True)[1]]
    by_item = sparse.csr_array((grades[best], (queries[best], items[best])), collection.relevance.shape)
    graded = sparse.csr_array(by_item @ one_hot(collection.items()).T).sorted_indices()
    split_of_query = np.zeros(len(collection.captions), np.int8)
    np.maximum.at(split_of_query, queries, splits)
    judged = replace(collection, relevance=graded > 0, judgements=Judgements(graded, split_of_query)).with_captions()
    if not len(judged.captions):
        raise ElipError(_NO_MATCH)
    if unanswered := len(collection.captions) - len(judged.captions):
        log.info(f"Left out {unanswered:,} queries for which no image is a match.")
    return judged


def _take(column: pa.ChunkedArray, rows: np.ndarray) -> pa.Array:
    """`rows` ascend. Each chunk is cut down before they are joined, so that the column is never held three times."""
    starts = np.cumsum([0, *map(len, column.chunks)])
    parts = zip(column.chunks, np.split(rows, rows.searchsorted(starts[1:-1])), starts, strict=False)
    kept = [chunk if len(own) == len(chunk) else chunk.take(own - start) for chunk, own, start in parts]
    del column, parts
    return pa.chunked_array(kept).combine_chunks()


@lru_cache(16)
def _absolute(file: str, _working_folder: str) -> bytes:
    """`./a.jpg` and `a.jpg` are one image."""
    return os.fsencode(os.path.abspath(file))  # noqa: PTH100


def _flatten(row: Row, working_folder: str) -> tuple[object, ...]:
    image = row.image
    key = (
        b"%b\0%d" % (_absolute(image.file, working_folder), image.position) if image.file else os.fsencode(image.member)
    )
    caption = normalize_text(printable(row.caption or row.shown_for))
    place = os.fsencode(image.file), printable(image.member), image.position, min(image.size, 2**31 - 1)
    origin = "" if image.member and row.origin.endswith(f"#{image.member}") else printable(row.origin)
    fields = origin, printable(row.item), printable(row.uid), SPLIT_ORDER.index(row.split), xxh3_128_digest(key)
    return *place, *fields, caption, xxh3_128_digest(caption_key(caption).encode()), row.grade or math.nan

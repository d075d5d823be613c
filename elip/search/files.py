"""The image files that an index mirrors: listing them, and telling whether they are still what was indexed."""

import hashlib
import os
import stat
from collections.abc import Iterator, Sequence
from itertools import filterfalse
from pathlib import Path
from typing import NamedTuple

from elip.data.images import MAX_IMAGE_BYTES, content_of, open_in_order
from elip.data.options import ForIndex, SourceOptions
from elip.data.sources import ImageRef, Row, Source, as_list
from elip.data.sources.listing import visible_files
from elip.data.sources.reader import find_sources, read_source
from elip.data.sources.reading import Reading
from elip.data.sources.rows import is_image_name
from elip.errors import ElipError, ImageError
from elip.search.catalog import Entry, Id, Transaction
from elip.search.cells import Cells, extract_cells
from elip.storage.paths import exists, is_dir, is_file
from elip.text import printable


class Listing(NamedTuple):
    entries: dict[Id, Entry]
    rows: dict[bytes, dict[Id, list[Cells]]]
    """By a source's absolute path and an image's id, the rows that list the image. Only a table's rows have cells."""


def id_of(ref: ImageRef) -> str:
    """An image's id is its absolute path."""
    return str(ref).encode(errors="backslashreplace").decode()


def encode_absolute_path(path: Source) -> bytes:
    """Returns the path as the catalog stores it. Symbolic links are not resolved."""
    return os.fsencode(os.path.abspath(path))  # noqa: PTH100


def list_images(sources: Source | Sequence[Source], options: SourceOptions | None) -> Listing:
    options, reading, found = ForIndex.like(options), Reading(), Listing({}, {})
    has_records = False
    for source in find_sources(sources, options):
        rows = found.rows[encode_absolute_path(source)] = {}
        for row in _rows(source, options, reading):
            reading.splits[""] += 1
            if not row.image.file:
                reading.skip("rows that name no image", source)
                continue
            name = id_of(ref := row.image._replace(file=os.path.abspath(row.image.file)))  # noqa: PTH100
            found.entries[name] = Entry(name, os.fsencode(ref.file), printable(ref.member), *ref[2:])
            has_records = has_records or row.metadata is not None
            rows.setdefault(name, []).append(() if row.metadata is None else extract_cells(row.metadata, row.item))
        if not rows:
            raise ElipError(f"{source} names no image. Add some, or leave this source out.")
    if has_records:
        reading.role("kept with the images", *map(repr, reading.unused_columns))
        reading.unused_columns.clear()
    reading.report(as_list(sources))
    return found


def _rows(source: Path, options: SourceOptions, reading: Reading) -> Iterator[Row]:
    """A folder's own pictures come first, whatever tables or archives lie among them."""
    files = visible_files(source, own := Reading()) if is_dir(source) else []
    if pictures := list(filter(is_image_name, files)):
        reading.layout("a folder of images")
        reading.add(own)
        reading.skip_files(filterfalse(is_image_name, files))
        yield from (Row(ImageRef(str(source / name)), "", "") for name in pictures)
    elif is_image_name(source.name) and is_file(source):
        reading.layout("image files")
        yield Row(ImageRef(str(source)), "", "")
    else:
        yield from read_source(source, options, reading)


def is_out_of_reach(path: bytes, is_listed: bool) -> bool:
    """Whether a file that was not found, or not read, may still be there. An unmounted share leaves an empty folder.

    A table that still lists the image needs its own folder to be there. A source folder may have lost a whole part.
    """
    file = Path(os.fsdecode(path))
    try:
        if exists(file):
            return is_listed  # it could not be read
        nearest = next(folder for folder in file.parents if is_listed or folder.is_symlink() or exists(folder))
        return file.is_symlink() or not any(nearest.iterdir())
    except OSError, ElipError:
        return True


def stamp_of(entry: Entry) -> str:
    """Raises OSError if the file is gone."""
    status = os.stat(entry.file)  # noqa: PTH116 (the name is in bytes)
    if not stat.S_ISREG(status.st_mode) or (status.st_size if entry.position < 0 else entry.size) > MAX_IMAGE_BYTES:
        raise ImageError(f"not a file of at most {MAX_IMAGE_BYTES // 10**6} MB")
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {entry.position}"


def content_of_entry(entry: Entry) -> bytes:
    return content_of(next(open_in_order([entry.ref])))


def is_unchanged(entry: Entry) -> bool:
    """The content decides, but is only read if the file's times or size differ."""
    try:
        return (
            not entry.file
            or stamp_of(entry) == entry.stamp
            or hashlib.sha256(content_of_entry(entry)).digest() == entry.digest
        )
    except OSError, ValueError, StopIteration, RuntimeError:  # a Parquet file may have lost the row
        return False


def content_in(view: Transaction, entry: Entry) -> bytes:
    """The image's file, which for one that was added by id the catalog holds."""
    return content_of_entry(entry) if entry.file else view.pixels(entry)

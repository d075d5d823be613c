"""The one reader: any source of images and captions, as a stream of rows."""

import glob
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from braceexpand import braceexpand

from elip.data.options import SourceOptions
from elip.data.sources.archives import read_tar
from elip.data.sources.delimited import read_delimited
from elip.data.sources.flickr import is_token_file, read_token_file
from elip.data.sources.folders import Reader, read_folder
from elip.data.sources.listing import visible_files
from elip.data.sources.naming import split_in_name
from elip.data.sources.parquet import read_parquet
from elip.data.sources.reading import Reading
from elip.data.sources.rows import Row, in_split, is_image_name, is_tar
from elip.data.sources.structured import read_json, read_json_lines
from elip.errors import ElipError
from elip.storage.paths import exists, is_dir

Source = str | os.PathLike[str]

_READERS: dict[str, Reader] = {
    ".json": read_json,
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".parquet": read_parquet,
    ".pq": read_parquet,
    ".tar": read_tar,
}
_REMEDIES = {
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".numbers"), "is a spreadsheet. Save it as CSV UTF-8."),
    **dict.fromkeys((".gz", ".tgz", ".bz2", ".xz", ".zst", ".zip"), "is compressed. Unpack it first."),
}


def as_list(sources: Source | Sequence[Source]) -> list[Source]:
    return [sources] if isinstance(sources, str | os.PathLike) else list(sources)


def read_rows(
    sources: Source | Sequence[Source], options: SourceOptions, reading: Reading | None = None
) -> Iterator[Row]:
    """After the last row it says how the sources were read, unless the caller keeps that account in `reading`."""
    account = reading or Reading()
    for path, split in find_sources(sources, options).items():
        before = account.splits.total()
        yield from counted_rows(path, split, options, account)
        if account.splits.total() == before:
            raise no_rows(path)
    if reading is None:
        account.report(as_list(sources))


def counted_rows(path: Path, split: str, options: SourceOptions, reading: Reading) -> Iterator[Row]:
    """Those that state no split are put in `split`."""
    for row in in_split(read_source(path, options, reading), split, options):
        reading.splits[row.split] += 1
        if row.is_negative and row.grade is None:
            reading.skip("classes of rows that are no match")
        yield row


def no_rows(source: Path) -> ElipError:
    message = f"{source} has no rows with an image. Add some, or leave this source out."
    if is_dir(source) or is_tar(source.name):
        message += " If a shard's images have an unusual suffix, as in KEY.img, name it with --image-column."
    return ElipError(message)


def find_sources(sources: Source | Sequence[Source], options: SourceOptions) -> dict[Path, str]:
    """Each file or folder, with the split that its name or its folder's gives it."""
    if not as_list(sources):
        raise ElipError("Give at least one source: a table, a JSON or Parquet file, tar shards or a folder.")
    paths = [path for source in as_list(sources) for path in _expand(os.fspath(source))]
    if options.images and not is_dir(options.images):
        raise ElipError(f"--images {options.images} is not a folder.")
    shared = len(Path(os.path.commonpath([path.absolute().parent for path in paths])).parts)
    splits = {}
    for path in paths:
        names = path.stem, *reversed(path.absolute().parts[shared:-1])
        splits[path] = next(filter(None, map(split_in_name, names)), "")
    # Alone, `test.json` may be anything, so names count only when they tell the sources apart.
    return splits if len(set(splits.values())) > 1 else dict.fromkeys(splits, "")


def read_source(path: Path, options: SourceOptions, reading: Reading) -> Iterator[Row]:
    if is_dir(path):
        return read_folder(path, options, reading, read_source)
    return reader_of(path, options)(path, options, reading)


def _expand(source: str) -> Iterator[Path]:
    """A path as it is if it exists, and otherwise as a brace pattern or a glob."""
    if exists(source):
        yield Path(source)
        return
    balanced = source.count("{") == source.count("}")
    for pattern in braceexpand(source, escape=False) if balanced else [source]:
        # Path.glob takes no absolute pattern.
        matches = glob.glob(glob.escape(pattern)) or _matches(pattern)  # noqa: PTH207
        if not matches:
            raise ElipError(f"The source '{pattern}' does not exist. Check the path.")
        yield from map(Path, matches)


def _matches(pattern: str) -> list[str]:
    """`**` finds the files that reading its folder would find, and so none that elip wrote there."""
    matches = sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207
    start, is_recursive, _ = pattern.partition("**")
    if not (is_recursive and is_dir(root := Path(start))):
        return matches
    visible = {root / name for name in visible_files(root)}
    return [match for match in matches if Path(match) in visible or is_dir(match)]


def reader_of(path: Path, options: SourceOptions) -> Reader:
    suffix = path.suffix.lower()
    if suffix in _REMEDIES:
        raise ElipError(f"{path} {_REMEDIES[suffix]}")
    if is_image_name(path.name):
        raise ElipError(f"{path} is a single image. Give its folder, or a table of paths and captions.")
    if suffix in _READERS:
        return _READERS[suffix]
    return read_token_file if is_token_file(path, options) else read_delimited

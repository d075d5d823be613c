"""The record of the files that a command wrote. Only those are ever removed, and damage to them is found."""

import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import xxhash

from elip.errors import ElipError, first_line
from elip.storage.paths import is_file

FORMAT_VERSION = 1
VERSION_KEY = "format_version"
BYTES_READ_AT_A_TIME = 1 << 20
CHECKED_SUFFIXES = (".safetensors", ".parquet", ".npy", ".npz")
"""The files that get a checksum. Text may be edited by hand, and shards have their checksums in the manifest."""

USUAL_FILES = {
    marker: re.compile(f"{re.escape(marker)}|{others}")
    for marker, others in {
        "manifest.json": r"skipped\.jsonl|shards/(train|validation)-\d{5}\.tar"
        r"|tables/(images|captions|pairs|groups|rejected|validation_pairs)\.parquet",
        "problems.npz": r"(texts|images|thumbnails|digests)\.npy|blocks/(texts|images)-[\d-]+\.(npz|unfinished)",
        "run.json": r"training_images\.parquet|model/(config\.json|mapper\.safetensors|README\.md)",
        "config.json": r"mapper\.safetensors",
        "results.json": r"report\.html|(clip_benchmark|resamples)\.json"
        r"|trec/(queries\.tsv|qrels\.txt|(first_stage|reranked)\.run)",
        "subset.json": r"subset\.parquet",
        "classification.json": r"predictions\.csv",
        "classifier.json": r"classifier\.safetensors|classifier-concepts\.json",
    }.items()
}
"""The names that an output's files may have, by the file that marks it as finished. They tell elip's outputs from a
user's sources, and stand in for a missing record."""


def record_name(marker: str) -> str:
    return f".{marker}.written"


def files_below(folder: Path, entries: Iterable[str]) -> list[str]:
    """The files that are, or lie below, those entries of `folder`, by their names relative to it."""
    paths = (path for entry in entries for path in (folder / entry, *(folder / entry).rglob("*")))
    return sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file())


def write_record(folder: Path, marker: str, names: Iterable[str], checked: tuple[str, ...] = CHECKED_SUFFIXES) -> None:
    files = {name: checksum(folder / name) if name.endswith(checked) else None for name in names}
    (folder / record_name(marker)).write_text(json.dumps({VERSION_KEY: FORMAT_VERSION, "files": files}, indent=1))


def _read_record(folder: Path, marker: str) -> dict[str, str | None] | None:
    if not is_file(path := folder / record_name(marker)):
        return None
    try:
        return dict(json.loads(path.read_bytes())["files"])
    except (ValueError, KeyError, TypeError) as error:
        raise ElipError(f"{path} is damaged ({first_line(error)}). Delete it, which loses nothing.") from error


def written_files(folder: Path, marker: str, entries: Iterable[str]) -> list[str]:
    """Those below the entries that elip wrote. A record that came with a copy cannot name anything outside them."""
    record, present = _read_record(folder, marker), files_below(folder, entries)
    if record is not None:
        return [name for name in present if name in record]
    return [name for name in present if marker in USUAL_FILES and USUAL_FILES[marker].fullmatch(name)]


def remove_written(folder: Path, marker: str, entries: Iterable[str]) -> None:
    """The marker goes first, so that what a kill leaves is never taken for a whole output."""
    names = written_files(folder, marker, entries)
    for name in sorted(names, key=marker.__ne__):
        (folder / name).unlink()
    (folder / record_name(marker)).unlink(missing_ok=True)
    for parent in sorted({parent for name in names for parent in Path(name).parents[:-1]}, reverse=True):
        with suppress(OSError):  # it holds something of the user's
            (folder / parent).rmdir()


def verify(folder: Path, marker: str, remedy: str) -> None:
    for name, expected in (_read_record(folder, marker) or {}).items():
        if expected and is_file(folder / name) and checksum(folder / name) != expected:
            raise ElipError(f"{folder / name} is damaged: it is not what elip wrote there. {remedy}")


def checksum(path: Path) -> str:
    digest = xxhash.xxh3_64()
    with path.open("rb") as file:
        while block := file.read(BYTES_READ_AT_A_TIME):
            digest.update(block)
    return digest.hexdigest()


def is_marker(path: Path) -> bool:
    """Whether elip wrote this JSON file. It starts each with its version."""
    with suppress(OSError), path.open("rb") as file:
        return VERSION_KEY.encode() in file.read(64)
    return False


def mark_picture(path: Path) -> None:
    """Records that elip drew this picture, so that it is not taken for one of the photos around it."""
    write_record(path.parent, path.name, [path.name], (path.suffix,))


def is_marked_picture(path: Path) -> bool:
    record = _read_record(path.parent, path.name) or {}
    return path.name in record and record[path.name] == checksum(path)


def outputs_among(folder: Path, names: list[str]) -> set[str]:
    """Of `names`, which are relative to `folder`, those that belong to an output of elip."""
    found: set[str] = set()
    for name in names:
        if (marker := os.path.basename(name)) in USUAL_FILES and is_marker(folder / name):  # noqa: PTH119
            prefix, usual = name.removesuffix(marker), USUAL_FILES[marker]
            found.update(other for other in names if other.startswith(prefix) and usual.fullmatch(other, len(prefix)))
    return found

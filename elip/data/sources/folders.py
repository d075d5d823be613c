"""Folders: of shards, of images with metadata files or sidecars, or of classes."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from elip.data.options import SourceOptions
from elip.data.sources.listing import visible_files
from elip.data.sources.naming import Folder, split_folders, split_in_name, split_of
from elip.data.sources.reading import Reading
from elip.data.sources.rows import (
    WORDNET_LINE,
    ImageRef,
    Row,
    check_class_names,
    class_rows,
    in_split,
    is_image_name,
    is_parquet,
    is_tar,
    text_lines,
)
from elip.data.sources.samples import Sample, SampleReader, Sidecar, is_sidecar, suffix_of
from elip.errors import ElipError, first_few

METADATA_FILES = {
    f"{stem}.{suffix}" for stem in ("metadata", "captions") for suffix in ("csv", "tsv", "jsonl", "parquet")
}
TEXT_TABLES = ("csv", "tsv", "json", "jsonl", "ndjson", "txt", "token", "xml", "tags", "cap")
BINARY_TABLES = ("parquet", "pq", "xlsx", "xls", "ods")
BYTES_SEARCHED = 1 << 20
"""How much of a text file is searched for the name of an image."""
AS_CLASSES = "To take the folders' names as classes all the same, pass --class-folders."

type Reader = Callable[[Path, SourceOptions, Reading], Iterator[Row]]


def read_folder(folder: Path, options: SourceOptions, reading: Reading, read_file: Reader) -> Iterator[Row]:
    files = visible_files(folder, reading)
    images, tables, shards = sort_files(files)
    if shards:
        for path, split in shard_splits(folder, files, shards, reading):
            yield from in_split(read_file(path, options, reading), split, options)
    elif tables and not (images and options.class_folders):
        yield from _by_tables(folder, files, tables, options, reading, read_file)
    elif images:
        splits = split_folders(set(map(_folder_of, images)))
        for name, rows in zip(images, _by_images(folder, files, images, splits, options, reading), strict=True):
            yield from in_split(rows, split_of(_folder_of(name), splits), options)
    else:
        present = f" Its files are:{first_few(files, len(files))}" if files else ""
        raise ElipError(f"{folder} holds no images, .tar shards or Parquet files. Check the path.{present}")


def sort_files(files: list[str]) -> tuple[list[str], list[str], list[str]]:
    """A folder's images, its metadata tables, and its shards if they are what it is to be read by."""
    images = [name for name in files if is_image_name(name)]
    tables = [name for name in files if name.rpartition("/")[2].lower() in METADATA_FILES]
    # img2dataset leaves a Parquet file of URLs beside each of its shards or image folders.
    tars = list(filter(is_tar, files))
    if images:
        return images, tables, [] if tables else tars
    return images, tables, tars or list(filter(is_parquet, files))


def shard_splits(folder: Path, files: list[str], shards: list[str], reading: Reading) -> list[tuple[Path, str]]:
    reading.skip_files(sorted(set(files) - set(shards)))
    return [(folder / name, split_in_name(Path(name).stem) or split_in_name(name)) for name in shards]


def _folder_of(name: str) -> Folder:
    return tuple(name.split("/")[:-1])


def _by_tables(
    folder: Path, files: list[str], tables: list[str], options: SourceOptions, reading: Reading, read_file: Reader
) -> Iterator[Row]:
    unlisted = {os.path.normpath(folder / name): name for name in files if name not in tables}
    splits = split_folders(set(map(_folder_of, files)))
    for table in tables:
        own = replace(options, images=options.images or (folder / table).parent)
        for row in read_file(folder / table, own, reading):
            unlisted.pop(file := os.path.normpath(row.image.file), None)
            # A row that states no split has that of its table's folder, or else that of its image's.
            places = table, Path(os.path.relpath(file, folder)).as_posix() if splits else ""
            split = next(filter(None, (split_of(_folder_of(place), splits) for place in places)), "")
            yield from in_split([row], split, options)
    reading.skip_files(unlisted.values(), "unlisted files")


def _by_images(
    folder: Path,
    files: list[str],
    images: list[str],
    splits: dict[Folder, str],
    options: SourceOptions,
    reading: Reading,
) -> Iterator[Iterable[Row]]:
    """The rows of each image in turn."""
    others = [name for name in files if not is_image_name(name)]
    sidecars = _sidecars(images, others, options) if options.reads_text and not options.class_folders else {}
    if sidecars:
        reading.layout("images with sidecars")
        reading.skip_files(sorted(set(others).difference(*(own.values() for own in sidecars.values()))))

        def iterate_samples() -> Iterator[Sample]:
            for name in images:
                paths = {part: folder / file for part, file in sidecars.get(name, {}).items()}
                own = {part: Sidecar(str(path), _size(path), path.read_bytes) for part, path in paths.items()}
                yield ImageRef(str(folder / name)), own

        yield from SampleReader(folder, options, reading).read(iterate_samples)
        return
    classes = _classes(images, splits) if options.reads_text else {}
    if not options.class_folders and (classes or options.needs_captions):
        _refuse_lookalikes(folder, images, others, classes, options)
    names = _class_names(folder, set(classes.values()), options)
    reading.layout("class folders" if classes else "a folder of images")
    reading.role("classes", *(f"'{name}'" for name in sorted(set(names.values()))))
    reading.skip_files(others)
    for name in images:
        own_class = classes.get(_folder_of(name))
        yield class_rows(ImageRef(str(folder / name)), [names[own_class]] if own_class else [], str(folder), options)


def _size(path: Path) -> int:
    """A dangling link fails when it is read, and is named then."""
    return path.stat().st_size if path.exists() else 0


def _sidecars(images: list[str], others: list[str], options: SourceOptions) -> dict[str, dict[str, str]]:
    """For each image that has any: `a.txt` or `a.jpg.txt`, by their suffix."""
    by_stem: dict[str, dict[str, str]] = {}
    chosen = (options.caption_column or "").lower().lstrip(".")
    for name in others:
        if is_sidecar(suffix := suffix_of(name).lower()) or suffix == chosen:
            by_stem.setdefault(unicodedata.normalize("NFC", name.rpartition(".")[0]), {})[suffix] = name
    composed = ((name, unicodedata.normalize("NFC", name)) for name in images)
    found = {name: by_stem.get(key.rpartition(".")[0], {}) | by_stem.get(key, {}) for name, key in composed}
    return {name: own for name, own in found.items() if own}


def _classes(images: list[str], splits: dict[Folder, str]) -> dict[Folder, Folder]:
    """For each folder of images, its class folder. That is the outermost folder, other than a split's, which does not
    hold all the images."""
    steps = {
        folder: [folder[:depth] for depth in range(1, len(folder) + 1) if folder[:depth] not in splits]
        for folder in set(map(_folder_of, images))
    }
    for level in range(max(map(len, steps.values()))):
        classes = {folder: own[level] for folder, own in steps.items() if len(own) > level}
        if len({own[-1] for own in classes.values()}) > 1:
            return classes
    return {}


def _refuse_lookalikes(
    folder: Path, images: list[str], others: list[str], classes: dict[Folder, Folder], options: SourceOptions
) -> None:
    """Folder names are classes only when nothing else there looks like captions or shards."""
    names = {name.rpartition("/")[2].lower() for name in images}
    stems = {name.rpartition(".")[0] for name in names}

    def is_about_the_images(name: str) -> bool:
        stem, _, suffix = name.rpartition("/")[2].lower().rpartition(".")
        if suffix not in TEXT_TABLES or stem.startswith(("readme", "licen")):
            return suffix in BINARY_TABLES
        with (folder / name).open("rb") as file:
            text = file.read(BYTES_SEARCHED).decode(options.encoding, errors="replace").lower()
        words = set(re.split(r"[\"'<>,;#|/\\\t\r\n]", text)).union(re.split(r"[\s,;#|/\\]", text))
        # A bare number is as likely to be a count as an image's name.
        return stem in stems or bool(words & names or any(len(word) > 4 for word in words & stems))

    if found := next(filter(is_about_the_images, others), None):
        raise ElipError(
            f"{folder} holds {found}, which looks like captions or labels of its images. Give that file as the source, "
            "with --images if need be, or name the suffix of sidecars with --caption-column. "
            + AS_CLASSES
            * bool(classes)
        )
    kinds = {re.sub(r"[\d\W_]", "", own[-1]) for own in classes.values()}
    are_numbered = len(kinds) == 1 and any(re.search(r"\d", own[-1]) for own in classes.values())
    if options.needs_captions and are_numbered and not (kinds == {"n"} and _wordnet_names(folder, options)):
        raise ElipError(
            f"The folders of {folder}, such as {min(classes.values())[-1]}/, differ only in a number, as shards "
            f"and dates do. Add captions, or a README that names each WordNet id. {AS_CLASSES}"
        )


def _wordnet_names(folder: Path, options: SourceOptions) -> dict[str, str]:
    lines = (line for path in folder.glob("[Rr][Ee][Aa][Dd][Mm][Ee]*") for line in text_lines(path, options))
    return {match[1].lower(): match[2] for match in map(WORDNET_LINE.fullmatch, lines) if match}


def _class_names(folder: Path, classes: set[Folder], options: SourceOptions) -> dict[Folder, str]:
    """Folders that are WordNet ids, as ImageNet-R's are, get their names from the README beside them."""
    is_wordnet = any(WORDNET_LINE.fullmatch(f"{own[-1]} name") for own in classes)
    listed = _wordnet_names(folder, options) if is_wordnet else {}
    names = {own: listed.get(own[-1].lower(), own[-1]).replace("_", " ") for own in sorted(classes)}
    for parent in {own[:-1] for own in classes}:
        check_class_names(
            {own[-1]: name for own, name in names.items() if own[:-1] == parent}, folder.joinpath(*parent)
        )
    return names

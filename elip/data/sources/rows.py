"""What every reader yields, and the conventions that the readers share."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple, TextIO

from elip.data.options import DEFAULT_TEMPLATES, SourceOptions
from elip.errors import ElipError
from elip.text import caption_key

IMAGE_SUFFIXES = frozenset(
    {
        ".avif",
        ".bmp",
        ".gif",
        ".heic",
        ".heif",
        ".hif",
        ".jfif",
        ".jp2",
        ".jpe",
        ".jpeg",
        ".jpg",
        ".png",
        ".ppm",
        ".tif",
        ".tiff",
        ".webp",
    }
)
REJECTED = -1.0
"""The grade of an image that was shown for a query and is no match."""
MAX_TITLE_LINES = 50
MAX_LINE_CHARACTERS = 16_000_000
WORDNET_LINE = re.compile(r"\s*([nN]\d{8})[\s,;:]+(\S.*?)\s*")
"""A class of ImageNet or its variants, such as `n01443537 goldfish`."""
_NORMALIZED_PATH = re.compile(r"\w[\w .-]*+(?:/\w[\w .-]*+)*+", re.ASCII)
"""A relative ASCII path that `Path` would not change."""


class ImageRef(NamedTuple):
    """Where an image's bytes are."""

    file: str
    """The image itself, or the tar or Parquet file that holds it. Empty if the row names no image."""
    member: str = ""
    """Its name in a tar, or its column in a Parquet file."""
    position: int = -1
    """Its byte offset in a tar, or its row in a Parquet file."""
    size: int = -1

    def __str__(self) -> str:
        if self.position < 0:
            return self.file
        return f"{self.file}#{self.position if is_parquet(self.file) else self.member}"


class Row(NamedTuple):
    image: ImageRef
    caption: str
    """Empty if the source gives none."""
    origin: str
    """The file and line, for messages."""
    split: str = ""
    item: str = ""
    is_class: bool = False
    """The caption is a class name in a template."""
    is_negative: bool = False
    """The image was shown for a query and is no match, so the row has no caption."""
    uid: str = ""
    """DataComp's id of the image, if it was asked for."""
    grade: float | None = None
    """In a table of judgements: the clicks or the grade of a match, or `REJECTED`."""
    shown_for: str = ""
    """The query of a negative row."""
    metadata: Mapping[str, object] | None = None
    """The record's other columns, if they were asked for."""


def class_rows(image: ImageRef, labels: Iterable[str], origin: str, options: SourceOptions) -> list[Row]:
    templates = options.templates or DEFAULT_TEMPLATES
    captions = (template.replace("{}", label) for label in labels for template in templates)
    return [Row(image, caption, origin, is_class=True) for caption in captions] or [Row(image, "", origin)]


def check_class_names(names: Mapping[str, str], origin: object) -> None:
    """`names` are by the classes' ids. Two with one name would become one class."""
    first: dict[str, str] = {}
    for own_id, name in names.items():
        if (other := first.setdefault(caption_key(name), own_id)) != own_id:
            raise ElipError(
                f"{origin}: the classes {other} and {own_id} are both called '{name}', and would be merged. "
                "Rename one, or merge them yourself."
            )


def is_tar(file: str) -> bool:
    return file.lower().endswith(".tar")


def is_parquet(file: str) -> bool:
    return file.lower().endswith((".parquet", ".pq"))


def is_url(file: str) -> bool:
    return file.lower().startswith(("http://", "https://", "s3://", "gs://", "ftp://"))


def is_image_name(name: str) -> bool:
    return name[name.rfind(".") :].lower() in IMAGE_SUFFIXES


def image_at(path: str, source: Path, options: SourceOptions, origin: str) -> ImageRef:
    if not (path := path.strip()):
        return ImageRef("", origin)
    # Tables made on Windows separate folders with backslashes.
    path = path.replace("\\", "/")
    if _NORMALIZED_PATH.fullmatch(path):  # Joining `Path` objects would take a third of the time per row.
        return ImageRef(_get_root_prefix(options.images, source) + path.replace("/", os.sep))
    root = options.images or source.parent
    if path.isascii() or (root / path).exists():
        return ImageRef(str(root / path))
    # A Mac stores an accent apart from its letter, and a table mostly has them as one character.
    found = root
    for part in Path(path).parts:
        spellings = (found / unicodedata.normalize(form, part) for form in ("NFC", "NFD"))
        found = next(filter(Path.exists, spellings), found / part)
    return ImageRef(str(found))


@lru_cache(16)
def _get_root_prefix(images: Path | None, source: Path) -> str:
    """Returns the text that `Path` would prepend to a relative image path. It is empty for the working directory."""
    return str((images or source.parent) / "_").removesuffix("_")


def text_lines(path: Path, options: SourceOptions) -> Iterator[str]:
    """A text file's lines, with their endings."""
    with open_text(path, options) as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_LINE_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise ElipError(
                    f"{path}, line {number} has over {MAX_LINE_CHARACTERS:,} characters, the limit of a row. "
                    "Shorten or remove it."
                )
            yield line


@contextmanager
def open_text(path: Path, options: SourceOptions) -> Iterator[TextIO]:
    try:
        with path.open(encoding=options.encoding, newline="") as file:
            yield file
    except UnicodeError as error:
        raise ElipError(
            f"{path} is not {options.encoding.removesuffix('-sig')} text ({error}). Save it as UTF-8, or name its "
            "encoding: --encoding cp1252 for Excel's plain CSV, --encoding utf-16 for its Unicode text."
        ) from error


def in_split(rows: Iterable[Row], split: str, options: SourceOptions) -> Iterator[Row]:
    """Put the rows that state no split of their own in `split`."""
    if not split or options.split_column == "":
        return iter(rows)
    return (row._replace(split=row.split or split) for row in rows)

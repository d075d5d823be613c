"""Finding the image, caption, split, item and grade among a record's fields, whatever they are called."""

import json
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from elip.data.options import SourceOptions
from elip.data.sources.cells import captions_in, number_in, parse_item, split_in, without_thousands
from elip.data.sources.locations import locate_image
from elip.data.sources.naming import split_in_name, split_words
from elip.data.sources.reading import Reading
from elip.data.sources.rows import REJECTED, ImageRef, Row, class_rows, is_url
from elip.errors import ElipError
from elip.storage.paths import is_dir

# In order of preference, as `plain` spells them.
IMAGE_BYTES_NAMES = ("image", "img", "imagebytes", "imagedata", "photo", "picture", "jpg", "jpeg", "png", "webp")
IMAGE_NAMES = (
    *("filepath", "imagepath", "imgpath", "filename", "imagefile", "imagefilename", "imagename", "image", "img"),
    *("path", "file", "photo", "picture", "jpg", "imageurl", "url", "imagebytes", "imagedata", "jpeg", "png", "webp"),
)
QUERY_NAMES = ("query", "querytext", "searchquery", "searchterm")
CAPTION_NAMES = (
    *("caption", "captions", "title", "text", "txt", "sentence", "sentences", *QUERY_NAMES, "description"),
    *("alttext", "alt", "comment", "prompt", "producttitle", "productname"),
)
LABEL_NAMES = ("pseudolabel", "label", "class", "classname", "category")
ITEM_NAMES = ("itemid", "productid", "sku")
SPLIT_FLAGS = {"istest": ("train", "test"), "istrain": ("test", "train"), "istraining": ("test", "train")}
"""Names of yes-or-no columns, each with the split that a no means and the split that a yes means."""
MAYBE_SPLIT_NAMES = ("subset", "partition", "set", "fold", "phase", "usage")
"""These may hold anything, so a value counts only if it names a split."""
SPLIT_NAMES = ("split", "splitname", "datasplit", "datasetsplit", *SPLIT_FLAGS, *MAYBE_SPLIT_NAMES)
GRADE_NAMES = (
    *("clicks", "relevance", "grade", "click", "clicked", "isclick", "isclicked", "clickcount", "numclicks"),
    *("nclicks", "totalclicks", "relevant", "isrelevant", "relevancy", "relevancegrade", "relevancelabel"),
    *("relevancescore", "judgement", "judgment", "qrel", "rel", "escilabel", "purchases", "purchase", "purchased"),
    *("ispurchased", "purchasecount", "numpurchases", "totalpurchases", "ctr", "clickthroughrate", "clickrate"),
)
QUERY_GRADE_NAMES = ("label", "score", "rating", "target", "match", "ismatch")
"""Beside a query these judge the pair. Beside a caption they describe the image."""
GRADE_WORDS = frozenset({"click", "clicks", "clicked", "purchased", "purchases", "ctr", "relevance", "relevant"})
"""Beside a query, a column whose name contains one of these words may hold grades, so the user has to decide."""
COUNT_WORDS = frozenset({"clicks", "purchases", "count"})
FEEDBACK_WORDS = frozenset({"click", "clicks", "clicked", "purchase", "purchases", "purchased", "ctr"})
"""In a grade column with one of these words in its name, every positive value is a match."""
MAX_GRADE = 1e15


class Columns(NamedTuple):
    image: str
    """Empty if there is none."""
    captions: tuple[str, ...]
    split: str | None = None
    item: str | None = None
    grade: str | None = None
    is_class: bool = False
    """The captions are class names."""
    uid: str | None = None

    @property
    def names(self) -> list[str]:
        return [name for name in (self.image, *self.captions, self.split, self.item, self.grade, self.uid) if name]

    def note(self, present: Iterable[str], reading: Reading) -> None:
        roles = {"images": [self.image], "classes" if self.is_class else "captions": self.captions}
        for role, names in (roles | {"splits": [self.split], "items": [self.item], "grades": [self.grade]}).items():
            reading.role(role, *(f"'{name}'" for name in names if name))
        reading.unused_columns.update(dict.fromkeys(name for name in present if name not in self.names))


class UrlTableError(ElipError):
    """A table lists its images by URL. `table` and `columns` describe the download."""

    table: Path
    columns: Columns


@lru_cache(4096)
def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def find_columns(names: Iterable[str], options: SourceOptions, origin: str) -> Columns | None:
    """None unless there are the image and caption columns that `options` need."""
    names = list(names)
    spelled = {plain(name): name for name in names}

    def find(chosen: str | None, common: Iterable[str]) -> str | None:
        wanted = common if chosen is None else [plain(chosen)] if chosen else []
        return next((spelled[name] for name in wanted if name in spelled), None)

    image, query, grade = find(options.image_column, IMAGE_NAMES), find(None, QUERY_NAMES), None
    if options.reads_grades:
        grade = find(options.grade_column, GRADE_NAMES + (QUERY_GRADE_NAMES if query else ()))
    preferred = (
        (QUERY_NAMES if grade else ()) + CAPTION_NAMES if options.needs_captions else LABEL_NAMES + CAPTION_NAMES
    )
    caption = find(options.caption_column, preferred)
    numbered = () if options.caption_column else tuple(n for n in names if re.fullmatch(r"caption\d+", plain(n)))
    if not (caption or numbered or options.caption_column):
        caption = find(None, LABEL_NAMES)
    captions = ((caption,) if caption else ()) + numbered if options.reads_text else ()
    if not image and (options.needs_images or options.image_column):
        return None
    if not captions and options.reads_text and (options.needs_captions or options.caption_column):
        return None
    is_class = bool(captions) and not options.caption_column and plain(captions[0]) in LABEL_NAMES
    split, item = find(options.split_column, SPLIT_NAMES), find(options.item_column, ITEM_NAMES)
    columns = Columns(image or "", captions, split, item, grade, is_class, find(None, ["uid"] * options.reads_uid))
    for chosen in (options.split_column, options.item_column, options.grade_column):
        if chosen and plain(chosen) not in spelled and options.reads_text:
            raise ElipError(f"{origin} has no column '{chosen}'. Its columns are: {', '.join(names)}.")
    for name in columns.names:
        if sum(plain(other) == plain(name) for other in names) > 1:
            raise ElipError(f"{origin} has two columns called '{name}'. Rename or remove one.")
    if options.reads_grades and options.grade_column is None and not grade and query in captions:
        _check_no_grade_candidate([name for name in names if name not in columns.names], origin)
    return columns


def _check_no_grade_candidate(unused_names: list[str], origin: str) -> None:
    """Without a grade column every row is a match, which is wrong for a click log with an unusual column name."""
    for name in unused_names:
        if GRADE_WORDS.intersection(split_words(name)):
            raise ElipError(
                f"{origin} has queries, and its column '{name}' may hold their grades. Pass --grade-column "
                f"{shlex.quote(name)} to use it, or --grade-column '' to treat every row as a match."
            )


def no_columns(origin: str, names: Iterable[str]) -> ElipError:
    return ElipError(
        f"{origin}: cannot find an image column and a caption column among {list(names)!s:.300}. "
        "Call them filepath and title, or name them with --image-column and --caption-column."
    )


def rows_of_record(
    record: Mapping[str, Any],
    columns: Columns,
    source: Path,
    options: SourceOptions,
    origin: str,
    image: ImageRef | None = None,
) -> Iterator[Row]:
    """One row for each of a record's captions."""
    if image is None:
        path = record.get(columns.image) or ""
        path = path.get("path") or "" if isinstance(path, dict) else path
        if not isinstance(path, str):
            raise ElipError(f"{origin}: '{columns.image}' must be one path. Name another with --image-column.")
        remote = is_url(path.strip())
        if remote and not options.allows_urls:
            raise _build_url_error(source, columns, origin)
        image = ImageRef(path.strip()) if remote else locate_image(path, source, options, origin)
    split = _split(record.get(columns.split), columns.split, options, origin) if columns.split else ""
    item = parse_item(record.get(columns.item), origin) if columns.item else ""
    if options.reads_metadata:
        metadata = {name: value for name, value in record.items() if name and name != columns.image}
        yield Row(image, "", origin, split, item, metadata=metadata)
        return
    grade = _grade(record.get(columns.grade), columns.grade, options, origin) if columns.grade else None
    captions = [caption for name in columns.captions for caption in captions_in(record.get(name), origin)]
    if not columns.is_class:
        uid = str(record.get(columns.uid) or "") if columns.uid else ""
        for caption in captions or [""]:
            if grade == REJECTED:
                yield Row(image, "", origin, split, item, is_negative=True, grade=grade, shown_for=caption)
            else:
                yield Row(image, caption, origin, split, item, False, False, uid, grade)
        return
    if grade == REJECTED:
        yield Row(image, "", origin, split, item, is_negative=True)
        return
    if options.needs_captions and any(number_in(name) is not None and not name.isalpha() for name in captions):
        raise ElipError(
            f"{origin}: the column '{columns.captions[0]}' numbers the classes, and a query needs their names. "
            "Write the names there, or name a column of text with --caption-column."
        )
    yield from (row._replace(split=split, item=item) for row in class_rows(image, captions, origin, options))


def _split(value: Any, column: str, options: SourceOptions, origin: str) -> str:
    if (meanings := SPLIT_FLAGS.get(plain(column))) and (flag := number_in(value)) in (0, 1):
        return meanings[flag == 1]
    if not options.split_column and plain(column) in MAYBE_SPLIT_NAMES:
        return split_in_name(str(value)) if len(str(value).split()) == 1 else ""
    return split_in(value, origin)


@lru_cache(256)
def _has_word(column: str, words: frozenset[str]) -> bool:
    """A name in `GRADE_NAMES` may be written without separators, as in `numclicks`."""
    if plain(column) in GRADE_NAMES:
        return any(word in plain(column) for word in words)
    return not words.isdisjoint(split_words(column))


def _grade(value: Any, column: str, options: SourceOptions, origin: str) -> float:
    if isinstance(value, str) and _has_word(column, COUNT_WORDS):
        value = without_thousands(value)  # a count is whole, so 1,200 and 1.200 leave no doubt
    grade, ignore = number_in(value), "or use every row with --grade-column ''"
    if grade is None or abs(grade) > MAX_GRADE:
        raise ElipError(f"{origin}: the column '{column}' holds '{value!s:.100}'. Write numbers there, {ignore}.")
    if options.min_grade is not None:
        # A match must have a gain above zero, also on a scale that starts at or below it.
        return grade + (1 - options.min_grade) * (options.min_grade <= 0) if grade >= options.min_grade else REJECTED
    # On a scale from 1 to 5, a 1 is no match, so only the user knows where the positives start.
    if grade > 0 and grade != 1 and not _has_word(column, FEEDBACK_WORDS):
        raise ElipError(
            f"{origin}: the column '{column}' holds the grade {grade:g}. "
            f"Pass the lowest that counts as a match with --min-grade, {ignore}."
        )
    return grade if grade > 0 else REJECTED


def rows_of_records(
    iterate_records: Callable[[], Iterable[tuple[str, Any]]], source: Path, options: SourceOptions, reading: Reading
) -> Iterator[Row]:
    """Yields the rows of JSON objects. The columns are the union of all keys, and a missing key is an empty cell.

    Args:
        iterate_records: Returns the (origin, object) pairs. It is called twice, first to collect the keys.
    """
    fields: dict[str, Any] = {}
    for origin, record in iterate_records():
        if not isinstance(record, dict):
            raise ElipError(f'{origin}: expected an object such as {{"image": "a.jpg", "caption": "a dog"}}.')
        fields |= record
    if not fields:
        return
    if (columns := find_columns(fields, options, str(source))) is None:
        raise no_columns(str(source), fields)
    columns.note(fields, reading)
    for origin, record in iterate_records():
        if record:
            yield from rows_of_record(record, columns, source, options, origin)


def choose_download_directory(table: Path) -> Path:
    """Returns a directory beside `table` that holds no download, since img2dataset skips existing shard numbers."""
    name = f"{table.stem}_{table.suffix[1:]}".removesuffix("_")
    directories = (table.with_name(f"{name}_shards{number if number > 1 else ''}") for number in count(1))
    return next(directory for directory in directories if not any(directory.glob("*.json")))


def find_download_columns(columns: Columns) -> tuple[str | None, list[str]]:
    """Returns the values of img2dataset's --caption_col and --save_additional_columns.

    img2dataset renames --caption_col to `caption`. A column keeps its name instead if that name decides how the table
    is read: a class, a numbered caption, or a query whose grades are in a column such as `label`.
    """
    caption = next(iter(columns.captions), "")
    is_name_needed = (
        columns.is_class
        or re.fullmatch(r"caption\d+", plain(caption))
        or (plain(caption) in QUERY_NAMES and plain(columns.grade or "") in QUERY_GRADE_NAMES)
    )
    caption_column = None if is_name_needed else caption or None
    return caption_column, [name for name in columns.names if name not in (columns.image, caption_column)]


def download_command(table: Path, columns: Columns, output_directory: Path | None = None) -> str:
    caption_column, additional_columns = find_download_columns(columns)
    input_format = "parquet" if is_dir(table) else table.suffix[1:].lower()
    command = ["img2dataset", "--url_list", str(table), "--input_format", input_format, "--url_col", columns.image]
    if caption_column:
        command += ["--caption_col", caption_column]
    if additional_columns:
        command += ["--save_additional_columns", json.dumps(additional_columns, ensure_ascii=False)]
    command += ["--output_format", "webdataset"]
    command += ["--output_folder", str(output_directory or choose_download_directory(table))]
    return shlex.join([*command, "--resize_mode", "keep_ratio", "--image_size", "384"])


def _build_url_error(table: Path, columns: Columns, origin: str) -> UrlTableError:
    error = UrlTableError(
        f"{origin} holds a URL, and elip never downloads images. Run this, and use its --output_folder as the source:\n"
        f"  {download_command(table, columns)}\n"
        "If img2dataset cannot parse the table, `elip prepare` converts it and prints the command for the copy."
    )
    error.table, error.columns = table, columns
    return error

"""CSV and TSV, as programs write them and as people and spreadsheets save them."""

import csv
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from elip.data.options import SourceOptions
from elip.data.sources.cells import caption_too_long, number_in
from elip.data.sources.columns import Columns, find_columns, no_columns, rows_of_record
from elip.data.sources.naming import SPLITS
from elip.data.sources.reading import Reading
from elip.data.sources.rows import MAX_TITLE_LINES, Row, is_image_name, is_url, text_lines
from elip.errors import ElipError

SEPARATORS = {"\t": "tabs", ",": "commas", ";": "semicolons", "|": "bars"}


class Layout(NamedTuple):
    separator: str
    """Empty for a plain list, whose lines are whole fields."""
    names: list[str]
    columns: Columns
    first_row: int
    """How many lines come before the data."""
    title_lines: int = 0
    """How many of the lines above the header hold text."""


def read_delimited(path: Path, options: SourceOptions, reading: Reading) -> Iterator[Row]:
    layout = find_layout(path, options)
    for line, cells in read_records(path, options, layout, reading):
        record = dict(zip(layout.names, cells, strict=False))
        yield from rows_of_record(record, layout.columns, path, options, f"{path}, line {line}")


def read_records(
    path: Path, options: SourceOptions, layout: Layout, reading: Reading
) -> Iterator[tuple[int, list[str]]]:
    """The line and the fields of each record that holds data."""
    reading.layout(f"a table separated by {SEPARATORS[layout.separator]}" if layout.separator else "a list of captions")
    layout.columns.note(filter(None, layout.names), reading)
    reading.skip("lines above the header", count=layout.title_lines)
    if not layout.separator:
        yield from ((number, [line]) for number, line in enumerate(text_lines(path, options), 1) if line.strip())
        return
    quoted = layout.separator != "\t" or _tabs_are_quoted(path, options, layout)
    names, width = layout.names, len(layout.names)
    for line, cells in _cells(path, options, layout, quoted):
        if not any(map(str.strip, cells)):
            continue
        # Files joined end to end repeat the header.
        if cells == names or (len(cells) == 1 and cells[0].startswith(("#", "```") if width > 1 else "```")):
            reading.skip("comments and repeated headers", f"{path}, line {line}")
            continue
        if len(cells) > width and any(map(str.strip, cells[width:])):
            raise ElipError(
                f"{path}, line {line} has {len(cells)} fields, and the header has {width}. "
                f"Put double quotes around a caption that contains {layout.separator!r}."
            )
        if len(cells) < width:
            _check_short_row(cells, layout, f"{path}, line {line}")
            reading.skip("fields missing at the end of a row", f"{path}, line {line}", width - len(cells))
        yield line, cells


def _check_short_row(cells: list[str], layout: Layout, origin: str) -> None:
    """Some writers omit trailing empty fields, so a row is rejected only if it may lack a used value's separator."""
    columns, missing_names = layout.columns, layout.names[len(cells) :]
    last_word = " ".join(cells).split()[-1]
    is_value_hidden = (
        columns.image in missing_names
        or any(name in missing_names for name in columns.captions[:1])
        or (columns.split in missing_names and last_word.lower() in SPLITS)
        or (columns.grade in missing_names and number_in(last_word) is not None)
    )
    is_only_image = len(cells) == 1 and layout.names[0] == columns.image and is_image_name(last_word)
    if is_value_hidden and not is_only_image:
        raise ElipError(
            f"{origin} has {len(cells)} fields, and the header has {len(layout.names)}, so '{missing_names[0]}' has no "
            f"value. Add the missing {layout.separator!r}, or remove the line."
        )


def find_layout(path: Path, options: SourceOptions) -> Layout:
    """The header is the first line that, with some separator, names an image and a caption column."""
    lines = [line[:10_000] for line in islice(text_lines(path, options), MAX_TITLE_LINES)]
    splits = [
        (number, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
        for number, line in enumerate(lines)
        if line.strip()
        for separator in SEPARATORS
    ]
    if not splits:
        raise ElipError(f"{path} is empty. It needs a header such as `filepath,title` and one row per caption.")
    headers = []
    for number, separator, cells in splits:
        while cells and not cells[-1].strip():
            cells.pop()
        if columns := find_columns(cells, options, str(path)):
            title_lines = sum(bool(line.strip()) for line in lines[:number])
            headers.append(Layout(separator, cells, columns, number + 1, title_lines))
            if columns.image and columns.captions:
                return headers[-1]
    # Without a header, two fields of which one is a picture leave no doubt.
    for number, separator, cells in splits[: len(SEPARATORS)]:
        pictures = [is_image_name(cell.strip()) or is_url(cell.strip()) for cell in cells]
        if sorted(pictures) == [False, True] and not (options.image_column or options.caption_column):
            names = ["url" if picture else "caption" for picture in pictures]
            return Layout(separator, names, Columns("url", ("caption",)), number)
    # Some jobs need only one of the two columns.
    if path.suffix.lower() == ".txt" and not (options.needs_images or options.caption_column):
        return Layout("", ["caption"], Columns("", ("caption",)), 0)
    if headers:
        return max(headers, key=lambda header: len(header.names))
    widest = max((cells for _, _, cells in splits[: len(SEPARATORS)]), key=len)
    raise no_columns(str(path), widest)


def _cells(path: Path, options: SourceOptions, layout: Layout, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    """Each record's first line and its fields."""
    reader = csv.reader(
        islice(text_lines(path, options), layout.first_row, None),
        delimiter=layout.separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    line = layout.first_row + 1
    try:
        for cells in reader:
            if quoted and reader.line_num + layout.first_row > line and _swallowed_a_row(cells, layout):
                raise csv.Error("a quote that opens here closes in a later row")
            yield line, cells
            line = reader.line_num + layout.first_row + 1
    except csv.Error as error:
        if "field limit" in str(error) and reader.line_num + layout.first_row == line:
            raise caption_too_long(f"{path}, line {line}") from error
        raise ElipError(
            f'{path}, line {line}: {error}. Close the quote, and write a quote mark inside a caption as "".'
        ) from error


def _swallowed_a_row(cells: list[str], layout: Layout) -> bool:
    inner = [line.split(layout.separator) for cell in cells if "\n" in cell for line in cell.splitlines()]
    return any(len(parts) > 1 and any(is_image_name(part.strip()) for part in parts) for parts in inner)


def _tabs_are_quoted(path: Path, options: SourceOptions, layout: Layout) -> bool:
    """pandas and Excel quote TSV fields; scripts that join with tabs do not, and their quotes are just text."""
    try:
        for _ in _cells(path, options, layout, quoted=True):
            pass
    except ElipError:
        return False
    return True

"""`elip inspect SOURCE...`: how sources would be read, with a few of their rows. No image or model is loaded."""

from collections.abc import Sequence
from pathlib import Path

from elip.data.options import SourceOptions
from elip.data.sources.reader import Source, as_list, read_rows
from elip.data.sources.reading import Reading
from elip.data.sources.rows import Row
from elip.text import printable

ROWS_OF_EACH_SPLIT = 3
CHARACTERS_SHOWN = 200


def preview(sources: Source | Sequence[Source], options: SourceOptions) -> str:
    reading, samples = Reading(), []
    uncaptioned_count = negative_count = 0
    for row in read_rows(sources, options, reading):
        negative_count += row.is_negative
        uncaptioned_count += not (row.caption or row.is_negative)
        if reading.splits[row.split] <= ROWS_OF_EACH_SPLIT:
            samples.append(_describe(row))
    summary = f"{uncaptioned_count:,} rows have no caption. The first rows of each split:"
    if negative_count:
        summary = f"{negative_count:,} rows are not a match for their query. {summary}"
    return printable("\n".join([reading.describe(as_list(sources)), summary, *samples]))


def _describe(row: Row) -> str:
    notes = [
        row.split,
        row.item and f"item {row.item}",
        "not a match" if row.is_negative else "",
        "" if Path(row.image.file).is_file() else "file not found",
    ]
    labels = f" [{', '.join(filter(None, notes))}]" if any(notes) else ""
    return f"  {row.image}{labels}: {(row.caption or row.shown_for).strip()[:CHARACTERS_SHOWN]!r}"

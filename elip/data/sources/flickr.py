"""Flickr8k's and Flickr30k's token files (`name.jpg#0<TAB>caption`), with the split lists beside them."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from elip.data.options import SourceOptions
from elip.data.sources.cells import captions_in
from elip.data.sources.naming import split_in_name
from elip.data.sources.reading import Reading
from elip.data.sources.rows import MAX_TITLE_LINES, Row, image_at, text_lines
from elip.errors import ElipError

TOKEN_LINE = re.compile(r"\s*([^\s,;|#.]+\.[^\s,;|#]+)#\d+(?:\s+(.*))?", re.DOTALL)
UNLISTED = "unlisted"
"""The split of an image that no list names. No command uses it."""


def is_token_file(path: Path, options: SourceOptions) -> bool:
    return any(TOKEN_LINE.fullmatch(line) for line in islice(text_lines(path, options), MAX_TITLE_LINES))


def read_token_file(path: Path, options: SourceOptions, reading: Reading) -> Iterator[Row]:
    reading.layout("a Flickr token file")
    splits, has_begun = {} if options.split_column == "" else _read_split_lists(path, options, reading), False
    for number, line in enumerate(text_lines(path, options), 1):
        if not line.strip():
            continue
        origin = f"{path}, line {number}"
        if not (match := TOKEN_LINE.fullmatch(line)):
            if has_begun:
                raise ElipError(f"{origin}: expected `name.jpg#0`, a tab and a caption. Mend or remove the line.")
            reading.skip("lines above the first caption", origin)
            continue
        (name, caption), has_begun = match.groups(""), True
        split = splits.get(Path(name).stem, UNLISTED) if splits else ""
        image = image_at(name, path, options, origin)
        yield from (Row(image, text, origin, split) for text in captions_in(caption, origin) or [""])


def _read_split_lists(token_file: Path, options: SourceOptions, reading: Reading) -> dict[str, str]:
    """Image stem -> split, from files such as `Flickr_8k.testImages.txt` or `val.txt`."""
    splits = {}
    for path in sorted(token_file.parent.glob("*.txt")):
        if split := split_in_name(path.stem):
            names = [line.split() for line in text_lines(path, options) if line.strip()]
            if all(len(words) == 1 for words in names):
                reading.role("splits", path.name)
                splits.update({Path(name).stem: split for (name,) in names})
    return splits

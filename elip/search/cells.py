"""A table row's cells as the catalog stores them, and the keys by which a filter matches their values."""

import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from functools import lru_cache

import numpy as np

from elip.text import caption_key, printable

ITEM = ""
"""The name under which an image's item is stored. No column has it."""

type Cells = tuple[tuple[str, str], ...]
"""One row's distinct (column, value) pairs, in order."""

# Product and postal codes such as 007 and 12e3 must not match 7 and 12000. So a number has no leading zero, and its
# exponent needs a sign or a preceding decimal point.
_NUMBER = re.compile(
    r"[+-]?(?: (?:0|[1-9]\d*) (?:e[+-]\d{1,3})? | (?:(?:0|[1-9]\d*)\.\d*|\.\d+) (?:e[+-]?\d{1,3})? )",
    re.ASCII | re.VERBOSE,
)
_MIN_WIDENED_FLOAT32_DIGITS = 13


def extract_cells(record: Mapping[str, object], item: str) -> Cells:
    named = ((printable(name).strip(), value) for name, value in record.items() if name.strip())
    pairs = ((name, text) for name, value in [*named, (ITEM, item)] for text in format_values(value))
    return tuple(dict.fromkeys(pairs))


def format_values(value: object) -> Iterator[str]:
    """Yields the text of a value, or of each element of a collection. Empty values yield nothing."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple | set | frozenset | range):
        yield from (text for part in value for text in format_values(part))
    elif value is not None and value == value and (text := printable(str(value)).strip()):  # NaN is an empty cell
        yield text


@lru_cache(maxsize=4096)  # the values of a column repeat
def compute_key(text: str) -> str:
    """Returns a key that is equal for texts that differ only in case and spacing, and for equal numbers."""
    key = caption_key(text)
    if not _NUMBER.fullmatch(key):
        return key
    number = _narrow_float32(Decimal(key))
    if not number:
        return "0"
    # Decimal.normalize would round a long id to 28 digits.
    digits = f"{number:f}"
    return digits.rstrip("0").removesuffix(".") if "." in digits else digits


def _narrow_float32(number: Decimal) -> Decimal:
    """Restores 19.99 from 19.989999771118164, as which a float32 column's value is read."""
    if len(number.as_tuple().digits) < _MIN_WIDENED_FLOAT32_DIGITS or number == number.to_integral_value():
        return number
    if abs(number) < 2**24 and float(single := np.float32(float(number))) == float(number):
        return Decimal(str(single))
    return number

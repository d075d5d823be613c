"""What the value in a table's cell means."""

import ast
import json
import math
import re
from typing import Any

from elip.data.sources.naming import split_in_name
from elip.errors import ElipError

MAX_CAPTION_CHARACTERS = 131_072
MISSING = {"", "n/a", "#n/a", "na", "<na>", "nan", "none", "null", "nil", "-", "--", "?", "\\n"}
"""How spreadsheets, databases and pandas write an empty cell."""
NO_ITEM = MISSING | {"unknown", "missing", "n.a.", "n.a", "tbd", "-1", "(null)", "(blank)", "undefined"}
YES_OR_NO = dict.fromkeys(("true", "t", "yes", "y"), 1.0) | dict.fromkeys(("false", "f", "no", "n"), 0.0)

MAX_EXACT_DIGITS = 15
"""The number of decimal digits that a 64-bit float always preserves."""

_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'""", re.DOTALL)
_STRING = re.compile(rf"[ub]?(?:{_QUOTED.pattern})", re.DOTALL)
_ELEMENT = rf"{_STRING.pattern}|(?:np|numpy)\.(?:str|bytes)_\({_STRING.pattern}\)|None|null|NaN|nan|<NA>"
_ELEMENTS = rf"\s*+(?:(?:{_ELEMENT})[\s,]*+)*+"
_SEQUENCE = re.compile(
    rf"\[(?P<list>{_ELEMENTS})\]"
    rf"|\((?P<tuple>(?:{_ELEMENT}),{_ELEMENTS})\)"
    rf"|array\(\[(?P<array>{_ELEMENTS})\](?:,\s*dtype=[^,]+)?\)",
    re.DOTALL,
)
"""A sequence of strings as JSON, Python or NumPy prints it."""
_SCIENTIFIC_NOTATION = re.compile(r"-?\d(?:[.,](?P<decimals>\d+))?e(?(decimals)\+?|\+)(?P<exponent>\d\d+)")


def captions_in(value: Any, origin: str) -> list[str]:
    """A cell may hold one caption or a list, also one written out as JSON, Python or NumPy prints it."""
    if isinstance(value, list):
        return [caption for part in value for caption in captions_in(part, origin)]
    if isinstance(value, dict):
        if "raw" not in value:  # Karpathy's name for a sentence's text
            raise ElipError(f"{origin}: a caption must be text or a list of texts. Name another with --caption-column.")
        return captions_in(value["raw"], origin)
    text = "" if value is None else str(value)
    if len(text) > MAX_CAPTION_CHARACTERS:
        raise caption_too_long(origin)
    if (bare := text.strip()).endswith(("]", ")")) and (match := _SEQUENCE.fullmatch(bare)):
        literals = _STRING.findall(match["list"] or match["tuple"] or match["array"] or "")
        return captions_in([_parse_string(literal) for literal in literals], origin)
    return [] if len(bare) < 5 and bare.lower() in MISSING else [text]


def caption_too_long(origin: str) -> ElipError:
    return ElipError(
        f"{origin}: a caption may have {MAX_CAPTION_CHARACTERS:,} characters, and this has more. Shorten or remove it."
    )


def _parse_string(literal: str) -> str:
    try:
        value = json.loads(literal, strict=False) if literal.startswith('"') else ast.literal_eval(literal)
        return value.decode() if isinstance(value, bytes) else value
    except ValueError, SyntaxError:
        return literal.lstrip("ub")[1:-1]


def parse_item(value: Any, origin: str) -> str:
    """Returns the item ID, or "" for a placeholder such as `n/a`, which would merge all the images that have it.

    Raises:
        ElipError: If the ID is a rounded number, which distinct items may share.
    """
    text = str(value).strip()
    if (lowercase := text.lower()) in NO_ITEM:
        return ""
    if "e" in lowercase and (match := _SCIENTIFIC_NOTATION.fullmatch(lowercase)):
        exact_decimal_count = min(len(match["decimals"] or ""), MAX_EXACT_DIGITS - 1)
        if int(match["exponent"]) > exact_decimal_count:
            raise ElipError(
                f"{origin}: the item ID '{text}' is a number rounded to scientific notation, so distinct items would "
                "be merged. Export the column as text, or ignore it with --item-column ''."
            )
    return text


def number_in(value: Any) -> float | None:
    """An empty cell is NaN, and yes and no are 1 and 0. None for any other text."""
    if (text := str(value).strip().lower()) in MISSING:
        return math.nan
    try:
        return YES_OR_NO[text] if text in YES_OR_NO else float(text.replace(",", "."))
    except ValueError:
        return None


def without_thousands(text: str) -> str:
    return re.sub(r"\D", "", text) if re.fullmatch(r"\s*[1-9]\d{0,2}([,.'\s]\d{3})+\s*", text) else text


def split_in(value: Any, origin: str) -> str:
    if (text := str(value).strip()).lower() in MISSING:
        return ""
    if not (split := split_in_name(text)):
        raise ElipError(
            f"{origin}: the split is '{text:.100}'. Use train, validation or test, or ignore it with --split-column ''."
        )
    return split

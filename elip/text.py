"""Small operations on users' text."""

import unicodedata
from collections.abc import Sequence


def printable(text: str) -> str:
    """File names that are not UTF-8, and JSON's half emoji, hold surrogates that cannot be stored or printed."""
    return text.encode(errors="replace").decode()


def normalize_text(text: str) -> str:
    """Converts `text` to NFC, collapses each run of Unicode whitespace to one space, and strips both ends."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def caption_key(caption: str) -> str:
    """Captions are equal if they differ only in case, whitespace or Unicode form, which tokenization ignores."""
    return normalize_text(caption.lower())


def common_start(texts: Sequence[str]) -> str:
    """The longest beginning that all share. Of sorted texts, the first and the last differ soonest."""
    first, last = min(texts), max(texts)
    return first[: next((place for place, letter in enumerate(first) if letter != last[place]), None)]

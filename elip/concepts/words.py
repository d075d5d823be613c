"""Text as the words that REAL matches: those of SQLite FTS5, once quote marks are deleted.

Case and Latin accents are folded, and everything but letters and digits separates words.
"""

import re
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

DELETED = "'"
_END_OF_CAPTION = 0xFF
"""A byte that UTF-8 never uses."""
_SPACE = ord(" ")
_ASCII = bytes(b if b > 127 else ord(chr(b).lower()) if chr(b).isalnum() else _SPACE for b in range(256))
_SHORTER_CASE = {"ⱥ": "Ⱥ", "ⱦ": "Ⱦ"}
"""The only letters whose lower case takes more bytes than their upper case."""
_BLOCK = 256


@cache
def _folded_block(block: int) -> list[str]:
    """FTS5 has its own Unicode 6.1 tables, which no other library shares, so it is asked about each character."""
    characters = [chr(code) for code in range(block * _BLOCK, (block + 1) * _BLOCK)]
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("CREATE VIRTUAL TABLE probes USING fts5(text)")
        database.execute("CREATE VIRTUAL TABLE words USING fts5vocab(probes, instance)")
        probes = [(row, f"a{character}a".encode(errors="replace").decode()) for row, character in enumerate(characters)]
        database.executemany("INSERT INTO probes(rowid, text) VALUES (?, ?)", probes)
        inner = {row: word[1:-1] for word, row in database.execute("SELECT term, doc FROM words") if len(word) > 1}
    return [DELETED if c in "'\"" else inner.get(row, " ") or DELETED for row, c in enumerate(characters)]


class _Folding(dict[int, str]):
    """For `str.translate`: each character as its folded letter, a space, or `DELETED`."""

    def __missing__(self, code: int) -> str:
        folded = _folded_block(code // _BLOCK)[code % _BLOCK]
        self[code] = _SHORTER_CASE.get(folded, folded)
        return self[code]


class _FoldingInPlace(dict[int, str]):
    """The same, padded to the character's own length in bytes."""

    def __missing__(self, code: int) -> str:
        room = len(chr(code).encode(errors="surrogateescape"))
        self[code] = _FOLDING[code] + DELETED * (room - len(_FOLDING[code].encode()))
        return self[code]


_FOLDING, _FOLDING_IN_PLACE = _Folding(), _FoldingInPlace()


def find_words(text: str) -> Iterator[tuple[str, int, int]]:
    """Each word, with its start and end in `text`."""
    for match in re.finditer(r"[^ '](?:[^ ]*[^ '])?", text.translate(_FOLDING)):
        yield match[0].replace(DELETED, ""), *match.span()


def words_of(text: str) -> tuple[str, ...]:
    return tuple(word for word, _, _ in find_words(text))


class Lexicon:
    """Numbers the words of many captions at once."""

    GAP, END = 0, 1

    def __init__(self, words: Iterable[str]) -> None:
        self.numbers = {word: number for number, word in enumerate(dict.fromkeys(words), 2)}
        self.unknown = len(self.numbers) + 2
        # Each word keeps the space that ends it, so a batch's words can be slices of one buffer.
        spellings = [b" ", bytes([_END_OF_CAPTION, _SPACE]), *(f"{word} ".encode() for word in self.numbers)]
        self._spellings = pa.array(spellings, pa.large_binary())

    def read(self, captions: pa.Array) -> np.ndarray:
        """The number of every word in turn, and `END` after each caption."""
        folded = _fold(captions)
        offsets = np.concatenate([[-1], np.flatnonzero(np.frombuffer(folded, np.uint8) == _SPACE)]) + 1
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(folded)]
        words = pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)
        numbers = pc.index_in(words, self._spellings).fill_null(self.unknown).to_numpy()
        return numbers[numbers != self.GAP]


def _fold(captions: pa.Array) -> bytearray:
    nothing, gap = (pa.scalar(text, pa.large_string()) for text in ("", "   "))
    padded = pc.binary_join_element_wise(captions.cast(pa.large_string()), nothing, gap)
    _, offsets, content = padded.buffers()
    ends = np.frombuffer(offsets, np.int64)[1 : len(padded) + 1]
    joined = bytearray(content[: ends[-1]])
    text = np.frombuffer(joined, np.uint8)
    # Few characters lie beyond ASCII, so only they are decoded, and their folded forms take their places.
    wide = np.flatnonzero(text > 127)
    folded = text[wide].tobytes().decode(errors="surrogateescape").translate(_FOLDING_IN_PLACE)
    text[wide] = np.frombuffer(folded.encode(), np.uint8)
    text[ends - 2] = _END_OF_CAPTION
    return joined.translate(_ASCII, b"'\"")

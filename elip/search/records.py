"""A flat file of equal records, by slot, with a checksum of each in a second file."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import repeat
from pathlib import Path

import numpy as np
import xxhash

from elip.errors import ElipError, IndexStorageError
from elip.storage.paths import is_file

CHECKSUMS_PREFIX = "checksums-"
_CHECKSUM = np.dtype("<u4")
"""0 for a record whose checksum is not known."""
_BYTES_PER_CHUNK = 2**26


@contextmanager
def report_storage_errors(path: Path) -> Iterator[None]:
    """Raises IndexStorageError for any failure to access or parse `path`, which belongs to an index."""
    try:
        yield
    except ElipError as error:
        raise IndexStorageError(str(error)) from error
    except OSError as error:
        raise IndexStorageError(
            f"Cannot use {path}: {error.strerror or error}. Check that you have access to it, and free disk space."
        ) from error


class RecordFile:
    def __init__(self, path: Path, record: np.dtype) -> None:
        self.path, self.record = path, record
        self.checksums = path.with_name(CHECKSUMS_PREFIX + path.name)

    def write(self, slots: Sequence[int], records: np.ndarray) -> None:
        """Writes each record into its slot. Any records beyond the last slot are left out."""
        rows = np.frombuffer(records.tobytes(), np.uint8).reshape(len(records), -1)
        _write_slots(self.path, slots, rows)
        _write_slots(self.checksums, slots, _checksums(rows))

    def erase(self, slots: Sequence[int]) -> None:
        """Overwrites the records and their checksums with zeros."""
        for path, size in self._get_file_layouts():
            _write_slots(path, slots, repeat(np.zeros(size, np.uint8)))

    def copy(self, source_slots: Sequence[int], target_slots: Sequence[int]) -> None:
        """Copies the records with their stored checksums, so that a corrupt record is still detected."""
        for path, size in self._get_file_layouts():
            stored = _mapped(path, np.dtype((np.uint8, size)))
            rows = (row for chunk in self._split_slots(source_slots) for row in _take(stored, chunk))
            _write_slots(path, target_slots, rows)

    def _get_file_layouts(self) -> list[tuple[Path, int]]:
        """Returns both files, each with its number of bytes per slot."""
        return [(self.path, self.record.itemsize), (self.checksums, _CHECKSUM.itemsize)]

    def _split_slots(self, slots: Sequence[int]) -> list[np.ndarray]:
        return np.array_split(np.asarray(slots, np.int64), 1 + len(slots) * self.record.itemsize // _BYTES_PER_CHUNK)

    def read(self, slots: Sequence[int] | np.ndarray) -> np.ndarray:
        rows, is_damaged = self._rows(np.asarray(slots, np.int64))
        if is_damaged.any():
            raise IndexStorageError(f"{self.path} is damaged, missing or cut short. Run `elip index` again to mend it.")
        return np.frombuffer(rows, self.record)

    def damaged(self, slots: Sequence[int]) -> np.ndarray:
        """For each of `slots`, whether its record is damaged. They are read a little at a time."""
        return np.concatenate([self._rows(chunk)[1] for chunk in self._split_slots(slots)])

    def mapped(self) -> np.ndarray:
        """Every record, unchecked."""
        return _mapped(self.path, self.record)

    def is_longer_than(self, count: int) -> bool:
        return self.path.exists() and self.path.stat().st_size > count * self.record.itemsize

    def truncate(self, count: int) -> None:
        for path, size in self._get_file_layouts():
            if path.exists() and path.stat().st_size > count * size:
                os.truncate(path, count * size)

    def _rows(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # As bytes: NumPy copies a structured type field by field.
        rows = _take(_mapped(self.path, np.dtype((np.uint8, self.record.itemsize))), slots)
        expected = _take(_mapped(self.checksums, _CHECKSUM), slots)
        is_damaged = (expected != 0) & (_checksums(rows) != expected)
        # Without a checksum, a record past the file's end, or in a hole, still shows by being all zeros.
        is_damaged[expected == 0] = ~rows[expected == 0].any(1)
        return rows, is_damaged


def _write_slots(path: Path, slots: Sequence[int], contents: Iterable[np.ndarray]) -> None:
    with report_storage_errors(path):
        path.touch()
        with path.open("r+b") as file:
            for slot, content in zip(slots, contents, strict=False):
                file.seek(slot * content.nbytes)
                file.write(content.tobytes())
            file.flush()
            os.fsync(file.fileno())


def _mapped(path: Path, record: np.dtype) -> np.ndarray:
    with report_storage_errors(path):
        count = path.stat().st_size // record.itemsize if is_file(path) else 0
        return np.asarray(np.memmap(path, record, "r", shape=count)) if count else np.zeros(0, record)


def _take(stored: np.ndarray, slots: np.ndarray) -> np.ndarray:
    """Zeros for the slots past the end."""
    if (inside := slots < len(stored)).all():
        return stored[slots]
    found = np.zeros((len(slots), *stored.shape[1:]), stored.dtype)
    found[inside] = stored[slots[inside]]
    return found


def _checksums(rows: np.ndarray) -> np.ndarray:
    return np.fromiter((xxhash.xxh3_64_intdigest(row) & 0xFFFFFFFF for row in rows), _CHECKSUM, len(rows))

"""Small operations on arrays of numbers and labels. This module imports no torch, so that counting starts at once."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse


class ArrayFile:
    """A .npy file that is read and written by rows. Unlike a memory map, it leaves none of them in this process."""

    def __init__(self, path: Path) -> None:
        mapped = np.load(path, mmap_mode="r")
        self.path, self.shape, self.dtype, self._start = path, mapped.shape, mapped.dtype, mapped.offset
        self._row_bytes = mapped.itemsize * int(np.prod(mapped.shape[1:]))

    @classmethod
    def create(cls, path: Path, shape: tuple[int, ...], dtype: Any) -> ArrayFile:
        """All zeros."""
        np.lib.format.open_memmap(path, "w+", dtype, shape)
        return cls(path)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        found = np.empty((len(rows), *self.shape[1:]), self.dtype)
        with self.path.open("rb", buffering=0) as file:
            for offset, part in self._runs(rows, found):
                file.seek(offset)
                if file.readinto(part) != len(part):
                    raise OSError(f"{self.path} is cut short. Copy it again, or make it again.")
        return found

    def write(self, rows: np.ndarray, values: np.ndarray) -> None:
        with self.path.open("r+b") as file:
            for offset, part in self._runs(rows, np.ascontiguousarray(values, self.dtype)):
                file.seek(offset)
                file.write(part)

    def _runs(self, rows: np.ndarray, values: np.ndarray) -> Iterator[tuple[int, memoryview]]:
        """For each run of consecutive rows, its place in the file and its bytes within `values`."""
        rows, content = np.asarray(rows, np.int64), values.reshape(-1).view(np.uint8).data
        starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1)
        cuts = (np.append(starts, len(rows)) * self._row_bytes).tolist()
        for offset, start, end in zip(
            (self._start + rows[starts] * self._row_bytes).tolist(), cuts, cuts[1:], strict=False
        ):
            yield offset, content[start:end]


type Rows = ArrayFile | np.ndarray


def in_batches(items: np.ndarray, size: int) -> list[np.ndarray]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def by_label(images: np.ndarray, labels: np.ndarray) -> dict[int, np.ndarray]:
    """The images of each label, in their given order."""
    order = np.argsort(labels, kind="stable")
    present, starts = np.unique(labels[order], return_index=True)
    return dict(zip(present.tolist(), np.split(images[order], starts[1:]), strict=False))


def links(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    """A boolean matrix that is true at those places."""
    kind = np.int32 if max(*shape, len(rows)) < 2**31 else np.int64
    return sparse.csr_array(
        (np.ones(len(rows), dtype=bool), (np.asarray(rows, kind), np.asarray(columns, kind))), shape=shape
    )


def one_hot(labels: np.ndarray) -> sparse.csr_array:
    """A boolean matrix [images, images] that links each image to its label, which is itself an image's number."""
    return links(np.arange(len(labels)), labels, (len(labels), len(labels)))


def places_in_runs(labels: np.ndarray) -> np.ndarray:
    """Each label's place within its run of equal ones. For the sorted labels [5, 5, 8, 8, 8] it is [0, 1, 0, 1, 2]."""
    return np.arange(len(labels)) - labels.searchsorted(labels)


def number_values(values: pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray]:
    """Numbers the distinct values in the order first seen. Returns each row's number, and each number's first row."""
    numbers = values.combine_chunks().dictionary_encode().indices.to_numpy()
    return numbers, np.unique(numbers, return_index=True)[1]


def sample(eligible: np.ndarray, limit: int | None, seed: int) -> np.ndarray:
    """At most `limit` of the places marked in `eligible`, at random."""
    chosen = np.zeros_like(eligible)
    chosen[np.random.default_rng(seed).permutation(np.flatnonzero(eligible))[:limit]] = True
    return chosen

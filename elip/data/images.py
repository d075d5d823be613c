"""Reading and decoding a collection's images, in order and ahead of the model."""

import hashlib
import math
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import batched, chain, groupby, repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from elip.backbones import Preprocessing
from elip.backbones.images import describe_failure, stack
from elip.data.arrays import in_batches
from elip.data.collection import Collection
from elip.data.sources import ImageRef
from elip.data.sources.parquet_files import PARQUET_BATCH, image_bytes, open_parquet
from elip.data.sources.rows import is_parquet
from elip.data.thumbnails import thumbnails
from elip.data.work import get_file_version
from elip.errors import ImageError
from elip.runtime.progress import num_threads, read_ahead

MAX_IMAGE_BYTES = 500_000_000
IMAGES_PER_JOB = 32
DIGESTS_PER_JOB = 16
FILES_PER_JOB = 256


class Decoded[Key](NamedTuple):
    key: Key
    """Whatever the caller knows the image by."""
    pixels: np.ndarray
    digest: bytes
    """The SHA-256 of its file."""
    thumbnail: np.ndarray | None


class FileSurvey(NamedTuple):
    sizes: np.ndarray
    """The size of each image in bytes, or 0 if it has a problem."""
    problems: dict[int, str]
    digest: str
    """Changes whenever an image's file does."""


def survey_files(collection: Collection) -> FileSurvey:
    """What the file system says of every image, before any is opened."""
    files = collection.images["file"].combine_chunks()
    used, file_of_image = np.unique(files.indices, return_inverse=True)
    digest, lengths, failures = hashlib.sha256(), list[int](), dict[int, str]()
    batches = (files.dictionary.take(batch).to_pylist() for batch in in_batches(used, FILES_PER_JOB))
    for found in read_ahead(lambda batch: list(map(_status, batch)), batches, 16):
        digest.update(repr(found).encode())
        failures |= {len(lengths) + place: problem for place, (problem, *_) in enumerate(found) if problem}
        lengths += [length for _, length, *_ in found]
    positions, stated = (collection.images[name].to_numpy() for name in ("position", "size"))
    sizes = np.where(positions >= 0, stated, np.array(lengths, np.int64)[file_of_image])
    failed = np.flatnonzero(np.isin(file_of_image, list(failures)) | (sizes > MAX_IMAGE_BYTES)).tolist()
    problems = {
        image: failures.get(file_of_image[image], f"larger than {MAX_IMAGE_BYTES // 10**6} MB") for image in failed
    }
    sizes[failed] = 0
    for array in (file_of_image, positions, sizes):
        digest.update(array.data)
    return FileSurvey(sizes, problems, digest.hexdigest())


def _status(file: bytes) -> tuple[str, int, object]:
    """The file's problem if it has one, its size, and what else tells one version of it from another."""
    try:
        status = Path(os.fsdecode(file)).stat()
    except (OSError, ValueError) as error:
        return describe_failure(error), 0, None
    problem = "" if stat.S_ISREG(status.st_mode) else "not a file" if file else "the row's image is empty"
    return problem, status.st_size, None if problem else (os.path.abspath(file), get_file_version(status))  # noqa: PTH100


def open_in_order(refs: Iterable[ImageRef]) -> Iterator[bytes | Path]:
    """Each tar or Parquet file is read forwards. Plain files are left to the threads that decode them."""
    for (file, in_container), members in groupby(refs, lambda ref: (ref.file, ref.position >= 0)):
        if not in_container:
            yield from (Path(file) for _ in members)
        elif is_parquet(file):
            yield from _parquet_cells(file, list(members))
        else:
            with Path(file).open("rb") as archive:
                for ref in members:
                    archive.seek(ref.position)
                    yield archive.read(ref.size)


def _parquet_cells(path: str, refs: list[ImageRef]) -> Iterator[bytes]:
    file = open_parquet(path)
    starts = np.cumsum([0, *(file.metadata.row_group(n).num_rows for n in range(file.num_row_groups))])
    for row_group, members in groupby(refs, lambda ref: int(starts.searchsorted(ref.position, "right")) - 1):
        start = end = math.inf
        for ref in members:
            if ref.position < start:  # The first row, or one of a table that lists the rows in another order.
                batches = file.iter_batches(PARQUET_BATCH, row_groups=[row_group], columns=[ref.member])
                end = starts[row_group]
            while ref.position >= end:
                cells = image_bytes(next(batches)[0])
                start, end = end, end + len(cells)
            yield cells[int(ref.position - end)].as_py()


def content_of(opened: bytes | Path) -> bytes:
    return opened if isinstance(opened, bytes) else opened.read_bytes()


def _digest_or_zeros(opened: bytes | Path) -> bytes:
    try:
        return hashlib.sha256(content_of(opened)).digest()
    except OSError:
        return bytes(32)


def digests_of(refs: Iterable[ImageRef]) -> Iterator[bytes]:
    """The SHA-256 of each image's file, or zeros if it is unreadable. A thread's job is several, as each is quick."""
    jobs = batched(open_in_order(refs), DIGESTS_PER_JOB)
    return chain.from_iterable(read_ahead(lambda job: list(map(_digest_or_zeros, job)), jobs, num_threads()))


def read_digests(collection: Collection, images: np.ndarray) -> np.ndarray:
    """The SHA-256 [images, 32] of `images`, which must ascend."""
    return np.frombuffer(b"".join(digests_of(collection.refs(images))), np.uint8).reshape(-1, 32)


def decode_chunk[Key](
    opened: Iterable[tuple[Key, bytes | Path]],
    preprocessing: Preprocessing,
    on_failure: Callable[[Key, Exception], object],
    with_thumbnails: bool,
) -> list[Decoded[Key]]:
    """Reads, hashes and decodes. An image that fails is left out."""
    found = []
    for key, source in opened:
        try:
            content = content_of(source)
            found.append((key, preprocessing.load(content), hashlib.sha256(content).digest()))
        except (OSError, ImageError) as error:
            on_failure(key, error)
    small = thumbnails([pixels for _, pixels, _ in found]) if with_thumbnails and found else repeat(None)
    return [Decoded(*image, thumbnail) for image, thumbnail in zip(found, small, strict=False)]


def decode_images[Key](
    opened: Iterable[tuple[Key, bytes | Path]],
    preprocessing: Preprocessing,
    batch_size: int,
    on_failure: Callable[[Key, Exception], object],
    with_thumbnails: bool = False,
) -> Iterator[Sequence[Decoded[Key]]]:
    """Decodes on threads, a few images to a job, and yields batches in order."""
    size = max(1, min(IMAGES_PER_JOB, batch_size // num_threads()))
    decode = partial(decode_chunk, preprocessing=preprocessing, on_failure=on_failure, with_thumbnails=with_thumbnails)
    return batched(chain.from_iterable(read_ahead(decode, batched(opened, size), 2 * batch_size // size)), batch_size)


def decode_collection(
    collection: Collection,
    images: np.ndarray,
    preprocessing: Preprocessing,
    batch_size: int,
    problems: dict[int, str],
    with_thumbnails: bool = False,
) -> Iterator[Sequence[Decoded[int]]]:
    """`images`, which must ascend, with their numbers as keys. Those that fail are added to `problems`."""

    def note(image: int, error: Exception) -> None:
        problems[image] = describe_failure(error)

    opened = zip(images.tolist(), open_in_order(collection.refs(images)), strict=True)
    return decode_images(opened, preprocessing, batch_size, note, with_thumbnails)


def stack_pixels(batch: Sequence[Decoded]) -> torch.Tensor:
    return stack([decoded.pixels for decoded in batch])

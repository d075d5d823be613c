"""Writing WebDataset shards in the order of the groups, while reading the sources in their own.

Every sample's place in its shard is worked out first. The sources are then read once, forwards, and each sample is
written straight to its place.
"""

import hashlib
import json
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from elip.backbones.decoding import suffix_of
from elip.data.arrays import by_label, in_batches
from elip.data.collection import Collection
from elip.data.images import content_of, open_in_order
from elip.data.relevance import Relevance
from elip.data.sources.tar_headers import BLOCK, header_of, padded
from elip.data.work import Arrays, Work
from elip.errors import ElipError
from elip.runtime.progress import num_threads

SHARD_BYTES = 500_000_000
TAR_OVERHEAD = 3072
"""Bytes per sample: three headers, their padding, and the captions."""
IMAGES_PER_JOB = 2048
BYTES_PER_JOB = 64_000_000


@dataclass(frozen=True, kw_only=True)
class Shard:
    file: str
    samples: int
    size: int
    sha256: str


def plan_shards(groups: list[np.ndarray], sizes: np.ndarray) -> list[list[np.ndarray]]:
    """Divides the groups into shards of about `SHARD_BYTES`, without splitting a group."""
    shards: list[list[np.ndarray]] = []
    filled = SHARD_BYTES
    for group in groups:
        if filled >= SHARD_BYTES:
            shards.append([])
            filled = 0
        shards[-1].append(group)
        filled += int(sizes[group].sum()) + TAR_OVERHEAD * len(group)
    return shards


class ShardWriter:
    def __init__(self, collection: Collection, relevance: Relevance, sizes: np.ndarray, digests: np.ndarray) -> None:
        self.collection, self.relevance, self.digests = collection, relevance, digests
        self.places = np.full((len(collection), 3), -1, dtype=np.int64)
        """[images, (shard, offset, size)], or -1 for an image that is in no shard."""
        self._sizes, self._group = sizes, np.zeros(len(collection), np.int32)

    def write(self, folder: Path, plan: dict[str, list[np.ndarray]], work: Work) -> list[Shard]:
        """Writes the groups that `plan` gives each file. Every process calls this, and writes its own shards."""
        places, paths = self.places, [folder / name for name in plan]
        for number, groups in enumerate(plan.values()):
            members = np.concatenate(groups)
            places[members, 0], places[members, 2] = number, self._sizes[members]
            self._group[members] = np.arange(len(groups)).repeat([len(group) for group in groups])
        images = np.flatnonzero(places[:, 0] >= 0)
        batches = in_batches(images, IMAGES_PER_JOB)
        for batch, found in zip(batches, work.run("Measuring samples", "sizes", batches, self._measure), strict=True):
            places[batch, 1] = found["sizes"]
        folder.mkdir(exist_ok=True)
        for number, (path, groups) in enumerate(zip(paths, plan.values(), strict=True)):
            members = np.concatenate(groups)
            ends = places[members, 1].cumsum()
            places[members, 1] = ends - places[members, 1] + BLOCK  # the image follows its sample's first header
            if number % work.num_processes == work.process:
                with path.open("ab") as file:  # two empty blocks end a tar, and it is padded to whole records
                    file.truncate(-(-(int(ends[-1]) + 2 * BLOCK) // tarfile.RECORDSIZE) * tarfile.RECORDSIZE)

        def write(job: tuple[np.ndarray, int]) -> Arrays:
            self._write(job[0][places[job[0], 0] % work.num_processes == job[1]], paths)
            return {}

        # A shard has one writing process, since two are unsafe on a network disk. Each process takes every nth job.
        parts = (np.split(b, np.flatnonzero(np.diff(places[b, 2].cumsum() // BYTES_PER_JOB)) + 1) for b in batches)
        jobs = [(part, process) for own in parts for part in own for process in range(work.num_processes)]
        work.run("Writing shards", "written", jobs, write, num_threads())
        digests = work.run("Hashing shards", "hash", paths, _hash, num_threads())
        return [
            Shard(file=path.name, samples=sum(map(len, groups)), size=int(found["size"]), sha256=str(found["sha256"]))
            for path, groups, found in zip(paths, plan.values(), digests, strict=True)
        ]

    def _texts(self, images: np.ndarray) -> Iterator[tuple[bytes, bytes]]:
        """Each image's .json and .txt member."""
        rows = self.relevance.by_image[images]
        texts, starts = self.collection.captions.take(rows.indices).to_pylist(), rows.indptr.tolist()
        encode = json.JSONEncoder(ensure_ascii=False).encode
        for name, group, start, end in zip(
            self.collection.names(images), self._group[images].tolist(), starts, starts[1:], strict=False
        ):
            captions = texts[start:end]  # none for an image of a click log that was only shown
            yield (
                encode({"source": name, "captions": captions, "group": group}).encode(),
                "".join(captions[:1]).encode(),
            )

    def _measure(self, images: np.ndarray) -> Arrays:
        samples = zip(self._sizes[images].tolist(), self._texts(images), strict=True)
        sizes = [padded(size) + padded(len(metadata)) + padded(len(text)) for size, (metadata, text) in samples]
        return {"sizes": 3 * BLOCK + np.array(sizes, np.int64)}

    def _write(self, images: np.ndarray, paths: list[Path]) -> None:
        samples, contents = {}, map(content_of, open_in_order(self.collection.refs(images)))
        for image, content, (metadata, text) in zip(images.tolist(), contents, self._texts(images), strict=True):
            if len(content) != self._sizes[image] or hashlib.sha256(content).digest() != self.digests[image].tobytes():
                raise ElipError(
                    f"{self.collection.name(image)} changed after it was embedded. Remove the output's features folder "
                    "and run the command again."
                )
            members = (suffix_of(content), content), ("json", metadata), ("txt", text)
            samples[image] = b"".join(
                header_of(f"{image:09d}.{suffix}", len(own)) + own.ljust(padded(len(own)), b"\0")
                for suffix, own in members
            )
        for shard, own in by_label(images, self.places[images, 0]).items():
            with paths[shard].open("r+b") as file:
                for image, offset in zip(own.tolist(), self.places[own, 1].tolist(), strict=True):
                    file.seek(offset - BLOCK)
                    file.write(samples[image])


def _hash(path: Path) -> Arrays:
    return {"sha256": np.array(file_digest(path)), "size": np.array(path.stat().st_size)}


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

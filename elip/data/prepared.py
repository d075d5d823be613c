"""The folder that `elip prepare` writes, as docs/formats.md describes it."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from scipy import sparse

from elip.backbones import BackboneSpec
from elip.data.arrays import in_batches, links
from elip.data.collection import Collection
from elip.data.features import Features, open_features
from elip.data.grouping import Hardness
from elip.data.relevance import Relevance
from elip.data.selection import Selection
from elip.data.shards import Shard
from elip.errors import ElipError, first_line
from elip.recipes import PrepareSettings
from elip.storage.outputs import read_versioned, write_versioned
from elip.storage.paths import is_file
from elip.storage.written import verify

MANIFEST = "manifest.json"
ENTRIES = ("shards", "tables", "skipped.jsonl", MANIFEST)
FEATURES = "features"
ROWS_PER_GROUP = 16_384
BYTES_PER_GROUP = 1 << 20
REMEDY = "Copy the data again, or run `elip prepare --overwrite`."


@dataclass(frozen=True, kw_only=True)
class KeptConcept:
    name: str
    matches: int
    """The number of the pool's pairs whose caption names the concept."""
    kept: int


@dataclass(frozen=True, kw_only=True)
class Manifest:
    backbone: BackboneSpec
    settings: PrepareSettings
    sources: list[str]
    features: str
    """The sub-folder of `features` that belongs to this data."""
    counts: dict[str, int]
    truncated_captions_percent: float
    hardness: Hardness
    random_hardness: Hardness
    shards: list[Shard]
    concepts: list[KeptConcept] | None = None
    """For a balanced subset, what was kept of each concept."""
    recipe: dict[str, Any] | None = None
    """What `train` follows by default: the `base`, and the training settings that a recipe file stated."""
    judged: bool = False
    """Made from clicks or grades. Such data is split by query, and has two more tables."""
    class_templates: tuple[str, ...] | None = None
    """The templates that made captions of any class names in the sources."""


def write_tables(
    folder: Path, collection: Collection, selection: Selection, places: np.ndarray, passes: list[list[np.ndarray]]
) -> None:
    relevance, validation = selection.relevance, selection.validation
    folder.mkdir(exist_ok=True)
    shard, offset, size = places.T
    columns = {"shard": shard, "offset": offset, "size": size, "family": relevance.families, "validation": validation}
    images = (
        pa.record_batch(
            {"source": pa.array(collection.names(rows), pa.large_string())}
            | {name: column[rows] for name, column in columns.items()}
        )
        for rows in in_batches(np.arange(len(collection)), ROWS_PER_GROUP)
    )
    write_batches(folder / "images.parquet", images)
    matrices = {
        "pairs": relevance.pairs,
        "rejected": relevance.rejected,
        "validation_pairs": selection.validation_pairs,
    }
    groups = [*own for own in passes]
    tables = {
        "captions": {"text": collection.captions},
        **{
            name: dict(zip(("caption", "image"), matrix.nonzero(), strict=True))
            for name, matrix in matrices.items()
            if matrix is not None
        },
        "groups": {
            "pass": np.arange(len(passes)).repeat([len(own) for own in passes]),
            "images": pa.LargeListArray.from_arrays(
                np.cumsum([0, *map(len, groups)]), np.concatenate(groups, dtype=np.int32)
            ),
        },
    }
    for name, own in tables.items():
        table = pa.table(own)
        rows = max(1, len(table) * BYTES_PER_GROUP // max(table.nbytes, 1))
        pq.write_table(table, folder / f"{name}.parquet", row_group_size=rows, use_dictionary=False)


def write_batches(path: Path, batches: Iterable[pa.RecordBatch]) -> None:
    """A Parquet file, of which only one batch is in memory at a time."""
    first, rest = next(batches := iter(batches)), batches
    with pq.ParquetWriter(path, first.schema, use_dictionary=False) as writer:
        for batch in chain([first], rest):
            writer.write_batch(batch)


def _read_columns(path: Path, *names: str) -> Iterator[pa.Array]:
    """One at a time, since decoding takes several times a column's own memory."""
    for name in names:
        with pq.ParquetFile(path, pre_buffer=False) as file:
            yield file.read([name], use_threads=False)[name].combine_chunks()
        pa.default_memory_pool().release_unused()


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_versioned(folder / MANIFEST, manifest)


@dataclass(frozen=True)
class StoredImages:
    """Any image can be read by its offset, so any process can take any group, in any order."""

    paths: list[Path]
    places: np.ndarray
    """[images, (shard, offset, size)], or -1 for an image that was left out."""
    digests: np.ndarray

    def read(self, image: int) -> bytes:
        shard, offset, size = self.places[image]
        try:
            with self.paths[shard].open("rb") as file:
                file.seek(offset)
                content = file.read(size)
        except OSError as error:
            raise ElipError(f"{self.paths[shard]} cannot be read: {error.strerror}. {REMEDY}") from error
        if hashlib.sha256(content).digest() != self.digests[image].tobytes():
            raise ElipError(f"{self.paths[shard]} is damaged at sample {image:09d}. {REMEDY}")
        return content


class PreparedData:
    def __init__(self, folder: Path) -> None:
        if not is_file(folder / MANIFEST):
            raise ElipError(f"{folder} is not prepared data: it has no {MANIFEST}. Run `elip prepare --out {folder}`.")
        self.folder = folder
        self.manifest = read_versioned(folder / MANIFEST, Manifest)
        paths = [folder / "shards" / shard.file for shard in self.manifest.shards]
        for shard, path in zip(self.manifest.shards, paths, strict=True):
            if not is_file(path) or path.stat().st_size != shard.size:
                raise ElipError(f"{path} is missing or is not its {shard.size:,} bytes. {REMEDY}")
        verify(folder, MANIFEST, REMEDY)
        try:
            self.features: Features = open_features(folder / FEATURES / self.manifest.features)
            self._read_tables(folder / "tables", paths)
        except ElipError:
            raise
        except (OSError, ValueError, EOFError, KeyError) as error:
            raise ElipError(f"{folder} is incomplete: {first_line(error)}. {REMEDY}") from error

    def _read_tables(self, folder: Path, shards: list[Path]) -> None:
        def numbers(table: str, *names: str) -> Iterator[np.ndarray]:
            return (own.to_numpy(zero_copy_only=False) for own in _read_columns(folder / f"{table}.parquet", *names))

        (self.captions,) = _read_columns(folder / "captions.parquet", "text")
        self.images = StoredImages(
            shards, np.stack([*numbers("images", "shard", "offset", "size")], 1), self.features.digests
        )
        families, validation = numbers("images", "family", "validation")
        self.validation_images = np.flatnonzero(validation)

        def pairs(table: str) -> sparse.csr_array:
            captions, images = numbers(table, "caption", "image")
            return links(captions, images, (len(self.captions), len(self)))

        judged = self.manifest.judged
        self.relevance = Relevance(pairs("pairs"), families, pairs("rejected") if judged else None)
        self.validation_relevance = Relevance(pairs("validation_pairs"), families) if judged else self.relevance
        self.passes: list[list[np.ndarray]] = [[] for _ in range(self.manifest.settings.num_passes)]
        passes, groups = _read_columns(folder / "groups.parquet", "pass", "images")
        for number, group in zip(passes.to_pylist(), groups.to_numpy(zero_copy_only=False), strict=True):
            self.passes[number].append(group)

    @cached_property
    def sources(self) -> pa.Array:
        """Each image's name. Training does not need them all in memory, and reads `source_batches`."""
        return next(_read_columns(self.folder / "tables/images.parquet", "source"))

    def source_batches(self) -> Iterator[pa.Array]:
        with pq.ParquetFile(self.folder / "tables/images.parquet", pre_buffer=False) as file:
            yield from (batch[0] for batch in file.iter_batches(ROWS_PER_GROUP, columns=["source"], use_threads=False))

    def __len__(self) -> int:
        """The number of images, with those that were left out."""
        return len(self.images.places)

    @cached_property
    def digest(self) -> str:
        """A hash of the images, captions, splits and groups, whatever the files are called."""
        pairs, offsets = self.relevance.pairs, pc.binary_length(self.captions).to_numpy()
        digest = hashlib.sha256(self.captions.buffers()[-1])
        digest.update(self.images.digests.data)
        numbers: tuple[np.ndarray, ...] = (
            self.relevance.families,
            self.validation_images,
            pairs.indptr,
            pairs.indices,
            offsets,
        )
        if self.relevance.rejected is not None:
            numbers += *self.relevance.rejected.nonzero(), *self.validation_relevance.pairs.nonzero()
        for array in chain(numbers, (np.append(group, [-1]) for groups in self.passes for group in groups)):
            digest.update(np.ascontiguousarray(array, np.int64).data)
        return digest.hexdigest()[:16]

    def texts(self, captions: np.ndarray) -> list[str]:
        return self.captions.take(captions).to_pylist()

    def as_collection(self) -> Collection:
        """The stored images as a source, for embedding them with another backbone."""
        shard, offset, size = self.images.places.T
        paths = pa.array([bytes(path) for path in self.images.paths], pa.large_binary())
        files = pa.DictionaryArray.from_arrays(shard.clip(0), paths)
        columns = {"file": files, "member": self.sources, "position": offset, "size": size}
        return Collection(pa.table(columns | {"origin": self.sources}), self.captions, self.relevance.pairs)

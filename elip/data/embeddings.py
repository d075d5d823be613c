"""Embeddings that already exist, as clip-retrieval and DataComp store them, in place of the backbone's own."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import xxhash
from torch import Tensor

from elip.backbones import Backbone
from elip.data.arrays import by_label, in_batches, places_in_runs
from elip.data.collection import ROWS_PER_BATCH, Collection
from elip.data.images import decode_collection, stack_pixels
from elip.data.work import Arrays, Work, get_file_version
from elip.errors import ElipError, first_line
from elip.runtime.progress import log, status
from elip.storage.paths import is_dir, is_file
from elip.text import caption_key, printable

LAYOUTS = (
    "It must hold clip-retrieval's img_emb/, text_emb/ and metadata/, or DataComp's NAME.parquet beside each NAME.npz."
)
SAMPLE_SIZE = 32
FILES_SAMPLED = 4
"""For texts, which are matched by content. Images are matched by key, so every shard is sampled."""
MIN_SAMPLES_PER_SHARD = 2
MAX_ERROR = 0.6
"""The distance allowed from the backbone's own embedding, as a share of the sample's spread. Another image's is 1.4."""
ROUNDING_ERROR = 0.02
MAX_WRONG_SHARE = 0.2
"""Of the sample. Some images will have been cropped or blurred since they were embedded."""


class EmbeddingFile(NamedTuple):
    metadata: Path
    images: Path
    texts: Path | None

    def load(self, kind: str, width: int) -> np.ndarray | None:
        """[rows, width], for the `kind` images or texts. DataComp's files hold those of two models."""
        if (path := self.images if kind == "images" else self.texts) is None:
            return None
        with _readable(path), path.open("rb") as file:
            if path.suffix == ".npy":
                arrays: Iterable[np.ndarray] = [np.load(path, mmap_mode="r")]
            else:
                stored = np.load(file)
                arrays = (stored[name] for name in stored if name.endswith("img" if kind == "images" else "txt"))
            found = next((array for array in arrays if array.shape[1:] == (width,)), None)
            rows = pq.read_metadata(self.metadata).num_rows
        if found is None or len(found) != rows:
            raise ElipError(
                f"{path} does not hold {rows:,} embeddings of {width} values, as {self.metadata.name} and the backbone "
                "need. Name the model that made them with --backbone, or leave out --embeddings."
            )
        return found


@contextmanager
def _readable(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, EOFError, BadZipFile, pa.ArrowException) as error:
        raise ElipError(f"{path} cannot be read: {first_line(error)} Download or write it again.") from error


def find_files(folder: Path) -> list[EmbeddingFile]:
    files = []
    for table in sorted(folder.glob("metadata/metadata_*.parquet")) if is_dir(folder / "img_emb") else ():
        images, texts = (
            folder / f"{kind}/{kind}{table.stem.removeprefix('metadata')}.npy" for kind in ("img_emb", "text_emb")
        )
        files.append(EmbeddingFile(table, images, texts if is_file(texts) else None))
    for path in sorted([*folder.glob("*.npz"), *folder.glob("metadata/*.npz")]):
        files.append(EmbeddingFile(path.with_suffix(".parquet"), path, path))
    if not files:
        raise ElipError(f"--embeddings {folder} holds no embeddings. {LAYOUTS}")
    for missing in (path for file in files for path in file[:2] if not is_file(path)):
        raise ElipError(f"{missing} is missing from --embeddings {folder}. {LAYOUTS}")
    return files


class GivenEmbeddings:
    """An image is found by its key or uid, with its caption where that is needed to tell. A text is found as it is."""

    def __init__(self, files: list[EmbeddingFile], collection: Collection, backbone: Backbone, work: Work) -> None:
        if backbone.vectors_per_image != 1:
            raise ElipError(f"'{backbone.spec.name}' has several vectors for an image. Leave out --embeddings.")
        self.files, self.collection, self.backbone = files, collection, backbone
        self.version = sorted((path, get_file_version(path.stat())) for file in files for path in file if path)
        keys, owners, has_caption_in_key = _image_keys(collection)
        texts = _hashes(map(caption_key, _each(collection.captions)))
        text_order = texts.argsort()
        match = partial(_match, {"images": keys, "texts": texts[text_order]})
        found = list(
            work.given(self.version, *map(xxhash.xxh3_64_hexdigest, (keys, texts))).run(
                "Matching", "rows", files, match
            )
        )
        # A key that two rows have may mean two images, so neither is trusted. Any row will do for a text.
        hits = np.bincount(np.concatenate([own["images"] for own in found]), minlength=len(keys))
        self.places = {"images": np.full((len(collection), 2), -1), "texts": np.full((len(texts), 2), -1)}
        """The number of each one's file, and its row there."""
        is_confirmed = np.zeros(len(collection), dtype=bool)
        for number, own in enumerate(found):
            is_sure = hits[own["images"]] == 1
            for kind, ours, rows in (
                ("images", owners[own["images"][is_sure]], own["images_rows"][is_sure]),
                ("texts", text_order[own["texts"]], own["texts_rows"]),
            ):
                self.places[kind][ours, 0], self.places[kind][ours, 1] = number, rows
            is_confirmed[owners[own["images"][is_sure & has_caption_in_key[own["images"]]]]] = True
        # Every download numbers its keys from 0, so an equal key with another caption is another image. The exception
        # is a source that was recaptioned as a whole, for which only the sampled comparison in `check` can decide.
        is_comparable = (self.places["images"][:, 0] >= 0) & collection.has_caption()
        if 2 * is_confirmed.sum() >= is_comparable.sum():
            self.places["images"][is_comparable & ~is_confirmed] = -1
        self.has_image, self.has_caption = (places[:, 0] >= 0 for places in self.places.values())

    def check(self) -> None:
        """Refuses embeddings of other data or of another model, and says how many were found."""
        usable = np.flatnonzero(~self.collection.in_split("test", "exclude"))
        counts = f"{self.has_image[usable].sum():,} of {len(usable):,} images"
        if 2 * self.has_image[usable].sum() < len(usable):
            missing = self.collection.name(int(usable[self.has_image[usable].argmin()]))
            raise ElipError(
                f"--embeddings covers only {counts}, and not {missing}. "
                "Its `image_path` or `uid` must be each image's name, key or uid. Check the folder, or leave it out."
            )
        self._verify_images()
        self._verify_texts()
        counts = f"{self.has_image[usable].sum():,} of {len(usable):,} images"
        counts += f" and {self.has_caption.sum():,} of {len(self.has_caption):,} captions"
        status.info(f"Found the embeddings of {counts}, and a sample agrees with the backbone. It embeds any others.")

    def _verify_images(self) -> None:
        """Compares a sample of every shard with the backbone, and clears `has_image` for the shards that disagree."""
        candidates = np.random.default_rng(0).permutation(np.flatnonzero(self.has_image))
        # Images outside shards are grouped by their embedding file, under negative numbers.
        source_files = self.collection.images["file"].combine_chunks().indices.to_numpy()
        is_in_shard = self.collection.images["position"].to_numpy() >= 0
        shards = np.where(is_in_shard, source_files, -1 - self.places["images"][:, 0])
        candidates = candidates[np.argsort(shards[candidates], kind="stable")]
        ranks = places_in_runs(shards[candidates])
        sample_size = max(SAMPLE_SIZE, np.count_nonzero(ranks < MIN_SAMPLES_PER_SHARD))
        sample = np.sort(candidates[np.argsort(ranks, kind="stable")[:sample_size]])

        decoded, embeddings = [], []
        preprocessing, batch_size = self.backbone.spec.preprocessing, self.backbone.images_per_batch
        for batch in decode_collection(self.collection, sample, preprocessing, batch_size, {}):
            decoded += [image.key for image in batch]
            embeddings.append(self.backbone.encode_images(stack_pixels(batch))[:, 0].cpu())
        if not decoded:  # They are reported with the other images that cannot be decoded.
            return
        is_wrong = self._compare("images", np.array(decoded), torch.cat(embeddings))
        results = by_label(is_wrong, shards[decoded])
        wrong_shards = [shard for shard, own in results.items() if own.mean() > MAX_WRONG_SHARE]
        if (is_rejected := self.has_image & np.isin(shards, wrong_shards)).any():
            self.has_image &= ~is_rejected
            log.warning(
                f"--embeddings disagrees with the backbone on a sample of {len(wrong_shards):,} shards, so it embeds "
                f"their {is_rejected.sum():,} images, such as {self.collection.name(int(is_rejected.argmax()))}."
            )

    def _verify_texts(self) -> None:
        file_indices = self.places["texts"][:, 0]
        present = np.setdiff1d(file_indices, [-1])
        for file_index in present[:: max(1, -(-len(present) // FILES_SAMPLED))]:
            candidates = np.random.default_rng(0).permutation(np.flatnonzero(file_indices == file_index))
            sample = np.sort(candidates[: SAMPLE_SIZE // min(len(present), FILES_SAMPLED)])
            self._compare("texts", sample, self.backbone.encode_text(self.collection.captions.take(sample).to_pylist()))

    def _compare(self, kind: str, sample: np.ndarray, expected: Tensor) -> np.ndarray:
        """Returns which of the given embeddings of `sample` differ from the backbone's, `expected` [sample, width].

        Raises:
            ElipError: If their fraction exceeds `MAX_WRONG_SHARE`.
        """
        file_indices, given = self.places[kind][sample, 0], torch.empty_like(expected)
        for file_index, ours in by_label(sample, file_indices).items():
            for batch, vectors in self._read(kind, file_index, ours):
                given[sample.searchsorted(batch).tolist()] = vectors
        allowed = MAX_ERROR * (expected - expected.mean(0)).square().sum(1).mean().sqrt() + ROUNDING_ERROR
        is_wrong = ((given - expected).norm(dim=1) > allowed).numpy()
        if is_wrong.mean() > MAX_WRONG_SHARE:
            raise ElipError(
                f"The embeddings of the {kind} in {self.files[file_indices[is_wrong.argmax()]].metadata} are not those "
                f"of '{self.backbone.spec.name}': their mean cosine with its own is "
                f"{(given * expected).sum(1).mean():.3f}. "
                "Name the model that made them with --backbone, or leave out --embeddings."
            )
        return is_wrong

    def _read(self, kind: str, number: int, ours: np.ndarray) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Batches of `ours`, which are all in one file, with their unit vectors."""
        file = self.files[number]
        array = file.load(kind, self.backbone.embedding_size) if len(ours) else None
        for batch in in_batches(ours, ROWS_PER_BATCH):
            assert array is not None
            rows = self.places[kind][batch, 1]
            vectors = torch.from_numpy(array[rows].astype(np.float32))
            vectors /= vectors.norm(dim=1, keepdim=True)
            for row in rows[~vectors.sum(1).isfinite().numpy()]:
                raise ElipError(f"{file.metadata}, row {row + 1}: its embedding is zero or not finite. Make it again.")
            yield batch, vectors

    def blocks(self) -> Iterator[Arrays]:
        """As `features.embed_blocks` gives them."""
        for kind, places in self.places.items():
            for number, ours in by_label(np.arange(len(places)), places[:, 0]).items():
                for batch, vectors in self._read(kind, number, ours) if number >= 0 else ():
                    yield {kind: vectors.half().numpy(), f"{kind}_rows": batch}


def _each(column: pa.Array | pa.ChunkedArray) -> Iterator[str]:
    for start in range(0, len(column), ROWS_PER_BATCH):
        yield from (printable(str(text or "")) for text in column[start : start + ROWS_PER_BATCH].to_pylist())


def _hashes(texts: Iterable[str]) -> np.ndarray:
    return np.fromiter((xxhash.xxh3_64_intdigest(text.encode()) for text in texts), np.uint64)


def _key(name: str) -> str:
    """As in WebDataset: a file's own name, up to its first dot."""
    return re.split(r"[/\\]", name)[-1].partition(".")[0]


def _with_caption(images: np.ndarray, captions: np.ndarray) -> np.ndarray:
    return images * np.uint64(3) + captions


def _image_keys(collection: Collection) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the sorted hashes of each image's key, its key with each caption, and its uid.

    With them come the image of each hash, and whether the hash covers a caption, as a uid does too. A hash that two
    images share is left out.
    """
    names = _hashes(_key(printable(ref.member or ref.file)) for ref in collection.refs())
    uids, texts = _hashes(_each(collection.images["uid"])), _hashes(map(caption_key, _each(collection.captions)))
    (captions, images), everyone = collection.relevance.nonzero(), np.arange(len(collection))
    keys = np.concatenate([names, _with_caption(names[images], texts[captions]), uids[uids != names]])
    keys, first, counts = np.unique(keys, return_index=True, return_counts=True)
    is_own = (counts == 1) & (keys != _hashes([""]))
    owners = np.concatenate([everyone, images, everyone[uids != names]])
    return keys[is_own], owners[first[is_own]], first[is_own] >= len(names)


def _match(ours: dict[str, np.ndarray], file: EmbeddingFile) -> Arrays:
    """For each kind, the places among our sorted hashes that rows of the file have, and those rows."""
    with _readable(file.metadata):
        columns = pq.read_schema(file.metadata).names
        name, text = (
            next(filter(columns.__contains__, own), None) for own in (("image_path", "uid"), ("caption", "text"))
        )
        table = pq.read_table(file.metadata, columns=list(filter(None, (name, text))))
    if name is None:
        raise ElipError(f"{file.metadata} has no column `image_path` or `uid`. {LAYOUTS}")
    names = _hashes(map(_key, _each(table[name])))
    texts = _hashes(map(caption_key, _each(table[text])) if text else repeat("", len(table)))
    theirs = {"images": np.append(names, _with_caption(names, texts)), "texts": texts if file.texts else texts[:0]}
    found: dict[str, np.ndarray] = {}
    for kind, hashes in theirs.items():
        places = ours[kind].searchsorted(hashes)
        rows = np.flatnonzero(places < len(ours[kind]))
        rows = rows[ours[kind][places[rows]] == hashes[rows]]
        found |= {kind: places[rows], f"{kind}_rows": rows % len(table)}
    return found

"""The one way from texts and decoded images to first-stage features. What any command computes, the others reuse.

The features are kept in the cache under the content itself, so no change to a file can meet a stale entry.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from elip.backbones import Backbone, Preprocessing
from elip.data.collection import Collection
from elip.data.images import Decoded, decode_collection, read_digests, stack_pixels
from elip.runtime.progress import progress_bar
from elip.storage.cache import Cache

MAX_COPIED = 100_000
"""Prepared data and indexes hold their own features. Those of more images and texts than this are not cached too."""
TEXTS_PER_BLOCK = 8192
IMAGES_PER_WRITE = 512
UNIT_TOLERANCE = 1e-5

type Encode = Callable[[Sequence[Decoded]], Tensor]
"""Takes the backbone's place, for a caller that needs more of the same pass than the features."""


class FeatureStore:
    """Use it in a `with` block, at whose end the last images' features are written."""

    def __init__(self, backbone: Backbone, preprocessing: Preprocessing | None = None, num_copied: int = 0) -> None:
        """`num_copied` is the number of features that the caller will store itself."""
        self.backbone, self.preprocessing = backbone, preprocessing or backbone.spec.preprocessing
        self.is_cached = num_copied <= MAX_COPIED
        self._unwritten: list[tuple[bytes, bytes]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._write()

    @cached_property
    def _images(self) -> Cache:
        return Cache("images", self.backbone.digest, self.preprocessing)

    def _write(self) -> None:
        if self._unwritten:
            self._images.put(self._unwritten)
        self._unwritten = []

    def embed_texts(self, texts: Sequence[str], advance: Callable[[int], object]) -> Tensor:
        """Unit vectors [T, D], on the CPU. `advance` is told of each batch's size."""
        if not self.is_cached:
            return self.backbone.encode_text(texts, advance)
        cache, embeddings = Cache("texts", self.backbone.digest), torch.empty(len(texts), self.backbone.embedding_size)
        for start in range(0, len(texts), TEXTS_PER_BLOCK):
            block = embeddings[start : start + TEXTS_PER_BLOCK]
            # The key is the token ids and not the text, since the tokenizer is no part of the backbone's digest.
            tokens = self.backbone.tokenize(list(texts[start : start + TEXTS_PER_BLOCK]))
            keys = [row.tobytes() for row in tokens.numpy()]
            missing = _fill(block, cache, keys)
            advance(len(block) - len(missing))
            block[missing] = self.backbone.encode_tokens(tokens[missing], advance)
            cache.put((keys[row], block[row].numpy().tobytes()) for row in missing)
        return embeddings

    def look_up(self, digests: list[bytes]) -> tuple[Tensor, list[int]]:
        """Features [I, vectors, D] of the images with these SHA-256, and the places of those that are not known."""
        features = torch.zeros(len(digests), self.backbone.vectors_per_image, self.backbone.embedding_size)
        return features, _fill(features, self._images, digests) if self.is_cached else list(range(len(digests)))

    def embed_batch(self, batch: Sequence[Decoded], encode: Encode | None = None) -> Tensor:
        """Features [I, vectors, D], on the CPU. `encode` gets the whole batch, and the backbone only what is new."""
        if encode:
            features, missing = encode(batch).cpu(), list(range(len(batch)))
        else:
            features, missing = self.look_up([image.digest for image in batch])
            if missing:
                features[missing] = self.backbone.encode_images(stack_pixels([batch[row] for row in missing])).cpu()
        if self.is_cached:
            self._unwritten += [(batch[row].digest, features[row].numpy().tobytes()) for row in missing]
        if len(self._unwritten) >= IMAGES_PER_WRITE:
            self._write()
        return features


def embed_texts(backbone: Backbone, texts: Sequence[str]) -> Tensor:
    """Unit vectors [T, D] on the CPU, under a progress bar."""
    with progress_bar("Embedding texts", len(texts), " texts") as bar:
        return FeatureStore(backbone).embed_texts(texts, bar.update)


def embed_images(
    backbone: Backbone,
    collection: Collection,
    images: np.ndarray,
    problems: dict[int, str],
    preprocessing: Preprocessing | None = None,
    encode: Encode | None = None,
) -> tuple[Tensor, np.ndarray]:
    """Features [images, vectors, D] on the CPU, and the files' SHA-256 [images, 32]. `images` must ascend.

    Only the images that are not in the cache are decoded. One that fails is added to `problems`.
    """
    # The cache is asked about all the images at once, and need not be asked again for each batch.
    encode = encode or (lambda batch: backbone.encode_images(stack_pixels(batch)))
    with FeatureStore(backbone, preprocessing) as store:
        digests = read_digests(collection, images)
        features, missing = store.look_up([digest.tobytes() for digest in digests])
        batches = decode_collection(
            collection, images[missing], store.preprocessing, backbone.images_per_batch, problems
        )
        with progress_bar("Embedding images", len(missing), " images") as bar:
            for batch in batches:
                features[images.searchsorted([image.key for image in batch]).tolist()] = store.embed_batch(
                    batch, encode
                )
                bar.update(len(batch))
    return features, digests


def _fill(features: Tensor, cache: Cache, keys: list[bytes]) -> list[int]:
    """Writes the rows that the cache has, and returns the places of the others. A damaged row is no unit vector."""
    rows = features.zero_().flatten(1).numpy()
    for row, value in cache.get(keys):
        if len(value) == rows[row].nbytes:
            rows[row] = np.frombuffer(value, np.float32)
    is_whole = (features.norm(dim=-1) - 1).abs() < UNIT_TOLERANCE
    return np.flatnonzero(~is_whole.reshape(len(rows), -1).all(1).numpy()).tolist() if len(rows) else []

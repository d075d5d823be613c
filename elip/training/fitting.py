"""The training split, as a score's `fit` sees it."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from elip.data.arrays import in_batches
from elip.data.features import Features, rows_of
from elip.data.prepared import PreparedData
from elip.model.kv_store import KVStore
from elip.model.tower import KVCache
from elip.recipes import TrainSettings

IMAGES_PER_BATCH = 32


class TrainingSplit:
    """Implements `elip.model.scores.TrainingData`, which describes each method."""

    def __init__(self, data: PreparedData, features: Features, store: KVStore, settings: TrainSettings) -> None:
        self.data, self.features, self.store, self.settings = data, features, store, settings
        self.images = np.concatenate(data.passes[0])
        self.masks, self.draw_rejected, self.texts = data.relevance.masks, data.relevance.draw_rejected, data.texts

    def positive_pairs(self) -> tuple[np.ndarray, np.ndarray]:
        pairs = self.data.relevance.by_image[self.images].tocoo()
        return pairs.col, self.images[pairs.row]

    def captions_of(self, images: np.ndarray, limit: int | None = None) -> np.ndarray:
        if limit is None:
            return self.data.relevance.all_captions(images)
        return np.unique(np.concatenate([self.data.relevance.captions_of(image)[:limit] for image in images]))

    def text_embeddings(self, captions: np.ndarray) -> Tensor:
        return rows_of(self.features.texts, captions)

    def image_features(self, images: np.ndarray) -> Tensor:
        return rows_of(self.features.images, images)

    def kv_caches(self, images: np.ndarray) -> Iterator[KVCache]:
        batches = [batch.tolist() for batch in in_batches(images, IMAGES_PER_BATCH)]
        return self.store.fetch_all(batches, self.data.images.read, "Fitting the scores")

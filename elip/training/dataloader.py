"""Prefetches each step's inputs on threads, so that the training thread only launches work on the device.

torch's DataLoader does not fit: its worker processes could not see which images the live KV cache already holds.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from accelerate import Accelerator
from torch import Tensor

from elip.data.features import rows_of
from elip.data.prepared import PreparedData
from elip.model.kv_store import KVStore, Pixels
from elip.model.scores import Scores
from elip.runtime.devices import pinned
from elip.runtime.progress import num_threads, read_ahead
from elip.training.sampler import Batch, BatchSampler

PREFETCH_IMAGE_COUNT = 512
MAX_PREFETCH_STEPS = 16


class StepInputs(NamedTuple):
    """On the host, and in pinned memory if the device is a GPU."""

    batch: Batch
    tokens: Tensor
    embeddings: Tensor
    """[captions, D]"""
    features: Tensor | None
    """[images, vectors, D], if a trained score reads them."""
    pixels: Pixels | None
    """The images whose KV cache is not in the store, if a trained score reads KV caches."""


class PrefetchingDataLoader:
    def __init__(
        self, data: PreparedData, sampler: BatchSampler, store: KVStore, scores: Scores, accelerator: Accelerator
    ) -> None:
        self.data = data
        self.sampler = sampler
        self.store = store
        self.accelerator = accelerator
        needs_kv_cache = [scores.by_name[name].needs_kv_cache for name in sampler.objectives]
        self.needs_pixels = any(needs_kv_cache)
        self.needs_features = not all(needs_kv_cache)

    def iterate_from(self, first_step: int) -> Iterator[StepInputs]:
        """Yields this rank's inputs for `first_step` and each later step. One thread loads one step."""
        step_count = min(PREFETCH_IMAGE_COUNT // self.sampler.images_per_step, MAX_PREFETCH_STEPS)
        prefetch_count = max(step_count, num_threads(), 2)
        return read_ahead(lambda item: self.load_step(*item), self.sampler.steps(first_step), prefetch_count)

    def load_step(self, step: int, groups: list[np.ndarray]) -> StepInputs:
        """`groups` holds the image indices of each of the step's hard-negative batches."""
        batch = self.sampler.batch(step, groups, self.accelerator.process_index, self.accelerator.num_processes)
        features = self.sampler.features
        device = self.store.device
        image_features = None
        if self.needs_features:
            image_features = pinned(rows_of(features.images, batch.images), device)
        pixels = None
        if self.needs_pixels:
            pixels = self.store.decode_missing(batch.images.tolist(), self.data.images.read)
        return StepInputs(
            batch=batch,
            tokens=self.store.tower.backbone.query_tokens(self.data.texts(batch.captions)),
            embeddings=pinned(rows_of(features.texts, batch.captions), device),
            features=image_features,
            pixels=pixels,
        )

"""The KV caches of many images in host memory, for training and evaluation."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from elip.model.tower import KVCache, PromptedTower
from elip.runtime.devices import pinned, send
from elip.runtime.progress import progress_bar, read_ahead


class Pixels(NamedTuple):
    images: list[int]
    values: torch.Tensor
    """uint8 [images, size, size, 3]"""


class KVStore:
    """Keeps the first images that it meets until its budget is spent, and encodes the others again each time.

    Nothing is evicted: epochs visit every image in turn, so any eviction would only trade one hit for another.
    """

    def __init__(self, tower: PromptedTower, num_images: int, budget_gb: float) -> None:
        self.tower, self.device = tower, tower.backbone.device
        self.num_images = num_images
        self.budget = budget_gb * 1e9
        self.history: list[list[int]] = []
        """The batches of images that filled the store, in order."""
        self._slots: dict[int, int] = {}
        self._kept: KVCache | None = None

    def __contains__(self, image: int) -> bool:
        return image in self._slots

    def keep(self, images: Sequence[int], cache: KVCache) -> None:
        if self._kept is None:
            # One allocation, whose pages are only committed when written, cannot fragment the heap.
            capacity = min(self.num_images, int(self.budget // sum(part[0].nbytes for part in cache)))
            self._kept = KVCache(*(torch.empty(capacity, *part.shape[1:], dtype=part.dtype) for part in cache))
        start = len(self._slots)
        count = min(len(images), len(self._kept.rows) - start)
        if not count:
            return
        for kept, part in zip(self._kept, cache, strict=True):
            kept[start : start + count] = part[:count]
        self.history.append(list(images))
        self._slots.update(zip(images[:count], range(start, start + count), strict=True))

    def refill(self, history: list[list[int]], read: Callable[[int], bytes]) -> None:
        """Fills it in the same batches as another store, since the last bits of a result depend on its batch."""
        deque(self.fetch_all(history, read, "Refilling the KV cache"), maxlen=0)

    def fetch_all(self, batches: Sequence[list[int]], read: Callable[[int], bytes], title: str) -> Iterator[KVCache]:
        """The KV cache of each batch in turn, under a progress bar. `read` gives an image's file."""
        decoded = read_ahead(lambda batch: self.decode_missing(batch, read), batches, 4)
        with progress_bar(title, sum(map(len, batches)), " images") as bar:
            for batch, pixels in zip(batches, decoded, strict=True):
                yield self.fetch(batch, pixels)
                bar.update(len(batch))

    def embed_and_keep(self, images: Sequence[int], pixels: torch.Tensor) -> torch.Tensor:
        """First-stage features, from the pass that also fills the store."""
        cache, features = self.tower.encode_and_embed(pixels)
        self.keep(images, cache)
        return features

    def decode_missing(self, images: Sequence[int], read: Callable[[int], bytes]) -> Pixels:
        """The pixels that `fetch` will need. Safe on a thread that reads ahead, since the store only grows."""
        preprocessing = self.tower.backbone.spec.preprocessing
        missing = [image for image in dict.fromkeys(images) if image not in self]
        values = np.empty((len(missing), preprocessing.size, preprocessing.size, 3), np.uint8)
        for row, image in zip(values, missing, strict=True):
            row[:] = preprocessing.load(read(image))
        return Pixels(missing, pinned(torch.from_numpy(values), self.device))

    def fetch(self, images: Sequence[int], pixels: Pixels | None = None) -> KVCache:
        """The KV cache of `images`, on the device. `pixels` must hold those that are not in the store."""
        if not images:
            return KVCache(*torch.empty(3, 0))
        return self.tower.memory.run(partial(self._fetch, images, pixels), self.tower.backbone.images_per_batch)

    def _fetch(self, images: Sequence[int], pixels: Pixels | None, batch_size: int) -> KVCache:
        kept, parts = [image for image in dict.fromkeys(images) if image in self], []
        if kept and self._kept:
            cache = self._kept.select(torch.tensor([self._slots[image] for image in kept]))
            parts.append(KVCache(*(send(part, self.device) for part in cache)))
        missing, values = pixels or ([], torch.empty(0))
        if len(wanted := [row for row, image in enumerate(missing) if image not in self]) < len(missing):
            missing, values = [missing[row] for row in wanted], values[wanted]  # an earlier step has encoded the others
        for start in range(0, len(missing), batch_size):
            parts.append(self.tower.encode(values[start : start + batch_size]))
            self.keep(missing[start : start + batch_size], parts[-1])
        whole = parts[0] if len(parts) == 1 else KVCache(*map(torch.cat, zip(*parts, strict=True)))
        rows = {image: row for row, image in enumerate(kept + missing)}
        return whole if list(rows) == list(images) else whole.select(torch.tensor([rows[image] for image in images]))

"""Choosing a query's candidates: the first stage's best among the images that pass its filter, counted by item."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from elip.search import metadata
from elip.search.catalog import Entry, Transaction
from elip.search.files import is_unchanged
from elip.search.metadata import Where
from elip.search.vectors import FirstStage, Match

PHOTOS_PER_ITEM = 3
"""An item is re-ranked by this many of its photos, those that the first stage likes best."""
FILTERS_REMEMBERED = 32
MAX_STALE_IMAGES = 10_000
"""A query stops replacing deleted or changed candidates after this many, so an unmounted share costs bounded time."""


class Candidate(NamedTuple):
    entry: Entry
    cosine: float
    item: str | int
    """Its slot if it has no item."""


class EntryLoader:
    """Reads entries by slot for one transaction, and checks each file once."""

    def __init__(self, view: Transaction) -> None:
        self.view = view
        self.stale_entries: list[Entry] = []
        self._entries: dict[int, Entry | None] = {}

    def load(self, slot: int) -> Entry | None:
        """Returns None if the image's file was deleted or changed after indexing."""
        if slot not in self._entries:
            entry = self.view.at(slot)
            if is_unchanged(entry):
                self._entries[slot] = entry
            else:
                self._entries[slot] = None
                self.stale_entries.append(entry)
        return self._entries[slot]


class Selection(NamedTuple):
    candidates: list[Candidate]
    item_count: int
    stale_count: int


class Candidates:
    """For one generation of an index."""

    def __init__(self, view: Transaction, device: torch.device) -> None:
        self.first_stage, self.items = FirstStage(view, device), metadata.items_by_slot(view)
        self._passing: dict[object, np.ndarray] = {}

    def find(
        self, loader: EntryLoader, texts: Tensor, item_count: int, where: Where | None, images_per_item: int
    ) -> list[Selection]:
        """For each of `texts` [T, D], up to `images_per_item` images of each of its best items, best first.

        An image whose file was deleted or changed is replaced by the next best.
        """
        among = self._passing_slots(loader.view, where) if where else None
        found: dict[int, Selection] = {}
        depth = item_count * (PHOTOS_PER_ITEM if self.items else 1)
        while waiting := [row for row in range(len(texts)) if row not in found]:
            for row, matches in zip(waiting, self.first_stage.search(texts[waiting], depth, among), strict=True):
                selection = self._select_best_items(loader, matches, item_count, images_per_item)
                is_exhausted = len(matches) < depth or selection.stale_count >= MAX_STALE_IMAGES
                if selection.item_count == item_count or is_exhausted:
                    found[row] = selection
            depth *= 4
        return [found[row] for row in range(len(texts))]

    def _passing_slots(self, view: Transaction, where: Where) -> np.ndarray:
        filters = metadata.normalized(view, where)
        if (slots := self._passing.get(filters)) is None:
            slots = metadata.find_passing_slots(view, filters)
            self._passing = (self._passing if len(self._passing) < FILTERS_REMEMBERED else {}) | {filters: slots}
        return slots

    def _select_best_items(
        self, loader: EntryLoader, matches: Sequence[Match], item_count: int, images_per_item: int
    ) -> Selection:
        candidates, image_counts, stale_count = [], Counter[str | int](), 0
        for slot, cosine in matches:
            item = self.items.get(slot, slot)
            if image_counts[item] == images_per_item or (item not in image_counts and len(image_counts) == item_count):
                continue
            if entry := loader.load(slot):
                image_counts[item] += 1
                candidates.append(Candidate(entry, cosine, item))
            elif (stale_count := stale_count + 1) == MAX_STALE_IMAGES:
                break
        return Selection(candidates, len(image_counts), stale_count)

"""The first stage over an index's vectors: exact, or for many, a 2-bit scan whose best are then scored exactly.

The scan visits every vector. Cells would be faster, but a text lies far from all images, and misses the right ones.
"""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from elip.backbones import SCORES_PER_BATCH, first_stage_scores
from elip.errors import ElipError
from elip.search import scan
from elip.search.catalog import Transaction

RESCORED_PER_RESULT, MIN_RESCORED = 20, 1000


class Match(NamedTuple):
    slot: int
    cosine: float


def get_version(view: Transaction) -> tuple[object, ...]:
    """Returns a value that changes whenever a `FirstStage` must be loaded again."""
    return view.get("generation"), view.get("scanned")


class FirstStage:
    """One generation of an index."""

    def __init__(self, view: Transaction, device: torch.device) -> None:
        catalog, self.version = view.catalog, get_version(view)
        slots, scanned = view.slots(), view.get("scanned") if find_spec("faiss") else None
        if not len(slots):
            raise ElipError(f"{catalog.folder} holds no images. Run `elip index`, or let it finish.")
        self.count, self.vectors = len(slots), catalog.vectors
        self.per_image = catalog.vector.shape[0]
        self.exact_slots = view.slots(scanned) if scanned else slots
        self.exact = self._read(self.exact_slots).to(device)
        self.scan: Any = None
        self.current: np.ndarray | None = None
        if scanned:
            self.scan = scan.read_scan(view)
            # The scan also holds slots that have since been freed, or given to another image.
            self.current = np.zeros(max(slots[-1] + 1, self.scan.ntotal // self.per_image), bool)
            self.current[slots], self.current[self.exact_slots] = True, False

    def search(self, texts: Tensor, top_k: int, among: np.ndarray | None = None) -> list[list[Match]]:
        """Each text's best `top_k` images, best first. `among` limits them to some slots, which ascend.

        Of equal cosines the lower slot comes first, so that a larger `top_k` only extends the result.
        """
        exact, exact_slots, current = self.exact, self.exact_slots, self.current
        if among is not None and current is not None and len(among) * self.per_image <= scan.MAX_UNSCANNED:
            exact, exact_slots, current = self._read(among).to(exact.device), among, None
        elif among is not None:
            rows = np.flatnonzero(np.isin(exact_slots, among))
            exact, exact_slots = exact[torch.from_numpy(rows).to(exact.device)], exact_slots[rows]
            current = None if current is None else current & np.isin(np.arange(len(current)), among)
        top_k, found = min(top_k, self.count if among is None else len(among)), []
        for batch in texts.split(max(1, SCORES_PER_BATCH // max(1, exact.shape[:2].numel()))):
            best = _select_top_k(first_stage_scores(batch, exact), top_k)
            for text, (rows, cosines) in zip(batch.cpu(), best, strict=True):
                slots = exact_slots[rows]
                if current is not None:
                    more = self._shortlist(text.numpy(), top_k, current)
                    cosines = np.concatenate([cosines, first_stage_scores(text[None], self._read(more))[0].numpy()])
                    slots = np.concatenate([slots, more])
                order = np.lexsort((slots, -cosines))[:top_k]
                found.append(list(map(Match, slots[order].tolist(), cosines[order].tolist(), strict=True)))
        return found

    def _read(self, slots: np.ndarray) -> Tensor:
        return torch.from_numpy(self.vectors.read(slots)).float()

    def _shortlist(self, text: np.ndarray, top_k: int, current: np.ndarray) -> np.ndarray:
        depth = wanted = max(MIN_RESCORED, RESCORED_PER_RESULT * top_k)
        while depth < self.scan.ntotal:
            vectors = self.scan.search(text[None], depth)[1][0]
            slots = np.unique(vectors[vectors >= 0] // self.per_image)
            if 2 * len(slots := slots[current[slots]]) >= wanted:
                return slots
            depth *= 4
        return np.flatnonzero(current)


def _select_top_k(scores: Tensor, top_k: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each row of `scores` [T, I], yields the columns and values of at least its top k and all ties of the last."""
    best = scores.topk(min(top_k + 1, scores.shape[1]))
    for row, (columns, values) in enumerate(zip(best.indices.cpu().numpy(), best.values.cpu().numpy(), strict=True)):
        if 0 < top_k < len(values) and values[-1] == values[-2]:
            all_values = scores[row].cpu().numpy()
            tied_columns = np.flatnonzero(all_values >= values[-1])
            yield tied_columns, all_values[tied_columns]
        else:
            yield columns, values

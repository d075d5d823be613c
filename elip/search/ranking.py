"""Scoring some queries' candidates, from the vectors and KV caches that an index holds."""

from collections.abc import Iterator

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from elip.backbones import Queries
from elip.backbones.images import stack
from elip.data.arrays import in_batches
from elip.model.tower import AnyCache
from elip.reranker import Reranker
from elip.runtime.progress import read_ahead
from elip.search.catalog import Entry, Transaction
from elip.search.files import content_in
from elip.search.hits import Scored
from elip.search.packing import Packer

CACHES_PER_BATCH = 128


def rank_candidates(
    model: Reranker, packer: Packer | None, view: Transaction, queries: Queries, candidates: list[list[Entry]]
) -> list[list[Scored]]:
    """Re-ranks each query's `candidates`, whose files must be unchanged. Returns all of them, best first."""
    entries_by_slot = {entry.slot: entry for own in candidates for entry in own}
    slots = sorted(entries_by_slot)
    entries = [entries_by_slot[slot] for slot in slots]
    rows = [torch.from_numpy(np.searchsorted(slots, [entry.slot for entry in own])) for own in candidates]
    padded_rows = pad_sequence(rows, batch_first=True, padding_value=-1)
    vectors = torch.from_numpy(view.catalog.vectors.read(slots)).to(queries.embeddings)
    batches = _kv_caches(model, packer, view, entries)
    padded_scores = model.fuse(queries, model.rescorer(queries)(padded_rows, vectors, batches))
    applied_fractions = model.compute_applied_fractions(queries).tolist()
    rankings = []
    for query_entries, scores, applied_fraction in zip(candidates, padded_scores, applied_fractions, strict=True):
        ranking = [
            Scored(entry, score, position, round(applied_fraction, 3))
            for position, (entry, score) in enumerate(zip(query_entries, scores.tolist(), strict=False))
        ]
        rankings.append(sorted(ranking, key=lambda scored: -scored.score))
    return rankings


def add_probabilities(model: Reranker, ranking: list[Scored], *, listwise: bool) -> list[Scored]:
    """Returns one query's non-empty `ranking` with probabilities, if `model` is calibrated.

    `listwise` is for the first stage's best items, which compete. Otherwise each probability depends on its pair alone.
    """
    if model.calibration is None:
        return ranking
    scores = torch.tensor([[scored.score for scored in ranking]])
    if listwise:
        probabilities = model.calibration.compute_listwise(scores, torch.tensor([ranking[0].applied_fraction]))
    else:
        probabilities = model.calibration.compute_pairwise(scores)
    return [scored._replace(probability=p) for scored, p in zip(ranking, probabilities[0].tolist(), strict=True)]


def _kv_caches(
    model: Reranker, packer: Packer | None, view: Transaction, entries: list[Entry]
) -> Iterator[tuple[list[int], AnyCache]]:
    backbone, rows = model.backbone, np.arange(len(entries))
    stored = np.array([packer is not None and entry.layout == packer.layout for entry in entries], dtype=bool)
    for batch in in_batches(rows[stored], CACHES_PER_BATCH):
        assert packer
        records = view.catalog.records(packer.layout, packer.record).read([entries[n].state or 0 for n in batch])
        yield batch.tolist(), packer.unpack(records)
    contents = (content_in(view, entries[n]) for n in rows[~stored])
    pixels = read_ahead(backbone.spec.preprocessing.load, contents, 2 * backbone.images_per_batch)
    for batch in in_batches(rows[~stored], backbone.images_per_batch):
        yield batch.tolist(), model.tower.encode(stack([next(pixels) for _ in batch]))

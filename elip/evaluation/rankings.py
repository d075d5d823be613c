"""Rankings, held as their first k images and the ranks of their positives. Ties always go against a positive.

Shapes: T queries, I images, P positives of all queries. A rank counts from 0.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from elip.data.arrays import places_in_runs


class Scores(NamedTuple):
    """The first stage's scores, which are too many to hold whole, as a function of a slice of the queries."""

    of: Callable[[slice], Tensor]
    """[queries, I]. An image that the query does not rank has -inf."""
    batch_size: int


class Positives(NamedTuple):
    """The positives of all queries, as arrays [P] sorted by query and then by rank. Every query has at least one."""

    queries: np.ndarray
    images: np.ndarray
    grades: np.ndarray
    ranks: np.ndarray
    """Floats, infinite for a positive that was not ranked."""

    def select(self, index: np.ndarray | slice) -> Positives:
        return Positives(*(part[index] for part in self))

    def of_queries(self, rows: slice) -> Positives:
        """With the queries numbered from the slice's start."""
        part = self.select(slice(*self.queries.searchsorted([rows.start, rows.stop])))
        return part._replace(queries=part.queries - rows.start)

    @property
    def places(self) -> np.ndarray:
        """How many positives of its query precede each."""
        return places_in_runs(self.queries)

    @property
    def first_images(self) -> np.ndarray:
        """[T]: each query's positive of the lowest number."""
        return np.minimum.reduceat(self.images, np.flatnonzero(self.places == 0))


class Ranking(NamedTuple):
    head: Tensor
    """[T, k], best first, filled with -1 where a query ranks fewer."""
    positives: Positives

    @property
    def grades(self) -> np.ndarray:
        """[T, k], of the head's images. A negative's is 0."""
        inside = self.positives.select(self.positives.ranks < self.head.shape[1])
        grades = np.zeros(self.head.shape, dtype=inside.grades.dtype)
        grades[inside.queries, inside.ranks.astype(np.int64)] = inside.grades
        return grades


def rank(scores: Scores, grades: sparse.csr_array, top_k: int) -> Ranking:
    """`grades` [T, I] marks the positives."""
    heads, parts = [], []
    for rows in _batches(grades.shape[0], scores):
        batch = scores.of(rows)
        positives = _rank_positives(batch, grades[rows].tocoo())
        heads.append(_best_images(batch, positives, min(top_k, batch.shape[1])))
        parts.append(positives._replace(queries=positives.queries + rows.start))
    return Ranking(torch.cat(heads), Positives(*map(np.concatenate, zip(*parts, strict=True))))


def rerank(ranking: Ranking, scores: Tensor) -> Ranking:
    """The head sorted by `scores` [T, k]. Other images keep their places below it."""
    head, positives = ranking
    order = np.lexsort((ranking.grades, -scores.masked_fill(head < 0, -torch.inf).numpy()))
    ranks, inside = positives.ranks.copy(), positives.ranks < head.shape[1]
    ranks[inside] = order.argsort(1)[positives.queries[inside], ranks[inside].astype(np.int64)]
    moved = positives._replace(ranks=ranks).select(np.lexsort((ranks, positives.queries)))
    return Ranking(head.gather(1, torch.from_numpy(order)), moved)


def whole_lists(scores: Scores, ranking: Ranking, min_depth: int) -> Iterator[np.ndarray]:
    """Each query's images in order, down to its last ranked positive. `scores` give the order below the head."""
    top_k = ranking.head.shape[1]
    for rows in _batches(len(ranking.head), scores):
        batch, positives = scores.of(rows), ranking.positives.of_queries(rows)
        depths = np.full(len(batch), min(max(top_k, min_depth), batch.shape[1]))
        np.maximum.at(depths, positives.queries, np.nan_to_num(positives.ranks, posinf=0).astype(np.int64) + 1)
        lists = _best_images(batch, positives, depths.max())
        lists[:, :top_k] = ranking.head[rows]
        for images, depth in zip(lists.numpy(), depths, strict=True):
            yield images[:depth][images[:depth] >= 0]


def _batches(count: int, scores: Scores) -> Iterator[slice]:
    return (slice(start, start + scores.batch_size) for start in range(0, count, scores.batch_size))


def _of_negatives(scores: Tensor, positives: Positives) -> Tensor:
    negatives = scores.clone()
    negatives[positives.queries, positives.images] = -torch.inf
    return negatives


def _rank_positives(scores: Tensor, grades: sparse.coo_array) -> Positives:
    """Without sorting the gallery: each negative is placed among its query's sorted positives."""
    own = scores[grades.row, grades.col].cpu().numpy()
    order = np.lexsort((grades.data, -own, grades.row))
    positives = Positives(grades.row.astype(np.int64), grades.col.astype(np.int64), grades.data * 1.0, own).select(
        order
    )
    own, places = positives.ranks, positives.places
    bounds = scores.new_full((len(scores), places.max() + 2), torch.inf)
    bounds[positives.queries, places] = torch.from_numpy(-own).to(scores.device)
    beaten_by = torch.searchsorted(bounds, _of_negatives(scores, positives).neg_())
    counts = torch.zeros_like(bounds, dtype=torch.long).scatter_add_(
        1, beaten_by, beaten_by.new_ones(()).expand_as(beaten_by)
    )
    ahead = counts.cumsum(1).cpu().numpy()[positives.queries, places]
    return positives._replace(ranks=np.where(own > -np.inf, ahead + places, np.inf))


def _best_images(scores: Tensor, positives: Positives, depth: int) -> Tensor:
    """[queries, depth]: the positives at their ranks, and the best negatives in the places between."""
    values, negatives = _of_negatives(scores, positives).topk(depth)
    negatives = negatives.masked_fill(values == -torch.inf, -1).cpu()
    inside = positives.select(positives.ranks < depth)
    images = torch.full_like(negatives, -1)
    images[inside.queries, inside.ranks.astype(np.int64)] = torch.from_numpy(inside.images)
    free = images < 0
    return torch.where(free, negatives.gather(1, (free.cumsum(1) - 1).clamp(0)), images)

"""Groups: the batches of images that training compares with one another."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional as F

from elip.backbones import first_stage_scores
from elip.data.arrays import by_label, in_batches
from elip.data.cells import CELL_SIZE, EXACT_LIMIT, ROWS_PER_BATCH, nearest_cells
from elip.data.features import Features, image_vectors, rows_of
from elip.data.relevance import Relevance
from elip.data.work import IN_MEMORY, Arrays, Work
from elip.runtime.devices import CPU

Grouping = Literal["hard", "random", "file"]

MAX_GROWTH = 5
GROUPS_MEASURED = 500
ROWS_FOR_MEAN = 4096


@dataclass(frozen=True, kw_only=True)
class Hardness:
    """Means over the captions of a sample of groups."""

    hardest_negative: float
    """The first-stage score of a caption's best negative."""
    outranked_percent: float
    """Captions for which a negative beats every positive."""
    usable_negatives: float
    removed_as_positives: float
    """The other images of its group that share a caption, and so cannot be its negatives."""
    removed_as_duplicates: float
    without_negatives_percent: float


def make_groups(
    features: Features,
    relevance: Relevance,
    images: np.ndarray,
    *,
    grouping: Grouping,
    size: int,
    max_per_caption: int,
    rng: np.random.Generator,
    device: torch.device = CPU,
    work: Work = IN_MEMORY,
) -> list[np.ndarray]:
    """One pass: each of `images` is in exactly one group."""
    if grouping == "hard":
        groups = list(_hard_groups(features, relevance, images, size, max_per_caption, rng, device, work))
    else:
        groups = in_batches(rng.permutation(images) if grouping == "random" else images, size)
    return groups if grouping == "file" else _dissolve_useless(groups, relevance, size)


def _hard_groups(
    features: Features,
    relevance: Relevance,
    images: np.ndarray,
    size: int,
    cap: int,
    rng: np.random.Generator,
    device: torch.device,
    work: Work,
) -> Iterator[np.ndarray]:
    # Without its mean, a feature says what sets an image apart; with it, all images look alike.
    some = np.sort(rng.choice(images, min(len(images), ROWS_FOR_MEAN), False))
    vectors = partial(_joint_vectors, features, relevance, _both_features(features, relevance, some).mean(0))
    # Only a caption with more images than the cap can exceed it. One that all images have is ignored, since no grouping
    # can give it a negative.
    present, counts = relevance.label_counts(images)
    crowded = present[(counts > cap) & (counts < len(images))]
    labels = relevance.by_family[:, crowded] if len(crowded) else None

    def gather(job: tuple[np.ndarray, int]) -> Arrays:
        cell, seed = job
        caps = None if labels is None else _Caps(labels, relevance.families[cell], cap)
        own = torch.cat([vectors(batch) for batch in in_batches(cell, ROWS_PER_BATCH)])
        groups = list(_gather(own, caps, size, np.random.default_rng(seed)))
        return {"images": cell[np.concatenate(groups)], "ends": np.cumsum([len(group) for group in groups])}

    def grouped(name: str, cells: Iterable[np.ndarray], limit: int) -> Iterator[np.ndarray]:
        """A cell of more than `limit` images is divided at random."""
        parts = [
            np.sort(part) for cell in cells for part in np.array_split(rng.permutation(cell), -(-len(cell) // limit))
        ]
        for found in work.run("Grouping", name, [(part, int(rng.integers(2**62))) for part in parts], gather):
            yield from np.split(found["images"], found["ends"][:-1])

    left, cells = [], by_label(images, nearest_cells(vectors, images, 1, rng, device, work)[:, 0]).values()
    for group in grouped("groups", cells, EXACT_LIMIT):
        if len(group) == size or len(images) <= EXACT_LIMIT:
            yield group
        else:
            left.append(group)
    # What could not fill a group in its own cell, as when a cell holds one class, is grouped across cells.
    yield from grouped("rest", [np.concatenate(left)], max(CELL_SIZE, 2 * size)) if left else ()


def _both_features(features: Features, relevance: Relevance, images: np.ndarray) -> Tensor:
    """[images, 2, D]: each image's own feature, and the direction of its captions'."""
    pairs = relevance.by_image[images]
    owners = torch.arange(len(images)).repeat_interleave(torch.from_numpy(np.diff(pairs.indptr)).long())
    texts = torch.zeros(len(images), features.texts.shape[1]).index_add_(
        0, owners, rows_of(features.texts, pairs.indices)
    )
    return torch.stack([image_vectors(features.images, images), F.normalize(texts, dim=-1)], 1)


def _joint_vectors(features: Features, relevance: Relevance, mean: Tensor, images: np.ndarray) -> Tensor:
    """One vector for each image. The product of two is the sum of four similarities: image to image, caption to
    caption, and each caption to the other image."""
    return F.normalize(F.normalize(_both_features(features, relevance, images) - mean, dim=-1).sum(1), dim=-1)


class _Caps:
    """Keeps a group to at most `cap` images with any one of `labels` [families, labels]."""

    def __init__(self, labels: sparse.csr_array, families: np.ndarray, cap: int) -> None:
        present, self.family_of = np.unique(families, return_inverse=True)
        rows = labels[present]
        self.by_family = rows[:, np.unique(rows.indices)]
        self.by_label, self.cap = sparse.csr_array(self.by_family.T), cap
        self.has_label = np.diff(self.by_family.indptr)[self.family_of] > 0

    def may_exceed(self, group: np.ndarray) -> bool:
        return int(np.count_nonzero(self.has_label[group])) > self.cap

    def nearest(self, similarity: np.ndarray, size: int) -> np.ndarray:
        group: list[int] = []
        starts, counts = self.by_family.indptr, np.zeros(self.by_label.shape[0], dtype=np.int64)
        while len(group) < size and similarity[nearest := int(similarity.argmax())] > -np.inf:
            group.append(nearest)
            similarity[nearest] = -np.inf
            family = self.family_of[nearest]
            labels = self.by_family.indices[starts[family] : starts[family + 1]]
            counts[labels] += 1
            for full in labels[counts[labels] == self.cap]:
                families = self.by_label.indices[self.by_label.indptr[full] : self.by_label.indptr[full + 1]]
                similarity[np.isin(self.family_of, families, kind="table")] = -np.inf
        return np.array(group)


def _gather(vectors: Tensor, caps: _Caps | None, size: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Makes groups greedily: a seed image takes its nearest neighbours that are in no group yet."""
    free = np.ones(len(vectors), dtype=bool)
    for seed in rng.permutation(len(vectors)):
        if not free[seed]:
            continue
        similarity = np.where(free, (vectors @ vectors[seed]).numpy(), -np.inf)
        similarity[seed] = np.inf
        count = min(size, int(np.count_nonzero(free)))
        group = np.argpartition(-similarity, count - 1)[:count]
        if caps and caps.may_exceed(group):
            group = caps.nearest(similarity, size)
        free[group] = False
        yield np.sort(group)


def _dissolve_useless(groups: list[np.ndarray], relevance: Relevance, size: int) -> list[np.ndarray]:
    """A group in which some caption has no negative is dealt out among the others, while they have room."""
    useful: list[np.ndarray] = []
    loose: list[np.ndarray] = []
    for group in groups:
        (useful if relevance.label_counts(group)[1].max() < len(group) else loose).append(group)
    room = (MAX_GROWTH - 1) * size * len(useful)
    count = int(np.cumsum([len(group) for group in loose]).searchsorted(room, "right"))
    if not count:
        return groups
    extra = np.concatenate(loose[:count])
    grown = [np.concatenate([group, extra[number :: len(useful)]]) for number, group in enumerate(useful)]
    return grown + loose[count:]


def measure_hardness(
    features: Features, relevance: Relevance, groups: list[np.ndarray], rng: np.random.Generator
) -> Hardness:
    per_caption = []
    for number in rng.permutation(len(groups))[:GROUPS_MEASURED]:
        images = groups[number]
        captions = relevance.all_captions(images)
        positive, negative = relevance.masks(captions, images)
        scores = first_stage_scores(rows_of(features.texts, captions), rows_of(features.images, images)).numpy()
        best_negative, best_positive = (np.where(mask, scores, -np.inf).max(1) for mask in (negative, positive))
        counts = negative.sum(1), positive.sum(1) - 1, (~positive & ~negative).sum(1)
        per_caption.append(np.stack([best_negative, best_negative >= best_positive, *counts]))
    hardest, outranked, usable, positives, duplicates = np.concatenate(per_caption, 1)
    return Hardness(
        hardest_negative=float(hardest[usable > 0].mean()) if usable.any() else 0.0,
        outranked_percent=100 * float(outranked.mean()),
        usable_negatives=float(usable.mean()),
        removed_as_positives=float(positives.mean()),
        removed_as_duplicates=float(duplicates.mean()),
        without_negatives_percent=100 * float((usable == 0).mean()),
    )

"""Both stages over a gallery, shared by evaluation and by training's validation."""

from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from elip.backbones import SCORES_PER_BATCH, first_stage_scores
from elip.evaluation.rankings import Ranking, Scores, rank
from elip.model.rescoring import Rescorer, pairs_of


def dense_scores(texts: Tensor, images: Tensor, pool: sparse.csr_array | None = None) -> Scores:
    """The first stage on features [T, D] and [I, vectors, D], on one device. `pool` marks the pairs that it ranks."""

    def score(rows: slice) -> Tensor:
        scores = first_stage_scores(texts[rows], images)
        if pool is None:
            return scores
        return scores.masked_fill(~torch.from_numpy(pool[rows].toarray()).to(scores.device), -torch.inf)

    return Scores(score, max(1, SCORES_PER_BATCH // images.shape[:2].numel()))


def captioned_images(grades: sparse.csr_array) -> Tensor:
    """The images that some text of `grades` [T, I] belongs to. Only these can be queries."""
    return torch.from_numpy(np.unique(grades.indices).astype(np.int64))


def rank_captions(texts: Tensor, images: Tensor, grades: sparse.csr_array, top_k: int) -> tuple[Scores, Ranking]:
    """The same first stage with the `captioned_images` as the queries, and its ranking."""
    owners, size = captioned_images(grades), max(1, SCORES_PER_BATCH // (len(texts) * images.shape[1]))
    images = images[owners.to(images.device)]
    scores = Scores(lambda rows: first_stage_scores(texts, images[rows]).T.contiguous(), size)
    return scores, rank(scores, sparse.csr_array(grades.T)[owners.numpy()], top_k)


def both_directions(
    rescore: Rescorer, images: Tensor | None, captions: Tensor | None, owners: Tensor, *job: Any
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Each score of the texts' candidate `images` [T, k], and of the `captions` [O, k] of the images `owners` [O].

    One pass over the KV caches serves both, and a pair that both have is scored once. `job` goes to `rescore`.
    """
    heads = [torch.empty(0, 1, dtype=torch.long) if head is None else head for head in (images, captions)]
    rows, texts = pairs_of(heads[1])
    pairs = torch.cat([torch.stack(pairs_of(heads[0])), torch.stack([texts, owners[rows]])], 1)
    width = int(pairs[1].max()) + 2  # a missing candidate is -1
    distinct, places = (pairs[0] * width + pairs[1] + 1).unique(return_inverse=True)
    found = rescore.of_pairs(distinct // width, distinct % width - 1, *job)
    forward, backward = (
        {name: values[own].view(head.shape) for name, values in found.items()}
        for own, head in zip(places.split([head.numel() for head in heads]), heads, strict=True)
    )
    return forward, backward


def given_scores(candidates: sparse.csr_array) -> Scores:
    """Another engine's results [T, I], whose scores are above zero, as the first stage."""

    def score(rows: slice) -> Tensor:
        scores = torch.from_numpy(candidates[rows].toarray()).float()
        return scores.masked_fill(scores == 0, -torch.inf)

    return Scores(score, max(1, SCORES_PER_BATCH // candidates.shape[1]))

"""Prompted scores of any set of pairs, chunk by chunk, for training and inference alike.

Shapes: T queries, P pairs, n prompts, W width, D pair features.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from elip.model.pooling import PoolingTower
from elip.model.tower import AnyCache, Projections, PromptedTower, project
from elip.runtime.devices import send

FP16_GRADIENT_SCALES = (1024.0, 32.0, 1.0, 1 / 32)
"""A cosine's gradient would underflow in fp16, so it is computed at the first of these that does not overflow."""
MAX_SHARED_BYTES = 500_000_000
MAX_PADDING = (5, 12)
"""A chunk pads every image to the same number of pairs, and ends before that exceeds this multiple of its real pairs.
Only attention pays for the padding, and it is a small part of the work. The second value is for a GPU, where
each further chunk costs more than the padding does."""


class PromptedQueries(NamedTuple):
    prompts: Tensor
    """[T, n, W]"""
    targets: Tensor
    """[T, D]: a pair's score is its features times its query's target."""
    tokens: Tensor
    """[T, length]. Only BLIP-2's head reads them."""
    first: Projections | None = None
    """The prompts' projections in the first prompted block, if they were computed once for all images."""


class Chunk(NamedTuple):
    pairs: list[int]
    images: list[int]
    counts: list[int]


@torch.no_grad()
def share_first_block(tower: PromptedTower, queries: PromptedQueries) -> PromptedQueries:
    """Until they first attend, a query's prompts are the same for every image."""
    prompts, backbone = queries.prompts, tower.backbone
    if not tower.readonly or isinstance(tower, PoolingTower) or 3 * prompts.nbytes > MAX_SHARED_BYTES:
        return queries
    block, size = backbone.blocks[tower.prompted_blocks.start], tower.pairs_per_batch(prompts.shape[1])
    first = Projections(*(part.new_empty(len(prompts), *part.shape[1:]) for part in project(block, prompts[:1])))
    for start in range(0, len(prompts), size):
        for whole, part in zip(first, project(block, prompts[start : start + size]), strict=True):
            whole[start : start + size] = part
    return queries._replace(first=first)


def plan_chunks(image_of_pair: list[int], chunk_size: int, max_padding: int) -> Iterator[Chunk]:
    """Chunks of at most `chunk_size` pairs, each holding images with about equally many pairs."""
    by_image: dict[int, list[int]] = {}
    for pair, image in enumerate(image_of_pair):
        by_image.setdefault(image, []).append(pair)
    # Full chunks have one shape, whose kernels are built once.
    runs = [
        (image, pairs[start : start + chunk_size])
        for image, pairs in by_image.items()
        for start in range(0, len(pairs), chunk_size)
    ]
    chunk = Chunk([], [], [])
    for image, pairs in sorted(runs, key=lambda run: -len(run[1])):
        size = len(chunk.pairs) + len(pairs)
        if chunk.pairs and (size > chunk_size or chunk.counts[0] * (len(chunk.counts) + 1) > max_padding * size):
            yield chunk
            chunk = Chunk([], [], [])
        chunk.pairs.extend(pairs)
        chunk.images.append(image)
        chunk.counts.append(len(pairs))
    if chunk.pairs:
        yield chunk


def score_pairs(
    tower: PromptedTower,
    cache: AnyCache,
    queries: PromptedQueries,
    query_of_pair: Tensor,
    image_of_pair: Tensor,
    chunk_size: int | None = None,
) -> Tensor:
    """Prompted scores [P] in fp32, differentiable in the prompts and targets, in one chunk's memory.

    A pair's score depends on that pair's prompts alone. Each chunk is therefore back-propagated at once to
    `J = d score / d prompts` and freed, and the result carries the term `<J, prompts - prompts.detach()>`.
    That is zero in value and exact in gradient, for any loss and any chunking.
    """
    differentiate = torch.is_grad_enabled() and queries.prompts.requires_grad
    job = partial(_score_in_chunks, tower, cache, queries, query_of_pair, image_of_pair, differentiate)
    return tower.memory.run(job, chunk_size or tower.pairs_per_batch(queries.prompts.shape[1]), differentiate)


def _score_in_chunks(
    tower: PromptedTower,
    cache: AnyCache,
    queries: PromptedQueries,
    query_of_pair: Tensor,
    image_of_pair: Tensor,
    differentiate: bool,
    chunk_size: int,
) -> Tensor:
    backbone = tower.backbone
    # An empty product keeps a process that was dealt no pairs in the backward pass, where the others wait for it.
    scores, order = [queries.prompts[:0].sum((1, 2)) + queries.targets[:0].sum(1)], []
    for chunk in plan_chunks(image_of_pair.tolist(), chunk_size, MAX_PADDING[backbone.device.type != "cpu"]):
        on_host = query_of_pair[torch.tensor(chunk.pairs)]
        rows = send(on_host, backbone.device)
        prompts, targets = queries.prompts.index_select(0, rows), queries.targets.index_select(0, rows)
        leaf = prompts.detach().requires_grad_(differentiate)
        first = queries.first and Projections(*(part.index_select(0, rows) for part in queries.first))
        features = tower(cache.select(torch.tensor(chunk.images)), chunk.counts, leaf, queries.tokens[on_host], first)
        score = (features.detach() * targets).sum(1)
        if differentiate:
            jacobian = _jacobian(features, leaf, targets.detach(), backbone.dtype)
            score = score + (jacobian * (prompts - prompts.detach())).sum((1, 2))
        del features  # in fp16 its graph is still there
        scores.append(score)
        order += chunk.pairs
    return torch.cat(scores)[send(np.argsort(order), backbone.device)]


def _jacobian(features: Tensor, prompts: Tensor, targets: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype != torch.float16:
        return torch.autograd.grad(features, prompts, targets)[0]
    for scale in FP16_GRADIENT_SCALES:
        (scaled,) = torch.autograd.grad(features, prompts, targets * scale, retain_graph=True)
        if scaled.isfinite().all():
            break
    return scaled / scale

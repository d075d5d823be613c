"""Copies of a picture: byte-identical, or re-encoded, resized or lightly retouched."""

from functools import partial

import numpy as np
import torch
from scipy.sparse.csgraph import connected_components

from elip.data.arrays import by_label, in_batches, links
from elip.data.cells import nearest_cells
from elip.data.features import Features, image_vectors
from elip.data.thumbnails import GREY_BYTES, colour_change, outlines
from elip.data.work import IN_MEMORY, Work
from elip.runtime.devices import CPU

# A copy must pass all three tests below, since different photos of similar things are the negatives that we want.
# `python -m benchmarks.duplicates` measures both kinds of error.
MIN_OUTLINE_CORRELATION = 0.97
MAX_COLOUR_CHANGE = 0.2
MIN_FEATURE_COSINE = 0.7
TWIN_CORRELATION = 0.995
"""Two copies this alike are called twins. They have the same other copies, so only one of them is searched for."""
ROWS_PER_BATCH = 512
COLUMNS_PER_BATCH = 2048
SKETCH_SIZE = 64
_NO_EDGES = np.empty((2, 0), dtype=np.int64)
CELLS_SEARCHED = 2
"""Two copies may lie on either side of the border between cells."""


def first_copies(digests: np.ndarray, readable: np.ndarray) -> np.ndarray:
    """For each image, the first with the same bytes. An unreadable one stands for itself."""
    images, first = np.flatnonzero(readable), np.arange(len(readable))
    # Only images that agree in their first 8 bytes are compared whole, which spares sorting all the digests.
    starts = digests.view(np.uint64)[images, 0]
    ordered = np.sort(starts)
    images = images[np.isin(starts, ordered[1:][ordered[1:] == ordered[:-1]])]
    _, firsts, numbers = np.unique(digests[images].view("V32")[:, 0], return_index=True, return_inverse=True)
    first[images] = images[firsts[numbers]]
    return first


def join(count: int, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Connected components. Edge i links `left[i]` and `right[i]`, and each node gets the lowest node of its
    component."""
    _, labels = connected_components(links(left, right, (count, count)), directed=False)
    return np.unique(labels, return_index=True)[1][labels]


def near_duplicates(
    features: Features, images: np.ndarray, rng: np.random.Generator, device: torch.device = CPU, work: Work = IN_MEMORY
) -> np.ndarray:
    """Edges [2, E] that connect every set of copies among `images`."""
    nearest = nearest_cells(partial(image_vectors, features.images), images, CELLS_SEARCHED, rng, device, work)
    visitors = by_label(images.repeat(nearest.shape[1]), nearest.flatten())
    cells = [(members, visitors[cell]) for cell, members in by_label(images, nearest[:, 0]).items()]
    projection = torch.linalg.qr(torch.randn(GREY_BYTES, SKETCH_SIZE, generator=torch.Generator().manual_seed(0)))[0]
    search = partial(_search_cell, features, projection)
    found = work.run("Finding near-duplicates", "copies", cells, lambda cell: {"edges": search(*cell)})
    return np.concatenate([_NO_EDGES, *(own["edges"] for own in found)], 1)


def _search_cell(features: Features, projection: torch.Tensor, members: np.ndarray, visitors: np.ndarray) -> np.ndarray:
    """`visitors` ascend, and include the `members`.

    Most pairs are ruled out by their sketches, which are orthogonal projections of the outlines. A projection never
    makes a distance longer, so no copy is lost.
    """
    sketches = torch.empty(len(visitors), SKETCH_SIZE)
    for part, own in zip(sketches.split(ROWS_PER_BATCH), in_batches(visitors, ROWS_PER_BATCH), strict=True):
        part.copy_(outlines(features.thumbnails, own) @ projection)
    halves = sketches.norm(dim=1).square() / 2
    is_open, edges = halves.numpy() > 0, [_NO_EDGES]  # a flat picture has no outline, and so no copies
    queue = visitors.searchsorted(members)
    while len(queue := queue[is_open[queue]]):
        batch = queue[:ROWS_PER_BATCH]
        for block in in_batches(np.flatnonzero(is_open), COLUMNS_PER_BATCH):
            left, right = torch.from_numpy(batch), torch.from_numpy(block)
            # For unit vectors, half the squared distance is 1 minus the correlation.
            closeness = torch.addmm(-halves[right], sketches[left], sketches[right].T).numpy()
            closeness[np.intersect1d(batch, block, return_indices=True)[1:]] = -np.inf  # no image is its own copy
            needed = halves[left].numpy() - (1 - MIN_OUTLINE_CORRELATION) - 1e-5
            if len(rows := np.flatnonzero(closeness.max(1) >= needed)):
                columns = np.flatnonzero((closeness[rows] >= needed[rows, None]).any(0))
                found, twins = _copies_between(features, visitors[batch[rows]], visitors[block[columns]])
                edges.append(found)
                # A twin needs no search of its own, so a million copies of one placeholder are looked at once.
                is_open[visitors.searchsorted(twins)] = False
        is_open[batch] = False
    return np.concatenate(edges, 1)


def _copies_between(features: Features, batch: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the edges [2, E] that link copies across the two sets, and which of `others` have a twin in `batch`."""
    correlation = (outlines(features.thumbnails, batch) @ outlines(features.thumbnails, others).T).numpy()
    correlation[np.intersect1d(batch, others, return_indices=True)[1:]] = 0  # no image is its own copy
    same = correlation >= MIN_OUTLINE_CORRELATION
    rows, columns = np.flatnonzero(same.any(1)), np.flatnonzero(same.any(0))
    left, right, correlation = batch[rows], others[columns], correlation[np.ix_(rows, columns)]
    if not len(rows):
        return _NO_EDGES, right
    cosine = image_vectors(features.images, left) @ image_vectors(features.images, right).T
    agree = (cosine >= MIN_FEATURE_COSINE) & (colour_change(features.thumbnails, left, right) <= MAX_COLOUR_CHANGE)
    same = agree.numpy() & (correlation >= MIN_OUTLINE_CORRELATION)
    nodes = np.concatenate([left, right])
    twins = right[(same & (correlation >= TWIN_CORRELATION)).any(0)]
    return np.stack([nodes, nodes[_join_dense(same)]]), twins


def _join_dense(same: np.ndarray) -> np.ndarray:
    """`join` for the graph of a boolean matrix, whose nodes are its rows and then its columns. It never lists all the
    edges, of which a full matrix has too many."""
    height, count = len(same), sum(same.shape)
    rows, columns = np.flatnonzero(same.any(1)), np.flatnonzero(same.any(0))
    left = np.concatenate([rows, same.argmax(0)[columns]])
    right = np.concatenate([same.argmax(1)[rows], columns])
    # One edge for each node joins nearly everything. Only the edges between different sets remain.
    sets = join(count, left, height + right)
    more_left, more_right = np.nonzero(same & (sets[:height, None] != sets[height:]))
    return join(count, np.concatenate([left, more_left]), height + np.concatenate([right, more_right]))

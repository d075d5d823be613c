"""Metrics on resamples of the images. All rankings of one task get the same resamples, so differences are paired."""

from collections.abc import Iterable, Iterator

import numpy as np
from scipy import sparse
from scipy.special import digamma

from elip.evaluation.metrics import per_query
from elip.evaluation.rankings import Positives

NUM_RESAMPLES = 1000
DRAWS_PER_BATCH = 1 << 25

Resamples = dict[str, list[float]]


def _draws(count: int) -> Iterator[np.ndarray]:
    """Batches [count, resamples] of how often each image is drawn."""
    # NumPy never changes this generator, so results of different releases stay paired.
    rng, size = np.random.RandomState(0), max(1, DRAWS_PER_BATCH // count)
    for start in range(0, NUM_RESAMPLES, size):
        draws = np.empty((count, min(size, NUM_RESAMPLES - start)), np.float32)
        for column in draws.T:
            column[:] = np.bincount(rng.randint(count, size=count), minlength=count)
        yield draws


def resample_captions(positives: Positives) -> Resamples:
    return resample_means(per_query(positives), positives.first_images)


def resample_means(values: dict[str, np.ndarray], image_of_query: np.ndarray) -> Resamples:
    """The mean of per-query values on each resample. An image's queries are drawn together, as they are not
    independent."""
    _, numbers = np.unique(image_of_query, return_inverse=True)
    sums = np.stack([np.bincount(numbers, weights) for weights in (None, *values.values())])
    counts, *totals = np.concatenate([sums @ draws for draws in _draws(sums.shape[1])], 1)
    return {name: (total / counts).round(4).tolist() for name, total in zip(values, totals, strict=True)}


def resample_gallery(positives: Positives, lists: Iterable[np.ndarray], num_images: int) -> Resamples:
    """mAP over fixed queries, such as classes, with the gallery resampled. `lists` are the queries' whole rankings."""
    queries = []
    for query, images in enumerate(lists):
        own = positives.of_queries(slice(query, query + 1))
        ranks = own.ranks[own.ranks < np.inf].astype(np.int64)
        # Row j marks the images from positive j - 1 up to, but not including, positive j.
        starts = np.concatenate([[0], ranks])
        marks = np.ones(starts[-1], np.float32), images[: starts[-1]], starts
        queries.append((own.images, sparse.csr_array(marks, shape=(len(ranks), num_images))))
    means = []
    for draws in _draws(num_images):
        totals, present = np.zeros((2, draws.shape[1]))
        for images, between in queries:
            copies = draws[images].astype(np.float64)
            totals += _precisions(copies[: between.shape[0]], (between @ draws).cumsum(0, np.float64)) / copies.sum(
                0
            ).clip(1)
            present += copies.any(0)  # a class of which nothing was drawn is left out of the mean
        means.append(100 * totals / present.clip(1))
    return {"map": np.concatenate(means).round(4).tolist()}


def _precisions(copies: np.ndarray, ahead: np.ndarray) -> np.ndarray:
    """The sum of the precisions at all `copies` [positives, resamples], which have `ahead` images before them."""
    negatives_ahead = ahead - (copies.cumsum(0) - copies)
    # Copy j has the precision 1 - negatives / (ahead + j), and the sum over j is a difference of harmonic numbers.
    return (copies - negatives_ahead * (digamma(ahead + copies + 1) - digamma(ahead + 1))).sum(0)

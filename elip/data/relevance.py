"""Which images are a caption's positives, and which may serve as its negatives."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from elip.data.arrays import links, one_hot


@dataclass(frozen=True)
class Relevance:
    pairs: sparse.csr_array
    """[captions, images], boolean."""
    families: np.ndarray
    """[images], a number shared by near-duplicates and by the photos of one item."""
    rejected: sparse.csr_array | None = None
    """[captions, images], boolean: shown for the query and no match. These are its hard negatives."""

    @cached_property
    def by_image(self) -> sparse.csr_array:
        """[images, captions]"""
        return sparse.csr_array(self.pairs.T).sorted_indices()

    @cached_property
    def labels(self) -> np.ndarray:
        """[captions]. Those of a single family share a label, and each of the others has its own.

        A placeholder's thousands of copies are one family with thousands of captions, which all rule out the same
        negatives. As one label, they cost no more than one caption.
        """
        owners = sparse.csr_array(self.pairs @ one_hot(self.families))
        labels = len(self.families) + np.arange(owners.shape[0])
        single = np.diff(owners.indptr) == 1
        labels[single] = owners.indices[owners.indptr[:-1][single]]
        return labels

    @cached_property
    def by_family(self) -> sparse.csr_array:
        """[families, labels]"""
        captions, images = self.pairs.nonzero()
        return links(self.families[images], self.labels[captions], (len(self.families), sum(self.pairs.shape)))

    def label_counts(self, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The labels of the families of `images`, and how many of `images` each one covers."""
        families, sizes = np.unique(self.families[images], return_counts=True)
        rows = self.by_family[families]
        labels, places = np.unique(rows.indices, return_inverse=True)
        return labels, np.bincount(places, sizes.repeat(np.diff(rows.indptr)))

    @property
    def positives_per_caption(self) -> float:
        return self.pairs.nnz / np.count_nonzero(np.diff(self.pairs.indptr))

    def captions_of(self, image: int) -> np.ndarray:
        return self.by_image.indices[self.by_image.indptr[image] : self.by_image.indptr[image + 1]]

    def all_captions(self, images: np.ndarray) -> np.ndarray:
        return np.unique(self.by_image[images].indices)

    def draw_rejected(self, captions: np.ndarray, limit: int, rng: np.random.Generator) -> np.ndarray:
        """At most `limit` images that were rejected for some of `captions`."""
        if self.rejected is None:
            return np.empty(0, np.int32)
        return rng.permutation(np.unique(self.rejected[captions].indices))[:limit]

    def masks(self, captions: np.ndarray, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Positives and negatives, each [captions, images]. An image of the same family as a positive is no
        negative."""
        positive = _lookup(self.by_image[images], captions)
        labels, places = np.unique(self.labels[captions], return_inverse=True)
        return positive, ~_lookup(self.by_family[self.families[images]], labels)[places]


def _lookup(rows: sparse.csr_array, captions: np.ndarray) -> np.ndarray:
    """`rows[:, captions].T` for sorted captions, without scipy's cost in proportion to all captions."""
    found = np.zeros((len(captions), rows.shape[0]), dtype=bool)
    row = np.arange(rows.shape[0]).repeat(np.diff(rows.indptr))
    wanted = np.isin(rows.indices, captions)
    found[captions.searchsorted(rows.indices[wanted]), row[wanted]] = True
    return found

"""Deciding each image's fate: training, validation, or left out, and why."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse

from elip.data.arrays import one_hot
from elip.data.collection import Collection, Judgements
from elip.data.duplicates import first_copies, join, near_duplicates
from elip.data.features import Features
from elip.data.relevance import Relevance
from elip.data.work import Work
from elip.errors import ElipError
from elip.recipes import PrepareSettings


@dataclass(frozen=True)
class Selection:
    relevance: Relevance
    """It covers the kept images only. The captions of an identical copy have moved to the first copy."""
    train: np.ndarray
    validation: np.ndarray
    left_out: dict[str, np.ndarray]
    """Readable images that are in neither split, by reason. All arrays here are boolean, over the collection."""
    validation_pairs: sparse.csr_array | None = None
    """For judgements: the matches of the held-out queries, which `relevance` lacks. Then `validation` marks the images
    that were shown for those queries, and they may be training images too."""

    @property
    def validation_relevance(self) -> Relevance:
        pairs = self.validation_pairs
        return self.relevance if pairs is None else Relevance(pairs, self.relevance.families)


def select_images(
    collection: Collection,
    features: Features,
    readable: np.ndarray,
    settings: PrepareSettings,
    rng: np.random.Generator,
    device: torch.device,
    work: Work,
) -> Selection:
    everyone = np.arange(len(collection))
    first = first_copies(features.digests, readable)
    distinct = readable & (first == everyone)
    edges = [np.stack([everyone[own != everyone], own[own != everyone]]) for own in (first, collection.items())]
    if settings.mask_near_duplicates:
        edges.append(near_duplicates(features, np.flatnonzero(distinct).astype(np.int32), rng, device, work))
    families = join(len(collection), *np.concatenate(edges, 1))

    def with_relatives(marked: np.ndarray) -> np.ndarray:
        return np.isin(families, families[marked])

    is_test = collection.in_split("test", "exclude")
    like_test = with_relatives(is_test)
    kept = distinct & ~like_test
    pairs = _only(collection.relevance @ one_hot(first), kept)
    left_out = {
        "identical_copies": readable & ~distinct & ~like_test,
        "like_a_test_image": readable & like_test & ~is_test,
    }
    if judgements := collection.judgements:
        # A download has a copy of an image for each impression. If any copy matches a query, the image does.
        rejected = sparse.csr_array(_only((judgements.grades < 0) @ one_hot(first), kept) > pairs)
        selection = _split_by_query(Relevance(pairs, families, rejected), judgements, kept, left_out, settings, rng)
    else:
        validation = kept & with_relatives(collection.in_split("validation") & readable)
        if not validation.any():
            validation = _hold_out(families, kept, settings, rng)
        selection = Selection(Relevance(pairs, families), kept & ~validation, validation, left_out)
    if selection.train.sum() < 2:
        raise ElipError(
            f"Training needs at least 2 different images, and {selection.train.sum()} of the {len(collection):,} "
            "remain once test, validation, copied and unreadable ones are set aside. Add images."
        )
    return selection


def _only(pairs: sparse.sparray, marked: np.ndarray) -> sparse.csr_array:
    """The pairs [captions, images] of the marked images [images], or of the marked captions [captions, 1]."""
    kept = sparse.csr_array(pairs.multiply(marked))
    kept.eliminate_zeros()
    return kept


def images_in(pairs: sparse.csr_array) -> np.ndarray:
    return np.bincount(pairs.indices, minlength=pairs.shape[1]) > 0


def _split_by_query(
    whole: Relevance,
    judgements: Judgements,
    kept: np.ndarray,
    left_out: dict[str, np.ndarray],
    settings: PrepareSettings,
    rng: np.random.Generator,
) -> Selection:
    """Validation gets whole queries, so that each is as new to the model as tomorrow's will be."""
    assert whole.rejected is not None
    shown = sparse.csr_array(whole.pairs + whole.rejected)
    usable = (np.diff(whole.pairs.indptr) > 0) & judgements.in_split("", "train", "validation")
    held_out = usable & judgements.in_split("validation")
    if not held_out.any() and settings.validation_share and usable.sum() >= 4:
        drawn = rng.permutation(np.flatnonzero(usable))[: max(2, round(settings.validation_share * usable.sum()))]
        # A query counts against the limit with the images that no earlier one has shown.
        own = shown[drawn].tocoo()
        added = np.bincount(own.row[np.unique(own.col, return_index=True)[1]], minlength=len(drawn))
        held_out[drawn[added.cumsum() - added < settings.max_validation_images]] = True
    pairs, rejected = (_only(own, (usable & ~held_out)[:, None]) for own in (whole.pairs, whole.rejected))
    return Selection(
        Relevance(pairs, whole.families, rejected),
        train=images_in(pairs),
        validation=images_in(shown[held_out]),
        left_out=left_out | {"shown_for_no_usable_query": kept & ~images_in(shown[usable])},
        validation_pairs=_only(whole.pairs, held_out[:, None]),
    )


def _hold_out(
    families: np.ndarray, kept: np.ndarray, settings: PrepareSettings, rng: np.random.Generator
) -> np.ndarray:
    """Draws whole families at random until validation has its share, so that no copy of its images is trained on."""
    total = int(kept.sum())
    # A gallery of one image ranks nothing, and training needs two.
    wanted = max(2, round(settings.validation_share * total)) if settings.validation_share and total >= 4 else 0
    wanted = min(wanted, settings.max_validation_images)
    names, sizes = np.unique(families[kept], return_counts=True)
    order = rng.permutation(np.flatnonzero(sizes <= min(2 * wanted, total // 2)))
    chosen = order[np.cumsum(sizes[order]) - sizes[order] < wanted]
    return kept & np.isin(families, names[chosen])

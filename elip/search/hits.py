"""What a search returns, from its scored candidates."""

from collections.abc import Mapping
from typing import NamedTuple, TypedDict

from elip.search import metadata
from elip.search.catalog import Entry, Id, Transaction
from elip.search.cells import ITEM
from elip.search.metadata import Metadata


class Hit(TypedDict):
    id: Id
    path: str | None
    """None for an image that was added by id."""
    score: float
    """The model's raw score, or the first stage's cosine without re-ranking. A hit that follows the re-ranked
    candidates has its cosine, shifted to lie below their scores."""
    probability: float | None
    """That the image is what the query asks for. None if the model has no calibration or did not re-rank it."""
    applied_fraction: float
    """How much of the trained model scored it: 1 for all of it, less for a query far from the training captions, and 0
    for the first stage alone."""
    rank_before: int
    """Its rank before re-ranking, from 1: in the first stage, or among the ids that were given."""
    item: str | None
    """The product that it shows, if the index was made from a table with an item column."""
    metadata: Metadata
    """That table's other columns."""


class Scored(NamedTuple):
    entry: Entry
    score: float
    place: int
    """Among the query's candidates, from 0."""
    applied_fraction: float = 0.0
    probability: float | None = None


def best_of_each_item(ranked: list[Scored], items: Mapping[int, str]) -> list[Scored]:
    """`items` are by slot. An item's earlier place is that of its first photo, counted among the items."""
    places: dict[str | int, int] = {}
    best: dict[str | int, Scored] = {}
    for each in sorted(ranked, key=lambda each: each.place):
        places.setdefault(items.get(each.entry.slot, each.entry.slot), len(places))
    for each in ranked:
        item = items.get(each.entry.slot, each.entry.slot)
        best.setdefault(item, each._replace(place=places[item]))
    return list(best.values())


def as_hits(view: Transaction, ranked: list[Scored]) -> list[Hit]:
    hits = []
    for scored, columns in zip(ranked, metadata.read(view, [each.entry.id for each in ranked]), strict=True):
        entry = scored.entry
        item = columns.pop(ITEM, None)
        hits.append(
            Hit(
                id=entry.id,
                path=str(entry.ref) if entry.file else None,
                score=scored.score,
                probability=scored.probability,
                applied_fraction=scored.applied_fraction,
                rank_before=scored.place + 1,
                item=min(item) if isinstance(item, list) else item,
                metadata=columns,
            )
        )
    return hits

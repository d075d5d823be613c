"""Running a batch of searches: the re-ranked candidates, and after them further hits in first-stage order."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from elip.backbones import Queries
from elip.errors import ElipError, IndexStorageError, first_few
from elip.model.fusion import FIRST_STAGE
from elip.reranker import Reranker
from elip.runtime.progress import log
from elip.search.candidates import PHOTOS_PER_ITEM, Candidate, Candidates, EntryLoader
from elip.search.catalog import Entry, Transaction
from elip.search.hits import Hit, Scored, as_hits, best_of_each_item
from elip.search.metadata import Where
from elip.search.options import DEFAULT_LIMIT
from elip.search.packing import Packer
from elip.search.ranking import add_probabilities, rank_candidates


class Search(NamedTuple):
    """The arguments of `Index.search`."""

    query: str
    limit: int = DEFAULT_LIMIT
    top_k: int | None = None
    where: Where | None = None
    min_score: float | None = None
    rerank: bool = True


def get_rerank_depth(model: Reranker, limit: int, top_k: int | None) -> int:
    """Returns the number of candidates to re-rank. It does not depend on `limit`, so neither do the first hits."""
    top_k = model.settings.top_k if top_k is None else top_k
    if min(limit, top_k) < 1:
        raise ElipError(f"limit and top_k must be at least 1, not {min(limit, top_k)}.")
    return top_k


def check_search(model: Reranker, search: Search) -> None:
    get_rerank_depth(model, search.limit, search.top_k)
    if search.min_score is None:
        return
    if not 0 <= search.min_score <= 1:
        raise ElipError(f"--min-score is a probability from 0 to 1, not {search.min_score}.")
    if not search.rerank:
        raise ElipError("Only re-ranked scores are calibrated. Leave out --min-score or --no-rerank.")
    model.check_calibrated()


def describe_stale_entries(entries: Sequence[Entry]) -> str:
    """Returns the predicate of a sentence about images whose files no longer match the index."""
    ids = first_few((str(entry.id) for entry in entries), len(entries))
    return f"were deleted or changed after indexing. Run `elip index` again:{ids}"


class SearchBatch:
    """Searches that share one read transaction, and the work on their common candidates."""

    def __init__(
        self, model: Reranker, view: Transaction, finder: Candidates, searches: Sequence[Search], queries: Queries
    ) -> None:
        self.model, self.view, self.finder = model, view, finder
        self.searches, self.queries = searches, queries
        self.loader = EntryLoader(view)

    def run(self, packer: Packer | None) -> list[list[Hit]]:
        """Returns each search's hits."""
        heads = self._rerank(packer)
        hit_counts = {
            number: min(search.limit, search.top_k or search.limit) for number, search in enumerate(self.searches)
        }
        unfilled_counts = {
            number: hit_count
            for number, hit_count in hit_counts.items()
            if number not in heads or self._needs_tail(self.searches[number], heads[number], hit_count)
        }
        first_stage_results = self._find_candidates(unfilled_counts, images_per_item=1)
        if stale_entries := self.loader.stale_entries:
            log.warning(f"Left out {len(stale_entries):,} images that {describe_stale_entries(stale_entries)}")

        hits = []
        for number, search in enumerate(self.searches):
            head = heads.get(number, [])
            ranked = head + self._build_tail(head, first_stage_results.get(number, []))
            if search.min_score is not None:
                ranked = [each for each in ranked if (each.probability or 0) >= search.min_score]
            hits.append(as_hits(self.view, ranked[: hit_counts[number]]))
        return hits

    def _needs_tail(self, search: Search, head: list[Scored], hit_count: int) -> bool:
        is_exhausted = len(head) < get_rerank_depth(self.model, search.limit, search.top_k)
        # A hit that was not re-ranked has no probability, so it cannot pass min_score.
        return len(head) < hit_count and not is_exhausted and search.min_score is None

    def _rerank(self, packer: Packer | None) -> dict[int, list[Scored]]:
        """Returns the re-ranked items of each search that re-ranks, by its number."""
        if self.model.fusion == {FIRST_STAGE: 1.0} and not self.model.calibration:  # its scores are the cosines
            return {}
        depths = {
            number: get_rerank_depth(self.model, search.limit, search.top_k)
            for number, search in enumerate(self.searches)
            if search.rerank
        }
        found = self._find_candidates(depths, PHOTOS_PER_ITEM)
        entries = {number: [each.entry for each in candidates] for number, candidates in found.items() if candidates}
        heads: dict[int, list[Scored]] = {number: [] for number in found}
        if entries:
            queries = self.queries.select(torch.tensor(list(entries)))
            rankings = rank_candidates(self.model, packer, self.view, queries, list(entries.values()))
            for number, ranking in zip(entries, rankings, strict=True):
                items = best_of_each_item(ranking, self.finder.items)
                heads[number] = add_probabilities(self.model, items, listwise=True)
        return heads

    def _find_candidates(self, item_counts: dict[int, int], images_per_item: int) -> dict[int, list[Candidate]]:
        """Runs the first stage for the searches whose numbers are the keys of `item_counts`."""
        groups: dict[tuple[int, str], list[int]] = {}
        for number, item_count in item_counts.items():
            groups.setdefault((item_count, repr(self.searches[number].where)), []).append(number)
        found = {}
        for (item_count, _), numbers in groups.items():
            texts, where = self.queries.select(torch.tensor(numbers)).embeddings, self.searches[numbers[0]].where
            selections = self.finder.find(self.loader, texts, item_count, where, images_per_item)
            for number, selection in zip(numbers, selections, strict=True):
                if selection.stale_count and not selection.candidates:
                    # Without a filter no query can succeed, as when the images' volume is not mounted.
                    error_type = ElipError if where else IndexStorageError
                    raise error_type(f"All the candidates {describe_stale_entries(self.loader.stale_entries)}")
                found[number] = selection.candidates
        return found

    def _build_tail(self, head: list[Scored], first_stage: list[Candidate]) -> list[Scored]:
        """Returns the items of `first_stage` that are not in `head`, in their order and without a probability.

        Their scores are cosines, shifted so that the last candidate's cosine would equal the lowest re-ranked score.
        So scores decrease over the whole list, and none depends on the limit.
        """
        head_items = {self.finder.items.get(each.entry.slot, each.entry.slot) for each in head}
        head_cosines = [candidate.cosine for candidate in first_stage if candidate.item in head_items]
        shift = head[-1].score - min(head_cosines) if head_cosines else 0.0
        # An approximate first stage may find a better image at a greater depth.
        max_score = head[-1].score if head else math.inf
        tail = (candidate for candidate in first_stage if candidate.item not in head_items)
        return [
            Scored(candidate.entry, min(candidate.cosine + shift, max_score), position)
            for position, candidate in enumerate(tail, len(head))
        ]

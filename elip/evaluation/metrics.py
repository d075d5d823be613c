"""Retrieval metrics, in percent, from the ranks of the positives."""

from collections.abc import Iterable

import numpy as np

from elip.evaluation.rankings import Positives, Ranking

RECALLS = ("recall@1", "recall@5", "recall@10")
NDCG_DEPTH = 10
METRICS = (*RECALLS, "mrr", f"ndcg@{NDCG_DEPTH}", "map", "map_authors")


def best_ranks(positives: Positives) -> np.ndarray:
    return positives.ranks[positives.places == 0]


def per_query(positives: Positives) -> dict[str, np.ndarray]:
    """Each of `METRICS` for each query. Recall is the hit rate, as in the image retrieval papers."""
    queries, _, grades, ranks = positives
    best, places, counts = best_ranks(positives), positives.places, np.bincount(queries)

    def discounted(gains: np.ndarray, at: np.ndarray) -> np.ndarray:
        return np.bincount(queries, (at < NDCG_DEPTH) * gains / np.log2(at + 2))

    precisions = np.bincount(queries, (places + 1) / (ranks + 1))
    values: list[np.ndarray] = [best < int(name.partition("@")[2]) for name in RECALLS]
    values += [1 / (best + 1), discounted(grades, ranks) / discounted(grades[np.lexsort((-grades, queries))], places)]
    # The authors' code averages the precisions with one more value of 1, which flatters rare classes.
    values += [precisions / counts, (precisions + 1) / (counts + 1)]
    return {name: 100.0 * value for name, value in zip(METRICS, values, strict=True)}


def measure(ranking: Ranking, names: Iterable[str] = METRICS) -> dict[str, float]:
    values = per_query(ranking.positives)
    return {name: float(values[name].mean()) for name in names}


def recall_at(ranking: Ranking, depths: np.ndarray) -> np.ndarray:
    best = np.sort(best_ranks(ranking.positives))
    return 100 * best.searchsorted(depths) / len(best)

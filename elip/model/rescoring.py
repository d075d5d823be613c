"""The second stage, which `Reranker.score`, validation, evaluation and search all share.

Shapes: T queries, k candidates of each, P pairs, I images, D embedding size.
"""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from elip.backbones import Queries
from elip.errors import NonFiniteError
from elip.model.scores import Pairs, Score
from elip.model.tower import AnyCache
from elip.runtime.devices import all_finite, send

VALUES_PER_BATCH = 1 << 22
"""Of the image features that a batch of pairs gathers."""

type CacheBatches = Iterable[tuple[list[int], AnyCache]]
"""The numbers of some images, with their KV cache."""
type Reduce = Callable[[Tensor, str], Tensor]


class Rescorer:
    """Computes `scores` for the candidates of some queries. The work on the queries is done once, here."""

    @torch.no_grad()
    def __init__(self, scores: Mapping[str, Score], queries: Queries) -> None:
        self.scores, self.device = scores, queries.embeddings.device
        self.queries = {name: score.encode_queries(queries) for name, score in scores.items()}
        self.cache_readers = [name for name, score in scores.items() if score.needs_kv_cache]

    def __call__(
        self, candidates: Tensor, features: Tensor, batches: CacheBatches, reduce: Reduce | None = None
    ) -> dict[str, Tensor]:
        """Each score [T, k], on the CPU. `candidates` [T, k] are rows of `features` [I, vectors, D], or -1 for none.

        `batches` cover the candidates, and are read only if a score needs the KV cache. If they are one process's
        share, `reduce` is the accelerator's.
        """
        found = self.of_pairs(*pairs_of(candidates), features, batches, reduce)
        return {name: values.view(candidates.shape) for name, values in found.items()}

    @torch.no_grad()
    def of_pairs(
        self, queries: Tensor, images: Tensor, features: Tensor, batches: CacheBatches, reduce: Reduce | None = None
    ) -> dict[str, Tensor]:
        """Each score [P] of any pairs, which `queries` [P] and `images` [P] give."""
        found = {}
        if self.cache_readers:
            own = self.from_kv_cache(queries, images, batches)
            found = dict(zip(self.cache_readers, (reduce(own, "sum") if reduce else own).cpu(), strict=True))
        distinct, places = images.unique(return_inverse=True)
        features = features[distinct]
        found = {
            name: found[name] if name in found else self._from_features(name, queries, places, features)
            for name in self.scores
        }
        for name, values in found.items():
            if not all_finite(values):
                raise NonFiniteError(f"The score {name} is not finite. Try --precision bf16 or fp32, or train again.")
        return found

    def _from_features(self, name: str, queries: Tensor, images: Tensor, features: Tensor) -> Tensor:
        score, size = self.scores[name], max(1, VALUES_PER_BATCH // features.shape[1:].numel())
        encoded, batches = score.encode_images(features), zip(queries.split(size), images.split(size), strict=True)
        return torch.cat([score(self.queries[name], encoded, Pairs(*batch, self.device)) for batch in batches]).cpu()

    @torch.no_grad()
    def from_kv_cache(self, queries: Tensor, images: Tensor, batches: CacheBatches) -> Tensor:
        """[scores that need the cache, P]. Those of an image that no batch holds stay 0."""
        images, order = images.sort(stable=True)
        scores = torch.zeros(len(self.cache_readers), len(images), device=self.device)
        for batch, cache in batches:
            starts, ends = (torch.searchsorted(images, torch.tensor(batch), right=right) for right in (False, True))
            places = torch.cat([order[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)])
            pairs = Pairs(queries[places], torch.repeat_interleave(ends - starts), self.device)
            for row, name in zip(scores, self.cache_readers, strict=True):
                row[send(places, self.device)] = self.scores[name](
                    self.queries[name], self.scores[name].encode_images(cache), pairs
                )
        return scores


def pairs_of(candidates: Tensor) -> tuple[Tensor, Tensor]:
    """The row and the value of each of `candidates` [rows, k], as two tensors [rows * k]."""
    return torch.arange(len(candidates)).repeat_interleave(candidates.shape[1]), candidates.flatten()

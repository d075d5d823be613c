"""Lets MTEB evaluate a model on its text-to-image tasks. It needs the package `mteb`.

>>> mteb.evaluate(MtebSearch("runs/flickr"), mteb.get_task("Flickr30kT2IRetrieval"))
"""

from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import xxhash
lazy from mteb.models import ModelMeta

from elip.errors import ElipError
from elip.reranker import Reranker
from elip.search.hits import Hit
from elip.search.index import Index, Model
from elip.search.options import IndexOptions

STORING = IndexOptions(bits=8, keep_patches=1.0)
"""Nearly lossless, so that MTEB measures the model and not the compression."""
ADAPTER_VERSION = 2
"""Part of the revision. Increment it when the scores that MTEB gets for the same model change."""
TAIL_MARGIN = 1e-3
"""The gap below the re-ranked scores. It survives pytrec_eval's rounding to float32."""


class MtebSearch:
    """MTEB's `SearchProtocol`. It keeps the corpus in a temporary index, so each image is encoded once."""

    def __init__(self, model: Model, top_k: int | None = None, name: str | None = None, **loading: Any) -> None:
        """`top_k` is the number of candidates to re-rank, by default the model's own."""
        self.model = model if isinstance(model, Reranker) else Reranker.load(model, **loading)
        self.top_k = top_k or self.model.settings.top_k
        # MTEB reuses stored results of the same name and revision, so the revision must change with the model.
        digest = xxhash.xxh3_64(
            repr((ADAPTER_VERSION, self.model.backbone.spec, self.model.fusion, self.model.tuned, self.top_k)).encode()
        )
        for tensor in self.model.scores.state_dict().values():
            digest.update(tensor.cpu().numpy().tobytes())
        name = name or f"elip/{Path(self.model.origin or 'model').name}"
        described = {"name": name, "revision": digest.hexdigest(), "modalities": ["text", "image"]}
        self.mteb_model_meta = ModelMeta.create_empty(described)

    def index(self, corpus: Any, **_: Any) -> None:
        _check_columns(corpus, "image", "text", "documents")
        self._folder = TemporaryDirectory(prefix="elip-mteb-")  # it is removed with this object, or by the next corpus
        self._index = Index.build([], self._folder.name, self.model, STORING)
        self._index.add(list(corpus["id"]), (row["image"] for row in corpus))

    def search(
        self, queries: Any, *, top_k: int, top_ranked: Mapping[str, Sequence[str]] | None = None, **_: Any
    ) -> dict[str, dict[str, float]]:
        _check_columns(queries, "text", "image", "queries")
        names, texts = list(queries["id"]), list(queries["text"])
        if top_ranked is not None:
            pairs = zip(names, texts, strict=True)
            return {
                name: _get_scores(self._index.rerank(text, top_ranked.get(name, []), top_k)) for name, text in pairs
            }
        heads = self._index.search_many(texts, self.top_k, self.top_k)
        rests = self._index.search_many(texts, top_k, top_k, rerank=False)
        found = zip(names, heads, rests, strict=True)
        return {name: _merge_scores(head, rest, top_k) for name, head, rest in found}


def _get_scores(hits: list[Hit]) -> dict[str, float]:
    return {str(hit["id"]): hit["score"] for hit in hits}


def _merge_scores(reranked_hits: list[Hit], first_stage_hits: list[Hit], limit: int) -> dict[str, float]:
    """Returns the re-ranker's scores, followed by the first-stage cosines of the images that were not re-ranked.

    MTEB sorts by score, and the two are on different scales. Where they overlap, the cosines are shifted down by a
    constant.
    """
    head = _get_scores(reranked_hits)
    tail = {name: cosine for name, cosine in _get_scores(first_stage_hits).items() if name not in head}
    if head and tail and (overlap := max(tail.values()) - min(head.values())) >= 0:
        tail = {name: cosine - overlap - TAIL_MARGIN for name, cosine in tail.items()}
    return dict(islice((head | tail).items(), limit))


def _check_columns(data: Any, wanted: str, other: str, what: str) -> None:
    has_other = other in data.column_names and len(data) and data[0][other]
    if wanted not in data.column_names or has_other:
        raise ElipError(
            f"elip searches images by text, and this task's {what} are not {wanted}s alone. Use a t2i task."
        )

"""What is scored: a gallery, queries, and which images answer each."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from elip.concepts.vocabulary import Concept, number_by_label
from elip.concepts.words import words_of
from elip.data.collection import Collection, collect
from elip.data.sources import Row
from elip.data.splits import choose_split
from elip.errors import first_few
from elip.evaluation.benchmarks import BENCHMARKS, UNNAMED, Benchmark
from elip.runtime.progress import log


@dataclass(frozen=True, kw_only=True)
class Task:
    name: str
    """A benchmark's, or `captions`, `classes`, `judgements` or `qrels`."""
    split: str
    gallery: Collection
    """The images to rank. Its captions are not used."""
    query_ids: list[str]
    texts: list[str]
    grades: sparse.csr_array
    """[queries, images], above zero for a positive."""
    classes: list[str] | None = None
    """Each query's class, in a class benchmark."""
    pool: sparse.csr_array | None = None
    """The images that each query ranks, if not all."""
    candidates: sparse.csr_array | None = None
    """Another engine's results, with scores above zero."""

    @property
    def benchmark(self) -> Benchmark:
        return BENCHMARKS.get(self.name, UNNAMED)

    @property
    def main_metric(self) -> str:
        return "map" if self.classes else "ndcg@10" if self.name in ("qrels", "judgements") else "recall@1"

    def subset(self, keep: np.ndarray) -> Task:
        """The images marked in `keep`, and the queries that have a positive among them."""
        images = np.flatnonzero(keep)
        rows = np.flatnonzero(np.diff(self.grades[:, images].indptr))
        return replace(self, gallery=self.gallery.subset(keep))._select(rows, images)

    def _select(self, queries: np.ndarray, images: np.ndarray | slice) -> Task:
        rows = queries.tolist()
        return replace(
            self,
            query_ids=[self.query_ids[row] for row in rows],
            texts=[self.texts[row] for row in rows],
            classes=self.classes and [self.classes[row] for row in rows],
            grades=self.grades[queries][:, images],
            pool=None if self.pool is None else self.pool[queries][:, images],
            candidates=None if self.candidates is None else self.candidates[queries][:, images],
        )

    def worded(self, templates: Sequence[str], concepts: Sequence[Concept]) -> Task:
        """With a query for each class and template. A class that is one of `concepts` gets its most frequent name."""
        known, names = number_by_label(concepts), self.texts
        if concepts:
            if unknown := [name for name in names if words_of(name) not in known]:
                log.warning(f"These classes name no concept, and keep their names:{first_few(unknown, len(unknown))}")
            names = [concepts[known[words_of(name)]].prompt_name if words_of(name) in known else name for name in names]
        texts = [template.replace("{}", name) for name in names for template in templates]
        repeated = self._select(np.arange(len(names)).repeat(len(templates)), slice(None))
        return replace(repeated, texts=texts, query_ids=_numbered(len(texts)))

    def fingerprint(self, digests: np.ndarray) -> str:
        """Equal for two tasks only if they ask the same queries of the same files, with the same answers."""
        digest = hashlib.sha256(repr(self.texts).encode() + digests.tobytes())
        for matrix in (self.grades, self.pool, self.candidates):
            pairs = [] if matrix is None else sparse.find(matrix)
            digest.update(np.array(pairs, np.int64).tobytes() + b"|")
        return digest.hexdigest()[:16]


def _numbered(count: int) -> list[str]:
    return [f"q{number}" for number in range(1, count + 1)]


def task_of_rows(rows: Iterable[Row], split: str | None, name: str | None = None, merge_captions: bool = True) -> Task:
    """The images are the gallery and the captions the queries. Classes must come as their bare names."""
    kinds = set()

    def noted() -> Iterator[Row]:
        for row in rows:
            if row.caption:
                kinds.add(row.is_class)
            yield row

    split, gallery = choose_split(collect(noted(), merge_captions), split)
    texts, by_class = gallery.captions.to_pylist(), kinds == {True}
    return Task(
        name=name or ("judgements" if gallery.judgements else "classes" if by_class else "captions"),
        split=split,
        gallery=gallery,
        query_ids=_numbered(len(texts)),
        texts=texts,
        grades=gallery.judgements.grades * gallery.relevance if gallery.judgements else gallery.relevance,
        classes=texts if by_class else None,
    )

"""The public index: build, open, search, re-rank, add and remove."""

import operator
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch

from elip.backbones import ImageInput, Queries, check_same_backbone
from elip.data.options import SourceOptions
from elip.data.sources import Source, as_list
from elip.errors import ElipError, first_few
from elip.reranker import Reranker
from elip.runtime.progress import log
from elip.search import metadata
from elip.search.building import build_settings, list_sources, prepare_first_build, read_options
from elip.search.candidates import Candidates
from elip.search.catalog import Catalog, Entry, Id, Transaction
from elip.search.files import content_in, is_unchanged
from elip.search.hits import Hit, as_hits
from elip.search.metadata import Where
from elip.search.models import Model, ModelRecord, compute_fingerprint, load_model, load_stored_model, read_model_record
from elip.search.moving import follow_index
from elip.search.options import DEFAULT_LIMIT, IndexOptions
from elip.search.packing import Packer
from elip.search.ranking import add_probabilities, rank_candidates
from elip.search.searching import Search, SearchBatch, check_search, describe_stale_entries, get_rerank_depth
from elip.search.updates import Changes, Writer
from elip.search.vectors import get_version

MAX_QUERY_CHARACTERS = 10_000
PAIRS_PER_BATCH = 100_000


class Index:
    """Any number of threads and processes may search and change one index. Each call sees the latest change.

    >>> Index.build("photos", "photos.index", "runs/flickr").search("a dog catching a ball")[0]["path"]
    '/home/me/photos/dog.jpg'
    """

    def __init__(self, catalog: Catalog, model: Reranker, model_record: ModelRecord) -> None:
        """Use `open` or `build`. `model_record` must be read before `model` is loaded, or a commit may be missed."""
        check_same_backbone(catalog.header.backbone, model.backbone.spec, catalog.folder)
        self.catalog, self.model = catalog, model
        self._model_record = model_record
        self._candidates: Candidates | None = None
        self._packers: dict[IndexOptions, Packer] = {}

    @classmethod
    def open(cls, folder: str | os.PathLike[str], model: Model | None = None, **loading: Any) -> Index:
        """Opens an index, by default with the model that built it, if any. `loading` goes to `Reranker.load`."""
        catalog = Catalog(Path(folder))
        follow_index(catalog)
        with catalog.transaction() as view:
            record = read_model_record(view)
        if model is None:
            index = cls(catalog, load_stored_model(catalog, record, **loading), record)
        else:
            index = cls(catalog, load_model(model, catalog.header.backbone, **loading), record)
        with catalog.transaction() as view:
            packer = index._packer(read_options(view))
            if (
                packer
                and view.execute(
                    "SELECT 1 FROM images WHERE layout != ? AND generation IS NOT NULL", [packer.layout]
                ).fetchone()
            ):
                log.warning(
                    f"{folder} holds KV caches for another prompt layer. It is slow until `elip index` runs again."
                )
        return index

    @classmethod
    def build(
        cls,
        sources: Source | Sequence[Source],
        out: str | os.PathLike[str],
        model: Model | None = None,
        options: IndexOptions | None = None,
        reading: SourceOptions | None = None,
        **loading: Any,
    ) -> Index:
        """Make an index, or bring one up to date. With no sources, a new one is empty, for `add` to fill.

        Without a model, a new index is for a backbone alone, which `backbone=` names.
        """
        return build_index(sources, Path(out), model, options, reading, **loading)[0]

    def is_outdated(self) -> bool:
        """Whether `elip index` has committed a model or backbone other than the loaded one. Then open it again."""
        with self.catalog.transaction() as view:
            record = read_model_record(view)
        if self.catalog.read_header_record() != self.catalog.header_record:
            return True
        return record != self._model_record and record.fingerprint != self._fingerprint

    @cached_property
    def _fingerprint(self) -> str:
        return compute_fingerprint(self.model)

    def __len__(self) -> int:
        with self.catalog.transaction() as view:
            return view.count()

    def __contains__(self, name: Id) -> bool:
        with self.catalog.transaction() as view:
            return view.find(_checked_ids([name])[0]) is not None

    def count_kv_caches(self) -> int:
        """The images that need no encoding when they are a candidate."""
        with self.catalog.transaction() as view:
            return view.count(packer.layout) if (packer := self._packer(read_options(view))) else 0

    def add(self, ids: Iterable[Id], images: Iterable[ImageInput]) -> None:
        """Adds all the images or, after an error, none. An id that is there already gets the new image."""
        names = _checked_ids(ids)
        if len(set(names)) < len(names):
            raise ElipError("An id is given twice. Give each image its own.")
        with self._open_writer() as writer:
            writer.add(names, images)

    def remove(self, ids: Iterable[Id]) -> int:
        """Removes the images, and erases them from the index's files. Returns how many of them were there."""
        names = _checked_ids(ids)
        with self._open_writer() as writer:
            return writer.remove(names)

    def drop(self, sources: Source | Sequence[Source]) -> int:
        """Removes and erases the images at or below these paths, and those that only these sources list.

        The paths need no longer exist. Returns the number of images that were removed.
        """
        with self._open_writer() as writer:
            return writer.drop(as_list(sources))

    def search(
        self,
        query: str,
        limit: int = DEFAULT_LIMIT,
        top_k: int | None = None,
        *,
        where: Where | None = None,
        min_score: float | None = None,
        rerank: bool = True,
    ) -> list[Hit]:
        """The best `limit` hits. A larger `limit` only extends the list.

        By default the model's own number of candidates is re-ranked, and further hits follow in first-stage order,
        without a probability. With `top_k`, that many are re-ranked, and no others are returned.

        `where` gives the value, or the list of values, that a hit must have in some columns. `min_score` is the lowest
        probability of a hit. An item with several photos appears once, with its best.
        """
        return self.answer([Search(query, limit, top_k, where, min_score, rerank)])[0]

    def search_many(
        self, queries: Iterable[str], limit: int = DEFAULT_LIMIT, top_k: int | None = None, **options: Any
    ) -> Iterator[list[Hit]]:
        """Each query's hits in turn. Queries share the work on a shared candidate. It takes `search`'s options."""
        texts = [queries] if isinstance(queries, str) else list(queries)
        for batch in batched(texts, max(1, PAIRS_PER_BATCH // max(self.depth(limit, top_k), top_k or limit))):
            yield from self.answer([Search(text, limit, top_k, **options) for text in batch])

    def answer(self, searches: Sequence[Search]) -> list[list[Hit]]:
        """Runs searches together that may differ in every option."""
        for search in searches:
            check_search(self.model, search)
        queries = self._queries([search.query for search in searches])
        with self.catalog.transaction() as view:
            finder = self._candidates
            if finder is None or finder.first_stage.version != get_version(view):
                finder = self._candidates = Candidates(view, self.model.backbone.device)
            return SearchBatch(self.model, view, finder, searches, queries).run(self._packer(read_options(view)))

    def choices(self) -> dict[str, list[str]]:
        """The values of the columns that make good filters."""
        with self.catalog.transaction() as view:
            return metadata.choices(view)

    def depth(self, limit: int, top_k: int | None) -> int:
        """The number of candidates that a search re-ranks."""
        return get_rerank_depth(self.model, limit, top_k)

    def rerank(self, query: str, ids: Iterable[Id], limit: int | None = None) -> list[Hit]:
        """Re-ranks the images that another engine found, and returns a hit for each distinct id, best first.

        Raises:
            ElipError: An id is not in the index, or its file was deleted or changed after indexing.
        """
        names, encoded = _checked_ids(ids), self._queries([query])
        if limit is not None and limit < 1:
            raise ElipError(f"limit must be at least 1, not {limit}.")
        with self.catalog.transaction() as view:
            entries = _find_entries(view, list(dict.fromkeys(names)))
            if stale_entries := [entry for entry in entries if not is_unchanged(entry)]:
                raise ElipError(f"Cannot re-rank images whose files {describe_stale_entries(stale_entries)}")
            if not entries:
                return []
            (ranking,) = rank_candidates(self.model, self._packer(read_options(view)), view, encoded, [entries])
            return as_hits(view, add_probabilities(self.model, ranking, listwise=False)[:limit])

    def vectors(self, ids: Iterable[Id]) -> torch.Tensor:
        """The images' first-stage vectors, as `Reranker.encode_images` gives them, without encoding them again."""
        with self.catalog.transaction() as view:
            slots = [entry.slot for entry in _find_entries(view, _checked_ids(ids))]
            return torch.from_numpy(self.catalog.vectors.read(slots)).float().squeeze(1)

    def pixels(self, name: Id) -> np.ndarray:
        """The image as the model sees it."""
        return self.model.backbone.spec.preprocessing.load(self.content(name))

    def content(self, name: Id) -> bytes:
        """The bytes of the image's file."""
        with self.catalog.transaction() as view:
            if (entry := view.find(_checked_ids([name])[0])) is None:
                raise ElipError(f"The id {name!r} is not in the index.")
            return content_in(view, entry)

    def _queries(self, texts: list[str]) -> Queries:
        for text in texts:
            if isinstance(text, str) and len(text) > MAX_QUERY_CHARACTERS:
                raise ElipError(f"The query '{text[:40]}...' has over {MAX_QUERY_CHARACTERS:,} characters. Shorten it.")
        queries = self.model.queries(texts)
        if long := [f"{texts[n][:60]!r}..." for n in np.flatnonzero(self.model.backbone.cuts_short(texts))]:
            log.warning(f"The backbone reads only the start of these queries:{first_few(long, len(long))}")
        return queries

    def _packer(self, options: IndexOptions) -> Packer | None:
        """None if no KV cache is stored: no score reads one, or with full attention there is none worth storing."""
        if self.model.scores.need_kv_cache and self.model.tower.readonly and options not in self._packers:
            assert options.bits and options.keep_patches
            self._packers[options] = Packer(self.model.tower, options.bits, options.keep_patches)
        return self._packers.get(options)

    @contextmanager
    def _open_writer(self) -> Iterator[Writer]:
        """Holds the index's write lock, and yields a writer with its stored options."""
        with self.catalog.writing():
            with self.catalog.transaction() as view:
                options = read_options(view)
            yield self._writer(options)

    def _writer(self, options: IndexOptions) -> Writer:
        return Writer(self.catalog, self.model.backbone, self._packer(options), options.budget_gb or 0)


def build_index(
    sources: Source | Sequence[Source],
    out: Path,
    model: Model | None,
    options: IndexOptions | None,
    reading: SourceOptions | None,
    **loading: Any,
) -> tuple[Index, Changes]:
    listing, left_out = list_sources(sources, reading)
    model = prepare_first_build(out, model, options, **loading)
    while True:
        index = Index.open(out, model, **loading)
        with index.catalog.writing():
            # Storing the model that was loaded would undo a `--model` that another process has committed since.
            if model is None and index.is_outdated():
                continue
            with index.catalog.transaction() as view:
                options = (options or IndexOptions()).over(read_options(view))
                settings = build_settings(out, index.model, options, read_model_record(view), model is not None)
            return index, index._writer(options).mirror(listing, left_out, settings)


def _find_entries(view: Transaction, names: list[Id]) -> list[Entry]:
    entries = list(map(view.find, names))
    if unknown := [repr(name) for name, entry in zip(names, entries, strict=True) if entry is None]:
        raise ElipError(f"These ids are not in the index. Add them first:{first_few(unknown, len(unknown))}")
    return [entry for entry in entries if entry]


def _checked_ids(ids: Iterable[Id]) -> list[Id]:
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        raise ElipError("Give a list of ids, even for one.")
    try:
        return [
            str(name.encode(), "utf-8") if isinstance(name, str) else int(np.int64(operator.index(name)))
            for name in ids
        ]
    except (TypeError, OverflowError, UnicodeError) as error:
        raise ElipError(f"An id must be a string or a 64-bit integer ({error}). Convert it with str().") from error

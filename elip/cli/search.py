"""`elip index`, `search` and `serve`."""

import json
import os
import re
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from tyro.conf import Positional, UseAppendAction

from elip.cli.parsing import Flat, WithLoading, parse
from elip.cli.tables import log
from elip.data.options import SourceOptions
from elip.errors import ElipError
from elip.search.options import DEFAULT_LIMIT, IndexOptions
lazy from elip.data.sources.rows import text_lines
lazy from elip.model.gating import MAX_NOTED_FRACTION
lazy from elip.runtime.progress import status
lazy from elip.search.catalog import Catalog, Id
lazy from elip.search.index import Index, build_index
lazy from elip.search.models import Model
lazy from elip.search.page import write_page
lazy from elip.search.server.app import serve
lazy from elip.storage.outputs import check_new_files

MAX_PICTURES_ON_A_PAGE = 5000
MAX_PATHS_NAMED = 5


@dataclass(kw_only=True)
class IndexArguments(WithLoading):
    sources: Positional[list[str]]
    """Folders of images, image files, or anything that `elip prepare` reads. An existing index needs none."""
    out: Path
    """The index. One that exists is brought up to date."""
    model: str | None = None
    """A run folder, a model folder or a hub id. Default: the index's own, or for a new one the backbone alone."""
    backbone: str | None = None
    """For a new index without --model, the frozen model to embed with. Default: google/siglip2-base-patch16-224.
    Otherwise, where the backbone is now, if its folder has moved."""
    drop: tuple[str, ...] = ()
    """Sources, directories or files whose images are erased from the index. They need no longer exist. An image of a
    dropped table stays if another source lists it."""
    storing: Annotated[IndexOptions, Flat]
    reading: Annotated[SourceOptions, Flat]


@dataclass(kw_only=True)
class SearchArguments(WithLoading):
    index: Positional[Path]
    """The output of `elip index`."""
    query: Positional[str | None] = None
    """What to look for."""
    queries: Path | None = None
    """A text file with a query on each line."""
    encoding: str = SourceOptions.encoding
    """The text encoding of --queries."""
    limit: int = DEFAULT_LIMIT
    """Results per query."""
    top_k: int | None = None
    """Candidates that are re-ranked for each query. No others are then returned. Default: the model's
    --top-k, after which further results follow in first-stage order."""
    where: UseAppendAction[list[str]] = field(default_factory=list)
    """COLUMN=VALUE: search only the images that have this value in the table that was indexed. Repeat it for several
    columns, which must all match, or for several values of one, of which any may."""
    min_score: float | None = None
    """The lowest probability of relevance, from 0 to 1, that a result may have."""
    rerank: bool = True
    """Re-rank the candidates. Otherwise the first stage's order and cosines are printed."""
    json: bool = False
    """Print a list of hits, or with --queries, one JSON object on each line."""
    page: Path | None = None
    """Write the results before and after re-ranking to this HTML file."""
    overwrite: bool = False
    """Replace an existing --page."""
    model: str | None = None
    """Another model on the same backbone. Default: the one that built the index."""


@dataclass(kw_only=True)
class ServeArguments(WithLoading):
    source: Positional[str]
    """An index. Or a run folder, a model folder or a hub id, which re-ranks only the images that a request holds."""
    host: str = "127.0.0.1"
    """The address to listen on. Any but this machine's own needs an API key."""
    port: int = 8000
    """The port to listen on. 0 takes a free one."""
    api_key: str | None = None
    """The key that clients must send. Default: the variable ELIP_API_KEY, which, unlike this, `ps` does not show."""
    allowed_hosts: tuple[str, ...] = ()
    """Further names by which clients reach this server, such as that of a proxy."""
    model: str | None = None
    """Another model on the index's backbone. Default: the index's own."""


def run_serve(arguments: list[str]) -> None:
    args = parse("serve", ServeArguments, arguments)
    if not all(map(find_spec, ("fastapi", "fastapi_offline", "uvicorn"))):
        raise ElipError("The server is an extra. Run `./launch.sh setup serve`, or install elip[serve].")
    key = args.api_key or os.environ.get("ELIP_API_KEY") or None
    serve(args.source, args.model, args.loading, args.host, args.port, key, args.allowed_hosts)


def run_index(arguments: list[str]) -> None:
    args = parse("index", IndexArguments, arguments)
    if not (args.sources or args.drop or Catalog.exists(args.out)):
        raise ElipError(f"{args.out} is not an index yet. Give the directory of images to index.")
    model: Model | None = args.model
    if args.drop:
        opened = Index.open(args.out, args.model, **args.loading)
        paths = ", ".join(args.drop) if len(args.drop) <= MAX_PATHS_NAMED else f"{len(args.drop):,} paths"
        log.info(f"Dropped {opened.drop(args.drop):,} images of {paths}.")
        model = opened.model
    index, changes = build_index(args.sources, args.out, model, args.storing, args.reading, **args.loading)
    total, fast = len(index), index.count_kv_caches()
    size = index.catalog.measure_size()
    counts = f"{changes.added:,} added, {changes.refreshed:,} refreshed, {changes.dropped:,} dropped"
    counts += f", {changes.moved:,} found at a new place" if changes.moved else ""
    log.info(f"{args.out} holds {total:,} images in {size / 1e6:,.1f} MB: {counts}.")
    if fast < total and index.model.scores.need_kv_cache:
        reason = "Raise --budget-gb, or free some disk" if index.model.tower.readonly else "This model needs that"
        log.info(
            f"{total - fast:,} of them have no stored KV cache, and are encoded when they are a candidate. {reason}."
        )


def run_search(arguments: list[str]) -> None:
    args = parse("search", SearchArguments, arguments)
    queries, where = _queries(args), _filters(args.where)
    if args.page:
        check_new_files(args.page, overwrite=args.overwrite)
        if args.page.suffix.lower() not in (".html", ".htm") or len(queries) * args.limit > MAX_PICTURES_ON_A_PAGE:
            raise ElipError(f"--page needs a name that ends in .html, and at most {MAX_PICTURES_ON_A_PAGE:,} results.")
    index, results = Index.open(args.index, args.model, **args.loading), []
    depth = index.depth(args.limit, args.top_k)
    # The page also shows the first stage's best, which may be any of the candidates.
    limit = max(args.limit, depth) if args.page else args.limit
    found = index.search_many(queries, limit, args.top_k, where=where, min_score=args.min_score, rerank=args.rerank)
    for query, hits in zip(queries, found, strict=True):
        shown = hits[: args.limit]
        if args.json:
            print(json.dumps({"query": query, "hits": shown} if args.queries else shown))
        elif not shown:
            status.info(f"Nothing matches '{query}'.")
        else:
            prefix = f"{' '.join(query.split())}\t" if args.queries else ""
            print(*(f"{prefix}{hit['score']:.4f}\t{_format_id(hit['id'])}" for hit in shown), sep="\n")
            if args.rerank and index.model.reranks and shown[0]["applied_fraction"] < MAX_NOTED_FRACTION:
                percent = f"{shown[0]['applied_fraction']:.0%}"
                status.info(f"{query!r} is far from the training captions, so {percent} of the trained model applied.")
        results += [(query, hits)] if args.page else []
    if args.page:
        write_page(args.page, index, results, args.limit)


def _format_id(image_id: Id) -> str:
    """Returns the id as one field of one line: as a JSON string if it has a control character or a line separator."""
    text = str(image_id)
    needs_quotes = text.startswith('"') or re.search(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", text)
    return json.dumps(text) if needs_quotes else text


def _filters(typed: list[str]) -> dict[str, list[str]]:
    where: dict[str, list[str]] = {}
    for each in typed:
        column, sign, value = each.partition("=")
        if not sign:
            raise ElipError(f"--where needs COLUMN=VALUE, as in --where colour=red, not '{each}'.")
        where.setdefault(column, []).append(value)
    return where


def _queries(args: SearchArguments) -> list[str]:
    if args.queries is None:
        if not (args.query or "").strip():
            raise ElipError('Give some words to look for, as in: elip search INDEX "a dog on a beach"')
        return [str(args.query)]
    if args.query is not None:
        raise ElipError("Give either a query or --queries, not both.")
    queries = []
    for number, line in enumerate(text_lines(args.queries, SourceOptions(encoding=args.encoding)), 1):
        if "\t" in line.strip():
            raise ElipError(f"{args.queries}, line {number} has several columns. Keep one query on each line.")
        queries += [line.strip()] if line.strip(' \t\r\n,;"') else []
    if not queries:
        raise ElipError(f"{args.queries} holds no query. Write one on each line.")
    return queries

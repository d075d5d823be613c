"""Search results before and after re-ranking, as one HTML page."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path

from elip.reports.pages import inline, render
from elip.search.hits import Hit
from elip.search.index import Index
from elip.storage.outputs import write_text


def write_page(path: Path, index: Index, results: Iterable[tuple[str, list[Hit]]], limit: int) -> None:
    """`results` hold each query with all its re-ranked candidates, of which `limit` are shown."""
    picture = cache(lambda name: inline(index.pixels(name)))
    queries = []
    for query, hits in results:
        stages = {"first stage": sorted(hits, key=lambda hit: hit["rank_before"]), "re-ranked": hits}
        strips = {name: [(hit, picture(hit["id"])) for hit in own[:limit]] for name, own in stages.items()}
        queries.append((query, strips))
    write_text(path, render("search.html", name=index.catalog.folder, queries=queries))

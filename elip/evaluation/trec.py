"""Queries, relevance judgements and runs, in the formats of TREC and BEIR."""

import csv
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path, PurePath
from urllib.parse import quote, unquote

import numpy as np
from scipy import sparse

from elip.data.arrays import places_in_runs
from elip.data.collection import Collection
from elip.data.options import SourceOptions
from elip.data.sources.cells import number_in
from elip.data.sources.columns import plain
from elip.data.sources.rows import text_lines
from elip.data.sources.structured import parse_json_lines
from elip.errors import ElipError, first_few
from elip.evaluation.tasks import Task
from elip.runtime.progress import log
from elip.text import common_start, normalize_text

QRELS_LAYOUTS = ("query_id 0 image_id grade", "query_id image_id grade")
"""TREC's and BEIR's."""
RUN_LAYOUTS = ("query_id Q0 image_id rank score tag",)
QUERY_ID_NAMES = ("queryid", "qid", "topicid", "topic", "id", "query")
IMAGE_ID_NAMES = ("corpusid", "docid", "docno", "documentid", "imageid", "did", "pid", "doc", "document", "image")
VALUE_NAMES = ("score", "grade", "relevance", "rel", "label")


def image_ids(gallery: Collection) -> list[str]:
    """Paths from the images' common folder, percent-encoded, since an id holds no space."""
    names = [os.path.abspath(name) for name in gallery.names()]  # noqa: PTH100
    start = len(common_start(names).rpartition(os.sep)[0]) + 1
    return [quote(name[start:].replace(os.sep, "/"), safe="/#") for name in names]


def _image_finder(gallery: Collection) -> Callable[[str], int | None]:
    """An id is one of `image_ids`, or else the end of one image's path, with or without its suffix."""
    exported = {image_id: image for image, image_id in enumerate(image_ids(gallery))}
    spellings = []
    for image, name in enumerate(gallery.names()):
        parts = Path(name.replace("#", "/")).absolute().parts
        ends = {PurePath(*parts[-depth:]).as_posix() for depth in range(1, len(parts) + 1)}
        spellings += [(end, image) for end in ends | {os.path.splitext(end)[0] for end in ends}]  # noqa: PTH122
    counts = Counter(end for end, _ in spellings)
    known = {end: image for end, image in spellings if counts[end] == 1}

    def find_image(image_id: str) -> int | None:
        if image_id in exported:
            return exported[image_id]
        # Ids are percent-encoded, so `a%20b` names `a b.png` if there is one, even beside `a%20b.png`.
        decoded = unquote(image_id).replace("#", "/")
        return known.get(decoded if decoded in counts else image_id.replace("#", "/"))

    return find_image


def _read_lines(path: Path, options: SourceOptions) -> Iterator[tuple[str, str]]:
    """Yields the origin and the content of each line that is not blank or a comment."""
    for number, line in enumerate(text_lines(path, options), 1):
        if (content := line.strip()).strip(',;"') and not content.lstrip('"').startswith(("#", "```")):
            yield f"{path}, line {number}", content


def _unquoted(field: str) -> str:
    """A spreadsheet quotes a field, and doubles the quote marks within it."""
    field = " ".join(field.split())
    return field[1:-1].replace('""', '"') if re.fullmatch(r'"(?:[^"]|"")*"', field) else field


def read_queries(path: Path, options: SourceOptions) -> dict[str, str]:
    """Returns the texts by query id, from a TSV file or from BEIR's queries.jsonl."""
    read_fields = _read_json_queries if path.suffix.lower() == ".jsonl" else _read_tsv_queries
    queries: dict[str, str] = {}
    for origin, (name, text, *others) in read_fields(path, options):
        if not text or any(others) or len(name.split()) != 1 or queries.setdefault(name, text) != text:
            raise ElipError(f"{origin}: expected a new query id, a tab and the query's text, and no other column.")
    return queries


def _read_tsv_queries(path: Path, options: SourceOptions) -> Iterator[tuple[str, list[str]]]:
    for origin, line in _read_lines(path, options):
        fields = [*map(_unquoted, line.split("\t")), ""]
        if plain(fields[0]) not in QUERY_ID_NAMES:
            yield origin, fields


def _read_json_queries(path: Path, options: SourceOptions) -> Iterator[tuple[str, list[str]]]:
    for origin, record in parse_json_lines(path, options):
        if not (isinstance(record, dict) and "_id" in record and isinstance(record.get("text"), str)):
            raise ElipError(f'{origin}: expected an object such as {{"_id": "q1", "text": "a red car"}}.')
        yield origin, [str(record["_id"]), normalize_text(record["text"])]


def _split_line(line: str, delimiter: str | None) -> list[str]:
    """`delimiter=None` splits at any whitespace."""
    if delimiter is None:
        return line.split()
    fields = (
        next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) if '"' in line else line.split(delimiter)
    )
    return [field.strip() for field in fields]


def _find_header_indices(fields: list[str]) -> list[int] | None:
    """Returns the indices of the query id, the image id and the value, if `fields` is a header that names them."""
    names = list(map(plain, fields))
    roles = (QUERY_ID_NAMES, IMAGE_ID_NAMES, VALUE_NAMES)
    indices = [next((names.index(name) for name in role if name in names), -1) for role in roles]
    return None if -1 in indices else indices


def _find_layout(origin: str, first_line: str, layouts: tuple[str, ...]) -> tuple[str | None, str, list[int], bool]:
    """Returns a file's delimiter, its column names, the indices of the three used ones, and whether it has a header."""
    for delimiter in ("\t", ";", ",", None):
        fields = _split_line(first_line, delimiter)
        if indices := _find_header_indices(fields):
            return delimiter, " ".join("_".join(field.split()) or "_" for field in fields), indices, True
        if len(fields[0].split()) > 1:
            continue  # A query id has no whitespace, so this delimiter is part of another field.
        for layout in layouts:
            if len(fields) == len(layout.split()):
                indices = _find_header_indices(layout.split())
                assert indices
                return delimiter, layout, indices, plain(fields[0]) in QUERY_ID_NAMES
    raise _build_layout_error(origin, "` or `".join(layouts))


def _build_layout_error(origin: str, layout: str) -> ElipError:
    return ElipError(f"{origin}: expected `{layout}`. Write a space in an id as %20.")


def _read_triples(
    path: Path, layouts: tuple[str, ...], options: SourceOptions
) -> Iterator[tuple[str, str, str, float]]:
    """Yields the origin, the query id, the image id and the value of each line. The first line decides the layout."""
    lines = _read_lines(path, options)
    if (first := next(lines, None)) is None:
        return
    delimiter, layout, (query_index, image_index, value_index), has_header = _find_layout(*first, layouts)
    column_count = len(layout.split())
    for origin, line in chain([first], lines):
        if has_header and line == first[1]:
            continue
        fields = _split_line(line, delimiter)
        if len(fields) != column_count:
            fields = line.split()  # TREC files may mix tabs and spaces.
        value = number_in(fields[value_index]) if len(fields) == column_count else None
        if value is None or not math.isfinite(value):
            raise _build_layout_error(origin, layout)
        yield origin, fields[query_index], fields[image_index], value


def _read_pairs(
    path: Path, layouts: tuple[str, ...], value: str, task: Task, options: SourceOptions
) -> tuple[dict[tuple[int, int], tuple[float, str]], set[str]]:
    """The `value` and the image id of each query and image, and the query ids that the task lacks."""
    find, rows = _image_finder(task.gallery), {name: row for row, name in enumerate(task.query_ids)}
    missing = {}
    pairs: dict[tuple[int, int], tuple[float, str]] = {}
    strangers = set()
    for origin, query, name, number in _read_triples(path, layouts, options):
        if query not in rows:
            strangers.add(query)
        elif (image := find(name)) is None:
            missing[name] = origin
        elif pairs.setdefault((rows[query], image), (number, name))[0] != number:
            raise ElipError(f"{origin} gives {name} a second {value} for the query {query}. Remove one.")
    if missing:
        listed = first_few((f"{origin}: {name}" for name, origin in missing.items()), len(missing))
        raise ElipError(f"These ids name no image of the gallery, or several. Use the end of the image's path:{listed}")
    if not pairs:
        raise ElipError(
            f"{path} names none of the queries, whose ids are such as '{task.query_ids[0]}'. Check the ids."
        )
    return pairs, strangers


def with_qrels(task: Task, queries: Path, qrels: Path, options: SourceOptions) -> Task:
    """The task's gallery under other queries."""
    if not (texts := read_queries(queries, options)):
        raise ElipError(f"{queries} is empty. Each line needs a query id, a tab and the query's text.")
    task = replace(task, name="qrels", query_ids=list(texts), texts=list(texts.values()), classes=None)
    pairs, strangers = _read_pairs(qrels, QRELS_LAYOUTS, "grade", task, options)
    if strangers:
        raise ElipError(
            f"{qrels} judges queries that {queries} lacks. Add them:{first_few(sorted(strangers), len(strangers))}"
        )
    values = [max(grade, 0) for grade, _ in pairs.values()]
    grades = sparse.csr_array((values, np.array(list(pairs)).T), shape=(len(texts), len(task.gallery)))
    grades.eliminate_zeros()
    if unanswered := int((np.diff(grades.indptr) == 0).sum()):
        log.warning(f"Left out {unanswered:,} queries that have no relevant image in {qrels}.")
    return replace(task, grades=grades)


def with_candidates(task: Task, run: Path, options: SourceOptions) -> Task:
    """As trec_eval orders them: by score, then by id, both descending."""
    pairs, _ = _read_pairs(run, RUN_LAYOUTS, "score", task, options)
    rows, images = np.array(sorted(pairs, key=lambda pair: (pair[0], pairs[pair]))).T
    if absent := len(task.texts) - len(np.unique(rows)):
        log.warning(f"{absent:,} queries have no results in {run}, and count as missed.")
    return replace(
        task, candidates=sparse.csr_array((places_in_runs(rows) + 1, (rows, images)), shape=task.grades.shape)
    )


def export(folder: Path, task: Task, runs: Mapping[str, Iterable[np.ndarray]]) -> None:
    """`runs` hold each query's images in order."""
    folder.mkdir()
    images, queries = image_ids(task.gallery), task.query_ids

    def write(name: str, lines: Iterable[str]) -> None:
        with (folder / name).open("w", encoding="utf-8") as file:
            file.writelines(lines)

    write("queries.tsv", (f"{query}\t{text}\n" for query, text in zip(queries, task.texts, strict=True)))
    write(
        "qrels.txt",
        (f"{queries[q]} 0 {images[i]} {math.ceil(g)}\n" for q, i, g in zip(*sparse.find(task.grades), strict=True)),
    )
    for tag, lists in runs.items():
        # The tools sort by score, so it must fall with the rank, also where the re-ranked head meets the rest.
        lines = (
            f"{query} Q0 {images[image]} {rank} {-rank} {tag}\n"
            for query, ranked in zip(queries, lists, strict=True)
            for rank, image in enumerate(ranked.tolist(), 1)
        )
        write(f"{tag}.run", lines)

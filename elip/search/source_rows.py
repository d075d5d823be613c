"""Which sources list each image, and with which cells.

An image may belong to several sources, and to several rows of one. Reading a source replaces only that source's rows.
"""

import os
from collections.abc import Container, Iterable, Iterator, Mapping
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from elip.data.sources import Source
from elip.errors import ElipError, first_few
from elip.search import schema
from elip.search.catalog import Id, Transaction
from elip.search.cells import Cells, compute_key
from elip.search.files import Listing, encode_absolute_path, is_out_of_reach
from elip.search.schema import NEEDS_VACUUM


class RowChanges(NamedTuple):
    deleted_row_ids: list[int]
    inserted_rows: list[tuple[bytes, Id, Cells]]
    """Each with its source and its image."""


def iterate_memberships(view: Transaction) -> Iterator[tuple[bytes, Id]]:
    """Yields each distinct pair of a source and an image that it lists."""
    return view.execute("SELECT DISTINCT source, id FROM source_rows WHERE source IS NOT NULL")


def plan_update(
    view: Transaction, listing: Listing, indexed_ids: Container[Id], unreachable_ids: Container[Id]
) -> RowChanges:
    """Compares the stored rows with the listing's, so that an unchanged source costs no write.

    Args:
        indexed_ids: The images that the index has after the update. Other images get no rows.
        unreachable_ids: The images that keep their rows although the listing lacks them.
    """
    ids_with_cells = {name for rows in listing.rows.values() for name, own_rows in rows.items() if any(own_rows)}
    superseded_sources = _find_superseded_sources(view, listing)
    unchanged_ids: dict[bytes, set[Id]] = {source: set() for source in listing.rows}
    changes = RowChanges([], [])
    for source, name, stored_rows in _iterate_stored_rows(view):
        if name not in indexed_ids:
            is_obsolete = True
        elif source not in listing.rows:
            is_obsolete = source in superseded_sources and name in ids_with_cells
        elif name not in listing.rows[source]:
            is_obsolete = name not in unreachable_ids
        else:
            is_obsolete = list(stored_rows.values()) != list(dict.fromkeys(listing.rows[source][name]))
            if not is_obsolete:
                unchanged_ids[source].add(name)
        if is_obsolete:
            changes.deleted_row_ids.extend(stored_rows)
    for source, rows in listing.rows.items():
        for name, own_rows in rows.items():
            if name in indexed_ids and name not in unchanged_ids[source]:
                changes.inserted_rows.extend((source, name, cells) for cells in dict.fromkeys(own_rows))
    return changes


def _iterate_stored_rows(view: Transaction) -> Iterator[tuple[bytes, Id, dict[int, Cells]]]:
    """Yields each pair of a source and an image, with the cells of its rows by `row_id`."""
    records = view.execute(
        "SELECT source, id, row_id, name, value FROM source_rows LEFT JOIN cells USING (row_id) "
        "ORDER BY id, source, row_id, position"
    )
    for (source, name), own_records in groupby(records, itemgetter(0, 1)):
        rows = {
            row_id: tuple((column, value) for *_, column, value in cells if column is not None)
            for row_id, cells in groupby(own_records, itemgetter(2))
        }
        yield source, name, rows


def _find_superseded_sources(view: Transaction, listing: Listing) -> set[bytes | None]:
    """Returns the sources whose rows are replaced by those of the listing's tables.

    A table that no longer exists, and whose columns the listing all has, was moved or renamed. Its old rows could never
    be updated. Neither could rows of the unknown source None, which a migrated index may have.
    """
    listed_rows = (cells for rows in listing.rows.values() for own_rows in rows.values() for cells in own_rows)
    listed_columns = {column for cells in listed_rows for column, _ in cells}
    columns_by_source: dict[bytes, set[str]] = {}
    for source, column in view.execute("SELECT source, name FROM columns WHERE source IS NOT NULL"):
        columns_by_source.setdefault(source, set()).add(column)
    renamed_sources = (
        source
        for source, columns in columns_by_source.items()
        if columns <= listed_columns
        and not os.path.exists(source)  # noqa: PTH110 (the name is in bytes)
        and not is_out_of_reach(source, is_listed=False)
    )
    return {None, *renamed_sources}


def plan_drop(view: Transaction, paths: Iterable[Source]) -> tuple[set[Id], RowChanges]:
    """Returns the images that are dropped with `paths`, and the rows that are deleted.

    An image is dropped if its file is at or below one of the paths, or if only those paths list it as sources.

    Raises:
        ElipError: A path is no source and contains no indexed file.
    """
    given_paths = {encode_absolute_path(path): path for path in paths}
    matched_paths: set[bytes] = set()
    dropped_ids: set[Id] = set()
    for name, file in view.execute("SELECT id, file FROM images WHERE generation IS NOT NULL"):
        if containing_paths := [path for path in _iterate_ancestors(file) if path in given_paths]:
            matched_paths.update(containing_paths)
            dropped_ids.add(name)

    rows = view.execute("SELECT row_id, source, id FROM source_rows").fetchall()
    sources = {source for _, source, _ in rows if source}
    for encoded_path, path in given_paths.items():
        if encoded_path not in matched_paths and encoded_path not in sources:
            known = first_few(sorted(map(os.fsdecode, sources)), len(sources))
            raise ElipError(f"No image came from {path}. The index's sources are:{known}")
    retained_ids = {name for _, source, name in rows if source and source not in given_paths}
    dropped_ids.update(name for _, source, name in rows if source in given_paths and name not in retained_ids)
    deleted_row_ids = [row_id for row_id, source, name in rows if source in given_paths or name in dropped_ids]
    return dropped_ids, RowChanges(deleted_row_ids, [])


def _iterate_ancestors(path: bytes) -> Iterator[bytes]:
    """Yields `path`, and each directory above it."""
    previous_path = b""
    while path != previous_path:
        yield path
        previous_path, path = path, os.path.dirname(path)  # noqa: PTH120 (the name is in bytes)


def apply_changes(change: Transaction, changes: RowChanges) -> None:
    row_ids = [(row_id,) for row_id in changes.deleted_row_ids]
    change.execute_many("DELETE FROM source_rows WHERE row_id = ?", row_ids)
    has_deleted_cells = change.execute_many("DELETE FROM cells WHERE row_id = ?", row_ids).rowcount > 0
    if has_deleted_cells:
        change.set(NEEDS_VACUUM, True)

    (first_row_id,) = change.execute("SELECT ifnull(max(row_id), 0) + 1 FROM source_rows").fetchone()
    rows = list(enumerate(changes.inserted_rows, first_row_id))
    change.execute_many(
        "INSERT INTO source_rows VALUES (?, ?, ?)", ((row_id, source, name) for row_id, (source, name, _) in rows)
    )
    cursor = change.execute_many(
        "INSERT INTO cells (row_id, name, value, key) VALUES (?, ?, ?, ?)",
        ((row_id, column, value, compute_key(value)) for row_id, (_, _, cells) in rows for column, value in cells),
    )
    if has_deleted_cells or cursor.rowcount > 0:
        schema.refresh_columns(change.database)


def delete_rows_of_images(change: Transaction, ids: Iterable[Id]) -> None:
    query = "SELECT row_id FROM source_rows WHERE id = ?"
    apply_changes(change, RowChanges([row_id for name in ids for (row_id,) in change.execute(query, [name])], []))


def rename_images(change: Transaction, new_ids: Mapping[Id, Id]) -> None:
    change.execute_many("UPDATE source_rows SET id = ? WHERE id = ?", ((new, old) for old, new in new_ids.items()))


def rename_sources(change: Transaction, new_paths: Mapping[bytes, bytes]) -> None:
    rows = change.execute("SELECT row_id, source FROM source_rows").fetchall()
    change.execute_many(
        "UPDATE source_rows SET source = ? WHERE row_id = ?",
        ((new_paths[source], row_id) for row_id, source in rows if source in new_paths),
    )
    schema.refresh_columns(change.database)


def reassign_moved_images(change: Transaction, listing: Listing, moved_ids: set[Id]) -> None:
    """Makes images that were found at a new path leave their old directories. They keep their tables' cells."""
    change.execute_many(
        "DELETE FROM source_rows WHERE id = ? AND NOT EXISTS (SELECT 1 FROM cells WHERE row_id = source_rows.row_id)",
        ([name] for name in moved_ids),
    )
    # If the update is killed before it stores the listing's rows, these keep the images in their new sources.
    change.execute_many(
        "INSERT INTO source_rows (source, id) VALUES (?, ?)",
        ((source, name) for source, rows in listing.rows.items() for name in rows if name in moved_ids),
    )

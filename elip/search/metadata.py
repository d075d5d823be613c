"""Reading the columns of the tables that an index was made from, and filtering by them."""

import json
from collections.abc import Mapping, Sequence
from functools import reduce

import numpy as np

from elip.errors import ElipError
from elip.search.catalog import Id, Transaction
from elip.search.cells import ITEM, compute_key, format_values
from elip.text import caption_key, printable

MAX_CHOICES = 200
"""A column with more distinct values than this is offered as no filter on the search page."""

type Metadata = dict[str, str | list[str]]
type Value = str | int | float | bool
type Where = Mapping[str, Value | Sequence[Value]]
"""An image passes if, in each of these columns, it has one of the values. Each source must match within one row."""
type Filters = tuple[tuple[str, tuple[str, ...]], ...]
"""Pairs of a stored column and its accepted keys."""

_IMAGES_OF_ROWS = "JOIN source_rows USING (row_id) JOIN images USING (id) WHERE generation IS NOT NULL"
_OF_IMAGES = f"FROM cells {_IMAGES_OF_ROWS} AND name = ?"
_JSON_LIST = "(SELECT value FROM json_each(?))"


def columns_of(view: Transaction) -> list[str]:
    return [name for (name,) in view.execute("SELECT name FROM columns GROUP BY name ORDER BY min(position)")]


def read(view: Transaction, ids: Sequence[Id]) -> list[Metadata]:
    """Merges each image's rows. A column in which it has several values gives a list. The item is under `ITEM`."""
    found: list[Metadata] = [{} for _ in ids]
    if not view.execute("SELECT 1 FROM columns").fetchone():
        return found
    query = "SELECT name, value FROM source_rows JOIN cells USING (row_id) WHERE id = ? ORDER BY cells.position"
    for merged, name in zip(found, ids, strict=True):
        values_by_column: dict[str, list[str]] = {}
        for column, value in dict.fromkeys(view.execute(query, [name])):
            values_by_column.setdefault(column, []).append(value)
        merged.update({column: own[0] if len(own) == 1 else own for column, own in values_by_column.items()})
    return found


def normalized(view: Transaction, where: Where) -> Filters:
    """The filter in a form that can be a dictionary's key."""
    columns, wanted = [name for name in columns_of(view) if name != ITEM], dict[str, set[str]]()
    for typed, values in where.items():
        alike = [name for name in columns if caption_key(name) == caption_key(printable(typed))]
        if not alike:
            known = f"Its columns are: {', '.join(columns)}." if columns else "Index a table to give it columns."
            raise ElipError(f"The index has no column '{typed:.100}'. {known}")
        if not (keys := set(map(compute_key, format_values(values)))):
            raise ElipError(f"The filter on '{typed:.100}' has no value. Give one, or leave the filter out.")
        wanted.setdefault(typed if typed in alike else alike[0], set()).update(keys)
    return tuple(sorted((name, tuple(sorted(keys))) for name, keys in wanted.items()))


def find_passing_slots(view: Transaction, filters: Filters) -> np.ndarray:
    """Returns the ascending slots of the images that pass `filters`, which must not be empty.

    A row matches if it satisfies every filtered column that its source has, so size=42 and in_stock=yes must hold for
    one variant. An image passes if its matching rows, which may be of several sources, cover all the filtered columns.
    """
    keys_by_column = dict(filters)
    names_by_column, column_sets = _resolve_columns(view, list(keys_by_column))
    rows_query = f"SELECT row_id FROM cells WHERE name IN {_JSON_LIST} AND key IN {_JSON_LIST}"
    rows_by_column = {
        column: _select_integers(view, rows_query, list(names_by_column[column]), list(keys))
        for column, keys in keys_by_column.items()
    }
    # The rows that satisfy a set of columns match only if their source has no other filtered column.
    slots_query = (
        f"SELECT slot FROM (SELECT value AS row_id FROM json_each(?)) CROSS {_IMAGES_OF_ROWS} AND NOT EXISTS "
        f"(SELECT 1 FROM columns WHERE columns.source IS source_rows.source AND name IN {_JSON_LIST})"
    )
    slots_by_column = {column: np.zeros(0, np.int64) for column in keys_by_column}
    for columns in column_sets:
        row_ids = reduce(np.intersect1d, (rows_by_column[column] for column in columns))
        other_names = [name for column in keys_by_column.keys() - columns for name in names_by_column[column]]
        slots = _select_integers(view, slots_query, row_ids.tolist(), other_names)
        for column in columns:
            slots_by_column[column] = np.union1d(slots_by_column[column], slots)
    return reduce(np.intersect1d, slots_by_column.values())


def _resolve_columns(view: Transaction, columns: list[str]) -> tuple[dict[str, set[str]], set[frozenset[str]]]:
    """Returns the sources' spellings of each column, and the distinct subsets of `columns` that a source has."""
    names_by_source: dict[bytes | None, set[str]] = {}
    for source, name in view.execute("SELECT source, name FROM columns"):
        names_by_source.setdefault(source, set()).add(name)
    names_by_column: dict[str, set[str]] = {column: set() for column in columns}
    column_sets = set()
    for names in set(map(frozenset, names_by_source.values())):
        present_columns = []
        for column in columns:
            # One source may write Color and another color, but a source that has both means two columns.
            spellings = names & {column} or {name for name in names if caption_key(name) == caption_key(column)}
            names_by_column[column] |= spellings
            if spellings:
                present_columns.append(column)
        if present_columns:
            column_sets.add(frozenset(present_columns))
    return names_by_column, column_sets


def _select_integers(view: Transaction, query: str, *lists: Sequence[object]) -> np.ndarray:
    return np.fromiter((value for (value,) in view.execute(query, list(map(json.dumps, lists)))), np.int64)


def items_by_slot(view: Transaction) -> dict[int, str]:
    if ITEM not in columns_of(view):
        return {}
    return dict(view.execute(f"SELECT slot, min(value) {_OF_IMAGES} GROUP BY slot", [ITEM]))


def choices(view: Transaction) -> dict[str, list[str]]:
    """The values of each column that is worth a drop-down list: it has few, and images share them."""
    query, found = f"SELECT min(value), count(DISTINCT slot) {_OF_IMAGES} GROUP BY key LIMIT {MAX_CHOICES + 1}", {}
    for name in filter(None, columns_of(view)):
        rows = view.execute(query, [name]).fetchall()
        if 2 <= len(rows) <= min(MAX_CHOICES, sum(count for _, count in rows) / 2):
            found[name] = [value for value, _ in rows]
    return found

"""Images that several sources and rows list, and filters on their columns."""

import itertools
import random
import shutil

import numpy as np
import pytest

from elip import ElipError, Index
from elip.search.cells import compute_key
from tests.search.helpers import find_seeds, write_images, write_table

COLUMNS = {"catalog": ("size", "stock"), "outlet": ("size", "stock"), "sale": ("discount",), "sizes": ("size",)}
VALUES = ("a", "b")


def passes_filter(tables, seed, where):
    """The reference: each source's best row covers the filtered columns that the source has, or none of them."""
    covered_columns = set()
    for rows in tables.values():
        columns = {column for _, row in rows for column, value in row.items() if value} & where.keys()
        if any(own == seed and all(row[column] == where[column] for column in columns) for own, row in rows):
            covered_columns |= columns
    return covered_columns == where.keys()


@pytest.mark.parametrize("seed", range(2))
def test_updates_and_drops_match_reference_model(backbone_model, tmp_path, seed):
    rng, paths, tables = random.Random(seed), write_images(tmp_path / "images", 6), {}
    for _ in range(8):
        name = rng.choice(list(COLUMNS))
        table_path = tmp_path / f"{name}.csv"
        if name in tables and len(tables) > 1 and rng.random() < 0.4:
            del tables[name]
            Index.open(tmp_path / "index", backbone_model).drop(table_path)
        else:
            tables[name] = [
                (rng.randrange(6), {column: rng.choice([*VALUES * 3, ""]) for column in COLUMNS[name]})
                for _ in range(rng.randint(2, 7))
            ]
            write_table(table_path, COLUMNS[name], [[paths[own], *row.values()] for own, row in tables[name]])
            Index.build(table_path, tmp_path / "index", backbone_model)

        index, all_rows = Index.open(tmp_path / "index", backbone_model), [*rows for rows in tables.values()]
        expected_cells = {str(paths[own]): set() for own, _ in all_rows}
        for own, row in all_rows:
            expected_cells[str(paths[own])] |= {(column, value) for column, value in row.items() if value}
        assert {
            hit["id"]: {(column, value) for column, values in hit["metadata"].items() for value in values}
            for hit in index.search("red")
        } == expected_cells
        columns = sorted({column for cells in expected_cells.values() for column, _ in cells})
        for subset in (*itertools.combinations(columns, size) for size in (1, 2, 3)):
            where = {column: rng.choice(VALUES) for column in subset}
            assert find_seeds(index, where) == {own for own in range(6) if passes_filter(tables, own, where)}, where


def test_filter_matches_within_row_and_combines_sources(backbone_model, tmp_path):
    first, second = write_images(tmp_path / "images", 2)
    variants = [[first, 41, "yes"], [first, 42, "no"], [second, 42, "yes"]]
    sources = [
        write_table(tmp_path / "variants.csv", ["size", "in_stock"], variants),
        write_table(tmp_path / "outlet.csv", ["Size", "In_Stock"], [[first, 43, "yes"]]),
        write_table(tmp_path / "sale.csv", ["discount"], [[first, "20%"]]),
    ]
    index = Index.build(sources, tmp_path / "index", backbone_model)
    assert find_seeds(index, {"size": 42, "in_stock": "yes"}) == {1}
    assert find_seeds(index, {"size": 43, "in_stock": "yes"}) == {0}
    assert find_seeds(index, {"size": 41, "in_stock": "yes", "discount": "20%"}) == {0}
    assert find_seeds(index, {"size": 42, "in_stock": "yes", "discount": "20%"}) == set()
    assert find_seeds(index, {"size": {41, 44}}) == find_seeds(index, {"size": np.array([41.0])}) == {0}


def test_image_stays_until_last_source_or_its_file_is_gone(backbone_model, tmp_path):
    paths = write_images(tmp_path / "images", 4)
    table = write_table(tmp_path / "sale.csv", ["discount"], [[path, 20] for path in paths[:3]])
    Index.build(table, tmp_path / "index", backbone_model)
    index = Index.build(tmp_path / "images", tmp_path / "index", backbone_model)
    assert find_seeds(index, {"discount": 20}) == {0, 1, 2}
    paths[0].unlink()
    Index.build(tmp_path / "images", tmp_path / "index", backbone_model)
    assert len(index) == 3
    assert index.drop(paths[1]) == 1
    assert index.drop(table) == 0
    assert find_seeds(index) == {2, 3}
    with pytest.raises(ElipError, match="no column 'discount'"):
        find_seeds(index, {"discount": 20})


def test_renamed_table_replaces_its_old_rows_but_deleted_table_keeps_other_columns(backbone_model, tmp_path):
    (path,) = write_images(tmp_path / "images", 1)
    for name, column, value in [("monday", "price", 10), ("colors", "color", "red"), ("tuesday", "price", 12)]:
        index = Index.build(
            write_table(tmp_path / f"{name}.csv", [column], [[path, value]]), tmp_path / "index", backbone_model
        )
        (tmp_path / f"{name}.csv").unlink()
    assert index.search("red")[0]["metadata"] == {"color": "red", "price": "12"}


def test_overlapping_sources_move_with_index(backbone_model, tmp_path):
    paths = write_images(tmp_path / "old/images", 3)
    write_table(tmp_path / "old/sale.csv", ["discount"], [["images/0.png", 20]])
    Index.build([*paths, tmp_path / "old/sale.csv"], tmp_path / "old/index", backbone_model)
    shutil.move(tmp_path / "old", tmp_path / "new")
    index = Index.open(tmp_path / "new/index", backbone_model)
    assert find_seeds(index, {"discount": 20}) == {0}
    assert index.drop([tmp_path / "new/sale.csv", tmp_path / "new/images/1.png"]) == 1
    assert find_seeds(index) == {0, 2}


def test_keys_are_equal_only_for_equal_values():
    groups = [
        ["24.5", "24.50", "+24.500", "2.45e1", "2.45E+01", "245e-1"],
        ["245", "245.", "245.0"],
        ["2450"],
        ["0", "0.00", "-0.0"],
        ["0.5", ".5", "0.50"],
        ["-0.5", "-.50"],
        ["0.00001", "1e-05"],
        ["19.99", "19.990", str(float(np.float32(19.99)))],
        ["7"],
        ["007"],
        ["12000"],
        ["12e3", "12E3"],
        ["1" * 40],
        ["1" * 39 + "2"],
        ["Dark  Red", "dark red"],
    ]
    keys = [set(map(compute_key, group)) for group in groups]
    assert [len(own) for own in keys] == [1] * len(groups)
    assert len(set.union(*keys)) == len(groups)

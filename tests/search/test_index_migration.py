"""Indexes of format version 1 are searched as they are, and migrated by their first change."""

import shutil

import pytest

from elip import Index, Reranker
from elip.search.options import IndexOptions
from tests.helpers import read_json
from tests.search.helpers import read_all_files
from tests.storage.releases import RELEASES, unpack_release

FILTER = {"colour": ["red", "green"], "size": 42}


def assert_same_hits(hits, expected_hits):
    assert len(hits) == len(expected_hits)
    for hit, expected in zip(hits, expected_hits, strict=True):
        fields = expected.keys() - {"probability", "score"}
        assert {field: hit[field] for field in fields} == {field: expected[field] for field in fields}
        assert hit["score"] == pytest.approx(expected["score"], abs=1e-5)
        assert hit["probability"] == pytest.approx(expected.get("probability"), abs=1e-4)


@pytest.mark.parametrize("release", RELEASES)
def test_index_gives_same_hits_before_and_after_migration(encoded, tmp_path, release):
    def assert_unchanged():
        assert_same_hits(index.search(expected["queries"][0], 100, 100), expected["hits"])
        if "filtered_hits" in expected:
            assert_same_hits(index.search(expected["queries"][0], where=FILTER), expected["filtered_hits"])
            assert {hit["item"] for hit in index.search("red", where={"price": 21.5})} == {"p1"}
            assert index.choices()["colour"] == ["blue", "Green", "red"]
        assert index.pixels(7).any()

    expected = unpack_release(release, tmp_path)
    content = read_all_files(tmp_path / "index")
    index = Index.open(tmp_path / "index", precision="fp32")
    assert_unchanged()
    assert read_all_files(tmp_path / "index") == content
    encoded.clear()
    index.remove([])
    assert read_json(tmp_path / "index/index.json")["format_version"] == 2
    assert not index.is_outdated()
    assert_unchanged()
    assert not encoded
    assert index.drop(tmp_path / "photos") == 40
    assert index.remove([7]) == 1
    assert b"\x89PNG" not in read_all_files(tmp_path / "index")  # nor the image that 90a0015 removed


def test_index_with_two_bits_by_default_keeps_its_kv_caches(encoded, photos, trained_model, tmp_path):
    index = Index.build(tmp_path / "photos", tmp_path / "index", trained_model, IndexOptions(bits=2))
    expected = index.search("red")
    with index.catalog.write_transaction() as change:  # what 90a0015 stored for its default on a large backbone
        change.set("options", '{"budget_gb": 20.0, "bits": null, "keep_patches": 0.95}')
    encoded.clear()
    assert Index.open(tmp_path / "index", trained_model).search("red") == expected
    assert Index.build(tmp_path / "photos", tmp_path / "index", trained_model).search("red") == expected
    assert not encoded


def test_migrated_table_matches_within_rows_after_update(tmp_path):
    unpack_release("90a0015", tmp_path)
    table = tmp_path / "shop/catalog.csv"
    table.write_text(table.read_text().replace("42.0,20.50", "42.0,99"))
    index = Index.build(table, tmp_path / "index", precision="fp32")
    assert [hit["item"] for hit in index.search("red", where={"size": 42, "price": 99})] == ["p0"]
    assert index.search("red", where={"size": 41, "price": 99}) == []


def test_cells_survive_migration_if_directory_was_indexed_last(tmp_path):
    unpack_release("90a0015", tmp_path)
    index = Index.open(tmp_path / "index", precision="fp32")
    with index.catalog.write_transaction() as change:  # what `elip index shop` did in that release
        change.execute("UPDATE images SET source = ? WHERE id LIKE '%/shop/%'", [bytes(tmp_path / "shop")])
    Index.build(tmp_path / "shop", tmp_path / "index", index.model)
    assert len(index.search("red", where={"colour": "red"})) == 2
    table = tmp_path / "shop/catalog.csv"
    table.write_text(table.read_text().replace("red", "pink"))
    Index.build(table, tmp_path / "index", index.model)
    assert index.search("red", where={"colour": "red"}) == []


def test_moved_index_is_migrated_and_erased_without_its_model(tmp_path):
    (tmp_path / "old").mkdir()
    unpack_release("90a0015", tmp_path / "old")
    shutil.move(tmp_path / "old", tmp_path / "new")
    backbone_model = Reranker.first_stage_only(str(tmp_path / "new/backbone"), precision="fp32")
    index = Index.open(tmp_path / "new/index", backbone_model)
    assert index.remove([str(tmp_path / "new/photos/0.png")]) == 1
    assert not list(index.catalog.store.glob("states-*"))
    assert len(index.search("red", where=FILTER)) == 3

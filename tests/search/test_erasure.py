"""No file of an index contains an image after it has left, and the index shrinks."""

import random
import re
import shutil
from contextlib import suppress

import faiss
import numpy as np
import pytest

from elip import ElipError, Index
from elip.search import scan, updates
from elip.search.catalog import Catalog
from elip.search.options import IndexOptions
from tests.helpers import picture
from tests.search.helpers import find_seeds, read_all_files, write_images, write_table


def read_stored_bytes(index, image_id):
    """Returns byte strings that the index's files contain for this image."""
    with index.catalog.transaction() as view:
        entry = view.find(image_id)
        pieces = [index.catalog.vectors.read([entry.slot]).tobytes()]
        if not entry.file:
            pieces += [view.pixels(entry)[60:90], view.pixels(entry)[-50:-20]]
        if entry.layout:
            size = view.get(f"record size of {entry.layout}")
            pieces.append((index.catalog.store / entry.layout).read_bytes()[entry.state * size :][:size])
    content = read_all_files(index.catalog.folder)
    assert all(piece in content for piece in pieces)
    return pieces


def assert_erased(index, pieces):
    content = read_all_files(index.catalog.folder)
    assert [piece in content for piece in pieces] == [False] * len(pieces)


def get_scores(index):
    return {hit["id"]: hit["score"] for hit in index.search("red", 100, 100)}


@pytest.mark.parametrize("way", ["remove", "replace", "remove with another model"])
def test_image_added_by_id_is_erased(trained_model, backbone_model, tmp_path, way):
    index = Index.build([], tmp_path, trained_model)
    index.add([f"customer-{seed}" for seed in range(8)], map(picture, range(8)))
    pieces, expected = read_stored_bytes(index, "customer-2"), get_scores(index)
    if way == "replace":
        index.add(["customer-2"], [picture(50)])
    else:
        Index.open(tmp_path, trained_model if way == "remove" else backbone_model).remove(["customer-2"])
    assert_erased(index, pieces)
    del expected["customer-2"]
    assert {name: get_scores(index)[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    assert index.count_kv_caches() == len(index)


def test_next_change_completes_removal_after_kill_at_any_step(monkeypatch, trained_model, tmp_path):
    def copy_then_begin(catalog):
        copies.append(shutil.copytree(catalog.folder, tmp_path / f"killed-{len(copies)}"))
        return write_transaction(catalog)

    index, copies, write_transaction = Index.build([], tmp_path / "index", trained_model), [], Catalog.write_transaction
    index.add(range(6), map(picture, range(6)))
    pieces = [*read_stored_bytes(index, seed) for seed in (0, 1, 5)]
    expected = {seed: score for seed, score in get_scores(index).items() if seed > 1}
    with monkeypatch.context() as patch:
        patch.setattr(Catalog, "write_transaction", copy_then_begin)
        index.remove([0, 1])  # compaction moves image 5
    assert len(copies) > 4
    for directory in copies[1:]:
        killed = Index.open(directory, trained_model)
        assert get_scores(killed) == pytest.approx(expected, abs=1e-5)
        killed.remove([5])
        assert_erased(killed, pieces)


@pytest.mark.parametrize("way", ["remove", "drop", "delete row", "change file and row"])
def test_image_of_table_is_erased_with_its_cells(trained_model, tmp_path, way):
    paths = write_images(tmp_path / "images", 8)
    rows = [[path, f"owner-{path.stem}-name"] for path in paths]
    index = Index.build(write_table(tmp_path / "table.csv", ["owner"], rows), tmp_path / "index", trained_model)
    pieces = [*read_stored_bytes(index, str(paths[2])), b"owner-2-name"]
    if way == "remove":
        index.remove([str(paths[2])])
    elif way == "drop":
        index.drop(paths[2])
    else:
        picture(50).save(paths[2])
        rows[2:3] = [] if way == "delete row" else [[paths[2], "another"]]
        Index.build(write_table(tmp_path / "table.csv", ["owner"], rows), tmp_path / "index", trained_model)
    assert_erased(index, pieces)
    assert find_seeds(index, {"owner": "owner-7-name"}) == {7}


def test_cells_leave_no_stale_copies_in_catalog_pages(backbone_model, tmp_path):
    """`secure_delete` alone leaves some of this many."""
    rng, paths = random.Random(0), write_images(tmp_path / "images", 10)
    rows = [
        [paths[number % 10], f"<{rng.random()}:{number % 10}>" + "x" * rng.randrange(200)] for number in range(4000)
    ]
    index = Index.build(write_table(tmp_path / "table.csv", ["note"], rows), tmp_path / "index", backbone_model)
    index.remove(map(str, paths[:2]))
    assert set(map(int, re.findall(rb"\d{6}:(\d)>", read_all_files(tmp_path / "index")))) == set(range(2, 10))


def test_failed_add_stores_nothing(monkeypatch, backbone_model, tmp_path):
    monkeypatch.setattr(updates, "IMAGES_PER_COMMIT", 1)
    monkeypatch.setattr(type(backbone_model.backbone), "images_per_batch", 2, raising=False)
    index = Index.build([], tmp_path, backbone_model)
    with suppress(ElipError):
        index.add(range(41), [*map(picture, range(40)), b"no image"])
    assert (index.catalog.store / "vectors").stat().st_size == 0
    assert b"\x89PNG" not in read_all_files(tmp_path)


def test_faiss_codes_are_erased_and_small_index_becomes_exact(monkeypatch, backbone_model, tmp_path):
    def decode_vectors():
        (path,) = index.catalog.store.glob("scan-*")
        return faiss.read_index(str(path)).reconstruct_n(0, 70)

    monkeypatch.setattr(scan, "EXACT_LIMIT", 40)
    monkeypatch.setattr(scan, "TRAINING_VECTORS", 640)
    index = Index.build([], tmp_path, backbone_model)
    index.add(range(70), map(picture, range(70)))
    before = decode_vectors()
    index.remove([3, 37, 69])
    after = decode_vectors()
    assert np.flatnonzero((before != after).any(1)).tolist() == [3, 37, 69]
    assert np.allclose(after[[3, 37]], after[69], atol=1e-6)
    index.remove(range(20))  # enough to move records to other slots
    assert find_seeds(index) == set(range(20, 69)) - {37}
    index.remove(range(60))
    assert find_seeds(index) == set(range(60, 69))
    assert index._candidates.first_stage.scan is None
    assert not list(index.catalog.store.glob("scan-*"))


@pytest.mark.parametrize("options", [IndexOptions(), IndexOptions(budget_gb=0)])
def test_files_shrink_and_scores_stay(trained_model, tmp_path, options):
    def get_sizes(directory):
        return {path.name: path.stat().st_size for path in (directory / "store").iterdir()}

    large, small = (Index.build([], tmp_path / name, trained_model, options) for name in ("large", "small"))
    large.add(range(40), map(picture, range(40)))
    large.remove(seed for seed in range(40) if seed % 10 != 9)
    small.add(range(9, 40, 10), map(picture, range(9, 40, 10)))
    assert get_sizes(tmp_path / "large") == pytest.approx(get_sizes(tmp_path / "small"), rel=0.15)
    assert get_scores(large) == pytest.approx(get_scores(small), abs=1e-3)

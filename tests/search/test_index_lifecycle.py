"""Creating an index, changing its model, sharing it between readers and a writer, and faults of its files."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from elip import ElipError, Index, Reranker
from elip.errors import IndexStorageError
from elip.search import catalog, locks, schema
from elip.search.index import build_index
from tests.helpers import picture
from tests.search.helpers import find_seeds, write_images
from tests.storage.test_paths import without_privileges


def interrupt(*_, **__):
    raise KeyboardInterrupt


@pytest.mark.parametrize("step", ["move header", "open", "publish"])
def test_interrupted_first_build_can_be_repeated(monkeypatch, elip, tiny, tmp_path, step):
    write_images(tmp_path / "images", 3)
    command = ["index", tmp_path / "images", "--out", tmp_path / "index"]
    move = shutil.move
    with monkeypatch.context() as patch:
        if step == "move header":
            patch.setattr(shutil, "move", lambda old, new: (interrupt if new.name == "index.json" else move)(old, new))
        else:
            patch.setattr(Index if step == "open" else catalog.Transaction, step, interrupt)
        elip(*command, "--backbone", tiny("open_clip"), fails=True)
    assert "holds 3 images" in elip(*command)


def test_failed_first_build_accepts_another_model_and_backbone(monkeypatch, trained_model, plain, tiny, tmp_path):
    write_images(tmp_path / "images", 3)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(catalog.Transaction, "publish", interrupt)
        Index.build(tmp_path / "images", tmp_path / "index", trained_model)
    Index.build(tmp_path / "images", tmp_path / "index", backbone=tiny("siglip"), precision="fp32")
    index = Index.open(tmp_path / "index", precision="fp32")
    (hit,) = index.search("red", 1)
    assert index.model.backbone.spec == plain("siglip").backbone.spec
    assert hit["score"] == pytest.approx(index.model.score("red", hit["path"]).item(), abs=1e-3)


def test_full_disk_during_creation_is_reported(monkeypatch, backbone_model, tmp_path):
    create_tables = schema.create_tables
    with monkeypatch.context() as patch, pytest.raises(IndexStorageError, match="Free some disk space"):
        patch.setattr(schema, "create_tables", lambda db: db.execute("PRAGMA max_page_count = 2") and create_tables(db))
        Index.build([], tmp_path, backbone_model)
    assert len(Index.build([], tmp_path, backbone_model)) == 0


def test_model_is_changed_without_sources(elip, backbone_model, run, tmp_path):
    write_images(tmp_path / "images", 3)
    Index.build(tmp_path / "images", tmp_path / "index", backbone_model)
    assert "holds 3 images" in elip("index", "--model", run, "--out", tmp_path / "index")
    assert Index.open(tmp_path / "index").count_kv_caches() == 3
    assert "not an index yet" in elip("index", "--model", run, "--out", tmp_path / "other", fails=True)


@pytest.mark.parametrize(("new_name", "is_during_load"), [("model", False), ("other", True)])
def test_committed_model_outdates_open_index(monkeypatch, run, tmp_path, new_name, is_during_load):
    def commit_new_model():
        model = Reranker.load(run)
        model.fusion["prompts"] += 0.5
        model.save(tmp_path / new_name, overwrite=True)
        return Index.build([], tmp_path / "index", tmp_path / new_name)

    def load_then_commit(*arguments, **options):
        monkeypatch.setattr(Reranker, "load", load)
        model = load(*arguments, **options)
        commit_new_model()
        return model

    load = Reranker.load
    Index.build([], tmp_path / "index", shutil.copytree(run / "model", tmp_path / "model"))
    if is_during_load:
        monkeypatch.setattr(Reranker, "load", load_then_commit)
    index = Index.open(tmp_path / "index")
    if not is_during_load:
        Index.build([], tmp_path / "index", tmp_path / "model").add([1], [picture(1)])
        assert not index.is_outdated()
        assert not commit_new_model().is_outdated()
    assert index.is_outdated()


def test_update_keeps_model_that_was_committed_while_it_loaded(monkeypatch, backbone_model, run, tmp_path):
    def open_then_commit(*arguments, **options):
        monkeypatch.setattr(Index, "open", open_index)
        index = open_index(*arguments, **options)
        Index.build([], tmp_path, run)
        return index

    open_index = Index.open
    Index.build([], tmp_path, backbone_model)
    monkeypatch.setattr(Index, "open", open_then_commit)
    assert build_index([], tmp_path, None, None, None)[0].model.reranks


def test_reader_waits_for_earlier_writer(backbone_model, tmp_path):
    """The lock that this thread holds stands for a writer in another process, which SQLite would let readers pass."""
    index, has_started = Index.build([], tmp_path, backbone_model), threading.Event()
    with ThreadPoolExecutor(1) as executor:
        with locks.block_new_readers(index.catalog.store):
            reader = executor.submit(lambda: has_started.set() or len(index))
            has_started.wait()
            with pytest.raises(TimeoutError):
                reader.result(timeout=0.1)
        assert reader.result() == 0
    marker = index.catalog.store / locks.MARKER
    with index.catalog.write_transaction():
        assert marker.exists()
    marker.touch()  # as after a kill
    index.add([1], [picture(1)])
    assert len(index) == 1


def test_read_only_copy_is_searchable(backbone_model, tmp_path):
    write_images(tmp_path / "images", 3)
    Index.build(tmp_path / "images", tmp_path / "index", backbone_model)
    copy = shutil.copytree(tmp_path / "index", tmp_path / "copy")
    for path in (copy, *copy.rglob("*")):
        path.chmod(0o555)
    index = without_privileges(lambda: Index.open(copy, backbone_model))
    assert without_privileges(lambda: find_seeds(index)) == {0, 1, 2}
    with pytest.raises(IndexStorageError, match="access"):
        without_privileges(lambda: index.drop(tmp_path / "images"))


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"corrupt")])
@pytest.mark.parametrize(
    ("file", "use"),
    [
        ("store/catalog.sqlite", len),
        ("store/catalog.sqlite", lambda index: index.remove([1])),
        ("store/vectors", find_seeds),
        ("index.json", Index.is_outdated),
    ],
)
def test_missing_or_corrupt_file_raises_storage_error(backbone_model, tmp_path, file, use, damage):
    index = Index.build([], tmp_path, backbone_model)
    index.add([1], [picture(1)])
    damage(tmp_path / file)
    with pytest.raises(IndexStorageError, match=Path(file).name):
        use(index)


def test_invalid_request_is_no_storage_error(backbone_model, tmp_path):
    index = Index.build([], tmp_path, backbone_model)
    for name in ("unknown", 2**70):
        with pytest.raises(ElipError) as raised:
            index.content(name)
        assert not isinstance(raised.value, IndexStorageError)
